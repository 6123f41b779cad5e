"""Bundles: named runs of bytes, be they the records of a zip or the files of a folder.

A format that is made of several parts is read from a `Bundle`, and so opens alike whether it is
zipped, unzipped, inside an outer archive or remote.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..dtypes import DType
from ..errors import CorruptError
from ..files.source import Source
from ..pickling.read.persistent import StorageTable
from ..storage.storage import Storage, Store
from ..text import quote

if TYPE_CHECKING:
    from ..formats.reading import Reading


class Bundle:
    """A name is a path below `root`, with "/" between its parts.

    A name may come from a file: one that leads outside the bundle is never in it. A subclass
    supplies the methods that take a `path`, which is `root` and a name together.
    """

    part = "file"  # what messages call a member
    remote = False
    swapped = False  # whether `store` has turned out to be big-endian

    def __init__(self, name: str, reading: Reading) -> None:
        self.name = name
        self.root = ""
        self.reading = reading
        self._whole: dict[str, Storage] = {}
        self._sources: dict[str, Source] = {}

    def within(self, folder: str) -> Bundle:
        """The members below `folder`, which ends in "/" unless it is empty."""
        inner = copy.copy(self)
        vars(inner).pop("store", None)  # the byte order is each checkpoint's own
        inner.root, inner._whole, inner.swapped = self.root + folder, {}, False
        return inner

    def names(self) -> Iterator[str]:
        """Every member, at any depth."""
        return (path[len(self.root) :] for path in self._paths())

    def __contains__(self, name: str) -> bool:
        return self._size(self.root + name) is not None

    def size(self, name: str) -> int:
        """Like all that follow, this raises `CorruptError` if there is no such member."""
        size = self._size(self.root + name)
        if size is None:
            raise CorruptError(f"the {self.part} {quote(self.root + name)} is missing")
        return size

    def read(self, name: str, limit: str) -> bytes:
        """A whole member, which may be no larger than the `Limits` field called `limit`."""
        self.reading.limits.check(limit, self.size(name), f"the {self.part} {quote(name)}")
        return self._read(self.root + name, limit)

    def head(self, name: str, size: int) -> bytes:
        """At most `size` of a member's first bytes."""
        return self._head(self.root + name, min(size, self.size(name)))

    def source(self, name: str, *, pin: bool = True) -> Source:
        """A member, to be read at any offset until the reading is closed. It is opened once.

        Without `pin` it may be a remote file that could change unnoticed.
        """
        self.size(name)
        return self._opened(self.root + name, pin=pin)

    def storages(self, folder: str) -> StorageTable:
        """For a pickle whose storage keys are the names of members in `folder`."""
        return _MemberTable(self, folder)

    def storage(self, name: str, dtype: DType | None = None, device: str = "cpu") -> Storage:
        """A whole member as a lazy storage. The same name gives the same storage."""
        size = self.size(name)
        storage = Storage(self.store, self._slot(self.root + name), size, dtype, device)
        return self._whole.setdefault(name, storage)

    @functools.cached_property
    def store(self) -> Store:
        """Supplies members as little-endian storages, whatever the `byteorder` member says."""
        order = self.read("byteorder", "small_record_bytes") if "byteorder" in self else b"little"
        if order == b"little":
            return self._store()
        if order != b"big":
            raise CorruptError(f"the byte order is {quote(order)}, neither 'little' nor 'big'")
        from ..formats.byte_order import SwappedStore

        self.swapped = True
        return SwappedStore(self._store())

    def _opened(self, path: str, *, pin: bool) -> Source:
        with self.reading.lock:
            self.reading.check_open()
            if path not in self._sources:
                self._sources[path] = self._open(path)
            if pin and not self._sources[path].pinned:
                self._sources[path] = self.reading.hold(self._sources[path].pin())
            return self._sources[path]

    def _paths(self) -> Iterator[str]:
        """The paths that begin with `root`."""
        raise NotImplementedError

    def _size(self, path: str) -> int | None:
        raise NotImplementedError

    def _open(self, path: str) -> Source:
        """A new source, which the reading holds."""
        raise NotImplementedError

    def _read(self, path: str, limit: str) -> bytes:
        source = self._opened(path, pin=True)
        return source.read(0, source.size)

    def _head(self, path: str, size: int) -> bytes:
        return self._opened(path, pin=False).read(0, size)

    def _store(self) -> Store:
        raise NotImplementedError

    def _slot(self, path: str) -> Any:
        """What stands for a member in the store."""
        raise NotImplementedError

    def _slots(self, folder: str, keys: list[str], sizes: Sequence[int]) -> list[Any] | None:
        """`_slot` in bulk, or None unless every key is a member of its size."""
        return None


class _MemberTable(StorageTable):
    def __init__(self, bundle: Bundle, folder: str) -> None:
        super().__init__(bundle.store)
        self._bundle = bundle
        self._folder = bundle.root + folder

    def locate(self, key: str, nbytes: int) -> Any:
        bundle, path = self._bundle, self._folder + key
        size = bundle._size(path)
        if size is None:
            raise CorruptError(f"there is no {bundle.part} {quote(path)} for its data")
        if size != nbytes:
            raise CorruptError(
                f"its storage should have {nbytes:,} bytes, but the {bundle.part} {quote(path)} "
                f"has {size:,}"
            )
        return bundle._slot(path)

    def locate_many(self, keys: list[str], sizes: Sequence[int]) -> list[Any] | None:
        return self._bundle._slots(self._folder, keys, sizes)
