"""Builders for tensors as torch pickled them before 0.4, mostly as an object and its state."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._dtypes import DType
from ..._errors import CorruptError
from ..._opaque import Global
from ..._storage.storage import Storage
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor, tensor
from ..._text import quote
from . import known
from .family import (
    Args,
    BadArguments,
    BuildContext,
    Family,
    Pending,
    expect,
)
from .tensors import FLAG, build_dense, build_from_type, build_parameter, charged_copy

FAMILY = Family()


def old_tensor(context: BuildContext, dtype: DType | None, state: Args) -> Tensor:
    """From (storage, offset, shape, stride). There were no 0-d tensors: no shape meant empty."""
    storage, offset, shape, stride = state
    if storage is None and dtype is not None:
        return tensor(np.empty(0, dtype.numpy))
    if type(storage) is not Storage:
        raise CorruptError(f"a tensor has {quote(storage)} in place of its storage")
    if dtype is not None and storage.dtype is not dtype:
        raise CorruptError(f"a {dtype.name} tensor is on a storage of another dtype")
    if not storage.nbytes and isinstance(shape, (tuple, list)) and not shape:
        offset, shape, stride = 0, (0,), (1,)
    return build_dense(context, storage, None, (offset, shape, stride))


@FAMILY.builds(known.TENSOR_V1)
def _build_v1(context: BuildContext, args: Args) -> Tensor:
    return old_tensor(context, None, expect(args, Storage, int, object, object))


def _from_state(
    context: BuildContext, dtype: DType | None, data: Any, is_parameter: bool, state: Any
) -> BaseTensor:
    """torch tells the three kinds of state by their length, and so does this."""
    requires_grad: Any = is_parameter
    match state:
        case (_, _, _, _):
            data = old_tensor(context, dtype, state)
        case (data, _, _, requires_grad, _):
            pass  # the second item is the gradient, which torch does not load either
        case (requires_grad, _, _):
            pass
        case _:
            data = None
    if not isinstance(data, BaseTensor) or type(requires_grad) not in FLAG:
        raise CorruptError(f"a tensor has {quote(state)} as its state")
    built = charged_copy(context, data)
    built.requires_grad = False
    # Old releases let integers require gradients, which means nothing.
    requires_grad = requires_grad and built._dtype.kind == "float"
    return built._describe(requires_grad, is_parameter, None)


def _build_tensor(dtype: DType | None, context: BuildContext, args: Args) -> Pending:
    expect(args)
    return Pending(partial(_from_state, context, dtype, None, False))


FAMILY.builders[known.TENSOR] = partial(_build_tensor, None)
for _name, _dtype in known.TENSOR_CLASSES.items():
    if not _name.module.endswith("sparse"):
        FAMILY.builders[_name] = partial(_build_tensor, _dtype)


@FAMILY.builds(Global("torch.autograd.variable", "Variable"))
def _build_variable(context: BuildContext, args: Args) -> Pending:
    (data,) = expect(args, Tensor, optional=1)
    return Pending(partial(_from_state, context, None, data, False))


@FAMILY.builds(known.PARAMETER)
def _build_parameter(context: BuildContext, args: Args) -> Any:
    if len(args) > 1:  # torch 0.4 passes requires_grad, and gives no state
        return build_parameter(context, args)
    (data,) = expect(args, Tensor, optional=1)
    return Pending(partial(_from_state, context, None, data, True))


def _build_listed_storage(dtype: DType, context: BuildContext, args: Args) -> Storage:
    """Outside `torch.save`, a storage was pickled as a list of its numbers."""
    (numbers,) = expect(args, list)
    context.budget.repeat(16 * len(numbers), "copying arrays")
    kinds = {int, float} if dtype.kind == "float" else {int}
    if not kinds.issuperset(map(type, numbers)):
        raise BadArguments("needs a list of numbers")
    try:
        with np.errstate(over="raise"):
            array = np.array(numbers, np.float64 if dtype.kind == "float" else np.int64)
            values = array.astype(dtype.numpy)
    except (OverflowError, FloatingPointError):
        values = None
    if values is None or (dtype.kind != "float" and (values != array).any()):
        raise BadArguments(f"is given a number that {dtype.name} cannot hold")
    return Storage.from_array(values)


for _name, _element in known.STORAGE_CLASSES.items():
    if _element is not None and _element.kind in ("float", "integer") and not _element._ml_dtypes:
        FAMILY.builders[_name] = partial(_build_listed_storage, _element)

# The module of tensors was renamed in torch 1.9.
FAMILY.builders[Global("torch.tensor", "_rebuild_from_type")] = build_from_type
