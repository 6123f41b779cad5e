"""The counts, range, mean and spread of values that come in blocks, in any order."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._io.threads import ranges
from .._lazy.casting import widened

_STEP = 1 << 16  # values measured at a time, so that their float64 copies stay in the cache
_MIN_PER_PATTERN = 2  # values for each possible bit pattern, from which counting patterns pays
_FLOAT4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_ZERO, _ONE = Fraction(0), Fraction(1)
_FLOAT4_PAIRS = "float4_e2m1fn_x2"


@dataclass(slots=True)
class Moments:
    """All but the counts are of the finite values.

    The two sums are fractions, so adding blocks neither rounds nor overflows, and the result does
    not depend on which thread ended first.
    """

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: Fraction = _ZERO
    squares: Fraction = _ZERO

    @property
    def count(self) -> int:
        return self.finite + self.nan + self.inf

    def add(self, other: Moments, times: int = 1) -> None:
        if self.finite or times > 1:
            self.total += times * other.total
            self.squares += times * other.squares
        else:  # Most tensors are one block, and arithmetic on fractions is slow.
            self.total, self.squares = other.total, other.squares
        self.finite += times * other.finite
        self.nan += times * other.nan
        self.inf += times * other.inf
        self.zeros += times * other.zeros
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    def mean(self) -> float:
        mean = self.total.numerator / (self.total.denominator * self.finite)
        return float(min(max(mean, self.low), self.high))

    def std(self) -> float:
        """Of the population, as numpy has it."""
        if self.low == self.high:
            return 0.0
        (a, b), (c, d) = self.total.as_integer_ratio(), self.squares.as_integer_ratio()
        above, below = self.finite * c * b * b - a * a * d, d * (b * self.finite) ** 2
        # The variance, above / below, may be out of a float's range though its root is not.
        exponent = exponent_of(self.low, self.high)
        variance = (above << max(-2 * exponent, 0)) / (below << max(2 * exponent, 0))
        return math.ldexp(min(math.sqrt(max(variance, 0)), math.nextafter(1, 0)), exponent)


def has_values(dtype: DType) -> bool:
    """False for the dtypes that are only bits."""
    return dtype._has_numpy or dtype.name == _FLOAT4_PAIRS


def measure(bits: Array, dtype: DType) -> Moments:
    """The moments of a vector of elements, which is given as their bits."""
    patterns = 1 << 8 * dtype.itemsize
    if len(bits) >= _MIN_PER_PATTERN * patterns:
        # A narrow dtype has few values, so each is counted, and then measured only once.
        counts = np.zeros(patterns, np.int64)
        for start, stop in ranges(0, len(bits), 4 * _STEP):
            counts += np.bincount(bits[start:stop], minlength=patterns)
        present = np.flatnonzero(counts)
        values = reals(present.astype(bits.dtype), dtype)
        return _measure(values, np.repeat(counts[present], len(values) // len(present)))
    found = _measure(reals(bits[:_STEP], dtype))
    for start, stop in ranges(_STEP, len(bits), _STEP):
        found.add(_measure(reals(bits[start:stop], dtype)))
    return found


def reals(bits: Array, dtype: DType) -> Array:
    """Elements as real numbers: a complex one as its magnitude, and a pair of float4 as two."""
    if dtype.name == _FLOAT4_PAIRS:
        return _FLOAT4[np.stack([bits & 0x0F, bits >> 4], axis=-1).reshape(-1)]
    if dtype.kind == "bool":
        return np.minimum(bits, 1)
    values = widened(bits, dtype)
    if dtype.kind != "complex":
        return values
    with np.errstate(all="ignore"):
        sizes: Array = np.abs(values.astype(np.complex128))
    if not np.isfinite(sizes).all():
        # Two finite parts may have a magnitude past the largest float, but that is no infinity.
        sizes[np.isinf(sizes) & np.isfinite(values)] = sys.float_info.max
        sizes[np.isnan(values)] = np.nan
    return sizes


def finite(values: Array) -> Array:
    is_finite = np.isfinite(values)
    return values if is_finite.all() else values[is_finite]


def _measure(values: Array, weights: Array | None = None) -> Moments:
    """`weights` says how many times each value occurs, if not once."""

    def count(mask: Array) -> int:
        return int(np.count_nonzero(mask) if weights is None else weights[mask].sum())

    found = Moments()
    with np.errstate(all="ignore"):
        if not len(values):
            return found
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            is_finite = np.isfinite(values)
            found = _measure(values[is_finite], None if weights is None else weights[is_finite])
            found.nan, found.inf = count(np.isnan(values)), count(np.isinf(values))
            return found
        found.finite = len(values) if weights is None else int(weights.sum())
        found.low, found.high = low, high
        if low <= 0 <= high:
            found.zeros = count(values == 0)
        _add_sums(found, values, weights)
    return found


def _add_sums(found: Moments, values: Array, weights: Array | None) -> None:
    """Each value is `origin + unit * x`, and the sums are taken of x, where little is lost."""

    def sums(x: Array) -> tuple[float, float]:
        weighted = x if weights is None else x * weights
        return float(weighted.sum()), float((weighted * x).sum())

    origin, unit, count = _ZERO, _ONE, found.finite
    if values.dtype == np.float64:
        exponent = exponent_of(found.low, found.high)
        x, unit = scaled(values, exponent), Fraction(2) ** exponent
    elif values.itemsize == 8 and not found.low <= 0 <= found.high:
        # A float cannot hold every 64-bit integer, but it does hold the gaps between close ones.
        x, origin = (values - values.dtype.type(found.low)).astype(np.float64), Fraction(found.low)
    else:
        x = values.astype(np.float64)
    first, second = sums(x)
    if 2 * first * first > count * second:  # The mean is so large that the spread would cancel.
        x -= first / count
        origin += unit * Fraction(first / count)
        first, second = sums(x)
    found.total, found.squares = Fraction(first), Fraction(second)
    if unit != 1:
        found.total *= unit
        found.squares *= unit * unit
    if origin:
        found.squares += origin * (2 * found.total + count * origin)
        found.total += count * origin


def exponent_of(low: float, high: float) -> int:
    return math.frexp(max(abs(low), abs(high)))[1]


def scaled(values: Any, exponent: int) -> Any:
    """Values brought exactly to within (-1, 1), where neither sums nor squares overflow."""
    with np.errstate(under="ignore"):
        return np.ldexp(values, -exponent, dtype=np.float64)
