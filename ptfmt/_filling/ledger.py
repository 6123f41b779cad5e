"""What a journal's entries for one storage add up to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from .._io.threads import PIECE, ranges
from .owners import Owners
from .regions import Region
from .sparse_crc import SparseCrc, joined

Read = Callable[[int, int], bytes]
"""Gives bytes of the storage, by their offset in it and their number."""


class Cut(NamedTuple):
    """What a void takes from a fill of which some remains. The fill goes by clock and offset."""

    clock: int
    offset: int
    crc: int


class Entry(NamedTuple):
    """A region was filled, or is about to be overwritten. A byte belongs to the greatest entry."""

    clock: int  # above that of every entry for the storage that its writer had seen
    is_void: bool  # In a tie, missing is the safe answer.
    region: Region
    crc: int = 0
    cuts: tuple[Cut, ...] = ()
    is_lost: bool = False  # whether it is a void for bytes that failed their CRC

    def undone(self, *, is_lost: bool = False) -> Entry:
        """The void that takes back what is left of this fill, and nothing that came after it."""
        return Entry(self.clock, True, self.region, is_lost=is_lost)


class Ledger:
    """Entries may be added in any order, and more than once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.clock = 0
        self.filled = self.lost = 0  # bytes
        self.fills: dict[Entry, int] = {}  # how many bytes are left of each
        self._owners = Owners()
        self._cuts: defaultdict[tuple[int, int], set[tuple[Region, int]]] = defaultdict(set)

    def add(self, entry: Entry) -> None:
        self.clock = max(self.clock, entry.clock)
        for clock, offset, crc in entry.cuts:
            self._cuts[clock, offset].add((entry.region, crc))  # Replicas make the same cut.
        for old, count in self._owners.paint(entry.region, entry):
            self._count(old, -count)
            self._count(entry, count)

    def is_all(self, region: Region, *, filled: bool) -> bool:
        """Whether a region is wholly filled, or else wholly unfilled."""
        if self.filled in (0, self.size):
            return bool(self.filled) == filled
        return all(_is_fill(owner) == filled for owner, _ in self._owners.shares(region))

    def unfilled_until(self, low: int, high: int) -> int:
        """An offset up to which no byte from `low` on is filled. It is at most `high`."""
        for _, stop, owner in self._owners.cells(low, high):
            return low if _is_fill(owner) else stop
        return low

    def fills_in(self, region: Region) -> Counter[Entry]:
        """The fills that have bytes in a region, and how many."""
        counts: Counter[Entry] = Counter()
        for owner, count in self._owners.shares(region) if self.filled else ():
            if _is_fill(owner):
                counts[owner] += count
        return counts

    def partly_in(self, region: Region) -> list[Entry]:
        """The fills that have bytes both in a region and outside it."""
        return [fill for fill, count in self.fills_in(region).items() if count < self.fills[fill]]

    def void_of(self, region: Region, read: Read) -> Entry:
        """The entry that must be logged before a region is overwritten."""
        crcs = self.crcs_in(region, self.partly_in(region), read)
        cuts = (Cut(fill.clock, fill.region.offset, crc) for fill, crc in crcs.items())
        return Entry(self.clock + 1, True, region, 0, tuple(cuts))

    def crcs_in(self, region: Region, fills: Collection[Entry], read: Read) -> dict[Entry, int]:
        """The CRC of the bytes that each of `fills` has in a region, as they are in the file."""
        crcs = {fill: SparseCrc(region.offset) for fill in fills}
        for run in region.runs(region.offset, region.end) if crcs else ():
            for start, stop, owner in self._owners.cells(*run):
                if owner in crcs:
                    _read_into(crcs[owner], [(start, stop)], read)
        return {fill: crc.up_to(fill.region.end) for fill, crc in crcs.items()}

    def crcs_found(self, fill: Entry, read: Read) -> Iterator[int]:
        """What the file has in the place of a fill. It is sound if one of these is its `crc_of`."""
        region = fill.region
        yield self.crcs_in(region, [fill], read)[fill]
        if self.fills[fill] < region.nbytes and (fill.clock, region.offset) not in self._cuts:
            # It was overlapped by a writer who had not heard of it, perhaps with the same values.
            crc = SparseCrc(region.offset)
            _read_into(crc, region.runs(region.offset, region.end), read)
            yield crc.up_to(region.end)

    def crc_of(self, fill: Entry) -> int:
        """The CRC that what is left of a fill should have."""
        crc = fill.crc
        for _, taken in self._cuts.get((fill.clock, fill.region.offset), ()):
            crc ^= taken
        return crc

    def whole_crc(self) -> int:
        """The ordinary CRC-32 that the storage should have, if all that is unfilled is zeros."""
        return joined(((fill.region.end, self.crc_of(fill)) for fill in self.fills), self.size)

    def _count(self, entry: Entry | None, change: int) -> None:
        if entry is not None and entry.is_lost:
            self.lost += change
        if entry is None or entry.is_void:
            return
        self.filled += change
        left = self.fills[entry] = self.fills.get(entry, 0) + change
        if not left:
            del self.fills[entry]


def _is_fill(entry: Entry | None) -> bool:
    return entry is not None and not entry.is_void


def _read_into(crc: SparseCrc, runs: Iterable[tuple[int, int]], read: Read) -> None:
    for run in runs:
        for start, stop in ranges(*run, PIECE):
            crc.add([start], read(start, stop - start), stop - start)
