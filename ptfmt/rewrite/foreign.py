"""Making a structure one that `torch.load(weights_only=True)` takes, and losing no tensor."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import (
    Advice,
    Error,
    UnsupportedError,
    option,
)
from ..limits import Budget
from ..opaque import Opaque, plain_contents, simple_value, unwrapped
from ..pickling.globals.known import SAFE
from ..pickling.write.emitter import Emitter
from ..pickling.write.keys import StorageKeys
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..tensors.tensor_like import TENSOR_LIKE, is_numeric_array, is_tensor_like
from ..tensors.ties import tie_of
from ..tensors.wrapper import WrapperTensor
from ..tree.children import is_container, is_module, members
from ..tree.names import name_tensors
from ..tree.rebuild import DROP, KEY, Whole, rebuild
from ..tree.survey import Survey
from .losses import Losses

_ALWAYS_WRITABLE = (str, float, bool, type(None))


def is_foreign(tensor: BaseTensor, allowed: Collection[str] = ()) -> bool:
    """Whether a tensor is of a subclass that torch's safe loader refuses."""
    kind = tensor._class
    return kind is not None and kind._global not in SAFE and str(kind._global) not in allowed


def without_foreign(tree: Any, allowed: Collection[str], budget: Budget, losses: Losses) -> Any:
    """`tree` with each foreign object reduced to the data that it holds, or else left out."""
    survey = Survey(tree, budget.limits)
    result = rebuild(tree, _Rule(survey, allowed, budget, losses).decide, budget)
    after = _data_in(Survey(result, budget.limits), budget)
    for identity, name in _data_in(survey, budget).items():
        if identity not in after:
            raise UnsupportedError(
                "it cannot be parted from the foreign object that it is in",
                advice=Advice.naming(
                    "choose the tensors with {} to get them under flat names", option("include")
                ),
                tensor=name,
            )
    return result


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
        if type(value) is Opaque:
            if value._global in SAFE or str(value._global) in self._allowed:
                return Whole(value)
            plain = self._data_of(value, is_key=owner is KEY)
            if plain is not DROP:
                self._losses.simplified.append(name)
                return plain if is_container(plain) else self.decide(name, plain, owner)
        elif isinstance(value, BaseTensor):
            return self._plain_tensor(name, value) if is_foreign(value, self._allowed) else value
        elif type(value) is frozenset:
            self._losses.simplified.append(name)
            return tuple(value) if owner is KEY else set(value)
        elif is_container(value) or _is_writable(value):
            return value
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

    def _plain_tensor(self, name: str, tensor: BaseTensor) -> Any:
        self._losses.simplified.append(name)
        state = {} if tensor._custom_state is None else {"state": tensor._custom_state}
        if isinstance(tensor, WrapperTensor):
            return {**tensor.attrs, **state}
        if id(tensor) not in self._entered:
            twin = self._entered[id(tensor)] = tensor._copy()
            twin.subclass, twin._attrs = None, {**tensor.attrs, **state}
        return self._entered[id(tensor)]


def _is_writable(value: Any) -> bool:
    if type(value) in _ALWAYS_WRITABLE or is_tensor_like(value):
        return not isinstance(value, np.ndarray) or is_numeric_array(value)
    if type(value) is int and value.bit_length() < 64:
        return True
    try:
        Emitter(StorageKeys(allow_reserved=True)).dump(value)
    except Error:
        return False
    return True
