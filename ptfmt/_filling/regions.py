"""`Region`: the bytes of a storage that one view covers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._dtypes import Array
from .._storage.view import View

Axes = tuple[tuple[int, int], ...]
_MAX_PARTS = 1024


class Region(NamedTuple):
    """`run` adjacent bytes from `offset`, repeated along `axes` of (count, stride in bytes).

    The outermost axis comes first, and each stride passes over all that lies inside it. So no
    two runs overlap, and they come in file order. `make_region` sees to that.
    """

    offset: int
    run: int
    axes: Axes = ()

    @property
    def end(self) -> int:
        """Just past the last byte."""
        end = self.offset + self.run
        for count, stride in self.axes:
            end += (count - 1) * stride
        return end

    @property
    def nbytes(self) -> int:
        return self.run * math.prod([count for count, _ in self.axes])

    def starts(self, first: int, stop: int) -> Array:
        """The offsets of the runs numbered from `first` up to `stop`."""
        numbers = np.arange(first, stop, dtype=np.int64)
        starts = self.offset + numbers * (self.axes[-1][1] if self.axes else 0)
        # Each time that an axis comes to its end, the one outside it takes a step instead.
        for axis in range(len(self.axes) - 1, 0, -1):
            count, stride = self.axes[axis]
            numbers //= count
            starts += numbers * (self.axes[axis - 1][1] - count * stride)
        return starts

    def rows(self, low: int, high: int) -> Iterator[Region]:
        """What is repeated along the outermost axis, for each step that may lie in a range."""
        offset, run, ((count, stride), *inner) = self
        steps = range(max((low - offset) // stride, 0), min(-((offset - high) // stride), count))
        return (Region(offset + step * stride, run, tuple(inner)) for step in steps)

    def runs(self, low: int, high: int) -> Iterator[tuple[int, int]]:
        """The start and stop of each run, as far as it lies in a range."""
        if self.axes:
            for row in self.rows(low, high):
                yield from row.runs(low, high)
        elif low < self.offset + self.run and self.offset < high:
            yield max(low, self.offset), min(high, self.offset + self.run)


def make_region(offset: int, run: int, axes: Iterable[tuple[int, int]]) -> Region | None:
    """The simplest form of a region, or None if its runs would interleave."""
    kept: list[tuple[int, int]] = []  # innermost first
    extent = run
    for stride, count in sorted((stride, count) for count, stride in axes if count > 1 and stride):
        if not kept and stride <= run:
            run += (count - 1) * stride
        elif kept and stride == kept[-1][0] * kept[-1][1]:
            kept[-1] = (kept[-1][0] * count, kept[-1][1])
        elif stride >= extent:
            kept.append((count, stride))
        else:
            return None
        extent += (count - 1) * stride
    return Region(offset, run, tuple(reversed(kept)))


def regions_of(view: View) -> list[Region]:
    """The bytes of a view.

    Only `as_strided` and `unfold` make views that need more than one region. One that would
    need too many is widened to its whole extent, which can only make it seem less filled.
    """
    low, high = view.byte_range
    if low == high:
        return []
    axes = sorted(zip(view.shape, map(abs, view.byte_strides), strict=True), key=lambda a: a[1])
    offsets = [low]
    region = make_region(0, view.dtype.itemsize, axes)
    while region is None:
        count, stride = axes.pop()
        if len(offsets) * count > _MAX_PARTS:
            return [Region(low, high - low)]
        offsets = [offset + step * stride for offset in offsets for step in range(count)]
        region = make_region(0, view.dtype.itemsize, axes)
    return [Region(offset, region.run, region.axes) for offset in offsets]
