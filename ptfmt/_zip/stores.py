"""Storages that are the records of a zip archive."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from .._dtypes import Array, Bytes
from .._errors import Error
from .._io.crc import crc_function
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .reader import Archive


class RecordStore(SourceStore):
    """Records that can be read in place. A slot is the index of a record."""

    def __init__(self, archive: Archive, *, verify: bool, mmap: bool) -> None:
        super().__init__(archive.source, archive.budget.limits, mmap=mmap)
        self.archive = archive
        self.verify = verify

    def position(self, storage: Storage) -> int:
        try:
            return self.archive.locate(storage._slot)
        except Error as error:
            raise self.error_at(storage, error) from None

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        try:
            payload = self.archive.read_short(storage._slot)
        except Error as error:
            raise self.error_at(storage, error) from None
        if payload is None:
            super().read_into(storage, start, out)
        else:
            out[:] = payload[start : start + len(out)]

    def checksum(self, storage: Storage) -> int | None:
        # torch writes 0 for reserved space, and for everything when its CRCs are turned off.
        crc = self.archive.directory.crc(storage._slot)
        return crc if self.verify and crc else None

    def recorded_crc(self, storage: Storage) -> int | None:
        return self.archive.directory.crc(storage._slot)

    def place(self, storage: Storage) -> str:
        return self.archive.place(storage._slot)

    def extents(self, storages: Sequence[Storage], sizes: Array) -> tuple[Array, Array]:
        indices = _indices(storages)
        return self.archive.directory.headers[indices], self.archive.directory.ends[indices]

    def find_in_block(self, storages: Sequence[Storage], block: Bytes, base: int) -> Array | None:
        indices, entries = _indices(storages), self.archive.directory
        offsets = self.archive.locate_in_block(indices, block, base)
        if offsets is None or not self.verify:
            return offsets
        crc32, data, recorded = crc_function(), block.data, entries.crcs[indices]
        bounds = zip(offsets.tolist(), (offsets + entries.sizes[indices]).tolist(), strict=True)
        computed = np.array([crc32(data[start:end]) for start, end in bounds], np.uint32)
        return None if ((computed != recorded) & (recorded != 0)).any() else offsets


def _indices(storages: Sequence[Storage]) -> Array:
    return np.fromiter(map(attrgetter("_slot"), storages), np.int64, len(storages))
