"""Storages that are the records of a zip archive."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from .._dtypes import Array, Bytes, DType
from .._errors import ASSUME_COMPLETE, ASSUME_FILLED, FINALIZE, Advice, Error, NoDataError
from .._storage.check import Check
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .._storage.store import Store
from .._storage.view import View
from .reader import Archive
from .records import STORED


class RecordStore(SourceStore):
    """Records that can be read in place. A slot is the index of a record."""

    def __init__(self, archive: Archive, *, verify: bool, mmap: bool) -> None:
        super().__init__(archive.source, archive.budget.limits, mmap=mmap)
        self.archive = archive
        self.verify = verify
        self._crcs = archive.directory.crc_list()

    def position(self, storage: Storage) -> int:
        try:
            return self.archive.locate(storage._slot)
        except Error as error:
            raise storage._blame(error) from None

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        payload = self.archive.read_short(storage._slot)
        if payload is None:
            super().read_into(storage, start, out, check)
        else:
            out[:] = payload[start : start + len(out)]

    def checksum(self, storage: Storage) -> int | None:
        # torch writes 0 for reserved space, and for everything when its CRCs are turned off.
        crc: int = self._crcs[storage._slot]
        return crc or None

    def place(self, storage: Storage) -> str:
        return self.archive.place(storage._slot)

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array]:
        indices = _indices(storages)
        return self.archive.directory.headers[indices], self.archive.directory.ends[indices]

    def find_in_block(self, storages: Sequence[Storage], block: Bytes, base: int) -> Array | None:
        return self.archive.locate_in_block(_indices(storages), block, base)


class ReservedStore(Store):
    """A skeleton's records that no journal shows to be filled. Zeros must not pass as data."""

    def __init__(self, file: str | None, records: RecordStore | None) -> None:
        self.file = file
        self.hints = self.hints._replace(may_lack_data=True)
        self._records = records

    def has_data(self, storage: Storage, view: View | None) -> bool:
        return view is not None and not view.size

    def require(self, storage: Storage, view: View | None) -> None:
        if not self.has_data(storage, view):
            cause = "it is in a skeleton that was never finalized, and no journal shows it filled"
            advice = Advice.naming(
                "if all is filled, run {} with {}; to read what is there, zeros and all, pass {}",
                FINALIZE,
                ASSUME_FILLED,
                ASSUME_COMPLETE,
            )
            raise storage._blame(NoDataError(cause, advice=advice))

    def locate(self, storage: Storage) -> int | None:
        return None if self._records is None else self._records.locate(storage)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return ReservedStore(self.file, None), storage._slot


class RecordStorages:
    """The records of an archive as storages. Only one that has compressed records pays for them."""

    def __init__(self, archive: Archive, *, verify: bool, mmap: bool) -> None:
        self.archive = archive
        self.in_place = RecordStore(archive, verify=verify, mmap=mmap)
        self._stores: list[Store] = [self.in_place]
        self._reserved: dict[int, Store] = {}
        self._compressed: Store | None = None
        if not archive.directory.is_stored or not archive.source.pinned:
            from .compressed_store import CompressedRecordStore

            self._compressed = CompressedRecordStore(archive, self.in_place)
            self._stores.append(self._compressed)

    def refuse(self, reserved: list[int]) -> None:
        """Say, before any storage is made, which records are a skeleton's reserved space."""
        self._stores.append(ReservedStore(self.in_place.file, self.in_place))
        self._reserved = dict.fromkeys(reserved, self._stores[-1])

    def serve_from(self, store: Store) -> None:
        """Say, before any storage is made, that a skeleton's own store has all the records."""
        self._stores.append(store)
        self._reserved = dict.fromkeys(range(len(self.archive.directory.names)), store)

    def storage(self, index: int, dtype: DType | None = None, device: str = "cpu") -> Storage:
        size = self.archive.directory.size(index)
        return Storage(self._store_of(index), index, size, dtype, device)

    def storages(
        self,
        indices: list[int],
        sizes: Iterable[int],
        dtypes: Iterable[DType | None],
        devices: Iterable[str],
        tag: str,
    ) -> list[Storage]:
        """`storage` in bulk, for records whose sizes the caller has checked."""
        stores: Iterable[Store] = repeat(self.in_place)
        if len(self._stores) > 1:
            stores = map(self._store_of, indices)
        return list(map(Storage, stores, indices, sizes, dtypes, devices, repeat(tag)))

    def unused(self, used: Collection[Storage]) -> list[Storage]:
        """The records that are not among `used`."""
        taken = {storage._slot for storage in used if storage._store in self._stores}
        indices = range(len(self.archive.directory.names))
        return [self.storage(index) for index in indices if index not in taken]

    def _store_of(self, index: int) -> Store:
        if index in self._reserved:
            return self._reserved[index]
        if self._compressed is None:
            return self.in_place
        # A source that may change unnoticed is trusted only as far as a CRC goes, so its records
        # are read from end to end even if they are not compressed.
        is_plain = self.archive.directory.methods[index] == STORED and self.archive.source.pinned
        return self.in_place if is_plain else self._compressed


def _indices(storages: Sequence[Storage]) -> Array:
    return np.fromiter(map(attrgetter("_slot"), storages), np.int64, len(storages))
