"""Storages in records that can be read only from their start."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from ..dtypes import Bytes
from ..errors import Error
from ..files.temporary import Replayed
from ..files.transfer import Job, Meter
from ..limits import Limits
from ..storage.storage import Placed, Storage, Store
from .compressed import Packed
from .reader import Archive
from .records import STORED
from .stores import RecordStore

_MOST_CURSORS = 32  # each holds a decompressor, or a temporary file


class PackedStore(Store):
    """A slot is a `Packed`, which checks its own CRC when it is read to its end."""

    parallel = True  # the decompressors release the GIL

    def __init__(self, file: str | None, limits: Limits) -> None:
        self.file = file
        self.limits = limits
        self._lock = threading.Lock()
        self._cursors: dict[Any, Replayed] = {}

    def packed(self, storage: Storage) -> Packed:
        packed: Packed = storage._slot
        return packed

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        self.packed(storage).payload.check_open()

    def is_sequential(self, storage: Storage) -> bool:
        return True

    def is_checked(self, storage: Storage) -> bool:
        return bool(self.packed(storage).crc)

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self.check_readable(storage, len(out))
        with self._lock:
            cursor = self._cursors.pop(storage._slot, None) or self._cursor(storage, whole=False)
            self._cursors[storage._slot] = cursor
            if len(self._cursors) > _MOST_CURSORS:
                del self._cursors[next(iter(self._cursors))]
        try:
            cursor.read_into(start, out)
        except Error as error:
            raise self.blame(storage, error) from None

    def read_jobs(self, storage: Storage, start: int, out: memoryview) -> list[Job]:
        if len(out) < storage.nbytes:
            return super().read_jobs(storage, start, out)

        def read_whole() -> int:
            try:
                self._cursor(storage, whole=True).read_into(0, out)
            except Error as error:
                raise self.blame(storage, error) from None
            return len(out)

        return [read_whole]

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        # A store of its own has a cursor that no other reader can move or evict.
        own = PackedStore(self.file, self.limits)
        try:
            yield from Store.pieces(own, Storage(own, self.packed(storage), stop), start, stop)
        except Error as error:
            raise self.blame(storage, error) from None

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return PackedStore(self.file, self.limits), self.packed(storage)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedStore, (self.file, self.limits)

    def _cursor(self, storage: Storage, *, whole: bool) -> Replayed:
        packed = self.packed(storage)
        at_once = not (whole or packed.payload.pinned)
        return Replayed(packed.pieces, packed.size, packed.payload.name, at_once=at_once)


class MixedStore(PackedStore):
    """An archive in which not every record can be read in place. A slot is a record's index."""

    def __init__(self, plain: RecordStore) -> None:
        super().__init__(plain.file, plain.limits)
        self.archive: Archive = plain.archive
        self.gap = plain.gap
        self._plain = plain
        self._is_plain = (self.archive.directory.methods == STORED).tolist()

    def _home(self, storage: Storage, nbytes: int) -> Store:
        """What reads `nbytes` of a record. Of a source that may change, only a CRC is trusted."""
        trusted = self.archive.source.pinned or nbytes == storage.nbytes
        return self._plain if trusted and self._is_plain[storage._slot] else cast(Store, super())

    def packed(self, storage: Storage) -> Packed:
        try:
            return self.archive.packed(storage._slot, verify=self._plain.verify)
        except Error as error:
            raise self.blame(storage, error) from None

    def place(self, storage: Storage) -> str:
        return self._plain.place(storage)

    def is_checked(self, storage: Storage) -> bool:
        return self._plain.is_checked(storage)

    def is_sequential(self, storage: Storage) -> bool:
        return not self._is_plain[storage._slot]

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self._home(storage, 0).read_into(storage, start, out)

    def read_jobs(self, storage: Storage, start: int, out: memoryview) -> list[Job]:
        return self._home(storage, len(out)).read_jobs(storage, start, out)

    def read_many(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        if not any(map(self.is_sequential, storages)):
            return self._plain.read_many(storages, meter)
        if not self.archive.source.remote:
            return super().read_many(storages, meter)
        # Small neighbours are fetched in one request, and unpacked while it is at hand.
        starts, ends = self._plain.extents(storages, np.array([s.nbytes for s in storages]))
        placed: dict[Storage, Placed] = {}
        for members in self._plain.neighbours(starts, ends):
            self.archive.source.prefetch(int(starts[members[0]]), int(ends[members[-1]]))
            run = [storages[index] for index in members.tolist()]
            placed.update(zip(run, super().read_many(run, meter), strict=True))
        rest = [storage for storage in storages if storage not in placed]
        placed.update(zip(rest, super().read_many(rest, meter), strict=True))
        return [placed[storage] for storage in storages]

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        return self._home(storage, stop - start).pieces(storage, start, stop)

    def checksum(self, storage: Storage) -> int | None:
        return None if self.is_sequential(storage) else self._plain.checksum(storage)

    def file_offset(self, storage: Storage) -> int | None:
        return None if self.is_sequential(storage) else self._plain.file_offset(storage)

    def map(self, storage: Storage) -> Bytes | None:
        return None if self.is_sequential(storage) else self._plain.map(storage)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return self._home(storage, 0).portable(storage)
