"""Storages, and the stores that supply their bytes.

A `Storage` is only a size, a device tag and a slot in a `Store`. The store knows where the bytes
are, and one store serves a whole file: that keeps 200,000 storages cheap, and lets neighbours be
read together. To add a new home for bytes, subclass `Store` and supply `read_into`.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ..dtypes import Array, Bytes, DType, is_torchs
from ..errors import Advice, CorruptError, Error, NoDataError, UnsupportedError
from ..files.crc import crc_function, join_crcs
from ..files.transfer import PIECE, SPAN, Job, Meter, ranges, run_jobs
from ..limits import DEFAULT_LIMITS, KiB
from ..text import escape, format_bytes, quote
from ..values import Device

if TYPE_CHECKING:
    from .view import View

_V = TypeVar("_V")
Placed = tuple[Bytes, int]
"""A buffer, and the offset in it at which a storage's bytes begin."""


class Storage:
    """A run of bytes with a size and a device tag, which any number of tensors can view.

    `dtype` is the element type that the file gives it, or None if it is untyped.
    """

    __slots__ = ("_slot", "_store", "device", "dtype", "nbytes")

    def __init__(
        self, store: Store, slot: Any, nbytes: int, dtype: DType | None = None, device: str = "cpu"
    ) -> None:
        self._store = store
        self._slot = slot
        self.nbytes = nbytes
        self.dtype = dtype
        self.device = device

    @staticmethod
    def from_array(array: Array, *, typed: bool = True, device: str | Device = "cpu") -> Storage:
        """A storage of the elements of `array` in C order. They are not copied."""
        from .arrays import ArrayStore, plain_array

        array = plain_array(array)
        dtype = DType(array.dtype)
        if device_tag(device) == "meta":
            return Storage.empty(array.nbytes, dtype if typed else None, device=device)
        store = ArrayStore(array)
        return Storage(store, 0, array.nbytes, dtype if typed else None, device_tag(device))

    @staticmethod
    def empty(nbytes: int, dtype: object = None, *, device: str | Device = "cpu") -> Storage:
        """A storage with no data: reserved space, or a meta storage with `device="meta"`."""
        element = None if dtype is None else DType(dtype)
        if type(nbytes) is not int or not 0 <= nbytes < 1 << 63:
            raise UnsupportedError(f"a storage cannot have {quote(nbytes)} bytes")
        if element is not None and nbytes % element.itemsize:
            raise UnsupportedError(f"{nbytes:,} bytes are not whole {element.name} elements")
        return Storage._without_data(nbytes, element, device_tag(device))

    @staticmethod
    def _without_data(nbytes: int, dtype: DType | None, device: str) -> Storage:
        return Storage(EmptyStore(), 0, nbytes, dtype, device)

    @property
    def has_data(self) -> bool:
        """False if the storage is meta or reserved."""
        return self._store.has_data(self)

    @property
    def file_offset(self) -> int | None:
        """Where the bytes begin in their file, or None if they do not lie plainly in one."""
        return self._store.file_offset(self)

    def read(self) -> bytes:
        """All the bytes, little-endian, checked against their CRC if one is recorded."""
        return self._read(0, self.nbytes).tobytes()

    @property
    def _tag(self) -> str:
        return self._store.tag

    @property
    def _is_empty(self) -> bool:
        """Whether it is meta, or reserved space in no file yet."""
        return type(self._store) is EmptyStore

    @property
    def _identity(self) -> Hashable:
        """Equal for storages that stand for the same bytes."""
        return id(self._store), self._slot

    def _read(self, start: int, stop: int) -> Bytes:
        self._store.check_readable(self, stop - start)
        out = np.empty(stop - start, np.uint8)
        self._read_into(start, out.data)
        return out

    def _read_into(self, start: int, out: memoryview) -> None:
        """A read of the whole storage is checked against its CRC; a partial one cannot be."""
        run_jobs(self._store.read_jobs(self, start, out), parallel=self._store.parallel)

    def _stream(self) -> Iterator[memoryview]:
        """All the bytes, in pieces that last until the next. The CRC is checked at the end."""
        store, crc32, crc = self._store, crc_function(), 0
        checked = store.checksum(self) is not None
        for piece in store.pieces(self, 0, self.nbytes):
            crc = crc32(piece, crc) if checked else 0
            yield piece
        store.confirm(self, crc)

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (*self._store.portable(self), self.nbytes, self.dtype, self.device)

    def __repr__(self) -> str:
        kind = self.dtype.name if self.dtype else "untyped"
        absent = "" if self.has_data else ", no data"
        return f"<Storage {format_bytes(self.nbytes)}, {kind}, {escape(self.device)}{absent}>"


def device_tag(device: str | Device) -> str:
    """A checked device tag. It is interned, as torch's own are, so that it is pickled once."""
    if type(device) is str and device == "cpu":
        return "cpu"
    device = str(device) if is_torchs(device, "device") else device
    parsed = device if isinstance(device, Device) else Device(device)
    # torch drops the index of these two when it saves, and cannot load a tag that has one.
    return sys.intern(parsed.type if parsed.type in ("cpu", "meta") else str(parsed))


class Store:
    """Supplies the little-endian bytes of storages. Every method is safe on several threads."""

    file: str | None = None  # for messages
    limits = DEFAULT_LIMITS
    parallel = False  # whether reading on several threads is faster
    piece = PIECE  # the best size for one read
    gap = 1 * KiB  # unwanted bytes that cost less to read than a second call does
    tag = "storage"  # the very string object that opened this file's persistent ids

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        """Fill `out` with the storage's bytes from `start` on, unchecked."""
        raise NotImplementedError

    def has_data(self, storage: Storage) -> bool:
        return True

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        """Raise now, before `nbytes` are allocated, if reading them is bound to be refused."""

    def is_sequential(self, storage: Storage) -> bool:
        """Whether the bytes are best taken in one pass, through `pieces`."""
        return False

    def file_offset(self, storage: Storage) -> int | None:
        return None

    def map(self, storage: Storage) -> Bytes | None:
        """The bytes without reading them, if they are in memory or mapping was asked for."""
        return None

    def gather(self, storage: Storage, view: View, dtype: np.dtype[Any]) -> Array | None:
        """The elements of `view`, if this store has a better way to them than byte ranges."""
        return None

    def checksum(self, storage: Storage) -> int | None:
        """The CRC-32 that the storage's bytes must have, if one is recorded and wanted."""
        return None

    def is_checked(self, storage: Storage) -> bool:
        """Whether reading the whole storage would detect damage."""
        return self.checksum(storage) is not None

    def place(self, storage: Storage) -> str | None:
        """What messages call the storage."""
        return None

    def assign(self, storage: Storage, view: View, index: Any, value: Any) -> None:
        raise UnsupportedError(
            "this tensor is read-only; change its .numpy() and save that, or open a skeleton "
            "with mode 'r+'"
        )

    def is_filled(self, storage: Storage, view: View, index: Any) -> bool:
        return self.has_data(storage)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        """A store and slot for the same bytes that are light enough to pickle."""
        return self, storage._slot

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes from `start` to `stop`, unchecked, in pieces that last until the next."""
        buffer = np.empty(min(self.piece, stop - start), np.uint8).data
        for low, high in ranges(start, stop, self.piece):
            self.read_into(storage, low, buffer[: high - low])
            yield buffer[: high - low]

    def confirm(self, storage: Storage, crc: int) -> None:
        """Raise if `crc`, computed over the whole storage, is not the recorded one."""
        recorded = self.checksum(storage)
        if recorded is not None and recorded != crc:
            raise self.blame(storage, crc_mismatch(crc, recorded))

    def blame(self, storage: Storage, error: Error) -> Error:
        """Tie an error to a storage, so that callers can name the tensors on it."""
        error._storage = storage._identity
        return error.at(file=self.file, place=self.place(storage))

    def read_many(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        """Read whole storages, checked, each into writable memory that no other overlaps."""
        placed: list[Placed] = []
        jobs: list[Job] = []
        for storage in storages:
            self.check_readable(storage, storage.nbytes)
            placed.append((np.empty(storage.nbytes, np.uint8), 0))
            jobs += self.read_jobs(storage, 0, placed[-1][0].data)
        worthwhile = sum(storage.nbytes for storage in storages) > PIECE
        run_jobs(jobs, meter, parallel=self.parallel and worthwhile)
        return placed

    def read_jobs(self, storage: Storage, start: int, out: memoryview) -> list[Job]:
        """Jobs that fill `out` between them. The last to end checks the CRC of a whole read."""
        whole = len(out) == storage.nbytes
        if whole and self.is_sequential(storage):
            return [partial(_copy_stream, storage, out)]
        checked = whole and self.checksum(storage) is not None
        spans = list(ranges(0, len(out), max(SPAN, self.piece))) or [(0, 0)]
        if self.is_sequential(storage):
            spans = [(0, len(out))]
        crc32 = crc_function()
        crcs: dict[int, tuple[int, int]] = {}

        def read_span(low: int, high: int) -> int:
            crc = 0
            for at, end in ranges(low, high, self.piece) if checked and high else [(low, high)]:
                self.read_into(storage, start + at, out[at:end])
                crc = crc32(out[at:end], crc) if checked else 0
            crcs[low] = crc, high - low
            if checked and len(crcs) == len(spans):
                self.confirm(storage, join_crcs(crcs[at] for at, _ in spans))
            return high - low

        return [partial(read_span, low, high) for low, high in spans]


def _copy_stream(storage: Storage, out: memoryview) -> int:
    at = 0
    for piece in storage._stream():
        out[at : at + len(piece)] = piece
        at += len(piece)
    return at


def crc_mismatch(computed: int, recorded: int) -> CorruptError:
    return CorruptError(
        f"the bytes have CRC-32 {computed:08x}, but {recorded:08x} was recorded: "
        "the file is damaged",
        advice=Advice.naming(
            "fetch it again, or pass {} to take the bytes as they are",
            ("verify=False", "--no-verify"),
        ),
    )


class EmptyStore(Store):
    """No bytes at all: the storage is meta, or is reserved space in a file yet to be written."""

    def has_data(self, storage: Storage) -> bool:
        return False

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        if storage.device == "meta":
            cause = "it is on the meta device, so it has a size but no data"
        else:
            cause = (
                "it is reserved space with no data; write it with skip_data=True or "
                "ptfmt.create, then fill it"
            )
        raise self.blame(storage, NoDataError(cause))

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self.check_readable(storage, len(out))


class FileStorageMap(Generic[_V]):
    """Values for storages that lie in files. It keeps no storage alive, and no file open."""

    def __init__(self) -> None:
        self._by_store: WeakKeyDictionary[Store, dict[Any, _V]] = WeakKeyDictionary()

    def get(self, storage: Storage) -> _V | None:
        return self._by_store.get(storage._store, {}).get(storage._slot)

    def set(self, storage: Storage, value: _V) -> None:
        """A storage in memory is passed over, since its bytes may change."""
        if storage._store.file is not None:
            self._by_store.setdefault(storage._store, {})[storage._slot] = value
