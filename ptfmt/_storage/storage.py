"""Storages: runs of bytes that tensors view.

A `Storage` is only a size, a device tag and a slot in a `Store`, which knows where the bytes are.
Only this package and other stores reach a storage's store. The two stores that need no file are
here too.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from .._dtypes import UINT8, Array, Bytes, DType, is_torchs
from .._errors import CREATE, FILL_MODE, Advice, Error, NoDataError, UnsupportedError
from .._io.source import Maps, Source
from .._limits import DEFAULT_LIMITS, Limits
from .._text import escape, format_bytes, quote
from .._values import Device
from .ahead import expecting
from .arrays import array_identity, bytes_of, is_flat, plain_array, read_bytes
from .check import Check, sources_of
from .memory import new_array, out_of_memory
from .store import DerivedStore, Fillable, ReadHints, Store
from .view import View, select

TAG = "storage"  # the first word of a persistent id
_NOTHING = View(UINT8, (0,), (1,))
_MAX_RECEIVED = 1 << 16  # storages whose check a worker remembers from one task to the next

_V = TypeVar("_V")


class Storage:
    """A run of bytes with a size and a device tag, which any number of tensors can view.

    `dtype` is the element type that the file gives it, or None if it is untyped.
    """

    __slots__ = ("_slot", "_store", "_tag", "device", "dtype", "nbytes")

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
        return self._store.has_data(self, None)

    @property
    def file_offset(self) -> int | None:
        """Where the bytes begin in their file, or None if they do not lie plainly in one."""
        return self._store.locate(self)

    def read(self) -> bytes:
        """All the bytes, little-endian, checked against their CRC if one is recorded."""
        try:
            return self._read(0, self.nbytes).tobytes()
        except MemoryError:
            raise out_of_memory(format_bytes(self.nbytes)) from None

    def _read(self, start: int, stop: int) -> Bytes:
        is_whole = stop - start == self.nbytes
        self._store.require(self, None if is_whole else View(UINT8, (stop - start,), (1,), start))
        out = new_array((stop - start,))
        check = Check(self if is_whole else None, reports=True)
        check.read(self, start, out.data)
        check.finish()
        return out

    def _stream(self) -> Iterator[memoryview]:
        """All the bytes, in pieces that last until the next. They are sound only if it ends."""
        self._require()
        check = Check(self)
        with (self._hints.remote and expecting(self, 0, self.nbytes)) or nullcontext():
            yield from check.pieces(self, 0, self.nbytes)
        check.finish()

    @property
    def _identity(self) -> Hashable:
        """Equal for storages that stand for the same bytes."""
        return self._store.identity(self)

    def _has_key_of(self, other: Storage) -> bool:
        """Whether their files, which may be two, know them by one key."""
        return bool(self._slot == other._slot)

    @property
    def _limits(self) -> Limits:
        """Those that its file was opened with."""
        return self._store.limits

    @property
    def _hints(self) -> ReadHints:
        return self._store.hints

    @property
    def _is_empty(self) -> bool:
        """Whether it is meta, or reserved space that is in no file yet."""
        return type(self._store) is EmptyStore

    @property
    def _checksum(self) -> int | None:
        """The CRC-32 that is recorded for these very bytes, if there is one to trust."""
        return self._store.checksum(self) if self._store.verify else None

    @property
    def _has_checksum(self) -> bool:
        """Whether reading all of it would show any damage."""
        sources = sources_of(self)
        return bool(sources) and all(source._checksum is not None for source in sources)

    @property
    def _is_mapped(self) -> bool:
        """Whether its arrays are views of memory that is already there."""
        return self._store.map(self) is not None

    @property
    def _wrapped_array(self) -> Array | None:
        """The caller's own array, if `ptfmt.tensor` made this storage of one."""
        return self._store.wrapped if type(self._store) is ArrayStore else None

    def _require(self) -> None:
        """Raise if a read of all of it is bound to be refused."""
        self._store.require(self, None)

    def _check_readable(self) -> None:
        """Raise if any read is bound to be refused."""
        self._store.require(self, _NOTHING)
        if self._store.source is not None:
            self._store.source.check_open()

    def _is_filled(self, view: View, index: Any = ...) -> bool:
        if not self._store.hints.may_lack_data:
            return True
        picked = select(view, index)
        return self._store.has_data(self, view if picked is None else picked)

    def _missing(self, view: View) -> list[tuple[Any, ...]]:
        if not view.size or self._is_filled(view):
            return []
        if isinstance(self._store, Fillable):
            return self._store.missing(self, view)
        return [tuple(slice(0, size) for size in view.shape)]

    def _assign(self, view: View, index: Any, value: Any) -> None:
        if not isinstance(self._store, Fillable):
            raise UnsupportedError(
                "this tensor is read-only, as it is in no unfinished skeleton",
                advice=Advice.naming(
                    "save a changed copy, or {} it and fill it with {}",
                    ("ptfmt.unseal", "'ptfmt unseal'"),
                    FILL_MODE,
                ),
            )
        self._store.assign(self, view, index, value)

    def _blame(self, error: Error) -> Error:
        """Tie an error to this storage, so that callers can name the tensors on it."""
        error._storages += (self._identity,)
        return error.at(file=self._store.file, place=self._store.place(self))

    def _is_blamed(self, error: Error) -> bool:
        return self._identity in error._storages

    def _retyped(self, dtype: DType | None, device: str) -> Storage:
        """The same bytes under another dtype and device tag."""
        return Storage(self._store, self._slot, self.nbytes, dtype, device, self._tag)

    def _redirect(self, other: Storage) -> None:
        """Take the bytes from where `other` does, for every tensor that views this storage."""
        self._store, self._slot, self._tag = other._store, other._slot, other._tag

    def _pickled(self) -> tuple[Any, ...]:
        """What another process needs to read it, with the news of whether it was checked."""
        own = self._store
        store, slot = own.portable(self)
        fields = store, slot, self.nbytes, self.dtype, self.device
        if own.checksum(self) is None:
            return _receive, (fields, None, {})
        token = own.token if store is own else (own.token, self._slot)
        checked = {slot: own.checked[self._slot]} if self._slot in own.checked else {}
        return _receive, (fields, token, checked)

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._store.source
        if source is not None and source.placed and not source.outermost.shared:
            raise UnsupportedError(
                "a tensor in a file pickles as the file's path or URL, with its credentials, and "
                "not as its values",
                advice="to write the values, use ptfmt.save, or give torch ptfmt.to_torch of it; "
                "to send it to workers, as Dask does, open the checkpoint with shared=True",
                file=self._store.file,
            )
        return self._pickled()

    def __copy__(self) -> Storage:
        return self._retyped(self.dtype, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        make, arguments = self._pickled()
        twin: Storage = make(*copy.deepcopy(arguments, memo))
        return twin

    def __repr__(self) -> str:
        kind = self.dtype.name if self.dtype else "untyped"
        absent = "" if self.has_data else ", no data"
        return f"<Storage {format_bytes(self.nbytes)}, {kind}, {escape(self.device)}{absent}>"


def _receive(fields: tuple[Any, ...], token: Hashable, checked: dict[Any, Hashable]) -> Storage:
    allow_multiprocessing()  # A worker may pass it on, or back.
    storage = Storage(*fields)
    if token is None:
        return storage
    storage._store.token = token
    storage._store.checked = _checked_here(token)
    storage._store.checked.update(checked)
    return storage


@functools.lru_cache(_MAX_RECEIVED)
def _checked_here(token: Hashable) -> dict[Any, Hashable]:
    """Each task brings a new copy of its storage's store, and all the copies share this."""
    return {}


@functools.cache
def allow_multiprocessing() -> None:
    """Let its pickler, which only ever writes to workers, send tensors that are in files."""
    with suppress(ImportError):  # Pyodide has no processes.
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(Storage, Storage._pickled)


def files_of(storages: Iterable[Storage]) -> set[Source]:
    """Those that the storages are read from."""
    stores = {source._store for storage in storages for source in sources_of(storage)}
    return {store.source.outermost for store in stores if store.source is not None}


@contextmanager
def shared_with_workers(storages: Iterable[Storage]) -> Iterator[None]:
    """Let any pickler send these storages for a while, as if opened with `shared=True`."""
    files = files_of(storages)
    for file in files:
        file.shared += 1
    try:
        yield
    finally:
        for file in files:
            file.shared -= 1


class FileStorageMap(Generic[_V]):
    """Values for storages whose bytes stay as they are. It keeps no storage or file alive."""

    def __init__(self) -> None:
        self._by_store: WeakKeyDictionary[Store, dict[Hashable, _V]] = WeakKeyDictionary()

    def get(self, storage: Storage) -> _V | None:
        store, key = _anchor(storage)
        return self._by_store.get(store, {}).get(key)

    def set(self, storage: Storage, value: _V) -> None:
        """A storage in memory or in a skeleton is passed over, since its bytes may change."""
        if storage._store.file is not None and not storage._hints.may_lack_data:
            store, key = _anchor(storage)
            self._by_store.setdefault(store, {})[key] = value


def _anchor(storage: Storage) -> tuple[Store, Hashable]:
    """A store and a key that stand for the same bytes for as long as that store lives."""
    store = storage._store
    if isinstance(store, DerivedStore) and store.file is not None:
        recipe = store.recipe()
        if recipe is not None and (sources := store.sources()):  # A join of nothing has none.
            return sources[0]._store, recipe
    return store, storage._slot


def device_tag(device: str | Device) -> str:
    """A checked device tag. It is interned, as torch's own are, so that it is pickled once."""
    if type(device) is str and device == "cpu":
        return "cpu"
    device = str(device) if is_torchs(device, "device") else device
    parsed = device if isinstance(device, Device) else Device(device)
    # torch drops the index of these two when it saves, and cannot load a tag that has one.
    return sys.intern(parsed.type if parsed.type in ("cpu", "meta") else str(parsed))


class ArrayStore(Store):
    """One storage: the elements of an array, in C order. They are compacted as they are read.

    Its pieces are copies. Another thread may be changing the array, and a CRC must be of the very
    bytes that are written.
    """

    hints = ReadHints(parallel=True)

    def __init__(
        self, array: Array, wrapped: Array | None = None, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self.array = array
        self.wrapped = wrapped  # the caller's own array, by which tied weights are recognised
        self.limits = limits

    def identity(self, storage: Storage) -> Hashable:
        if self.wrapped is None or not storage.nbytes:
            return super().identity(storage)
        return array_identity(self.wrapped)

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes | None:
        return bytes_of(self.array) if is_flat(self.array) else None

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        flat = self.map(storage)
        if flat is None:
            read_bytes(self.array, start, out)
        else:
            np.asarray(out)[:] = flat[start : start + len(out)]  # numpy releases the GIL.


class EmptyStore(Store):
    """No bytes at all: the storage is meta, or is reserved space in a file yet to be written."""

    hints = ReadHints(may_lack_data=True)

    def has_data(self, storage: Storage, view: View | None) -> bool:
        return False

    def require(self, storage: Storage, view: View | None) -> None:
        if storage.device == "meta":
            error = NoDataError("it is on the meta device, so it has a size but no data")
        else:
            ways = "skip_data=True or ptfmt.create", CREATE[1]
            advice = Advice.naming("write it with {}, then fill it", ways)
            error = NoDataError("it is reserved space with no data", advice=advice)
        raise storage._blame(error)
