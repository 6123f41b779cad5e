"""Stores whose bytes lie plainly in a file, or in another storage."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from .._dtypes import UINT8, Array, Bytes, DType
from .._errors import Error
from .._io.source import Maps, Source, Window
from .._io.threads import SPAN
from .._io.width import REQUEST
from .._limits import KiB, Limits
from .ahead import neighbours
from .check import Check, sources_of
from .storage import Storage
from .store import DerivedStore, Placed, ReadHints, Store
from .view import View

ALIGNMENT = 16  # enough for every dtype
_SLACK = 192  # unused bytes per storage that a shared block may keep: a zip record's framing
_MIN_SHARED = 8  # storages; fewer are not worth reading in a block, unless reads are requests
_MAX_HEADER = 16 * KiB


class SourceStore(Store):
    """Storages that lie plainly in a source. A slot is the offset of the first byte.

    Small neighbours are read together, and then share one block of memory.
    """

    source: Source

    def __init__(self, source: Source, limits: Limits, *, mmap: bool = False) -> None:
        self.source = source
        self.limits = limits
        self.mmap = mmap
        self.file = source.name
        span = REQUEST if source.remote else SPAN
        self.hints = ReadHints(
            source.parallel, source.remote, piece=source.piece, span=span, gap=source.gap
        )

    def position(self, storage: Storage) -> int:
        """The offset in the source of the storage's first byte."""
        position: int = storage._slot
        return position

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        self.source.read_into(self.position(storage) + start, out)

    def read_rows(self, storage: Storage, start: int, step: int, rows: Array, check: Check) -> None:
        try:
            self.source.read_rows(self.position(storage) + start, step, rows)
        except Error as error:
            raise storage._blame(error) from None
        check.include(storage)

    def read_many(self, storages: Sequence[Storage], check: Check) -> list[Placed]:
        if len(storages) < _MIN_SHARED and not self.source.remote:
            return super().read_many(storages, check)
        starts, ends = self.extents(storages)
        placed: dict[Storage, Placed] = {}
        for members in neighbours(starts, ends, self.hints.gap):
            run = list(map(storages.__getitem__, members.tolist()))
            base, end = int(starts[members[0]]) & -64, int(ends[members[-1]])
            found = self._read_block(run, base, end) or super().read_many(run, check)
            placed.update(zip(run, found, strict=True))
        return list(map(placed.__getitem__, storages))

    def _read_block(self, storages: list[Storage], base: int, end: int) -> list[Placed]:
        """Nothing, if something is amiss: reading each alone then says what."""
        if end > self.source.size:
            return []
        block = np.empty(end - base, np.uint8)
        try:
            self.source.read_into(base, block.data)
        except Error as error:
            raise storages[0]._blame(error) from None
        offsets, sizes = self.find_in_block(storages, block, base), sizes_of(storages)
        if offsets is None:
            return []
        if len(block) <= sizes.sum() + _SLACK * len(sizes) and _are_aligned(storages, offsets):
            return list(zip(repeat(block), offsets.tolist()))
        bounds = zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        return [(block[low:high].copy(), 0) for low, high in bounds]

    def find_in_block(self, storages: Sequence[Storage], block: Bytes, base: int) -> Array | None:
        """The offsets of storages in a block read from `base`, unless their framing is unusual."""
        return self.extents(storages)[0] - base

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array]:
        starts = np.fromiter(map(attrgetter("_slot"), storages), np.int64, len(storages))
        return starts, starts + sizes_of(storages)

    def locate(self, storage: Storage) -> int | None:
        return self.source.start + self.position(storage) if self.source.placed else None

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes | None:
        whole = self.source.map(own) if self.mmap and storage.nbytes else None
        if whole is None:
            return None
        position = self.position(storage)
        if (self.source.start + position) % (storage.dtype.itemsize if storage.dtype else 8):
            return None
        self.source.check_range(position, storage.nbytes)
        return np.frombuffer(whole, np.uint8, storage.nbytes, position)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        source, position = self.source, self.position(storage)
        if not source.placed:  # Its bytes will be sent along, so they had better be few.
            source, position = Window(source, position, storage.nbytes), 0
        store = ExtentStore(source, self.limits, crc=self.checksum(storage), mmap=self.mmap)
        store.verify = self.verify
        return store, position


class ExtentStore(SourceStore):
    """One storage that was already found in its source, with what is known of it.

    It serves a file of a folder, a record that was salvaged, and any storage that is sent to
    another process without its file's directory.
    """

    def __init__(
        self,
        source: Source,
        limits: Limits,
        *,
        crc: int | None = None,
        place: str | None = None,
        has_offset: bool = True,
        mmap: bool = False,
    ) -> None:
        super().__init__(source, limits, mmap=mmap)
        self._crc = crc
        self._place = place
        self._has_offset = has_offset

    def checksum(self, storage: Storage) -> int | None:
        return self._crc

    def place(self, storage: Storage) -> str | None:
        return self._place

    def locate(self, storage: Storage) -> int | None:
        return super().locate(storage) if self._has_offset else None

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        return (self, storage._slot) if self.source.placed else super().portable(storage)


class PartStore(DerivedStore):
    """One storage that lies inside another, and shares that one's memory when it is loaded."""

    def __init__(self, whole: Storage, start: int, nbytes: int, header: bytes) -> None:
        self.whole = whole
        self.start = start
        self._stop = start + nbytes
        self._header = header
        self.file, self.limits, self.hints = whole._store.file, whole._limits, whole._hints
        if whole.nbytes - nbytes <= _MAX_HEADER:
            self.original = whole

    def require(self, storage: Storage, view: View | None) -> None:
        self.whole._check_readable()

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        check.read(self.whole, self.start + start, out)
        if self._header and start == 0:  # This spares the check a read, or a request.
            check.note(self.whole, 0, self._header)

    def translate(self, stores: Sequence[PartStore], originals: Sequence[Bytes]) -> list[Bytes]:
        return list(map(PartStore._cut_from, stores, originals))

    def _cut_from(self, whole: Bytes) -> Bytes:
        part = whole[self.start : self._stop]
        return part.copy() if self.start % ALIGNMENT else part

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes | None:
        is_aligned = not self.start % (storage.dtype or UINT8).itemsize
        whole = self.whole._store.map(self.whole, own) if is_aligned else None
        return None if whole is None else whole[self.start : self._stop]

    def sources(self) -> list[Storage]:
        return sources_of(self.whole)

    def identity(self, storage: Storage) -> Hashable:
        return self.whole._identity, self.start, self._stop

    def locate(self, storage: Storage) -> int | None:
        start = self.whole.file_offset
        return None if start is None else start + self.start


def part_of(whole: Storage, start: int, nbytes: int) -> Storage:
    """Some of the elements of a storage in a file."""
    store = whole._store
    if isinstance(store, PartStore):
        whole, start = store.whole, store.start + start
    return Storage(PartStore(whole, start, nbytes, b""), 0, nbytes, whole.dtype, whole.device)


def after_header(whole: Storage, header: bytes, dtype: DType | None) -> Storage:
    """The rest of a storage whose first bytes were read already, and found to be `header`."""
    nbytes = whole.nbytes - len(header)
    return Storage(PartStore(whole, len(header), nbytes, header), 0, nbytes, dtype, whole.device)


def alignment_of(storage: Storage) -> int:
    """What its address must be a multiple of. Any dtype may view one that is untyped."""
    return ALIGNMENT if storage.dtype is None else storage.dtype.itemsize


def _are_aligned(storages: Sequence[Storage], offsets: Array) -> bool:
    if not (offsets % ALIGNMENT).any():
        return True
    return not (offsets % np.fromiter(map(alignment_of, storages), np.int64, len(storages))).any()


def sizes_of(storages: Sequence[Storage]) -> Array:
    return np.fromiter(map(attrgetter("nbytes"), storages), np.int64, len(storages))
