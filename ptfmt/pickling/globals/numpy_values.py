"""Builders for numpy's arrays, scalars and dtypes, as numpy 1 and 2 pickle them.

What cannot be rebuilt safely, such as an array of objects, stays an Opaque.
"""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import Any, Literal

import numpy as np

from ...dtypes import Array
from ...errors import CorruptError, UnsupportedError
from ...opaque import Global, Opaque
from ...storage.view import checked_counts
from ...text import quote
from ..read.context import BadArguments, Context, Pending, expect
from .known import builds, named_by
from .numpy_dtypes import ML_DTYPES, dtype_from
from .objects import inert

Args = tuple[Any, ...]

_DTYPE = Global("numpy", "dtype")
# These subclasses add nothing to the pickle, so their values are a plain array's.
_ARRAY_CLASSES = [Global("numpy", name) for name in ("ndarray", "memmap", "matrix", "recarray")]
_ARRAY_STEPS = 16


@builds(_DTYPE)
def _build_dtype(context: Context, args: Args) -> Pending:
    code = expect(args, (str, Opaque), (bool, int), (bool, int), optional=2)[0]

    def finish(state: Any) -> np.dtype[Any] | Opaque:
        if type(state) is tuple and len(state) > 3 and type(state[3]) is tuple:
            context.charge_copy(state[3])
        dtype = dtype_from(code, state)
        if dtype is None:
            return inert(context, _DTYPE, args, state)
        dtype = dtype.newbyteorder("|")  # the same dtype as another object, as in the file
        context.origins.add(dtype, _DTYPE, args, state)
        return dtype

    return Pending(finish)


def _build_array(name: Global, context: Context, args: Args) -> Pending:
    kind = expect(args, Opaque, tuple, (bytes, str))[0]

    def finish(state: Any) -> Array | Opaque:
        whole = type(state) is tuple and len(state) in (4, 5)  # the version is optional
        if not whole or named_by(kind) not in _ARRAY_CLASSES or not _can_hold(state[-3]):
            return inert(context, name, args, state)
        shape, dtype, is_fortran, data = state[-4:]
        if type(is_fortran) not in (bool, int):
            raise CorruptError(f"a numpy array has {quote(is_fortran)} as its order")
        array = _array(context, data, dtype, shape, "F" if is_fortran else "C")
        context.origins.add(array, name, args, state[:-1])
        return array

    return Pending(finish)


def _build_from_buffer(name: Global, context: Context, args: Args) -> Array | Opaque:
    """Protocol 5. With the order "K", the axes are stored in the order that follows it."""
    data, dtype, shape, order, axes = expect(
        args, (bytearray, bytes), object, tuple, str, (tuple, type(None)), optional=1
    )
    if not _can_hold(dtype) or order not in (("C", "F") if axes is None else ("K",)):
        return inert(context, name, args)
    array = _array(context, data, dtype, shape, "F" if order == "F" else "C")
    if axes is not None:
        if sorted(checked_counts(axes, "order of axes")) != list(range(array.ndim)):
            raise BadArguments(f"is given {quote(axes)} as the order of {array.ndim} axes")
        array = array.transpose(axes)
    maker = Global(name.module.replace("numeric", "multiarray"), "_reconstruct")
    state = (1, array.shape, dtype, order == "F")
    context.origins.add(array, maker, (_ARRAY_CLASSES[0], (0,), b"b"), state)
    return array


def _build_scalar(name: Global, context: Context, args: Args) -> Any:
    dtype, data = expect(args, object, object)
    kind = dtype.kind if isinstance(dtype, np.dtype) else "O"
    if kind in "fiu" and type(data) is bytes and len(data) == dtype.itemsize:
        scalar = np.frombuffer(data, dtype)[0]  # a list of losses can be long
    elif kind in "SU" and not dtype.itemsize:
        scalar, data = dtype.type(), b""
    elif _can_hold(dtype):
        scalar = _array(context, data, dtype, (), "C")[()]
    else:
        return inert(context, name, args)
    context.origins.add(scalar, name, (dtype, _as_bytes(data)))
    return scalar


def _can_hold(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.itemsize > 0 and dtype.subdtype is None


def _as_bytes(data: Any) -> bytes | bytearray:
    if type(data) is str:  # Python 2 wrote bytes that happen to be UTF-8
        return data.encode("utf-8", "surrogatepass")
    if type(data) is not bytes and type(data) is not bytearray:
        raise CorruptError(f"a numpy value has {quote(data)} as its data")
    return data


def _array(
    context: Context, data: Any, dtype: np.dtype[Any], shape: Any, order: Literal["C", "F"]
) -> Array:
    """A writable array in the machine's byte order, as numpy would give."""
    shape, data = checked_counts(shape, "shape", context.limits), _as_bytes(data)
    if math.prod(shape) * dtype.itemsize != len(data):
        raise CorruptError(
            f"a numpy array of shape {quote(shape)} and {dtype.itemsize:,}-byte elements comes "
            f"with {len(data):,} bytes"
        )
    context.budget.repeat(len(data), "copying arrays")
    context.budget.work(_ARRAY_STEPS * (1 + len(dtype.names or ())), "rebuilding arrays")
    try:
        array: Array = np.ndarray(shape, dtype, bytearray(data), order=order)
        parts = [array[name] for name in dtype.names] if dtype.names else [array]
    except ValueError as error:
        raise UnsupportedError(f"numpy cannot hold this array: {error}") from None
    for part in parts:
        if part.dtype.kind == "U" and part.size:
            points = np.frombuffer(part.tobytes(), part.dtype.str[0] + "u4")
            if points.max() > sys.maxunicode:
                raise CorruptError("a numpy string holds numbers that are not characters")
    if dtype.names is None and not dtype.isnative:
        return array.byteswap(inplace=True).view(dtype.newbyteorder("="))
    return array


for _core in ("numpy.core", "numpy._core"):
    for _name, _builder in {
        Global(f"{_core}.multiarray", "_reconstruct"): _build_array,
        Global(f"{_core}.multiarray", "scalar"): _build_scalar,
        Global(f"{_core}.numeric", "_frombuffer"): _build_from_buffer,
    }.items():
        builds(_name)(partial(_builder, _name))


def _build_class(name: Global, context: Context, args: Args) -> Opaque:
    """As an argument of the builders above, such a class is not foreign. Called, it is."""
    return inert(context, name, args)


for _name in (*_ARRAY_CLASSES, *ML_DTYPES):
    builds(_name)(partial(_build_class, _name))
