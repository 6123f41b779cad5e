"""Finding the regions that meet a given one, without going through them all.

Regions are filed in a tree, with one level for each of their axes. At the top a region goes by its
offset. Below that it goes by where its first row lies within the stride between rows, and so on
inwards. So the columns of a matrix, which all span the same bytes, part at the second level.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .._storage.view import length_of
from .regions import Region

_FEW = 8  # regions that are quicker to go through than to look up
_WHOLE_FILE = 1 << 63


class _Scale(NamedTuple):
    """Cells of 2 ** `bits` bytes that divide a `period`. No row in them is wider than one."""

    period: int
    bits: int


class _Node:
    def __init__(self) -> None:
        self.regions: set[Region] = set()  # all that are at this node or beneath it
        self.ending: set[Region] = set()  # those that have no more axes
        self.scales: dict[_Scale, dict[int, _Node]] = {}

    def add(self, region: Region, path: list[tuple[_Scale, int]]) -> None:
        node = self
        for scale, cell in path:
            node.regions.add(region)
            cells = node.scales.setdefault(scale, {})
            node = cells.get(cell) or cells.setdefault(cell, _Node())
        node.regions.add(region)
        node.ending.add(region)

    def remove(self, region: Region, path: list[tuple[_Scale, int]]) -> None:
        node = self
        for scale, cell in path:
            node.regions.remove(region)
            cells = node.scales[scale]
            if len(cells[cell].regions) == 1:
                del cells[cell]
                if not cells:
                    del node.scales[scale]
                return
            node = cells[cell]
        node.regions.remove(region)
        node.ending.remove(region)

    def near(self, shapes: Collection[Region]) -> Iterator[Region]:
        """The regions beneath whose rows, at this level, may meet one of `shapes`."""
        limit = len(self.regions)
        if limit <= _FEW:
            yield from self.regions
            return
        yield from self.ending
        folds: dict[int, list[Region] | None] = {}
        for (period, bits), cells in self.scales.items():
            if period not in folds:
                folds[period] = _folded(shapes, period, limit)
            folded = folds[period]
            if folded is None:
                for child in cells.values():
                    yield from child.regions
                continue
            found: defaultdict[int, set[Region]] = defaultdict(set)
            for shape in folded:
                for cell in _cells_near(shape, bits, cells):
                    found[cell].add(shape)
            for cell, reaching in found.items():
                yield from cells[cell].near(reaching)


def _path_of(region: Region) -> list[tuple[_Scale, int]]:
    path = []
    position, width, period = region.offset, region.end - region.offset, _WHOLE_FILE
    for count, stride in (*region.axes, (1, 0)):
        position %= period
        bits = width.bit_length()
        path.append((_Scale(period, bits), position >> bits))
        width -= (count - 1) * stride
        period = stride
    return path


def _folded(shapes: Collection[Region], period: int, limit: int) -> list[Region] | None:
    """Copies of `shapes`, moved by whole periods, or None if it would take over `limit`.

    A row that begins in the first period meets one of the copies if any repeat of it meets a shape.
    """
    if period == _WHOLE_FILE:
        return list(shapes)
    copies: list[Region] = []
    for shape in shapes:
        offsets, inner = [shape.offset], []
        for count, stride in shape.axes:
            count = min(count, period // math.gcd(period, stride))  # The rest fall on these again.
            if stride < period:
                inner.append((count, stride))
            elif len(offsets) * count > limit:
                return None
            else:
                offsets = [offset + step * stride for offset in offsets for step in range(count)]
        axes = tuple(inner)
        width = Region(0, shape.run, axes).end
        for offset in offsets:
            starts = range(offset % period + period, -width, -period)
            if len(copies) + length_of(starts) > limit:
                return None
            copies += [Region(start, shape.run, axes) for start in starts]
    return copies


def _cells_near(shape: Region, bits: int, cells: Collection[int]) -> list[int]:
    """Those of `cells` in which a row that meets `shape` can begin."""
    span = range((shape.offset >> bits) - 1, (shape.end - 1 >> bits) + 1)
    if shape.axes and _FEW * shape.axes[0][0] < min(length_of(span), len(cells)):
        return [cell for row in shape.rows() for cell in _cells_near(row, bits, cells)]
    if length_of(span) < len(cells):
        return [cell for cell in span if cell in cells]
    return [cell for cell in cells if cell in span]


def _joints(region: Region) -> set[int]:
    """Offsets of which any region that can be `joined` to this one has one too."""
    joints = {region.offset, region.offset + region.run}
    for count, stride in region.axes:
        joints |= {region.offset - stride, region.offset + count * stride}
    return joints


class RegionIndex(dict[Region, int]):
    """Regions, each with its place in the order of adding."""

    def __init__(self) -> None:
        self._added = 0
        self._root = _Node()
        self._joints: defaultdict[int, set[Region]] = defaultdict(set)

    def add(self, region: Region) -> None:
        self._added += 1
        self[region] = self._added
        self._root.add(region, _path_of(region))
        for joint in _joints(region):
            self._joints[joint].add(region)

    def remove(self, region: Region) -> None:
        del self[region]
        self._root.remove(region, _path_of(region))
        for joint in _joints(region):
            self._joints[joint].remove(region)
            if not self._joints[joint]:
                del self._joints[joint]

    def meeting(self, region: Region) -> Iterator[Region]:
        """Those that may share a byte with `region`. Each is found only when it is asked for."""
        return filter(region.may_overlap, self._root.near([region]))

    def within(self, low: int, high: int) -> list[Region]:
        """Those that lie wholly between two offsets."""
        found = []
        for (_, bits), cells in self._root.scales.items():
            if bits <= (high - low).bit_length():
                for cell in _cells_near(Region(low, high - low), bits, cells):
                    found += [r for r in cells[cell].regions if low <= r.offset and r.end <= high]
        return found

    def beside(self, region: Region) -> list[Region]:
        """Those that may carry on from `region`, or it from them, earliest first."""
        near = {other for joint in _joints(region) for other in self._joints.get(joint, ())}
        return sorted(near, key=self.__getitem__)
