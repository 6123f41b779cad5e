"""Storages in records that can be read only from their start."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import Error
from .._io.forks import call_after_fork
from .._io.source import Source
from .._io.temporary import Replayed, Scratch
from .._io.threads import Meter
from .._limits import KiB, Limits
from .._storage.storage import Check, Placed, Storage, Store, read_each
from .compressed import Packed
from .records import STORED
from .stores import RecordStore

_MAX_CURSORS = 32  # Each holds a decompressor, or a temporary file.
_MAX_STARTS = 2  # A record whose cursor is lost more often than this is unpacked for good.
_MAX_SKIP = 16 * KiB  # more than the header of a .npy file


class CompressedStore(Store):
    """A slot is a `Packed`, which checks its own CRC when it is read to its end.

    Reads at any offset share one cursor for each record, so that any order takes linear time. A
    pass that goes straight through a record has a cursor of its own.
    """

    parallel = True  # The decompressors release the GIL.
    sequential = True

    def __init__(self, file: str | None, limits: Limits) -> None:
        self.file = file
        self.limits = limits
        self._lock = threading.Lock()
        self._cursors: dict[Any, Source] = {}  # the most recently used comes last
        self._starts: Counter[Any] = Counter()
        self._unpacked: dict[Any, Source] = {}
        self._scratch = Scratch()
        call_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def packed(self, storage: Storage) -> Packed:
        packed: Packed = storage._slot
        return packed

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        self.packed(storage).payload.check_unchanged()

    def has_checksum(self, storage: Storage) -> bool:
        return bool(self.packed(storage).crc)

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self.packed(storage).payload.check_open()
        try:
            self._shared_cursor(storage).read_into(start, out)
        except Error as error:
            raise self.error_at(storage, error) from None

    def read_under(self, check: Check, storage: Storage, start: int, out: memoryview) -> None:
        cursor = self._own_cursor(check, storage, start)
        if cursor is None:
            self.read_into(storage, start, out)
        else:
            try:
                cursor.read_into(start, out)
            except Error as error:
                raise self.error_at(storage, error) from None
        stop = start + len(out)
        if out and stop == storage.nbytes:
            storage._is_sound, cursor = True, None
        check.cursors[storage] = None if cursor is None else (cursor, stop)

    def read_small(self, storage: Storage, out: memoryview, thorough: bool) -> None:
        """A cursor would take longer to set up than the record takes to unpack."""
        if out:
            packed = self.packed(storage)
            try:
                out[:] = b"".join(packed.pieces())
            except Error as error:
                raise self.error_at(storage, error) from None
            storage._is_sound = True
        self.check_readable(storage, 0)

    def finish(self, check: Check, storage: Storage) -> None:
        check.cursors.pop(storage, None)
        self.check_readable(storage, 0)
        if check.is_due(storage) and storage.nbytes and not storage._is_sound:
            try:
                deque(self.packed(storage).pieces(), maxlen=0)
            except Error as error:
                raise self.error_at(storage, error) from None
            storage._is_sound = True

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return CompressedStore(self.file, self.limits), self.packed(storage)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompressedStore, (self.file, self.limits)

    def _own_cursor(self, check: Check, storage: Storage, start: int) -> Source | None:
        """Take the pass's cursor, if this read carries on from its last."""
        packed = self.packed(storage)
        if storage is not check.root:
            if not packed.payload.pinned:  # A change would show only at an end never reached.
                return None
            if storage._is_sound:  # It was unpacked before, so many views may be about to come.
                return None
        state: tuple[Source | None, int] | None = check.cursors.pop(storage, (None, 0))
        if state is None:  # The pass has left the straight path once, and may do so again.
            return None
        cursor, position = state
        if not 0 <= start - position <= _MAX_SKIP:
            return None
        return cursor or Replayed(packed.pieces, packed.size, packed.payload.name)

    def _shared_cursor(self, storage: Storage) -> Source:
        slot = storage._slot
        with self._lock:
            if slot in self._unpacked:
                return self._unpacked[slot]
            cursor = self._cursors.pop(slot, None)
            if cursor is None:
                packed = self.packed(storage)
                payload = packed.payload
                self._starts[slot] += 1
                if self._starts[slot] > _MAX_STARTS:
                    self._unpacked[slot] = self._scratch.append(packed.pieces())
                    return self._unpacked[slot]
                at_once = not payload.pinned
                cursor = Replayed(packed.pieces, packed.size, payload.name, at_once=at_once)
            self._cursors[slot] = cursor
            if len(self._cursors) > _MAX_CURSORS:
                del self._cursors[next(iter(self._cursors))]
            return cursor


class CompressedRecordStore(CompressedStore):
    """A slot is the index of a record, whose header is read only when the record is."""

    batches = True

    def __init__(self, in_place: RecordStore) -> None:
        super().__init__(in_place.file, in_place.limits)
        self.gap = in_place.gap
        self._archive = in_place.archive
        self._in_place = in_place

    def packed(self, storage: Storage) -> Packed:
        try:
            return self._archive.packed(storage._slot, verify=self._in_place.verify)
        except Error as error:
            raise self.error_at(storage, error) from None

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        self._in_place.check_readable(storage, nbytes)
        self.packed(storage)  # Its header says whether it can be unpacked, and within the limits.

    def place(self, storage: Storage) -> str:
        return self._archive.place(storage._slot)

    def has_checksum(self, storage: Storage) -> bool:
        return self._in_place.has_checksum(storage)

    def file_offset(self, storage: Storage) -> int | None:
        return self._in_place.file_offset(storage) if self._is_stored(storage) else None

    def read_many(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        source, in_place = self._archive.source, self._in_place
        if all(map(self._is_stored, storages)):
            return in_place.read_many(storages, meter)
        if not source.remote:
            return read_each(storages, meter)
        # Small neighbours are fetched in one request, and unpacked while it is at hand.
        starts, ends = in_place.extents(storages, np.array([s.nbytes for s in storages]))
        placed: dict[Storage, Placed] = {}
        for members in in_place.neighbours(starts, ends):
            source.prefetch(int(starts[members[0]]), int(ends[members[-1]]))
            run = [storages[index] for index in members.tolist()]
            placed.update(zip(run, read_each(run, meter), strict=True))
        rest = [storage for storage in storages if storage not in placed]
        placed.update(zip(rest, read_each(rest, meter), strict=True))
        return [placed[storage] for storage in storages]

    def _is_stored(self, storage: Storage) -> bool:
        return bool(self._archive.directory.methods[storage._slot] == STORED)
