"""Changing one float dtype to another, with the results that torch 2.13 gives on x86.

That is rounding to the nearest value, ties to even, with torch's habits on top: float64 goes
through float32, so it is rounded twice, and float8_e4m3fn saturates where ml_dtypes gives NaN.
A NaN stays a NaN. Its payload may differ, as it does between torch's own kernels.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..dtypes import DTYPES, Array, DType
from ..errors import UnsupportedError
from ..text import quote, quote_all

_LARGEST = {
    "float64": 1.7976931348623157e308,
    "float32": 3.4028234663852886e38,
    "bfloat16": 3.3895313892515355e38,
    "float16": 65504.0,
    "float8_e4m3fn": 448.0,
    "float8_e4m3fnuz": 240.0,
    "float8_e5m2": 57344.0,
    "float8_e5m2fnuz": 57344.0,
    "float8_e8m0fnu": 2.0**127,
}


class Rounder:
    """Rounds floats to `dtype`, and counts, by tensor, the finite values beyond its range."""

    def __init__(self, dtype: DType) -> None:
        if dtype.name not in _LARGEST:
            raise UnsupportedError(
                f"only floats can be rounded, so not to {quote(dtype.name)}; choose from "
                f"{quote_all(_LARGEST)}"
            )
        self.dtype = dtype
        self.overflows: Counter[str] = Counter()

    def changes(self, dtype: DType) -> bool:
        return dtype.kind == "float" and dtype is not self.dtype

    def round(self, bits: Array, source: DType, name: str) -> Array:
        """The bits of `self.dtype` for bits of `source`."""
        values, largest = widened(bits, source), _LARGEST[self.dtype.name]
        with np.errstate(all="ignore"):
            # Written so that a NaN takes the careful path too.
            if not -largest <= float(values.min()) <= float(values.max()) <= largest:
                beyond = np.isfinite(values) & (np.abs(values.astype(np.float64)) > largest)
                self.overflows[name] += int(np.count_nonzero(beyond))
            return _narrowed(values, self.dtype).view(self.dtype._raw)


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


def _narrowed(values: Array, dtype: DType) -> Array:
    if dtype.name == "float64":
        return values.astype(np.float64)
    values = values.astype(np.float32, copy=False)
    if dtype.name == "bfloat16":  # importing ml_dtypes takes as long as rounding a gigabyte
        return _upper_halves(values)
    if dtype.name == "float8_e8m0fnu":
        return _exponents(values.view(np.uint32))
    if dtype.name == "float8_e4m3fn":
        values = np.clip(values, -_LARGEST[dtype.name], _LARGEST[dtype.name])
    return values.astype(dtype.numpy, copy=False)


def _upper_halves(values: Array) -> Array:
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1  # so that a tie carries only from an odd half
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    halves: Array = rounded.astype(np.uint16)
    halves[np.isnan(values)] = 0x7FC0
    return halves


def _exponents(bits: Array) -> Array:
    """The nearest power of two, ties upward. torch drops the sign, and takes zero to the least."""
    size = bits & np.uint32(0x7FFFFFFF)
    half = np.uint32(0x3FFFFF) + (size >= 0x800000)  # below the least normal, a tie goes down
    rounded: Array = np.minimum((size + half) >> 23, 0xFF)
    return rounded.astype(np.uint8)
