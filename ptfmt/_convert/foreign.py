"""Making a structure one that `torch.load(weights_only=True)` takes, and losing no tensor."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._errors import Advice, Error, UnsupportedError
from .._limits import Budget
from .._opaque import Opaque, plain_contents, simple_value, unwrapped
from .._pickling.globals.known import SAFE
from .._pickling.write.emitter import Emitter
from .._pickling.write.keys import StorageKeys
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.tensor_like import TENSOR_LIKE, is_numeric_array, is_tensor_like
from .._tensors.ties import tie_of
from .._tensors.wrapper import WrapperTensor
from .._tree.children import KEY, child_values, is_container, members
from .._tree.modules import is_module
from .._tree.names import name_tensors
from .._tree.rebuild import DROP, rebuild
from .._tree.survey import Survey
from .losses import Losses

_ALWAYS_WRITABLE = (str, float, bool, type(None))


def is_foreign(tensor: BaseTensor, allowed: Collection[str] = ()) -> bool:
    """Whether a tensor is of a subclass that torch's safe loader refuses."""
    return tensor._class is not None and not _is_allowed(tensor._class, allowed)


def _is_allowed(value: Opaque, allowed: Collection[str]) -> bool:
    return value._global in SAFE or str(value._global) in allowed


def without_foreign(
    survey: Survey, allowed: Collection[str], budget: Budget, losses: Losses
) -> Survey:
    """The structure with each foreign object reduced to the data that it holds, or left out.

    If torch takes the structure as it is, the result is `survey` itself.
    """
    if is_all_accepted(survey, allowed):
        return survey
    rule = _Rule(survey, allowed, budget, losses)
    result = Survey(rebuild(survey.root, rule.decide, budget), budget.limits)
    after = _data_in(result, budget)
    for identity, name in _data_in(survey, budget).items():
        if identity not in after:
            raise UnsupportedError(
                "it cannot be parted from the foreign object that it is in",
                advice=Advice.naming(
                    "use {} with a .safetensors target, which gives every tensor a flat name",
                    ("ptfmt.convert", "'ptfmt convert'"),
                ),
                tensor=name,
            )
    return result


def is_all_accepted(survey: Survey, allowed: Collection[str]) -> bool:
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
        return False
    return is_container(value) or _is_writable(value)


def _data_in(survey: Survey, budget: Budget) -> dict[Any, str]:
    named = name_tensors(survey, budget)
    return {tie_of(t): name for name, t in named.items() if isinstance(t, Tensor) and t.size}


class _Rule:
    def __init__(
        self, survey: Survey, allowed: Collection[str], budget: Budget, losses: Losses
    ) -> None:
        self._with_tensors = survey.with_tensors
        self._allowed = allowed
        self._budget = budget
        self._losses = losses
        self._entered: dict[int, Any] = {}

    def decide(self, name: str, value: Any, owner: Any) -> Any:
        if _is_accepted(value, self._allowed):
            return value
        if isinstance(value, BaseTensor):
            self._losses.simplified.append(name)
            return self._plain_tensor(value)
        if type(value) is frozenset:
            self._losses.simplified.append(name)
            return tuple(value) if owner is KEY else set(value)
        if type(value) is Opaque:
            plain = self._data_of(value, is_key=owner is KEY)
            if plain is not DROP:
                self._losses.simplified.append(name)
                return plain if is_container(plain) else self.decide(name, plain, owner)
        self._losses.dropped.append(name)
        return DROP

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
        # Objects all point at each other, so as dicts they would give a tensor countless names.
        once = id(value) in self._with_tensors and not is_module(value)
        self._entered[id(value)] = DROP if once else plain
        return plain

    def _container_for(self, value: Opaque) -> Any:
        if is_module(value):
            survey = Survey(value, self._budget.limits)
            return OrderedDict(name_tensors(survey, self._budget, TENSOR_LIKE))
        contents = plain_contents(value)
        if contents is not value and not self._holds_more(value, contents):
            return dict(contents) if isinstance(contents, Mapping) else contents
        return dict(members(value)) if id(value) in self._with_tensors else DROP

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


def _is_writable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return is_numeric_array(value)
    if type(value) in _ALWAYS_WRITABLE or is_tensor_like(value):
        return True
    if type(value) is int and value.bit_length() < 64:
        return True
    try:
        Emitter(StorageKeys(allow_reserved=True)).dump(value)
    except Error:
        return False
    return True
