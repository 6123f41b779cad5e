"""Storages, the stores that supply their bytes, and the check that those bytes are sound.

A `Storage` is only a size, a device tag and a slot in a `Store`. The store knows where the bytes
are, and one store may serve a whole file: that keeps 200,000 storages cheap, and lets neighbours
be read together.

Callers speak to the storage, never to its store, and have three verbs:

    _read_into   a range of the bytes, checked if the range is the whole
    _stream      all the bytes in order, checked before the stream ends
    _copy        all the bytes as jobs for threads, checked before the last job ends

Each runs under a `Check`, which sees every read that the verb causes, down to the storages that
this one is made of. It keeps the CRC of what went by, reads at the end whatever was passed over,
and compares. So the bytes are nearly always read once, and a store that is made of others needs
no checking code of its own.

A file may also be rewritten under its reader. `check_readable` raises if it was, and is asked
before and after each verb. Only `_read_into` leaves that to its caller, who may have a million
rows to read.

A new store supplies `read_into`, and `checksum` if it has one. One that is made of other
storages subclasses `DerivedStore` or `ComputedStore` instead.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array, Bytes, DType, is_torchs
from .._errors import CREATE, Advice, CorruptError, Error, NoDataError, UnsupportedError
from .._io.crc import crc32
from .._io.maps import huge_pages
from .._io.threads import PIECE, SPAN, Job, Meter, ranges, run_jobs
from .._limits import DEFAULT_LIMITS, KiB, Limits
from .._text import escape, format_bytes, quote
from .._values import Device
from .arrays import bytes_of, is_flat, plain_array, read_bytes
from .memory import new_array, out_of_memory
from .partial_crc import PartialCrc
from .view import View

Placed = tuple[Bytes, int]
"""A buffer, and the offset in it at which a storage's bytes begin."""

TAG = "storage"  # the first word of a persistent id
SMALL = 128 * KiB  # up to this size, a storage is cheaper to move in a batch than by itself
_MAX_SHORT_RUNS = 64  # scattered short reads are cheaper to repeat than to keep account of


class Storage:
    """A run of bytes with a size and a device tag, which any number of tensors can view.

    `dtype` is the element type that the file gives it, or None if it is untyped.
    """

    __slots__ = ("_is_sound", "_slot", "_store", "_tag", "device", "dtype", "nbytes")

    def __init__(
        self,
        store: Store,
        slot: Any,
        nbytes: int,
        dtype: DType | None = None,
        device: str = "cpu",
        tag: str = TAG,
    ) -> None:
        self._store = store
        self._slot = slot
        self.nbytes = nbytes
        self.dtype = dtype
        self.device = device
        self._tag = tag  # the file's own string object, since a pickle's bytes depend on identity
        self._is_sound = False  # whether the bytes have matched their checksum

    @staticmethod
    def from_array(array: Array, *, typed: bool = True, device: str | Device = "cpu") -> Storage:
        """A storage of the elements of `array` in C order. They are not copied."""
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
        return Storage(EmptyStore(), 0, nbytes, element, device_tag(device))

    @staticmethod
    def _without_data(nbytes: int, dtype: DType | None, device: str) -> Storage:
        """`empty`, for arguments that come from a file and were checked there."""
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
        try:
            return self._read(0, self.nbytes).tobytes()
        except MemoryError:
            raise out_of_memory(format_bytes(self.nbytes)) from None

    # The three verbs.

    def _read(self, start: int, stop: int) -> Bytes:
        self._store.check_readable(self, stop - start)
        out = new_array((stop - start,))
        self._read_into(start, out.data)
        if len(out) < self.nbytes:  # A whole read has asked already.
            self._check_readable()
        return out

    def _read_into(self, start: int, out: memoryview, check: Check | None = None) -> None:
        """Fill `out` from `start` on. A store that is reading its parts passes on its `check`."""
        store = self._store
        if check is None and len(out) == self.nbytes:
            if len(out) <= SMALL:
                self._read_at_once(out, thorough=False)
            else:
                run_jobs(self._whole_jobs(out, thorough=False), parallel=store.parallel)
        elif len(out) > SPAN:
            spans = self._read_spans(start, start + len(out))
            jobs = [partial(self._read_span, start, out, check, *span) for span in spans]
            run_jobs(jobs, parallel=store.parallel)
        elif check is None:
            store.read_into(self, start, out)
        else:
            check.read_into(self, start, out)

    def _stream(self) -> Iterator[memoryview]:
        """All the bytes, in pieces that last until the next."""
        self._store.check_readable(self, 0)
        if 0 < self.nbytes <= SMALL:
            out = memoryview(bytearray(self.nbytes))
            self._read_at_once(out, thorough=True)
            yield out
            return
        yield from self._store.stream(self)

    def _copy(self, write: Callable[[int, memoryview], object]) -> Copy:
        """Jobs that call `write(offset, piece)` for all the bytes between them."""
        store, check = self._store, Check(self)
        store.check_readable(self, 0)
        # The check of a large storage computes the very CRC that the copy needs.
        is_noted = self.nbytes > SMALL and store.checksum(self) is not None

        def copy_span(start: int, stop: int) -> None:
            for piece in store.pieces(self, start, stop, check):
                if not is_noted:
                    check.note(self, start, piece)
                write(start, piece)
                start += len(piece)

        jobs = check.jobs(copy_span, self._spans(0, self.nbytes))
        return Copy(jobs, check.crc_of(self).value)

    def _check(self) -> None:
        """Check all that the storage is made of, for a caller that will read it in ranges."""
        self._store.check_readable(self, 0)
        Check().finish(self)

    def _read_at_once(self, out: memoryview, *, thorough: bool) -> int:
        """A small storage is read whole without jobs, which would take longer than the read."""
        self._store.read_small(self, out, thorough)
        return len(out)

    def _whole_jobs(self, out: memoryview, *, thorough: bool) -> list[Job]:
        if self.nbytes <= SMALL:
            return [partial(self._read_at_once, out, thorough=thorough)]
        check = Check(self, thorough=thorough)
        work = partial(self._read_span, 0, out, check)
        return check.jobs(work, self._read_spans(0, self.nbytes))

    def _read_span(
        self, start: int, out: memoryview, check: Check | None, low: int, high: int
    ) -> int:
        """Fill the part from `low` to `high` of a buffer that begins at byte `start`."""
        store = self._store
        if check is None:
            store.read_into(self, low, out[low - start : high - start])
        else:
            # A piece is still in the processor's cache when its CRC is computed.
            for at, end in ranges(low, high, high - low if store.reads_at_once else store.piece):
                check.read_into(self, at, out[at - start : end - start])
        return high - low

    def _read_spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(start, stop)] if self._store.reads_at_once else self._spans(start, stop)

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        if stop - start <= SPAN or self._store.sequential:
            return [(start, stop)]
        return list(ranges(start, stop, self._store.span))

    # What else a caller may ask.

    @property
    def _identity(self) -> Hashable:
        """Equal for storages that stand for the same bytes."""
        return self._store.identity(self)

    @property
    def _anchor(self) -> tuple[Store, Hashable]:
        return self._store.anchor(self)

    @property
    def _limits(self) -> Limits:
        """Those that its file was opened with."""
        return self._store.limits

    @property
    def _gap(self) -> int:
        """How many unwanted bytes cost less to read than a second read does."""
        return self._store.gap

    @property
    def _is_empty(self) -> bool:
        """Whether it is meta, or reserved space that is in no file yet."""
        return type(self._store) is EmptyStore

    @property
    def _suits_threads(self) -> bool:
        """Whether it and its neighbours can be read on threads, in any order, at no loss."""
        return self._store.parallel and not self._store.sequential

    @property
    def _is_computed(self) -> bool:
        return self._store.computed

    @property
    def _checksum(self) -> int | None:
        """The CRC-32 that is recorded for these very bytes, if there is one."""
        return self._store.checksum(self)

    @property
    def _has_checksum(self) -> bool:
        """Whether reading all of it would show any damage."""
        return self._store.has_checksum(self)

    @property
    def _is_mapped(self) -> bool:
        """Whether its arrays are views of memory that is already there."""
        return self._store.map(self) is not None

    @property
    def _wrapped_array(self) -> Array | None:
        """The caller's own array, if `ptfmt.tensor` made this storage of one."""
        return self._store.wrapped if type(self._store) is ArrayStore else None

    def _check_readable(self) -> None:
        """Raise if any read is bound to be refused, or the bytes are no longer those opened."""
        self._store.check_readable(self, 0)

    def _is_filled(self, view: View, index: Any = ...) -> bool:
        return self._store.is_filled(self, view, index)

    def _missing(self, view: View) -> list[tuple[Any, ...]]:
        return self._store.missing(self, view)

    def _assign(self, view: View, index: Any, value: Any) -> None:
        self._store.assign(self, view, index, value)

    def _retyped(self, dtype: DType | None, device: str) -> Storage:
        """The same bytes under another dtype and device tag."""
        return Storage(self._store, self._slot, self.nbytes, dtype, device, self._tag)

    def _redirect(self, other: Storage) -> None:
        """Take the bytes from where `other` does, for every tensor that views this storage."""
        self._store, self._slot, self._tag = other._store, other._slot, other._tag

    def __reduce__(self) -> tuple[Any, ...]:
        store, slot = self._store.portable(self)
        return Storage, (store, slot, self.nbytes, self.dtype, self.device)

    def __repr__(self) -> str:
        kind = self.dtype.name if self.dtype else "untyped"
        absent = "" if self.has_data else ", no data"
        return f"<Storage {format_bytes(self.nbytes)}, {kind}, {escape(self.device)}{absent}>"


class Copy(NamedTuple):
    jobs: list[Job]  # in the order of their bytes; any order, on any threads, will do
    crc: Callable[[], int]  # of what was written, once every job has run


def device_tag(device: str | Device) -> str:
    """A checked device tag. It is interned, as torch's own are, so that it is pickled once."""
    if type(device) is str and device == "cpu":
        return "cpu"
    device = str(device) if is_torchs(device, "device") else device
    parsed = device if isinstance(device, Device) else Device(device)
    # torch drops the index of these two when it saves, and cannot load a tag that has one.
    return sys.intern(parsed.type if parsed.type in ("cpu", "meta") else str(parsed))


class Check:
    """The account of one pass over `root`, and over the storages that it is made of.

    A pass that is not `thorough` leaves unchecked a storage of which it read less than half. That
    suits a read, which should cost what it touches, but never a write.
    """

    def __init__(self, root: Storage | None = None, *, thorough: bool = True) -> None:
        self.root = root  # it is read exactly once, from end to end
        self.cursors: dict[Storage, Any] = {}  # for stores that can only go forward
        self._thorough = thorough
        self._crcs: dict[Storage, PartialCrc] = {}
        self._bytes_read: dict[Storage, int] = {}
        self._finished: set[Storage] = set()
        self._lock = threading.Lock()

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        storage._store.read_under(self, storage, start, out)
        self.count(storage, len(out))

    def count(self, storage: Storage, nbytes: int) -> None:
        if storage is not self.root and not self._thorough:
            with self._lock:
                self._bytes_read[storage] = self._bytes_read.get(storage, 0) + nbytes

    def note(self, storage: Storage, start: int, data: bytes | memoryview) -> None:
        """Take bytes of `storage` into its CRC."""
        crc = self.crc_of(storage)
        is_long = len(data) >= SMALL or crc.continues(start)
        if storage is self.root or is_long or len(crc) < _MAX_SHORT_RUNS:
            crc.add(start, data)

    def has_noted(self, storage: Storage) -> bool:
        return storage in self._crcs

    def crc_of(self, storage: Storage) -> PartialCrc:
        crc = self._crcs.get(storage)
        return self._crcs.setdefault(storage, PartialCrc()) if crc is None else crc

    def is_due(self, storage: Storage) -> bool:
        """Whether the pass must check a storage."""
        if self._thorough or storage is self.root:
            return True
        return 2 * self._bytes_read.get(storage, 0) >= storage.nbytes

    def finish(self, storage: Storage) -> None:
        """Raise unless `storage`, and all that it is made of, match their checksums."""
        if storage not in self._finished:
            self._finished.add(storage)
            storage._store.finish(self, storage)

    def jobs(self, work: Callable[[int, int], object], spans: list[tuple[int, int]]) -> list[Job]:
        """A job for each span of the root. The last to end finishes the check."""
        left = len(spans)

        def job(start: int, stop: int) -> int:
            nonlocal left
            work(start, stop)
            with self._lock:
                left -= 1
                is_last = not left
            if is_last and self.root is not None:
                self.finish(self.root)
            return stop - start

        return [partial(job, start, stop) for start, stop in spans]


class Store:
    """Supplies the little-endian bytes of storages. Every method is safe on several threads."""

    file: str | None = None  # for messages
    limits = DEFAULT_LIMITS
    parallel = False  # whether reading on several threads is faster
    remote = False  # whether each read is a request
    reads_at_once = False  # whether a read into memory is best left uncut, however long
    sequential = False  # whether the bytes are best taken in order
    computed = False  # whether the values are made as they are read, and lie nowhere
    batches = False  # whether `read_many` gains by having a store's storages together
    original: Storage | None = None  # what its one storage is made from, if it can `translate`
    piece = PIECE  # the best size for one read
    span = SPAN  # the best size for one job
    gap = 1 * KiB  # unwanted bytes that cost less to read than a second call does

    # The bytes.

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        """Fill `out` with the storage's bytes from `start` on, unchecked."""
        raise NotImplementedError

    def read_rows(self, storage: Storage, start: int, step: int, rows: Array) -> None:
        """`read_into` for each row of a matrix of bytes. The rows lie `step` apart."""
        for number, row in enumerate(rows):
            self.read_into(storage, start + number * step, row.data)

    def pieces(
        self, storage: Storage, start: int, stop: int, check: Check | None
    ) -> Iterator[memoryview]:
        """The bytes from `start` to `stop`, in pieces that last until the next."""
        buffer = np.empty(min(self.piece, stop - start), np.uint8).data
        for low, high in ranges(start, stop, self.piece):
            piece = buffer[: high - low]
            if check is None:
                self.read_into(storage, low, piece)
            else:
                check.read_into(storage, low, piece)
            yield piece

    def read_many(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        """Read whole storages of this store, checked."""
        return read_each(storages, meter)

    def translate(self, data: Bytes) -> Bytes:
        """All the bytes, in new memory, given all those of `original`."""
        raise NotImplementedError

    def map(self, storage: Storage) -> Bytes | None:
        """The bytes without reading them, if they are in memory or mapping was asked for."""
        return None

    def for_view(self, storage: Storage, view: View) -> Storage:
        """The storage from which to gather `view`, reading across the gaps in it."""
        return storage

    def gather_into(self, storage: Storage, view: View, out: Array, check: Check | None) -> bool:
        """Fill `out` from a view in storage order, if there is a better way than byte ranges."""
        return False

    # Their check. Only `checksum` is for an ordinary store to supply.

    def checksum(self, storage: Storage) -> int | None:
        """The CRC-32 that the storage's bytes must have, if one is recorded and wanted."""
        return None

    def has_checksum(self, storage: Storage) -> bool:
        return self.checksum(storage) is not None

    def read_under(self, check: Check, storage: Storage, start: int, out: memoryview) -> None:
        """`read_into`, as part of a pass."""
        self.read_into(storage, start, out)
        recorded = self.checksum(storage)
        if recorded is None:
            return
        if len(out) == storage.nbytes <= SMALL:
            self._compare(storage, crc32(out), recorded)
        else:
            check.note(storage, start, out)

    def read_small(self, storage: Storage, out: memoryview, thorough: bool) -> None:
        """A whole pass over a storage that takes one read."""
        check = Check(storage, thorough=thorough)
        self.read_under(check, storage, 0, out)
        self.finish(check, storage)

    def stream(self, storage: Storage) -> Iterator[memoryview]:
        """A whole pass over a storage, in order."""
        check = Check(storage)
        yield from self.pieces(storage, 0, storage.nbytes, check)
        check.finish(storage)

    def finish(self, check: Check, storage: Storage) -> None:
        """Read what a pass left out, and raise if the storage is damaged."""
        if storage._is_sound and not check.has_noted(storage):
            return
        recorded = self.checksum(storage)
        if recorded is None or not check.is_due(storage):
            return
        crc = check.crc_of(storage)
        gaps = crc.gaps(storage.nbytes)
        if gaps and storage._is_sound:
            return  # Many tensors may each show a little of one storage, which is read only once.
        for start, stop in gaps:
            for piece in self.pieces(storage, start, stop, None):
                crc.add(start, piece)
                start += len(piece)
        self._compare(storage, crc.value(), recorded)

    def _compare(self, storage: Storage, computed: int, recorded: int) -> None:
        storage._is_sound = computed == recorded
        if not storage._is_sound:
            raise self.error_at(storage, crc_mismatch(computed, recorded))

    # Whether there are any. Only a skeleton's can be written to.

    def has_data(self, storage: Storage) -> bool:
        return True

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        """Raise now, before `nbytes` are allocated, if reading them is bound to be refused."""

    def is_filled(self, storage: Storage, view: View, index: Any) -> bool:
        return self.has_data(storage)

    def missing(self, storage: Storage, view: View) -> list[tuple[Any, ...]]:
        """Indices into `view` that cover what has no data."""
        if not view.size or self.is_filled(storage, view, ...):
            return []
        return [tuple(slice(0, size) for size in view.shape)]

    def assign(self, storage: Storage, view: View, index: Any, value: Any) -> None:
        raise UnsupportedError(
            "this tensor is read-only; change its .numpy() and save that, or open a skeleton "
            "with mode 'r+'"
        )

    # Where they are.

    def identity(self, storage: Storage) -> Hashable:
        return id(self), storage._slot

    def anchor(self, storage: Storage) -> tuple[Store, Hashable]:
        """A store and a key that stand for the same bytes for as long as that store lives."""
        return self, storage._slot

    def file_offset(self, storage: Storage) -> int | None:
        return None

    def place(self, storage: Storage) -> str | None:
        """What messages call the storage."""
        return None

    def error_at(self, storage: Storage, error: Error) -> Error:
        """Tie an error to a storage, so that callers can name the tensors on it."""
        error._storage = storage._identity
        return error.at(file=self.file, place=self.place(storage))

    @contextmanager
    def errors_at(self, storage: Storage) -> Iterator[None]:
        """`error_at` for a block, off the hot paths."""
        try:
            yield
        except Error as error:
            raise self.error_at(storage, error) from None

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        """A store and slot for the same bytes that are light enough to pickle."""
        return self, storage._slot

    def slots_of(self, storages: Iterable[Storage]) -> set[Any]:
        """The slots of those among `storages` that this store supplies."""
        return {storage._slot for storage in storages if storage._store is self}

    def hand_over(self, storages: Iterable[Storage], successor: Store) -> None:
        """Let a store that has the same slots supply this one's storages from now on."""
        for storage in storages:
            if storage._store is self:
                storage._store = successor


def read_each(storages: Sequence[Storage], meter: Meter) -> list[Placed]:
    """Read whole storages, checked, each into writable memory of its own."""
    placed: list[Placed] = []
    jobs: list[Job] = []
    slow_bytes = 0
    for storage in storages:
        store = storage._store
        store.check_readable(storage, storage.nbytes)
        pages = huge_pages(storage.nbytes)
        try:
            buffer = np.frombuffer(pages, np.uint8) if pages else new_array((storage.nbytes,))
        except Error as error:
            raise store.error_at(storage, error) from None
        placed.append((buffer, 0))
        jobs += storage._whole_jobs(buffer.data, thorough=True)
        # Small local reads spend their time in Python, where threads get in each other's way.
        if store.remote or storage.nbytes > SMALL:
            slow_bytes += storage.nbytes
    parallel = slow_bytes > PIECE and all(storage._store.parallel for storage in storages)
    run_jobs(jobs, meter, parallel=parallel)
    return placed


def crc_mismatch(computed: int, recorded: int) -> CorruptError:
    return CorruptError(
        f"the bytes have CRC-32 {computed:08x}, but {recorded:08x} was recorded: "
        "the file is damaged",
        advice=Advice.naming(
            "fetch it again, or pass {} to take the bytes as they are",
            ("verify=False", "--no-verify"),
        ),
    )


class ArrayStore(Store):
    """One storage: the elements of an array, in C order. They are compacted as they are read.

    Its pieces are copies. Another thread may be changing the array, and a CRC must be of the very
    bytes that are written.
    """

    parallel = True

    def __init__(
        self, array: Array, wrapped: Array | None = None, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self.array = array
        self.wrapped = wrapped  # the caller's own array, by which tied weights are recognised
        self.limits = limits

    def map(self, storage: Storage) -> Bytes | None:
        return bytes_of(self.array) if is_flat(self.array) else None

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        flat = self.map(storage)
        if flat is None:
            read_bytes(self.array, start, out)
        else:
            np.asarray(out)[:] = flat[start : start + len(out)]  # numpy releases the GIL.


class EmptyStore(Store):
    """No bytes at all: the storage is meta, or is reserved space in a file yet to be written."""

    def has_data(self, storage: Storage) -> bool:
        return False

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        if storage.device == "meta":
            error = NoDataError("it is on the meta device, so it has a size but no data")
        else:
            ways = "skip_data=True or ptfmt.create", CREATE[1]
            advice = Advice.naming("write it with {}, then fill it", ways)
            error = NoDataError("it is reserved space with no data", advice=advice)
        raise self.error_at(storage, error)

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self.check_readable(storage, len(out))
