"""A pickled numpy dtype, worked out from checked parts. numpy never sees the file's state."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ...dtypes import DTYPES
from ...opaque import Global
from .known import named_by

ML_DTYPES = {Global("ml_dtypes", name): dtype for name, dtype in DTYPES.items() if dtype._ml_dtypes}

# Objects are left out, and so are the long doubles, whose bits differ between machines.
_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[mM]8|[SUV][0-9]{1,9}")
_TIME_UNITS = ("generic", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as")


def dtype_from(code: Any, state: Any) -> np.dtype[Any] | None:
    """The dtype that `numpy.dtype(code)` with this state is, or None if it is not a safe one."""
    if type(state) is not tuple or len(state) not in (8, 9):
        return None
    _, order, subarray, names, fields, *_ = state
    if type(order) is not str or order not in ("<", ">", "|", "="):
        return None
    name = named_by(code)
    if name in ML_DTYPES:
        return None if order == ">" else ML_DTYPES[name].numpy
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
