"""Changing any dtype to any other, with the results that torch 2.13 gives on x86."""

from __future__ import annotations

import numpy as np

from .._dtypes import DTYPES, Array, DType
from .._tensors.rounding import _narrowed, widened

_COMPONENTS = {
    "complex128": "float64",
    "complex64": "float32",
    "complex32": "float16",
    "bcomplex32": "bfloat16",
}
_VECTORIZED = ("float64", "float32", "bfloat16", "complex128", "complex64")


def cast(bits: Array, source: DType, target: DType) -> Array:
    """The bits of the same values in `target`, in a new array."""
    values = widened(bits.reshape(-1), source)
    with np.errstate(all="ignore"):
        if target.kind == "bool":
            result = values != 0
        elif target.kind == "complex":
            component = DTYPES[_COMPONENTS[target.name]]
            result = np.zeros((len(values), 2), component._raw)
            result[:, 0] = _narrowed(values.real, component).view(component._raw)
            if source.kind == "complex":
                result[:, 1] = _narrowed(values.imag, component).view(component._raw)
        elif target.kind == "float":
            result = _narrowed(values.real, target)
        elif target.name == "uint32" and source.name in _VECTORIZED:
            result = _truncated_in_halves(values.real)
        elif source.kind in ("float", "complex"):
            result = _truncated(values.real, target)
        else:
            result = values.astype(target.numpy)
    raw: Array = np.ascontiguousarray(result).view(target._raw).reshape(bits.shape)
    return raw


def _truncated_in_halves(values: Array) -> Array:
    """To uint32 as torch's vector code has it: the upper half of the range is taken apart.

    torch leaves a tensor's last few elements to scalar code, which differs for what does not fit.
    """
    half = 2.0**31
    is_upper = values >= half
    lower = _truncated(np.where(is_upper, values - half, values), DTYPES["int32"]).view(np.uint32)
    result: Array = np.where(is_upper, lower ^ np.uint32(half), lower)
    return result


def _truncated(values: Array, target: DType) -> Array:
    """Round toward zero. What does not fit has no set result in torch or numpy, but has here."""
    # The processor converts to 32 or 64 bits, gives its lowest integer for what does not fit
    # those, and the result is then cut down to the target's width.
    width = 64 if target.name in ("uint8", "uint32", "int64", "uint64") else 32
    limit = 2.0 ** (width - 1)
    fits = (values >= -limit) & (values < limit)
    result: Array = np.where(fits, values, -limit).astype(f"int{width}").astype(target.numpy)
    if target.name == "uint64":
        high = values >= limit
        result[high] = np.where(values[high] < 2 * limit, values[high], 0).astype(np.uint64)
    return result
