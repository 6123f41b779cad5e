"""Statistics of dense tensors' values, and a look at their corners, in bounded memory."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import Error
from .._io.threads import Meter, Progress
from .._lazy.casting import widened
from .._storage.transfer import PieceReceiver, transfer
from .._tensors.dense import Tensor
from .._tensors.streaming import chunks, values_of
from .._tensors.ties import tie_of
from .moments import Moments, exponent_of, finite, measure, reals, scaled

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

    @staticmethod
    def of(moments: Moments) -> Statistics:
        found = Statistics(moments.count, moments.nan, moments.inf, moments.zeros)
        if moments.finite:
            found.min, found.max = moments.low, moments.high
            found.mean, found.std = moments.mean(), moments.std()
        return found


def in_storage_order(tensor: Tensor) -> Tensor:
    """The same elements, in the order that reads fastest."""
    if tensor._view.is_contiguous:
        return tensor
    return tensor._with_view(tensor._view.permuted(tensor._view.storage_order()))


def distinct(tensor: Tensor) -> Tensor:
    """The elements to read: an expanded axis has only one."""
    if 0 in tensor.stride:
        tensor = tensor._with_view(tensor._view.without_repeats())
    return in_storage_order(tensor)


def scan(tensors: Sequence[Tensor], meter: Meter) -> list[Moments]:
    """The moments of each tensor. Tied tensors are read once, but `meter` counts them all."""
    firsts: dict[Hashable, Tensor] = {}
    ties = [tie_of(tensor) for tensor in tensors]
    for tie, tensor in zip(ties, tensors, strict=True):
        firsts.setdefault(tie, tensor)
    measurer = _Measurer(list(firsts.values()))
    meter.advance(sum(t.nbytes for t in tensors) - sum(s.nbytes for s in measurer.storages))
    transfer(measurer.storages, measurer, meter)
    moments = dict(zip(firsts, measurer.moments, strict=True))
    return [moments[tie] for tie in ties]


class _Measurer(PieceReceiver):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__([values_of(distinct(tensor)) for tensor in tensors])
        self.moments = [Moments() for _ in tensors]
        self._tensors = tensors
        self._lock = threading.Lock()

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        tensor = self._tensors[index]
        found = measure(np.frombuffer(piece, tensor._dtype._raw), tensor._dtype)
        with self._lock:
            self.moments[index].add(found, tensor.nbytes // self.storages[index].nbytes)

    def accepts_fault(self, index: int, error: Error) -> bool:
        tensor = self._tensors[index]
        error.at(file=tensor._file, tensor=tensor._name)
        return False


def statistics(tensor: Tensor, progress: Progress | None = None) -> Statistics:
    """Two passes: one for the figures, and one for the histogram, which needs their range."""
    meter = Meter(progress, 2 * tensor.nbytes)
    (moments,) = scan([tensor], meter)
    found = Statistics.of(moments)
    if found.min is not None and found.max is not None:
        histogram = _Histogram(found.min, found.max)
        for chunk in chunks(in_storage_order(tensor)):
            histogram.add(finite(reals(chunk, tensor._dtype)))
            meter.advance(chunk.nbytes)
        found.histogram = histogram.bins()
    return found


class _Histogram:
    """Bins of one width. For integers that is a whole number."""

    def __init__(self, low: float, high: float) -> None:
        self._high, exponent = high, exponent_of(low, high)
        if isinstance(low, int):
            width = int(high - low) // _BINS + 1
            self._edges: list[Any] = list(range(low, int(high) + 1, width))
        else:
            start, stop = scaled([low, high], exponent)
            inner = scaled(np.linspace(start, stop, _BINS + 1)[1:-1], -exponent)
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
