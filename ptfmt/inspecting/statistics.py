"""Statistics of a tensor's values, and a look at its corners, in bounded memory."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..dtypes import Array
from ..files.transfer import Meter, Progress
from ..tensors.dense import Tensor
from ..tensors.rounding import widened
from ..tensors.streaming import chunks

WHOLE = 1000  # elements up to which all are shown, as in numpy
EDGE = 3  # elements shown at each end of a longer axis
_BINS = 16


@dataclass
class Bin:
    """Values from `low` to just under `high`. The last bin, and bins of integers, include it."""

    low: float
    high: float
    count: int


@dataclass
class Statistics:
    """All but the counts are of the finite values, and of magnitudes for a complex tensor."""

    count: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None  # of the population, as numpy has it
    histogram: list[Bin] = field(default_factory=list)


def statistics(tensor: Tensor, progress: Progress | None = None) -> Statistics:
    """Two passes: one for the range, and one for what depends on it."""
    tensor = tensor._with_view(tensor._view.permuted(tensor._view.storage_order()))
    meter, found = Meter(progress, 2 * tensor.nbytes), Statistics(tensor.size)
    low, high = math.inf, -math.inf
    for chunk in chunks(tensor):
        values, nan = _finite(chunk, tensor)
        found.nan += nan
        found.inf += len(chunk) - len(values) - nan
        found.zeros += int(np.count_nonzero(values == 0))
        if len(values):
            low, high = min(low, values.min().item()), max(high, values.max().item())
        meter.advance(chunk.nbytes)
    if low > high:
        return found
    moments, histogram = _Moments(low, high), _Histogram(low, high)
    for chunk in chunks(tensor):
        values, _ = _finite(chunk, tensor)
        if len(values):
            moments.add(values)
            histogram.add(values)
        meter.advance(chunk.nbytes)
    found.min, found.max, found.histogram = low, high, histogram.bins()
    found.mean, found.std = moments.result()
    return found


def _finite(chunk: Array, tensor: Tensor) -> tuple[Array, int]:
    """The finite values of a chunk as real numbers, and the count of its NaNs."""
    values = widened(chunk, tensor._dtype)
    if values.dtype.kind not in "fc":
        return (values.astype(np.uint8) if values.dtype.kind == "b" else values), 0
    with np.errstate(all="ignore"):
        reals = np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values
        finite = np.isfinite(reals)
        if finite.all():
            return reals, 0
        return reals[finite], int(np.count_nonzero(np.isnan(values)))


def _scaled(values: Any, exponent: int) -> Any:
    """Values brought exactly to within (-1, 1), where neither sums nor squares overflow."""
    with np.errstate(under="ignore"):
        return np.ldexp(values, -exponent, dtype=np.float64)


def _exponent(low: float, high: float) -> int:
    return math.frexp(max(abs(low), abs(high)))[1]


class _Moments:
    """The mean and spread, merged chunk by chunk so that nothing cancels."""

    def __init__(self, low: float, high: float) -> None:
        self._exponent = _exponent(low, high)
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    def add(self, values: Array) -> None:
        scaled = _scaled(values, self._exponent)
        mean, count = float(scaled.mean()), len(scaled)
        scaled -= mean
        step, total = mean - self._mean, self._count + count
        self._squares += float(np.square(scaled, out=scaled).sum())
        self._squares += step * step * self._count * count / total
        self._count, self._mean = total, self._mean + step * count / total

    def result(self) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            both = np.ldexp([self._mean, math.sqrt(self._squares / self._count)], self._exponent)
        return float(both[0]), float(both[1])


class _Histogram:
    """Bins of one width. For integers that is a whole number."""

    def __init__(self, low: float, high: float) -> None:
        self._high, exponent = high, _exponent(low, high)
        if isinstance(low, int):
            width = int(high - low) // _BINS + 1
            self._edges: list[Any] = list(range(low, int(high) + 1, width))
        else:
            start, stop = _scaled([low, high], exponent)
            inner = _scaled(np.linspace(start, stop, _BINS + 1)[1:-1], -exponent)
            self._edges = sorted({low, *(edge for edge in inner.tolist() if low < edge < high)})
        self._from_edge = np.zeros(len(self._edges), np.int64)  # values at or past each

    def add(self, values: Array) -> None:
        if values.dtype.kind == "f":
            values = values.astype(np.float64, copy=False)
        edges = np.array(self._edges, values.dtype)
        self._from_edge += [np.count_nonzero(values >= edge) for edge in edges]

    def bins(self) -> list[Bin]:
        counts = (-np.diff(self._from_edge, append=0)).tolist()
        highs = [edge - 1 if isinstance(edge, int) else edge for edge in self._edges[1:]]
        return list(map(Bin, self._edges, [*highs, self._high], counts))


def corners(tensor: Tensor) -> Array | None:
    """A small array that numpy prints as it would the whole tensor, or None if there is none.

    A long axis keeps `EDGE` elements from each end, and one between them to be elided.
    """
    view, dtype = tensor._view, tensor._dtype
    long = [tensor.size > WHOLE and size > 2 * EDGE for size in view.shape]
    shape = [2 * EDGE + 1 if cut else size for size, cut in zip(view.shape, long, strict=True)]
    if math.prod(filter(None, shape)) > 3 * WHOLE or len(shape) > 32:
        return None
    ends = (slice(EDGE), slice(-EDGE, None))
    bits = np.zeros(shape, dtype._raw)
    for index in itertools.product(*(ends if cut else (slice(None),) for cut in long)):
        for chunk in chunks(tensor._with_view(view.part(index))):
            bits[index] = chunk.reshape(np.shape(bits[index]))
    return widened(bits.reshape(-1), dtype).reshape(shape) if dtype._has_numpy else bits
