"""What `device` asks of a conversion, which must leave its source as it is."""

from __future__ import annotations

from typing import Any

from .._limits import Budget
from .._storage.storage import Storage
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor, tensor
from .._tensors.tensor_like import is_tensor_like
from .._tree.rebuild import transform
from .._tree.survey import Survey
from .._tree.walk import Path


def with_own_tags(survey: Survey, budget: Budget) -> Survey:
    """A copy of a structure whose tensors can be retagged. Their bytes and ties stay the same."""
    twins: dict[int, Any] = {}

    def twin_of(path: Path, value: Any) -> Any:
        if is_tensor_like(value) and id(value) not in twins:
            twins[id(value)] = _twin(value)
        return twins.get(id(value), value)

    return Survey(transform(survey.root, twin_of, budget, enter_objects=True), budget.limits)


def _twin(value: Any) -> Any:
    if isinstance(value, Storage):
        return value._retyped(value.dtype, value.device)
    if isinstance(value, Tensor):
        twin = value._copy()
        twin.storage = _twin(value.storage)
        return twin
    if isinstance(value, BaseTensor):
        return value._with_parts(lambda part: _twin(part) if type(part) is Tensor else tensor(part))
    return value
