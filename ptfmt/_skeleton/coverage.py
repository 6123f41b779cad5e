"""`Coverage`: which bytes of a file are filled, after any number of regions were marked."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

import numpy as np

from .._dtypes import Array
from .index import RegionIndex
from .regions import Region, joined

_FEW = 16  # patches or edges that are quicker to go through than to avoid
_GROWTH = 16  # of each beginning of a region over the one before
_WINDOW = 1 << 11  # runs looked at together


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
            if bisect_right(self._edges, region.offset) % 2 and not self._edge_count(region):
                return  # It lies inside a plain range.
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

    def can_extend(self, start: int, stop: int) -> bool:
        """Whether a plain range ends at `start`, and could go on to `stop` and touch nothing."""
        edges = self._edges
        index = bisect_right(edges, stop)
        return index % 2 == 0 and index > 0 and edges[index - 1] == start and not self._patches

    def extend(self, start: int, stop: int) -> None:
        self._edges[bisect_left(self._edges, start)] = stop

    def count(self, region: Region) -> int:
        """How many of a region's bytes are in the set."""
        if region.axes and self._edge_count(region) > _FEW * (region.axes[0][0] + _FEW):
            return sum(map(self.count, region.rows()))  # Most edges lie between its rows.
        return self._count_among(region, list(self._patches.meeting(region)))

    def is_all(self, region: Region, present: bool) -> bool:
        """Whether all of a region's bytes are in the set, or else whether none is.

        Where much is known of the region, its beginning is tried first, so a no comes early.
        """
        offset, _, axes = region
        index = bisect_right(self._edges, offset)
        is_alike = index == len(self._edges) or region.end <= self._edges[index]
        if is_alike and index % 2 and not self._gaps:
            return present
        if not self._patches and (is_alike or not axes):
            return is_alike and not present
        patches = list(islice(self._patches.meeting(region), _FEW))
        if len(patches) < _FEW and self._edge_count(region) < _FEW:
            return self._count_among(region, patches) == (region.nbytes if present else 0)
        if any(self.count(part) != (part.nbytes if present else 0) for part in _beginnings(region)):
            return False
        if present and not axes:
            self.mark(region, True)  # One range takes the place of its many patches.
        return True

    def _count_among(self, region: Region, patches: list[Region]) -> int:
        """`count`, given the patches that meet the region."""
        low, high = region.offset, region.end
        edges = self._edges_within(low, high)
        if not patches and not (edges and region.axes):
            return sum(edges[1::2]) - sum(edges[::2])
        patches.sort(key=self._patches.__getitem__)
        if patches and patches[-1] == region:
            return 0 if region in self._gaps else region.nbytes
        if edges == [low, high] and self._gaps.isdisjoint(patches):
            return region.nbytes
        return self._sweep(region, patches, low, high)

    def _hidden_by(self, region: Region) -> list[Region]:
        if region.axes:
            return [region] if region in self._patches else []
        return self._patches.within(region.offset, region.end)

    def _edge_count(self, region: Region) -> int:
        return bisect_left(self._edges, region.end) - bisect_right(self._edges, region.offset)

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
            if len(edges) > _FEW + len(cuts) // 64:
                present[_inside(edges, cuts[:-1])] = adds
                continue
            # A pass over all the cuts for each of many short patches would cost their square.
            for first, stop in cuts.searchsorted(edges).reshape(-1, 2).tolist():
                present[first:stop] = adds
        return int(np.diff(cuts)[present & _inside(asked, cuts[:-1])].sum())

    def _is_uniform(self, layers: list[Region], low: int, high: int) -> bool:
        """Whether nothing begins or ends between two offsets, so that all rows are alike."""
        spanning = all(layer.offset <= low and high <= layer.end for layer in layers)
        return spanning and bisect_right(self._edges, low) >= bisect_left(self._edges, high)


def _beginnings(region: Region) -> Iterator[Region]:
    """Ever longer parts of a region from its first byte on, and at last the whole of it."""
    offset, run, axes = region
    if axes:
        (count, stride), inner = axes[0], axes[1:]
        yield from _beginnings(Region(offset, run, inner))
        length = _GROWTH
        while length < count:
            yield Region(offset, run, ((length, stride), *inner))
            length *= _GROWTH
    else:
        length = _GROWTH
        while length < run:
            yield Region(offset, length)
            length *= _GROWTH
    yield region


def _edges_of(region: Region, low: int, high: int) -> Array:
    starts = region.starts(max(region.runs_before(low) - 1, 0), region.runs_before(high))
    edges = starts.repeat(2)
    edges[1::2] += region.run
    return np.minimum(np.maximum(edges, low), high)


def _inside(edges: Array, positions: Array) -> Array:
    inside: Array = edges.searchsorted(positions, side="right") % 2 == 1
    return inside
