"""`Owners`: for each byte of a storage, the greatest of the values that were painted on it.

The bytes are cut into cells, each with one value. Where the rows of a matrix are all alike, as
they are under column shards, one row stands for them all. So a regular pattern costs in step with
its regions, and no pattern costs more than the runs that were written.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from .regions import Region

Cell = tuple[int, int, Any]  # start, stop and value
_Piece = tuple[Region, int, int, int]
_Take = Callable[[Iterator[Cell]], Iterable[Cell]]
_CHUNK = 1024  # cells in one list, so that an insertion never moves more
_END = 1 << 64


class _Line:
    """Cells from 0 on, in order. At first there is one, whose value is None."""

    def __init__(self) -> None:
        self._firsts = [0, _END]  # where each chunk starts
        self._starts = [[0], [_END]]
        self._values: list[list[Any]] = [[None], [None]]

    def between(self, low: int, high: int) -> Iterator[Cell]:
        chunk = bisect_right(self._firsts, low) - 1
        at = bisect_right(self._starts[chunk], low) - 1
        while low < high:
            value = self._values[chunk][at]
            at += 1
            if at == len(self._starts[chunk]):
                chunk, at = chunk + 1, 0
            stop = min(self._starts[chunk][at], high)
            yield low, stop, value
            low = stop

    def set(self, low: int, high: int, value: Any) -> None:
        """Change a range that lies within one cell."""
        chunk = bisect_right(self._firsts, low) - 1
        starts, values = self._starts[chunk], self._values[chunk]
        after = bisect_right(starts, low)
        if high < (starts[after] if after < len(starts) else self._firsts[chunk + 1]):
            starts.insert(after, high)
            values.insert(after, values[after - 1])
        if starts[after - 1] < low:
            starts.insert(after, low)
            values.insert(after, value)
        elif after > 1 and values[after - 2] is value:
            del starts[after - 1], values[after - 1]
        else:
            values[after - 1] = value
        if len(starts) > _CHUNK:
            half = len(starts) // 2
            self._firsts.insert(chunk + 1, starts[half])
            self._starts[chunk : chunk + 1] = starts[:half], starts[half:]
            self._values[chunk : chunk + 1] = values[:half], values[half:]


@dataclass(eq=False, slots=True)
class _Repeat:
    """The value of a cell that repeats its first `period` bytes, which `line` has."""

    start: int
    stop: int
    period: int
    line: _Line


class Owners:
    """Values are compared with `<`, so the order in which they are painted does not matter."""

    def __init__(self) -> None:
        self._line = _Line()

    def cells(self, low: int, high: int) -> Iterator[Cell]:
        """The bytes between two offsets, in order. A byte that was never painted has None."""
        for start, stop, value in self._line.between(low, high):
            if type(value) is not _Repeat:
                yield start, stop, value
                continue
            first = (start - value.start) // value.period * value.period
            for shift in range(first, stop - value.start, value.period):
                begin = max(start - shift, value.start)
                end = min(stop - shift, value.start + value.period)
                for left, right, owner in value.line.between(begin, end):
                    yield left + shift, right + shift, owner

    def shares(self, region: Region) -> Iterator[tuple[Any, int]]:
        """The values in a region, each with a count of bytes. A value may come several times."""
        for part, low, high, period in self._pieces(region, iter):
            repeats = (high - low) // period
            for run in part.runs(low, low + period):
                for start, stop, owner in self.cells(*run):
                    yield owner, (stop - start) * repeats

    def paint(self, region: Region, value: Any) -> list[tuple[Any, int]]:
        """Give `value` the bytes of a region that have a lesser one. Returns what it displaced."""
        displaced = []
        for part, low, high, period in self._pieces(region, list):
            repeats = (high - low) // period
            line = self._line if repeats == 1 else self._fold(low, high, period)
            for run in part.runs(low, low + period):
                for start, stop, owner in list(self.cells(*run)):
                    if owner is None or owner < value:
                        line.set(start, stop, value)
                        displaced.append((owner, (stop - start) * repeats))
            if repeats > 1 and all(cell[2] is value for cell in line.between(low, low + period)):
                self._line.set(low, high, value)
        return displaced

    def _pieces(self, region: Region, take: _Take) -> Iterator[_Piece]:
        """Cut a region into (part, low, high, period).

        From `low` to `high`, both the part and the values repeat after `period` bytes. `take` is
        `list` for a caller who changes the cells as it goes, and `iter` for one who may stop.
        """
        offset, end = region.offset, region.end
        if not region.axes:
            for cell in take(self._line.between(offset, end)):
                yield from _pieces_in(cell, region, 1)
            return
        # Cutting at multiples of the stride gives all the columns of a matrix the same cell.
        count, stride = region.axes[0]
        slack = offset + count * stride - end
        low, high = -((slack - offset) // stride) * stride, (end + slack) // stride * stride
        cells = list(islice(self._line.between(low, high), count + 1))
        runs_in_row = math.prod(inner for inner, _ in region.axes[1:])
        if count < max(len(cells), runs_in_row):
            for row in region.rows(offset, end):
                yield from self._pieces(row, take)
            return
        if offset < low:
            yield region, offset, low, low - offset
        for cell in cells:
            yield from _pieces_in(cell, region, stride)
        if high < end:
            yield region, high, end, end - high

    def _fold(self, low: int, high: int, period: int) -> _Line:
        """The line that stands for every period of a range, and for no other bytes."""
        ((_, _, value),) = self._line.between(low, high)
        if type(value) is _Repeat and (value.start, value.stop, value.period) == (
            low,
            high,
            period,
        ):
            return value.line
        line = _Line()
        for cell in self.cells(low, low + period):
            line.set(*cell)
        self._line.set(low, high, _Repeat(low, high, period, line))
        return line


def _pieces_in(cell: Cell, region: Region, stride: int) -> Iterator[_Piece]:
    low, high, value = cell
    own = value.period if type(value) is _Repeat else stride
    period = math.lcm(own, stride)
    repeats = (high - low) // period
    # To lengthen the cell's own period must not cost more than to take the rows one by one.
    if period > 1 and repeats > 1 and period // own <= (high - low) // stride:
        yield region, low, low + repeats * period, period
        low += repeats * period
    if low < high:
        yield region, low, high, high - low
