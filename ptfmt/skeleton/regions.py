"""Sets of a file's bytes: a `Region` for those of one view, and a `Coverage` for many."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..dtypes import Array
from ..storage.view import View

Axes = tuple[tuple[int, int], ...]
_MAX_PARTS = 1024
_WINDOW = 1 << 11  # runs looked at together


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
        starts = np.full(len(numbers), self.offset, np.int64)
        for count, stride in reversed(self.axes):
            numbers, steps = np.divmod(numbers, count)
            starts += steps * stride
        return starts

    def may_overlap(self, other: Region) -> bool:
        """False only if the two surely share no byte. It is exact for blocks of a matrix."""
        if self.offset >= other.end or other.offset >= self.end:
            return False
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


class Coverage:
    """A set of bytes that regions are added to and taken from.

    Plain ranges are kept merged and sorted. Strided regions lie over them as patches, and are
    joined with their neighbours, so the column shards of a matrix end up as one plain range. Most
    questions are settled by arithmetic on those. The rest go through the runs, taking one row for
    all that are like it.
    """

    def __init__(self) -> None:
        self._edges: list[int] = []  # start, stop, start, stop...
        # A later patch overrules an earlier one. Each is kept with where it starts and ends.
        self._patches: dict[Region, tuple[int, int]] = {}
        self._gaps: set[Region] = set()  # the patches that take bytes away

    def mark(self, region: Region, present: bool) -> None:
        """Add a region's bytes, or take them away."""
        if self._patches:
            for hidden in self._hidden_by(region):
                del self._patches[hidden]
                self._gaps.discard(hidden)
        only_adding = present and not self._gaps
        if only_adding and region.axes:
            if self._edges_within(region.offset, region.end) == [region.offset, region.end]:
                return
            region = self._absorb_neighbours(region)
        if region.axes or (self._patches and not only_adding):
            self._patches[region] = region.offset, region.end
            if not present:
                self._gaps.add(region)
            return
        low, high = region.offset, region.offset + region.run
        first, last = bisect_left(self._edges, low), bisect_right(self._edges, high)
        # An odd index lies inside a range. An edge is needed where that differs from `present`.
        edges = []
        if first % 2 != present:
            edges.append(low)
        if last % 2 != present:
            edges.append(high)
        self._edges[first:last] = edges

    def count(self, region: Region) -> int:
        """How many of a region's bytes are in the set."""
        low, high = region.offset, region.end
        edges = self._edges_within(low, high)
        if not (edges or self._patches):
            return 0
        patches = [patch for patch in self._patches_within(low, high) if region.may_overlap(patch)]
        if patches and patches[-1] == region:
            return 0 if region in self._gaps else region.nbytes
        if edges == [low, high] and self._gaps.isdisjoint(patches):
            return region.nbytes
        if not patches and not (edges and region.axes):
            return sum(edges[1::2]) - sum(edges[::2])
        return self._sweep(region, patches, low, high)

    def _patches_within(self, low: int, high: int) -> list[Region]:
        bounds = self._patches.items()
        return [patch for patch, (start, end) in bounds if start < high and end > low]

    def _hidden_by(self, region: Region) -> list[Region]:
        if region.axes:
            return [region] if region in self._patches else []
        low, high = region.offset, region.end
        bounds = self._patches.items()
        return [patch for patch, (start, end) in bounds if low <= start and end <= high]

    def _absorb_neighbours(self, region: Region) -> Region:
        while region.axes:
            reach = region.axes[0][1]
            for patch in self._patches_within(region.offset - reach, region.end + reach):
                union = joined(patch, region)
                if union is not None:
                    del self._patches[patch]
                    region = union
                    break
            else:
                break
        return region

    def _edges_within(self, low: int, high: int) -> list[int]:
        first, last = bisect_right(self._edges, low), bisect_left(self._edges, high)
        edges = self._edges[first:last]
        if first % 2:
            edges.insert(0, low)
        if last % 2:
            edges.append(high)
        return edges

    def _sweep(self, region: Region, patches: list[Region], low: int, high: int) -> int:
        """`count` between two offsets, by cutting the bytes at every edge of every run."""
        patches = [patch for patch in patches if patch.offset < high and patch.end > low]
        layers = [region, *patches]
        if sum(layer.runs_before(high) - layer.runs_before(low + 1) for layer in layers) > _WINDOW:
            period = math.lcm(*(layer.axes[0][1] for layer in layers if layer.axes))
            repeats = (high - low) // period
            if repeats < 2 or not self._is_uniform(layers, low, high):
                period, repeats = (high - low) // 2, 1
            once = self._sweep(region, patches, low, low + period)
            return repeats * once + self._sweep(region, patches, low + repeats * period, high)
        plain = np.array(self._edges_within(low, high), np.int64)
        asked, *patched = (_edges_of(layer, low, high) for layer in layers)
        cuts = np.sort(np.concatenate([plain, asked, *patched]))
        present = _inside(plain, cuts[:-1])
        for edges, patch in zip(patched, patches, strict=True):
            present[_inside(edges, cuts[:-1])] = patch not in self._gaps
        return int(np.diff(cuts)[present & _inside(asked, cuts[:-1])].sum())

    def _is_uniform(self, layers: list[Region], low: int, high: int) -> bool:
        """Whether nothing begins or ends between two offsets, so that all rows are alike."""
        spanning = all(layer.offset <= low and high <= layer.end for layer in layers)
        return spanning and bisect_right(self._edges, low) >= bisect_left(self._edges, high)


def _edges_of(region: Region, low: int, high: int) -> Array:
    starts = region.starts(max(region.runs_before(low) - 1, 0), region.runs_before(high))
    edges: Array = np.stack([starts, starts + region.run], axis=1).ravel().clip(low, high)
    return edges


def _inside(edges: Array, positions: Array) -> Array:
    inside: Array = np.searchsorted(edges, positions, side="right") % 2 == 1
    return inside
