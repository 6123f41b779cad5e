"""A set of bytes that regions are added to and taken from.

Plain ranges are kept merged and sorted. Strided regions lie over them as patches, and are joined
with their neighbours, so the column shards of a matrix end up as one plain range. Most questions
are settled by arithmetic on those. The rest go through the runs, taking one row for all that
are like it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right

import numpy as np

from ..model.dtypes import Array
from .regions import Region, joined

Patch = tuple[Region, bool]  # and whether it adds bytes or takes them away
_WINDOW = 1 << 11  # runs looked at together


class Coverage:
    def __init__(self) -> None:
        self._edges: list[int] = []  # start, stop, start, stop...
        self._patches: list[Patch] = []  # a later one overrules an earlier one

    def set(self, region: Region, present: bool) -> None:
        """Add a region's bytes, or take them away."""
        if self._patches:
            self._patches = [patch for patch in self._patches if not _hides(region, patch[0])]
        only_adding = present and all(adds for _, adds in self._patches)
        if only_adding and region.axes:
            region = self._absorb_neighbours(region)
        if region.axes or (self._patches and not only_adding):
            self._patches.append((region, present))
            return
        first = bisect_left(self._edges, region.offset)
        last = bisect_right(self._edges, region.end)
        edges = [region.offset] if first % 2 != present else []
        self._edges[first:last] = [*edges, region.end] if last % 2 != present else edges

    def covers(self, region: Region) -> bool:
        return self.count(region) == region.nbytes

    def count(self, region: Region) -> int:
        """How many of a region's bytes are in the set."""
        patches = [patch for patch in self._patches if region.may_overlap(patch[0])]
        if patches and patches[-1] == (region, True):
            return region.nbytes
        edges = self._edges_within(region.offset, region.end)
        if edges == [region.offset, region.end] and all(adds for _, adds in patches):
            return region.nbytes
        if not patches and not (edges and region.axes):
            return sum(edges[1::2]) - sum(edges[::2])
        return self._sweep(region, patches, region.offset, region.end)

    def _absorb_neighbours(self, region: Region) -> Region:
        at = len(self._patches)
        while at and region.axes:
            at -= 1
            union = joined(self._patches[at][0], region)
            if union is not None:
                del self._patches[at]
                region, at = union, len(self._patches)
        return region

    def _edges_within(self, low: int, high: int) -> list[int]:
        first, last = bisect_right(self._edges, low), bisect_left(self._edges, high)
        return [low] * (first % 2) + self._edges[first:last] + [high] * (last % 2)

    def _sweep(self, region: Region, patches: list[Patch], low: int, high: int) -> int:
        """`count` between two offsets, by cutting the bytes at every edge of every run."""
        patches = [patch for patch in patches if patch[0].offset < high and patch[0].end > low]
        layers = [region, *(patch for patch, _ in patches)]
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
        for edges, (_, adds) in zip(patched, patches, strict=True):
            present[_inside(edges, cuts[:-1])] = adds
        return int(np.diff(cuts)[present & _inside(asked, cuts[:-1])].sum())

    def _is_uniform(self, layers: list[Region], low: int, high: int) -> bool:
        """Whether nothing begins or ends between two offsets, so that one row tells of all."""
        spanning = all(layer.offset <= low and high <= layer.end for layer in layers)
        return spanning and bisect_right(self._edges, low) >= bisect_left(self._edges, high)


def _hides(upper: Region, lower: Region) -> bool:
    if upper.axes:
        return upper == lower
    return upper.offset <= lower.offset and lower.end <= upper.end


def _edges_of(region: Region, low: int, high: int) -> Array:
    starts = region.starts(max(region.runs_before(low) - 1, 0), region.runs_before(high))
    edges: Array = np.stack([starts, starts + region.run], axis=1).ravel().clip(low, high)
    return edges


def _inside(edges: Array, positions: Array) -> Array:
    inside: Array = np.searchsorted(edges, positions, side="right") % 2 == 1
    return inside
