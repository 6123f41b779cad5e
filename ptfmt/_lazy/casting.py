"""Changing any dtype to any other, with the results that torch 2.13 gives on x86.

Floats round to the nearest value, ties to even, with torch's habits on top: float64 goes through
float32, so it is rounded twice, and float8_e4m3fn saturates where ml_dtypes gives NaN. A NaN stays
a NaN. Its payload may differ, as it does between torch's own kernels.
"""

from __future__ import annotations

import math

import numpy as np

from .._dtypes import DTYPES, Array, DType

_COMPONENTS = {
    "complex128": "float64",
    "complex64": "float32",
    "complex32": "float16",
    "bcomplex32": "bfloat16",
}
_LARGEST_E4M3 = 448.0
CHUNK = 1 << 18  # elements: few enough for the cache, and so many that threads seldom meet
_VECTORIZED = ("float64", "float32", "bfloat16", "complex128", "complex64")


def cast(values: Array, source: DType, target: DType) -> Array:
    """The bits in `target` of a vector of values, which were `widened` from `source`."""
    with np.errstate(all="ignore"):
        if target.kind == "bool":
            result = values != 0
        elif target.kind == "complex":
            component = DTYPES[_COMPONENTS[target.name]]
            result = np.zeros((len(values), 2), component._raw)
            result[:, 0] = narrowed(values.real, component).view(component._raw)
            if source.kind == "complex":
                result[:, 1] = narrowed(values.imag, component).view(component._raw)
        elif target.kind == "float":
            result = narrowed(values.real, target)
        elif target.name == "uint32" and source.name in _VECTORIZED:
            result = _truncated_in_halves(values.real)
        elif source.kind in ("float", "complex"):
            result = _truncated(values.real, target)
        else:
            result = values.astype(target.numpy)
    raw: Array = np.ascontiguousarray(result).view(target._raw).reshape(-1)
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


def widened(bits: Array, dtype: DType) -> Array:
    """The same values, exactly, in a dtype that numpy itself can compute with."""
    if dtype.name == "bfloat16":  # spares the import of ml_dtypes
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype.kind == "complex" and dtype.itemsize == 4:
        half = DTYPES["bfloat16" if dtype.name == "bcomplex32" else "float16"]
        return widened(bits.view(np.uint16), half).view(np.complex64)
    values = bits.view(dtype.numpy)
    if dtype.kind == "float" and dtype.itemsize < 4:
        with np.errstate(invalid="ignore"):
            return values.astype(np.float32)
    return values


def narrowed(values: Array, dtype: DType) -> Array:
    if dtype.name == "float64":
        return values.astype(np.float64)
    values = values.astype(np.float32, copy=False)
    if dtype.name == "bfloat16":  # importing ml_dtypes takes as long as rounding a gigabyte
        return _upper_halves(values)
    if dtype.name == "float8_e8m0fnu":
        return _exponents(values.view(np.uint32))
    if dtype.name == "float8_e4m3fn":
        values = np.clip(values, -_LARGEST_E4M3, _LARGEST_E4M3)
    return values.astype(dtype.numpy, copy=False)


def _upper_halves(values: Array) -> Array:
    halves = np.empty(len(values), np.uint16)
    scratch = np.empty(min(len(values), CHUNK) + 1, np.uint32)
    for start in range(0, len(values), CHUNK):
        block, out = values[start : start + CHUNK], halves[start : start + CHUNK]
        bits = block.view(np.uint32)
        rounded = np.right_shift(bits, 16, out=scratch[: len(bits)])
        rounded &= 1  # so that a tie carries only from an odd half
        rounded += 0x7FFF
        rounded += bits
        # Seen from two bytes further on, each upper half is a lower one, which a cast keeps.
        out[...] = np.ndarray(len(out), np.uint32, scratch, 2)
        if math.isnan(block.max()):
            out[np.isnan(block)] = 0x7FC0
    return halves


def _exponents(bits: Array) -> Array:
    """The nearest power of two, ties upward. torch drops the sign, and takes zero to the least."""
    size = bits & np.uint32(0x7FFFFFFF)
    half = np.uint32(0x3FFFFF) + (size >= 0x800000)  # below the least normal, a tie goes down
    rounded: Array = np.minimum((size + half) >> 23, 0xFF)
    return rounded.astype(np.uint8)
