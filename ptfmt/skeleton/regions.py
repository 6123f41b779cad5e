"""Sets of a file's bytes: a `Region` for those of one view, and a `Coverage` for many."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import Array
from ..storage.view import View

Axes = tuple[tuple[int, int], ...]
Cell = tuple[int, ...]
_MAX_PARTS = 1024
_FEW = 8  # regions that are quicker to go through than to look up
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


class _Grid(NamedTuple):
    """Cells for regions of one shape, roughly. A cell is at least as large as each of them.

    A region's coordinates are its offset modulo each period. In a matrix, whose periods are a row
    and the whole file, those are its column and where it begins.
    """

    periods: tuple[int, ...]
    bits: tuple[int, ...]  # a cell's size along each coordinate is 2 to this power

    @staticmethod
    def of(region: Region) -> _Grid:
        periods = (1 << 63, *(stride for _, stride in region.axes))
        return _Grid(periods, tuple(_width(region, period).bit_length() for period in periods))

    def cell_of(self, region: Region) -> Cell:
        return tuple(region.offset % period >> bits for period, bits in zip(*self, strict=True))

    def cells_near(self, region: Region, limit: int) -> Iterable[Cell] | None:
        """Those in which a region that meets this one can begin, or None if over `limit`."""
        choices: list[list[int]] = []
        for period, bits in zip(*self, strict=True):
            low = (region.offset - (1 << bits)) % period
            high = low + min((1 << bits) + _width(region, period), period)
            spans = [range(low >> bits, (min(high, period) - 1 >> bits) + 1)]
            if high > period:
                spans.append(range((high - period - 1 >> bits) + 1))
            count = sum(span.stop - span.start for span in spans)
            if count > limit:
                return None
            choices.append(list(set(itertools.chain(*spans))))
            limit //= len(choices[-1])
        return itertools.product(*choices)


def _width(region: Region, period: int) -> int:
    """How far a region reaches if steps of whole periods are left out."""
    return region.run + sum((n - 1) * stride for n, stride in region.axes if stride % period)


def _joints(region: Region) -> Iterator[int]:
    """Offsets of which any region that can be `joined` to this one has one too."""
    yield region.offset
    yield region.offset + region.run
    for count, stride in region.axes:
        yield region.offset - stride
        yield region.offset + count * stride


class RegionIndex(dict[Region, int]):
    """Regions, each with its place in the order of adding, that are found without a scan."""

    def __init__(self) -> None:
        self._added = 0
        self._grids: dict[_Grid, dict[Cell, set[Region]]] = {}
        self._joints: dict[int, set[Region]] = {}

    def add(self, region: Region) -> None:
        self._added += 1
        self[region] = self._added
        grid = _Grid.of(region)
        self._grids.setdefault(grid, {}).setdefault(grid.cell_of(region), set()).add(region)
        for joint in _joints(region):
            self._joints.setdefault(joint, set()).add(region)

    def remove(self, region: Region) -> None:
        del self[region]
        grid = _Grid.of(region)
        _discard(self._grids[grid], grid.cell_of(region), region)
        if not self._grids[grid]:
            del self._grids[grid]
        for joint in set(_joints(region)):
            _discard(self._joints, joint, region)

    def meeting(self, region: Region) -> list[Region]:
        """Those that may share a byte with `region`, earliest first."""
        if len(self) <= _FEW:
            return [other for other in self if region.may_overlap(other)]
        near: list[Region] = []
        for grid, cells in self._grids.items():
            keys = grid.cells_near(region, len(cells))
            for key in cells if keys is None else keys:
                near += cells.get(key, ())
        return sorted(filter(region.may_overlap, near), key=self.__getitem__)

    def beside(self, region: Region) -> list[Region]:
        """Those that may carry on from `region`, or it from them, earliest first."""
        near = {other for joint in _joints(region) for other in self._joints.get(joint, ())}
        return sorted(near, key=self.__getitem__)


def _discard(table: dict[Any, set[Region]], key: object, region: Region) -> None:
    table[key].remove(region)
    if not table[key]:
        del table[key]


class Coverage:
    """A set of bytes that regions are added to and taken from.

    Plain ranges are kept merged and sorted. Strided regions lie over them as patches, and are
    joined with their neighbours, so the column shards of a matrix end up as one plain range. Most
    questions are settled by arithmetic on those. The rest go through the runs, taking one row for
    all that are like it.
    """

    def __init__(self) -> None:
        self._edges: list[int] = []  # start, stop, start, stop...
        self._patches = RegionIndex()  # A later one overrules an earlier one.
        self._gaps: set[Region] = set()  # the patches that take bytes away

    def mark(self, region: Region, present: bool) -> None:
        """Add a region's bytes, or take them away."""
        if self._patches:
            for hidden in self._hidden_by(region):
                self._patches.remove(hidden)
                self._gaps.discard(hidden)
        only_adding = present and not self._gaps
        if only_adding and region.axes:
            if self._edges_within(region.offset, region.end) == [region.offset, region.end]:
                return
            region = self._absorb_neighbours(region)
        if region.axes or (self._patches and not only_adding):
            self._patches.add(region)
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
        patches = self._patches.meeting(region)
        if patches and patches[-1] == region:
            return 0 if region in self._gaps else region.nbytes
        if edges == [low, high] and self._gaps.isdisjoint(patches):
            return region.nbytes
        if not patches and not (edges and region.axes):
            return sum(edges[1::2]) - sum(edges[::2])
        return self._sweep(region, patches, low, high)

    def _hidden_by(self, region: Region) -> list[Region]:
        if region.axes:
            return [region] if region in self._patches else []
        low, high = region.offset, region.end
        return [p for p in self._patches.meeting(region) if low <= p.offset and p.end <= high]

    def _absorb_neighbours(self, region: Region) -> Region:
        while region.axes:
            for patch in self._patches.beside(region):
                union = joined(patch, region)
                if union is not None:
                    self._patches.remove(patch)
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
        runs = sum(layer.runs_before(high) - layer.runs_before(low + 1) for layer in layers)
        if runs > max(_WINDOW, 4 * len(layers)):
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
            adds = patch not in self._gaps
            if len(edges) > 2 * _FEW + len(cuts) // 64:
                present[_inside(edges, cuts[:-1])] = adds
                continue
            # A pass over all the cuts for each of many short patches would cost their square.
            for first, stop in np.searchsorted(cuts, edges).reshape(-1, 2).tolist():
                present[first:stop] = adds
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
