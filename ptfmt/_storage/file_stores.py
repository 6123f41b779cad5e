"""Stores whose bytes lie in a source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from .._dtypes import Array, Bytes
from .._errors import Error
from .._io.changes import rewritten
from .._io.crc import crc32
from .._io.source import Source, Window
from .._io.threads import Job, Meter, run_jobs
from .._limits import Limits, MiB
from .storage import SMALL, Check, Placed, Storage, Store, read_each

_BLOCK = 4 * MiB  # the least for which numpy asks for huge pages
_SLACK = 192  # unused bytes per storage that a shared block may keep: a zip record's framing
_ALIGNMENT = 16  # enough for every dtype
_MIN_SHARED = 8  # storages; fewer are not worth reading in a block
_size_of = attrgetter("nbytes")


class SourceStore(Store):
    """Storages that lie plainly in a source. A slot is the offset of the first byte.

    Small neighbours are read together, and then share one block of memory.
    """

    batches = True

    def __init__(self, source: Source, limits: Limits, *, mmap: bool = False) -> None:
        self.source = source
        self.limits = limits
        self.mmap = mmap
        self.file = source.name
        self.parallel, self.remote = source.parallel, source.remote
        self.reads_at_once = source.remote  # One request costs less than many.
        self.piece, self.gap = source.piece, source.gap
        self._confirmed: dict[Any, int] = {}  # by slot, the `writes_seen` that its bytes outlasted
        source.watch()

    def position(self, storage: Storage) -> int:
        """The offset in the source of the storage's first byte."""
        position: int = storage._slot
        return position

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        try:
            self.source.read_into(self.position(storage) + start, out)
        except Error as error:
            raise self.error_at(storage, error) from None

    def read_rows(self, storage: Storage, start: int, step: int, rows: Array) -> None:
        try:
            self.source.read_rows(self.position(storage) + start, step, rows)
        except Error as error:
            raise self.error_at(storage, error) from None

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        try:
            self.source.check_unchanged()
            if self.source.writes_seen:
                self._confirm(storage)
        except Error as error:
            raise self.error_at(storage, error) from None

    def _confirm(self, storage: Storage) -> None:
        """Raise unless the writes to the file left a storage as it was."""
        writes = self.source.writes_seen
        if not storage.nbytes or self._confirmed.get(storage._slot) == writes:
            return
        crc = 0
        for piece in self.pieces(storage, 0, storage.nbytes, None):
            crc = crc32(piece, crc)
        if crc != self.recorded_crc(storage):
            raise rewritten(self.source.name)
        self._confirmed[storage._slot] = writes

    def recorded_crc(self, storage: Storage) -> int | None:
        """`checksum`, even if the caller did not ask for it to be checked."""
        return self.checksum(storage)

    def read_small(self, storage: Storage, out: memoryview, thorough: bool) -> None:
        """No other storage lies beneath this one, so there is no account to keep."""
        self._read_and_compare(storage, out)
        self.check_readable(storage, 0)

    def stream(self, storage: Storage) -> Iterator[memoryview]:
        """Threads take turns at whatever Python does for each piece, so that is kept short."""
        recorded = self.checksum(storage)
        crc = 0
        for piece in self.pieces(storage, 0, storage.nbytes, None):
            if recorded is not None:
                crc = crc32(piece, crc)
            yield piece
        self.check_readable(storage, 0)
        if recorded is not None:
            self._compare(storage, crc, recorded)

    def _read_and_compare(self, storage: Storage, out: memoryview) -> None:
        self.read_into(storage, 0, out)
        recorded = self.checksum(storage)
        if recorded is not None:
            self._compare(storage, crc32(out), recorded)

    def finish(self, check: Check, storage: Storage) -> None:
        self.check_readable(storage, 0)
        super().finish(check, storage)

    def file_offset(self, storage: Storage) -> int | None:
        return self.source.start + self.position(storage) if self.source.placed else None

    def map(self, storage: Storage) -> Bytes | None:
        whole = self.source.map() if self.mmap and storage.nbytes else None
        if whole is None:
            return None
        position = self.position(storage)
        if (self.source.start + position) % (storage.dtype.itemsize if storage.dtype else 8):
            return None
        self.source._check_range(position, storage.nbytes)
        return np.frombuffer(whole, np.uint8, storage.nbytes, position)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        source, position = self.source, self.position(storage)
        if not source.placed:  # Its bytes will be sent along, so they had better be few.
            source, position = Window(source, position, storage.nbytes), 0
        crc, has_data = self.checksum(storage), self.has_data(storage)
        return ExtentStore(
            source, self.limits, crc=crc, has_data=has_data, mmap=self.mmap
        ), position

    def extents(self, storages: Sequence[Storage], sizes: Array) -> tuple[Array, Array]:
        """Where the bytes needed for each storage start and end in the source."""
        starts = np.array([self.position(storage) for storage in storages], np.int64)
        return starts, starts + sizes

    def find_in_block(self, storages: Sequence[Storage], block: Bytes, base: int) -> Array | None:
        """Check storages in a block read from `base`, and give their offsets in it.

        None sends them down the plain path, which says what is wrong.
        """
        return np.array([self.position(storage) for storage in storages], np.int64) - base

    def neighbours(self, starts: Array, ends: Array) -> Iterator[Array]:
        """The indices of the small extents, in groups that are each worth one read."""
        small = np.flatnonzero(ends - starts <= self.piece // 8)
        small = small[np.argsort(starts[small], kind="stable")]
        return (small[a:b] for a, b in _runs(starts[small], ends[small], self.gap))

    def read_many(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        if len(storages) < _MIN_SHARED:
            is_brief = not self.remote and max(map(_size_of, storages), default=0) <= SMALL
            return self._read_few(storages, meter) if is_brief else read_each(storages, meter)
        self.source.check_unchanged()
        placed: dict[Storage, Placed] = {}
        sizes = np.fromiter(map(_size_of, storages), np.int64, len(storages))
        starts, ends = self.extents(storages, sizes)

        def read_block(members: Array) -> int:
            base, end = int(starts[members[0]]) & -64, int(ends[members[-1]])
            run = list(map(storages.__getitem__, members.tolist()))
            found = self._read_block(run, sizes[members], base, end)
            placed.update(zip(run, found, strict=False))
            return int(sizes[members].sum()) if found else 0

        jobs: list[Job] = [partial(read_block, run) for run in self.neighbours(starts, ends)]
        run_jobs(jobs, meter, parallel=self.source.remote and self.parallel)
        self._check_all_readable(storages)
        if len(placed) < len(storages):
            rest = [storage for storage in storages if storage not in placed]
            placed.update(zip(rest, read_each(rest, meter), strict=True))
        return list(map(placed.__getitem__, storages))

    def _read_few(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        """Small ones in turn, since jobs or a shared block would take longer to set up."""
        self._check_all_readable(storages)
        placed: list[Placed] = []
        for storage in storages:
            buffer = np.empty(storage.nbytes, np.uint8)
            self._read_and_compare(storage, buffer.data)
            placed.append((buffer, 0))
            meter.advance(storage.nbytes)
        self._check_all_readable(storages)
        return placed

    def _check_all_readable(self, storages: Sequence[Storage]) -> None:
        """One answer holds for all, unless the file was written to."""
        for storage in storages:
            self.check_readable(storage, 0)
            if not self.source.writes_seen:
                break

    def _read_block(
        self, storages: list[Storage], sizes: Array, base: int, end: int
    ) -> list[Placed]:
        if end > self.source.size:
            return []
        block = np.empty(end - base, np.uint8)
        self.source.read_into(base, block.data)
        offsets = self.find_in_block(storages, block, base)
        if offsets is None:
            return []
        if len(block) <= sizes.sum() + _SLACK * len(sizes) and not (offsets % _ALIGNMENT).any():
            return list(zip(repeat(block), offsets.tolist()))
        bounds = zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        return [(block[low:high].copy(), 0) for low, high in bounds]


class ExtentStore(SourceStore):
    """One storage that was already found in its source, with what is known of it.

    It serves a file of a folder, a record that was salvaged, and any storage that is sent to
    another process without its file's directory.
    """

    batches = False

    def __init__(
        self,
        source: Source,
        limits: Limits,
        *,
        crc: int | None = None,
        place: str | None = None,
        has_data: bool = True,
        has_offset: bool = True,
        mmap: bool = False,
    ) -> None:
        super().__init__(source, limits, mmap=mmap)
        self._crc = crc
        self._place = place
        self._has_data = has_data
        self._has_offset = has_offset

    def checksum(self, storage: Storage) -> int | None:
        return self._crc

    def place(self, storage: Storage) -> str | None:
        return self._place

    def has_data(self, storage: Storage) -> bool:
        return self._has_data

    def file_offset(self, storage: Storage) -> int | None:
        return super().file_offset(storage) if self._has_offset else None

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return (self, storage._slot) if self.source.placed else super().portable(storage)


def _runs(starts: Array, ends: Array, gap: int) -> Iterator[tuple[int, int]]:
    """Cut sorted extents into runs of about a block, at wide gaps and at overlaps too."""
    between = starts[1:] - ends[:-1]
    breaks = np.flatnonzero((between > gap) | (between < 0)) + 1
    first = 0
    for last in [*breaks.tolist(), len(starts)]:
        while first < last:
            count = int(np.searchsorted(ends[first:last], starts[first] + _BLOCK)) + 1
            yield first, min(first + count, last)
            first = min(first + count, last)
