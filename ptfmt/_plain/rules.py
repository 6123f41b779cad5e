"""Making a structure one that `torch.load(weights_only=True)` takes, and losing no tensor."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array
from .._errors import Error
from .._formats.embedded import bytes_in, embedded_ids
from .._limits import Budget
from .._opaque import Opaque, plain_contents, simple_value, unwrapped
from .._pickling.globals.family import ITEM_COST
from .._pickling.globals.known import FROZENSET, SAFE
from .._pickling.write.emitter import Emitter
from .._pickling.write.keys import StorageKeys
from .._tensors.base import BaseTensor
from .._tensors.dense import dense_parts
from .._tensors.tensor_like import is_numeric_array, is_tensor_like
from .._tensors.ties import tie_of
from .._tensors.wrapper import WrapperTensor
from .._tree.children import KEY, child_values, is_container, members
from .._tree.modules import is_module
from .._tree.rebuild import DROP, transform
from .._tree.survey import Survey
from .._tree.walk import Names, Path, name_of, walk
from .lost_data import is_data, unread_data

_ALWAYS_WRITABLE = (str, bytes, bytearray, float, bool, type(None))
_TEXT_KINDS = "UST"  # of numpy's dtypes


class Reduction(NamedTuple):
    """What a value has become, which may be `DROP`."""

    name: str
    old: Any
    new: Any


def is_foreign(tensor: BaseTensor, allowed: Collection[str] = ()) -> bool:
    """Whether a tensor is of a subclass that torch's safe loader refuses."""
    return tensor._class is not None and not _is_allowed(tensor._class, allowed)


def _is_allowed(value: Opaque, allowed: Collection[str]) -> bool:
    return value._global in SAFE or str(value._global) in allowed


def make_plain(
    survey: Survey, allowed: Collection[str], budget: Budget, *, is_live: bool = False
) -> tuple[Survey, list[Reduction]]:
    """The structure with each foreign object reduced to the data that it holds, or left out.

    If no value is changed, the result is `survey` itself. An object with tensors is kept only where
    it is first met, since only there do they have names in a file. A live one has no names to keep,
    so it stays shared, unless it leads to a cycle, which would give them countless new ones.
    """
    if _is_all_accepted(survey, allowed):
        return survey, []
    once = survey.with_tensors & _with_cycles(survey) if is_live else survey.with_tensors
    rule = _Reducing(survey, allowed, budget, once)
    root = transform(survey.root, rule.decide, budget)
    if not rule.changes:
        return survey, []
    plain = Survey(root, budget.limits)
    lost = _data_in(survey) - _data_in(plain)
    return plain, rule.changes + _dropped_with_owners(lost, survey, budget)


def _data_in(survey: Survey) -> set[Hashable]:
    tensors = filter(is_data, survey.tensor_likes)
    return set(map(_data_key, [*tensors, *unread_data(survey)]))


def _data_key(value: Any) -> Hashable:
    """Equal for a value and what it is reduced to. None for a tensor with no data of its own."""
    if isinstance(value, BaseTensor):
        return tuple(tie_of(part) for part in dense_parts(value) if part.size) or None
    return id(bytes_in(value) or value)


def _dropped_with_owners(lost: set[Hashable], survey: Survey, budget: Budget) -> list[Reduction]:
    """The data that went with some object that was left out."""
    lost.discard(None)
    if not lost:
        return []
    embedded = embedded_ids(survey)
    paths = walk(survey, budget, lambda path: id(path.value) not in embedded, show="all")
    found = [(name_of(path), value) for path, value in paths if _data_key(value) in lost]
    return [Reduction(name, value, DROP) for name, value in found]


def _is_all_accepted(survey: Survey, allowed: Collection[str]) -> bool:
    for node in survey.containers:
        values, _ = child_values(node)
        if isinstance(node, dict):  # A key can be an integer that is too long.
            values = [*values, *(key for key in node if type(key) is int)]
        if not all(_is_accepted(value, allowed) for value in values):
            return False
    return _is_accepted(survey.root, allowed)


def _is_accepted(value: Any, allowed: Collection[str]) -> bool:
    """Whether torch's safe loader takes a value, leaving aside what is in it."""
    if isinstance(value, BaseTensor):
        return not is_foreign(value, allowed)
    if type(value) is Opaque:
        return _is_allowed(value, allowed)
    if type(value) is frozenset:
        return str(FROZENSET) in allowed
    return is_container(value) or _is_writable(value, allowed)


class _Reducing:
    def __init__(
        self, survey: Survey, allowed: Collection[str], budget: Budget, once: set[int]
    ) -> None:
        self.changes: list[Reduction] = []
        self._with_tensors = survey.with_tensors
        self._once = once
        self._embedded = embedded_ids(survey)
        self._allowed = allowed
        self._budget = budget
        self._entered: dict[int, Any] = {}

    def decide(self, path: Path, value: Any) -> Any:
        if _is_accepted(value, self._allowed):
            return value
        is_key = path.kind is KEY
        plain = DROP if self._leads_back(path, value) else self._reduce(value, is_key=is_key)
        if not (plain is DROP or is_container(plain) or _is_accepted(plain, self._allowed)):
            plain = DROP
        self.changes.append(Reduction(name_of(path), value, plain))
        return plain

    def _leads_back(self, path: Path, value: Any) -> bool:
        """Whether an object holds a tensor that it is inside, as a weight's `module` may.

        As plain data that would be a cycle through a tensor, which no pickle can hold.
        """
        if type(value) is not Opaque or id(value) not in self._with_tensors:
            return False
        owners = _tensors_around(path)
        if not owners:
            return False
        inner = Survey(value, self._budget.limits, budget=self._budget).tensor_likes
        return not owners.isdisjoint(map(id, inner))

    def _reduce(self, value: Any, *, is_key: bool) -> Any:
        if isinstance(value, BaseTensor):
            return self._plain_tensor(value)
        if type(value) is frozenset:
            return tuple(value) if is_key else set(value)
        if id(value) in self._embedded:
            return bytes_in(value)
        if type(value) is Opaque:
            return self._data_of(value, is_key=is_key)
        if isinstance(value, np.ndarray) and value.dtype.kind in _TEXT_KINDS:
            return self._strings(value)
        return DROP

    def _strings(self, array: Array) -> Any:
        """Such as the labels of classes. An empty array can have any number of empty rows."""
        if id(array) not in self._entered:
            self._budget.repeat(ITEM_COST * array.size * array.ndim, "listing strings")
            self._entered[id(array)] = array.tolist() if array.size else []
        return self._entered[id(array)]

    def _data_of(self, value: Opaque, *, is_key: bool) -> Any:
        leaf = unwrapped(value)
        simple = simple_value(leaf)
        if type(simple) is not Opaque:
            return simple
        if is_key:
            return DROP
        if id(value) in self._entered:
            return self._entered[id(value)]
        plain = self._container_for(value)
        once = id(value) in self._once and not is_module(value)
        self._entered[id(value)] = DROP if once else plain
        return plain

    def _container_for(self, value: Opaque) -> Any:
        if is_module(value):
            return self._tensors_of(value)
        contents = plain_contents(value)
        if contents is not value and not self._holds_more(value, contents):
            return dict(contents) if isinstance(contents, Mapping) else contents
        return dict(members(value)) if id(value) in self._with_tensors else DROP

    def _tensors_of(self, module: Opaque) -> OrderedDict[str, Any]:
        """Those among a tensor's attributes stay there, and so keep their names."""
        survey = Survey(module, self._budget.limits, budget=self._budget)
        names = Names()
        for path, value in walk(survey, self._budget, show="tensors"):
            if is_tensor_like(value) and not _tensors_around(path):
                names.unique(name_of(path), value)
        return OrderedDict(names.values)

    def _holds_more(self, value: Opaque, contents: Any) -> bool:
        """Whether the object has tensors besides those among its contents."""
        inside = contents.values() if isinstance(contents, Mapping) else contents
        seen = {id(contents), *map(id, inside)}
        others = (member for _, member in members(value) if id(member) not in seen)
        return any(is_tensor_like(member) or id(member) in self._with_tensors for member in others)

    def _plain_tensor(self, tensor: BaseTensor) -> Any:
        if isinstance(tensor, WrapperTensor):
            return tensor._contents()
        state = {} if tensor._custom_state is None else {"state": tensor._custom_state}
        if id(tensor) not in self._entered:
            twin = tensor._copy()
            twin.subclass = None
            twin._attrs = {**tensor.attrs, **state}
            self._entered[id(tensor)] = twin
        return self._entered[id(tensor)]


def _with_cycles(survey: Survey) -> set[int]:
    """The ids of the containers that are on a cycle, or that lead to one."""
    found: set[int] = set()
    for place, node in enumerate(survey.containers):  # Each is after all in it, but for cycles.
        members = map(id, child_values(node)[0])
        if any(member in found or survey.rank.get(member, -1) >= place for member in members):
            found.add(id(node))
    return found


def _tensors_around(path: Path) -> set[int]:
    """The ids of the tensors through whose attributes a path leads."""
    outer = (step.parent.value for step in path.steps() if step.parent)
    return {id(node) for node in outer if isinstance(node, BaseTensor)}


def _is_writable(value: Any, allowed: Collection[str]) -> bool:
    if isinstance(value, np.ndarray):
        return is_numeric_array(value)
    if type(value) in _ALWAYS_WRITABLE or is_tensor_like(value):
        return True
    if type(value) is int and value.bit_length() < 64:
        return True
    try:
        Emitter(StorageKeys(allow_reserved=True), frozenset(allowed)).dump(value)
    except Error:
        return False
    return True
