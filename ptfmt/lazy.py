"""Tensors that are made from others, and computed only as they are read.

Each function returns an ordinary `Tensor` and reads nothing. Slicing the result computes only that
part, and saving it takes memory that does not grow with its size.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from ._dtypes import Array, DType
from ._errors import CorruptError, NoDataError, UnsupportedError, located
from ._lazy.callbacks import block_dtype
from ._lazy.derived import joined
from ._lazy.rules import Apply, Cast, Copy, Generate, Operand, Rule, Slice
from ._lazy.store import LazyStore
from ._limits import Budget
from ._storage.arrays import array_of
from ._storage.storage import Storage
from ._storage.view import Shape, View, as_shape, contiguous_view, select
from ._tensors.base import BaseTensor
from ._tensors.dense import Tensor, dense_dtype, tensor
from ._text import quote

__all__ = [
    "astype",
    "concatenate",
    "elementwise",
    "from_array",
    "from_function",
    "index",
    "reshape",
    "transpose",
]

_NUMBERS = (bool, int, float, complex, np.generic)


def index(t: Tensor | Array, key: Any) -> Tensor:
    """`t[key]`, for a key of integers, slices, `...` and None, such as `np.s_[:100, ::2]`."""
    t = _dense(t)
    operand = _uncopied(t)
    try:
        view = select(operand.view, key)
    except (TypeError, ValueError) as error:  # a slice of floats, or a step of 0
        raise _refusal(t, f"{quote(key)} is not an index: {error}") from None
    if view is None:
        raise _refusal(
            t, "an index takes integers, slices, ... and None; to pick rows, concatenate slices"
        )
    return _copy(t, operand._replace(view=view))


def transpose(t: Tensor | Array, axes: Sequence[int] | None = None) -> Tensor:
    """`t` with its axes in the order `axes`, or reversed, as `np.transpose` has it."""
    t = _dense(t)
    order = list(reversed(range(t.ndim)))
    if axes is not None:
        order = [_axis(t, axis) for axis in as_shape(axes, "axes")]
        if sorted(order) != list(range(t.ndim)):
            raise _refusal(t, f"the axes {quote(axes)} do not name each of its {t.ndim} axes once")
    operand = _uncopied(t)
    return _copy(t, operand._replace(view=operand.view.permuted(order)))


def reshape(t: Tensor | Array, shape: int | Sequence[int]) -> Tensor:
    """The elements of `t`, in C order, in another shape. One size may be -1."""
    t = _dense(t)
    asked = sizes = as_shape(shape)
    known = math.prod(size for size in asked if size != -1)
    if asked.count(-1) == 1 and known > 0:
        sizes = tuple(t.size // known if size == -1 else size for size in asked)
    if math.prod(sizes) != t.size or min(sizes, default=0) < 0:
        raise _refusal(t, f"its shape {quote(t.shape)} cannot be reshaped to {quote(asked)}")
    operand = _uncopied(t)
    if not operand.view.is_contiguous:
        operand = _operand(_copy(t, operand))
    view = _whole(t._dtype, sizes)._replace(offset=operand.view.offset)
    return _copy(t, operand._replace(view=view))


def astype(t: Tensor | Array, dtype: object) -> Tensor:
    """`t` in another dtype, with the values that torch's `t.to(dtype)` gives.

    For a float that an integer dtype cannot hold, torch has no set result, and this may differ.
    """
    t, target = _dense(t), dense_dtype(dtype)
    if target is t._dtype:
        return _copy(t, _uncopied(t))
    for side in (t._dtype, target):
        if not side._has_numpy:
            raise _refusal(t, f"{side.name} is only bits, so it cannot be cast to or from")
    return _make(Cast(t._dtype), target, t.shape, [t], [_uncopied(t)])


def concatenate(tensors: Iterable[Tensor | Array], axis: int = 0) -> Tensor:
    """The tensors joined along `axis`. They must agree in dtype and in every other size."""
    if isinstance(tensors, (BaseTensor, np.ndarray, Mapping)) or not np.iterable(tensors):
        raise UnsupportedError(f"expected a list of tensors, not {quote(tensors)}")
    parts = [_dense(t) for t in tensors]
    if not parts:
        raise UnsupportedError("there are no tensors to concatenate")
    first = parts[0]
    axis = _axis(first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part._dtype is not first._dtype:
            raise _refusal(
                part,
                f"{part.torch_dtype} cannot be joined to {first.torch_dtype}; nothing is cast, so "
                "use lazy.astype first",
            )
        if (part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (first.ndim, before, after):
            shapes = f"{quote(part.shape)} cannot be joined to {quote(first.shape)}"
            raise _refusal(part, f"the shape {shapes} along axis {axis}")
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    operands = list(map(_uncopied, parts))
    return _result(partial(joined, operands, axis), first._dtype, shape, parts, operands)


def elementwise(fn: Callable[..., Any], *operands: Any, dtype: object = None) -> Tensor:
    """`fn` of the operands, which broadcast as in numpy, computed a block at a time.

    `fn` gets an array of the block's shape for each tensor, and each number as it is. Without a
    `dtype`, it is called once on empty arrays to find one. It may be called on several threads,
    and more than once for a block. It runs when the result is read, so pass a loop's variables
    as operands, and do not close over them.
    """
    _check_callable(fn)
    given = [item if isinstance(item, _NUMBERS) else _dense(item) for item in operands]
    parts = [item for item in given if isinstance(item, Tensor)]
    if not parts:
        raise UnsupportedError("elementwise needs at least one tensor or array among its operands")
    shape: Shape = ()
    for part in parts:
        # numpy's own function refuses a shape that it could not address.
        pairs = list(zip_longest(shape[::-1], part.shape[::-1], fillvalue=1))[::-1]
        if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            shapes = f"{quote(part.shape)} and {quote(shape)}"
            raise _refusal(part, f"the shapes {shapes} do not broadcast")
        shape = tuple(new if old == 1 else old for old, new in pairs)
    arguments = [item._dtype if isinstance(item, Tensor) else item for item in given]
    result = _result_dtype(fn, arguments, shape) if dtype is None else dense_dtype(dtype)
    expanded = [_broadcast(_uncopied(part), shape) for part in parts]
    return _make(Apply(fn, arguments), result, shape, parts, expanded)


def from_function(
    fn: Callable[[tuple[slice, ...]], Any], shape: int | Sequence[int], dtype: object
) -> Tensor:
    """A tensor of which `fn` makes any block, given a slice for each axis.

    A slice's start, stop and step are integers, and its step is positive. `fn` may be called on
    several threads, and more than once for an element. No two results are tied.
    """
    _check_callable(fn)
    return _make(Generate(fn), dense_dtype(dtype), as_shape(shape), [], [])


def from_array(x: Any) -> Tensor:
    """A tensor of anything that has a shape, a dtype and slicing, such as a Dask or zarr array."""
    if isinstance(x, (BaseTensor, np.ndarray, np.generic)):
        t = _dense(x)
        return _copy(t, _uncopied(t))
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _from_torch(x)
    if not all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__")):
        raise UnsupportedError(
            f"expected something with a shape, dtype and slicing, not {quote(x)}"
        )
    return _make(Slice(x), dense_dtype(x.dtype), as_shape(x.shape), [], [])


def _from_torch(x: Any) -> Tensor:
    try:
        _block_of_torch(x, (slice(1),) * x.ndim)
        shape = as_shape(x.shape)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UnsupportedError(
            f"the values of this torch tensor cannot be sliced: {cause}",
            advice="give a dense one that has data",
        ) from None
    return _make(Slice(x, _block_of_torch), dense_dtype(x.dtype), shape, [], [])


def _block_of_torch(x: Any, slices: tuple[slice, ...]) -> Any:
    """torch gives numpy none of the dtypes that numpy lacks, so those go as integers."""
    dtype = dense_dtype(x.dtype)
    block = x.detach()[slices].resolve_conj().resolve_neg().cpu()
    if dtype.itemsize <= 4:
        block = block.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return array_of(block).view(block_dtype(dtype))


def _dense(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return tensor(value)  # type: ignore[arg-type]
    if isinstance(value, BaseTensor):
        raise _refusal(value, f"a {type(value).__name__} is not dense; {value._ADVICE}")
    advice = "wrap it with lazy.from_array" if hasattr(value, "shape") else None
    raise UnsupportedError(
        f"expected a dense tensor or an array, not {quote(value)}", advice=advice
    )


def _refusal(t: BaseTensor, cause: str) -> UnsupportedError:
    return UnsupportedError(cause, file=t._file, tensor=t._name)


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise UnsupportedError(f"the first argument must be a function, not {quote(fn)}")


def _axis(t: Tensor, axis: Any) -> int:
    if type(axis) is bool or not hasattr(axis, "__index__"):
        raise _refusal(t, f"an axis must be an integer, not {quote(axis)}")
    number = operator.index(axis)
    if not -t.ndim <= number < t.ndim:
        raise _refusal(t, f"its shape {quote(t.shape)} has no axis {number}")
    return number % t.ndim


def _whole(dtype: DType, shape: Shape) -> View:
    try:
        return contiguous_view(dtype, shape)
    except CorruptError as error:  # The fault is the caller's, not a file's.
        raise UnsupportedError(error.cause) from None


def _operand(t: Tensor) -> Operand:
    return Operand(t.storage, t._view, t._conj, t._neg)


def _uncopied(t: Tensor) -> Operand:
    """The operand with the values of `t`, passing over a lazy tensor that only rearranges."""
    store, own = LazyStore.behind(t.storage), _operand(t)
    if store and isinstance(store.rule, Copy) and own == Operand(t.storage, store.whole):
        return store.operands[0]
    return own


def _broadcast(operand: Operand, shape: Shape) -> Operand:
    view = operand.view
    steps = [0 if size == 1 else step for size, step in zip(view.shape, view.stride, strict=True)]
    stride = (0,) * (len(shape) - len(steps)) + tuple(steps)
    return operand._replace(view=view._replace(shape=shape, stride=stride))


def _result_dtype(fn: Callable[..., Any], arguments: Sequence[Any], shape: Shape) -> DType:
    nothing = (0,) * (len(shape) or 1)
    blocks = [np.empty(nothing, block_dtype(a)) if isinstance(a, DType) else a for a in arguments]
    first = next(item for item in arguments if isinstance(item, DType))
    try:
        found = array_of(fn(*blocks)).dtype
    except Exception as error:
        if isinstance(fn, np.ufunc):
            raise UnsupportedError(f"{fn.__name__} cannot take these operands: {error}") from None
        # If more than the empty arrays was at fault, it is raised again under the tensor's name.
        return first
    if found == block_dtype(first) or found.kind == "O":
        return first
    return DType(found)


def _copy(t: Tensor, operand: Operand) -> Tensor:
    return _make(Copy(), t._dtype, operand.view.shape, [t], [operand])


def _make(
    rule: Rule, dtype: DType, shape: Shape, tensors: Sequence[Tensor], operands: Sequence[Operand]
) -> Tensor:
    return _result(
        partial(LazyStore, rule, dtype, shape, operands), dtype, shape, tensors, operands
    )


def _result(
    make_store: Callable[[], LazyStore],
    dtype: DType,
    shape: Shape,
    tensors: Sequence[Tensor],
    operands: Sequence[Operand],
) -> Tensor:
    """A computed tensor. `operands` has the values that it takes from each of `tensors`."""
    whole = _whole(dtype, shape)
    if not tensors:
        return Tensor(make_store().as_storage(dtype), whole)
    first = tensors[0]
    for t, operand in zip(tensors, operands, strict=True):
        with located(file=t._file, tensor=t._name):
            _check_operand(t, operand, first)
    if first.device == "meta" or all(t.storage._is_empty for t in tensors):
        storage = Storage._without_data(whole.nbytes, dtype, first.storage.device)
    else:
        storage = make_store().as_storage(dtype, first.storage)
    made = Tensor(storage, whole)
    made._host_copy_of = first._host_copy_of
    made.is_parameter = first.is_parameter
    if dtype is first._dtype or dtype.kind in ("float", "complex"):
        made.requires_grad = first.requires_grad
    return made


def _check_operand(t: Tensor, operand: Operand, first: Tensor) -> None:
    if (t.device == "meta") != (first.device == "meta"):
        raise NoDataError("a meta tensor has no data, so it cannot be combined with one that has")
    storage = operand.storage
    shown = min(t.nbytes, operand.view.nbytes)
    if shown > storage.nbytes:
        # A file can show four bytes as terabytes, and the result has to spell them all out.
        Budget(storage._limits, storage.nbytes).expand(shown, "the result")
