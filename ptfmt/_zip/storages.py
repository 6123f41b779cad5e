"""Giving each record of an archive the store that can read it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import repeat

from .._dtypes import DType
from .._storage.storage import Storage
from .._storage.store import Store
from .reader import Archive
from .records import STORED
from .stores import RecordStore, ReservedStore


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

    def hand_over(self, storages: Iterable[Storage], successor: Store) -> None:
        """Let a store whose slots are indices too supply those of `storages` that are records."""
        for storage in storages:
            if storage._store in self._stores:
                storage._store = successor
        self._stores.append(successor)

    def _store_of(self, index: int) -> Store:
        if index in self._reserved:
            return self._reserved[index]
        if self._compressed is None:
            return self.in_place
        # A source that may change unnoticed is trusted only as far as a CRC goes, so its records
        # are read from end to end even if they are not compressed.
        is_plain = self.archive.directory.methods[index] == STORED and self.archive.source.pinned
        return self.in_place if is_plain else self._compressed
