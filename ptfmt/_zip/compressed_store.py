"""Storages in records that can be read only from their start.

A read that goes straight through a record streams it. Any other unpacks the record, once, to a
temporary file, so that any order of reading takes linear time.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import Error
from .._io.forks import call_after_fork
from .._io.source import Source
from .._io.temporary import Cursor, Scratch
from .._limits import KiB, Limits
from .._storage.ahead import neighbours
from .._storage.check import Check
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .._storage.store import DerivedStore, Placed, ReadHints, Store
from .._storage.view import View
from .compressed import Packed
from .reader import Archive
from .records import STORED

_MAX_SKIP = 16 * KiB  # more than the header of a .npy file


class CompressedStore(Store):
    """The records that `packed` gives by slot."""

    source: Source
    hints = ReadHints(parallel=True, sequential=True)  # The decompressors release the GIL.

    def __init__(self, source: Source, limits: Limits, verify: bool) -> None:
        self.source = source
        self.file = source.name
        self.limits = limits
        self.verify = verify
        self._lock = threading.Lock()
        self._streamed: set[Any] = set()
        self._unpacked: dict[Any, Source] = {}
        self._scratch = Scratch()
        call_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def packed(self, storage: Storage) -> Packed:
        raise NotImplementedError

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        self.source.check_open()
        cursor = self._cursor_at(storage, start, check)
        if cursor is None:
            self._unpack(storage).read_into(start, out)
            return
        cursor.read_into(out)
        if cursor.position < storage.nbytes:
            check.kept[storage] = cursor

    def _cursor_at(self, storage: Storage, start: int, check: Check) -> Cursor | None:
        """The read's own stream of the record, if this carries on where that one stopped."""
        cursor: Cursor | None = check.kept.pop(storage, None)
        if cursor is not None:
            return cursor if cursor.position == start else None
        slot = storage._slot
        if start > _MAX_SKIP or slot in self._unpacked:
            return None
        # A record that was read before may have many more parts to come.
        if (slot in self._streamed or slot in self.checked) and not _is_all_of(check, storage):
            return None
        self._streamed.add(slot)
        cursor = Cursor(self.packed(storage).pieces())
        if start:
            skipped = memoryview(bytearray(start))
            cursor.read_into(skipped)
            check.note(storage, 0, skipped)
        return cursor

    def _unpack(self, storage: Storage) -> Source:
        """The copy has a check of its own, as a server may not send the same bytes twice."""
        with self._lock:
            if storage._slot not in self._unpacked:
                pieces = self.packed(storage).checked(self.verify)
                self._unpacked[storage._slot] = self._scratch.append(pieces)
            return self._unpacked[storage._slot]

    def read_many(self, storages: Sequence[Storage], check: Check) -> list[Placed]:
        return [(self._read_whole(storage), 0) for storage in storages]

    def _read_whole(self, storage: Storage) -> Array:
        """If there is a copy, that is what a check has seen, and the file may differ by now."""
        copy = self._unpacked.get(storage._slot)
        try:
            if copy is not None:
                return np.frombuffer(bytearray(copy.read(0, copy.size)), np.uint8)
            return np.frombuffer(bytearray().join(self.packed(storage).pieces()), np.uint8)
        except Error as error:
            raise storage._blame(error) from None

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return _OneRecordStore(self.packed(storage), self.limits, self.verify), 0


class _OneRecordStore(CompressedStore):
    """A record that is sent to another process without its archive's directory."""

    def __init__(self, packed: Packed, limits: Limits, verify: bool) -> None:
        super().__init__(packed.payload, limits, verify)
        self._packed = packed

    def packed(self, storage: Storage) -> Packed:
        return self._packed

    def checksum(self, storage: Storage) -> int | None:
        return self._packed.crc

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return self, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _OneRecordStore, (self._packed, self.limits, self.verify)


class CompressedRecordStore(CompressedStore):
    """A slot is the index of a record, whose header is read only when the record is."""

    def __init__(self, archive: Archive, in_place: SourceStore) -> None:
        super().__init__(archive.source, in_place.limits, in_place.verify)
        self.hints = self.hints._replace(
            parallel=in_place.hints.parallel or not self.source.remote,
            remote=self.source.remote,
            span=in_place.hints.span,
            gap=in_place.hints.gap,
        )
        self._archive = archive
        self._in_place = in_place

    def packed(self, storage: Storage) -> Packed:
        return self._archive.packed(storage._slot)

    def require(self, storage: Storage, view: View | None) -> None:
        self._in_place.position(storage)  # Its header says whether it is within the limits.

    def read_many(self, storages: Sequence[Storage], check: Check) -> list[Placed]:
        if all(self._is_stored(each) and each._slot not in self._unpacked for each in storages):
            return self._in_place.read_many(storages, check)
        if not self.source.remote:
            return super().read_many(storages, check)
        # Neighbours are fetched in one request, and unpacked while it is at hand.
        starts, ends = self.extents(storages)
        placed: dict[Storage, Placed] = {}
        for members in neighbours(starts, ends, self.hints.gap):
            self.source.prefetch(int(starts[members[0]]), int(ends[members[-1]]))
            run = [storages[index] for index in members.tolist()]
            placed.update(zip(run, super().read_many(run, check), strict=True))
        return [placed[storage] for storage in storages]

    def checksum(self, storage: Storage) -> int | None:
        return self._in_place.checksum(storage)

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array]:
        return self._in_place.extents(storages)

    def locate(self, storage: Storage) -> int | None:
        return self._in_place.locate(storage) if self._is_stored(storage) else None

    def place(self, storage: Storage) -> str:
        return self._archive.place(storage._slot)

    def _is_stored(self, storage: Storage) -> bool:
        return bool(self._archive.directory.methods[storage._slot] == STORED)


def _is_all_of(check: Check, storage: Storage) -> bool:
    """Whether a read is sure to go to a storage's end: it is of that, or of a cast or the like."""
    root = check.root
    while root is not None and root is not storage and isinstance(root._store, DerivedStore):
        root = root._store.original
    return root is storage
