"""Builders for numpy's arrays, scalars and dtypes, as numpy 1 and 2 pickle them.

What cannot be rebuilt safely, such as an array of objects, stays an Opaque.
"""

from __future__ import annotations

import math
import re
import sys
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np

from ..._dtypes import DTYPES, Array
from ..._errors import CorruptError, UnsupportedError
from ..._limits import Steps
from ..._opaque import Global, Opaque
from ..._storage.view import checked_counts
from ..._text import quote
from .family import (
    Args,
    BadArguments,
    BuildContext,
    Declined,
    Family,
    Pending,
    expect,
    inert,
)
from .known import named_by

FAMILY = Family()


_DTYPE = Global("numpy", "dtype")
# These subclasses add nothing to the pickle, so their values are a plain array's.
_ARRAY_CLASSES = [Global("numpy", name) for name in ("ndarray", "memmap", "matrix", "recarray")]
_ML_DTYPES = {
    Global("ml_dtypes", name): dtype for name, dtype in DTYPES.items() if dtype._ml_dtypes
}

# Objects are left out, and so are the long doubles, whose bits differ between machines.
_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[mM]8|[SUV][0-9]{1,9}")
_TIME_UNITS = ("generic", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as")


@FAMILY.builds(_DTYPE)
def _build_dtype(context: BuildContext, args: Args) -> Pending:
    code = expect(args, (str, Opaque), (bool, int), (bool, int), optional=2)[0]

    def finish(state: Any) -> np.dtype[Any] | Opaque:
        if type(state) is tuple and len(state) > 3 and type(state[3]) is tuple:
            context.charge_copy(state[3])
        dtype = _dtype_from(code, state)
        if dtype is None:
            return inert(context, _DTYPE, args, state)
        dtype = dtype.newbyteorder("|")  # the same dtype as another object, as in the file
        context.origins.add(dtype, _DTYPE, args, state)
        return dtype

    return Pending(finish)


def _build_array(name: Global, context: BuildContext, args: Args) -> Pending:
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


def _build_from_buffer(name: Global, context: BuildContext, args: Args) -> Array | Opaque:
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


def _build_scalar(name: Global, context: BuildContext, args: Args) -> Any:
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
    context: BuildContext, data: Any, dtype: np.dtype[Any], shape: Any, order: Literal["C", "F"]
) -> Array:
    """A writable array in the machine's byte order, as numpy would give."""
    shape, data = checked_counts(shape, "shape", context.limits), _as_bytes(data)
    if math.prod(shape) * dtype.itemsize != len(data):
        raise CorruptError(
            f"a numpy array of shape {quote(shape)} and {dtype.itemsize:,}-byte elements comes "
            f"with {len(data):,} bytes"
        )
    context.budget.repeat(len(data), "copying arrays")
    context.budget.work(Steps.ARRAY_FIELD * (1 + len(dtype.names or ())), "rebuilding arrays")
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
        FAMILY.builders[_name] = partial(_builder, _name)


@FAMILY.builds(*_ARRAY_CLASSES, *_ML_DTYPES)
def _build_class(context: BuildContext, args: Args) -> NoReturn:
    """As an argument of the builders above, such a class is not foreign. Called, it is."""
    raise Declined


# A dtype is worked out from checked parts, so that numpy never sees the file's state.


def _dtype_from(code: Any, state: Any) -> np.dtype[Any] | None:
    """The dtype that `numpy.dtype(code)` with this state is, or None if it is not a safe one."""
    if type(state) is not tuple or len(state) not in (8, 9):
        return None
    _, order, subarray, names, fields, *_ = state
    if type(order) is not str or order not in ("<", ">", "|", "="):
        return None
    name = named_by(code)
    if name in _ML_DTYPES:
        return None if order == ">" else _ML_DTYPES[name].numpy
    if type(code) is not str or not _CODE.fullmatch(code):
        return None
    try:
        if code[0] == "V" and subarray is not None:
            return _subarray(subarray)
        if code[0] == "V" and names is not None:
            return _record(names, fields, int(code[1:]))
        unit = _time_unit(state[-1]) if code[0] in "mM" else ""
        return None if unit is None else np.dtype(order + code + unit)
    except (TypeError, ValueError, OverflowError):  # numpy's own checks of sizes and names
        return None


def _time_unit(metadata: Any) -> str | None:
    match metadata:
        case (_, (bytes() | str() as unit, int(count), *_)) if 0 < count < 1 << 31:
            text = unit[:8].decode("latin-1") if isinstance(unit, bytes) else unit
            if text in _TIME_UNITS:
                return "" if text == "generic" else f"[{count}{text}]"
    return None


def _subarray(subarray: Any) -> np.dtype[Any] | None:
    match subarray:
        case (np.dtype() as base, tuple(shape)) if _is_simple(base) and len(shape) <= 32:
            return np.dtype((base, shape)) if all(type(size) is int for size in shape) else None
    return None


def _record(names: Any, fields: Any, itemsize: int) -> np.dtype[Any] | None:
    """Records are flat, and their fields apart: otherwise a few bytes could unfold without end."""
    if type(names) is not tuple or type(fields) is not dict:
        return None
    formats, offsets, end = [], [], 0
    for name in names:
        match fields.get(name) if type(name) is str else None:
            case (np.dtype() as part, int(offset)) if _is_simple(part.base) and offset >= end:
                formats.append(part)
                offsets.append(offset)
                end = offset + part.itemsize
            case _:
                return None
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})


def _is_simple(dtype: np.dtype[Any]) -> bool:
    return dtype.names is None and dtype.subdtype is None and dtype.itemsize > 0
