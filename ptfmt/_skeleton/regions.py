"""`Region`: the bytes of a file that one view covers."""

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

    def runs_before(self, position: int) -> int:
        """How many runs start before `position`."""
        room = position - self.offset - 1
        if room < 0:
            return 0
        before = 0
        for count, stride in self.axes:
            steps = min(room // stride, count - 1)
            room -= steps * stride
            before = before * count + steps
        return before + 1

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

    def rows(self) -> Iterator[Region]:
        """What is repeated along the outermost axis, once for each step."""
        (count, stride), inner = self.axes[0], self.axes[1:]
        return (Region(self.offset + step * stride, self.run, inner) for step in range(count))

    def may_overlap(self, other: Region) -> bool:
        """False only if the two surely share no byte. It is exact for boxes of one array."""
        if self.offset >= other.end or other.offset >= self.end:
            return False
        if self.axes and other.axes and self.axes[0][1] == other.axes[0][1]:
            stride = self.axes[0][1]
            row = Region(0, self.run, self.axes[1:])
            ahead = (other.offset - self.offset) % stride
            nearest = (Region(at, other.run, other.axes[1:]) for at in (ahead, ahead - stride))
            return any(map(row.may_overlap, nearest))
        period = math.gcd(*(stride for _, stride in self.axes + other.axes))
        if not period:
            return True
        ahead = (other.offset - self.offset) % period
        return ahead < self.run or ahead + other.run > period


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


def regions_of(view: View, base: int) -> list[Region]:
    """The bytes of a view whose storage starts at `base`.

    Only `as_strided` and `unfold` make views that need more than one region. One that would
    need too many is widened to its whole extent, which can only make it seem less filled.
    """
    low, high = view.byte_range
    if low == high:
        return []
    axes = sorted(zip(view.shape, map(abs, view.byte_strides), strict=True), key=lambda a: a[1])
    offsets = [base + low]
    region = make_region(0, view.dtype.itemsize, axes)
    while region is None:
        count, stride = axes.pop()
        if len(offsets) * count > _MAX_PARTS:
            return [Region(base + low, high - low)]
        offsets = [offset + step * stride for offset in offsets for step in range(count)]
        region = make_region(0, view.dtype.itemsize, axes)
    return [Region(offset, region.run, region.axes) for offset in offsets]


def joined(a: Region, b: Region, strides: Iterable[int] = ()) -> Region | None:
    """The union of two regions, if one carries on where the other stops.

    That may be along an axis of theirs, or along a new one with one of `strides`.
    """
    if b.offset < a.offset:
        a, b = b, a
    distance = b.offset - a.offset
    if a.axes == b.axes and distance == a.run:
        wider = Region(a.offset, a.run + b.run, a.axes)
        return make_region(*wider) if a.axes else wider
    if a.run != b.run:
        return None
    first = {stride: count for count, stride in a.axes}
    second = {stride: count for count, stride in b.axes}
    for stride in {*first, *second, *strides}:
        count = first.get(stride, 1)
        # The two must have the same counts along every axis but this one.
        if distance == count * stride and first | {stride: 0} == second | {stride: 0}:
            counts = first | {stride: count + second.get(stride, 1)}
            return make_region(a.offset, a.run, zip(counts.values(), counts, strict=True))
    return None
