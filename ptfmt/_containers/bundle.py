"""Bundles: named runs of bytes, be they the records of a zip or the files of a folder.

A format that is made of several parts is read from a `Bundle`, and so opens alike whether it is
zipped, unzipped, inside an outer archive or remote.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from .._dtypes import DType
from .._errors import CorruptError
from .._io.source import Source
from .._pickling.read.persistent import StorageTable
from .._storage.file_stores import ExtentStore
from .._storage.storage import Storage
from .._text import quote
from .downloads import refuse_pointer
from .inputs import Inputs

_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|\.git/|\.cache/)|\.(journal|partial)/")


def is_litter(name: str) -> bool:
    """Whether a member is an archiver's note, a tool's copy or a skeleton's folder."""
    return _LITTER.search(name) is not None


class Bundle:
    """A name is a path below `root`, with "/" between its parts.

    A name may come from a file: one that leads outside the bundle is never in it. A subclass
    supplies `_paths`, `_size` and `_open`, in which a path is `root` and a name together.
    """

    part = "file"  # what messages call a member
    remote = False
    swapped = False  # whether its storages have turned out to be big-endian

    def __init__(self, name: str, inputs: Inputs) -> None:
        self.name = name
        self.root = ""
        self.inputs = inputs
        self._whole: dict[str, Storage] = {}
        self._sources: dict[str, Source] = {}

    def within(self, folder: str) -> Bundle:
        """The members below `folder`, which ends in "/" unless it is empty."""
        inner = object.__new__(type(self))
        vars(inner).update(vars(self))
        vars(inner).pop("_is_big_endian", None)  # the byte order is each checkpoint's own
        inner.root = self.root + folder
        inner._whole = {}
        inner.swapped = False
        return inner

    def names(self) -> Iterator[str]:
        """Every member, at any depth."""
        return (path[len(self.root) :] for path in self._paths())

    def __contains__(self, name: str) -> bool:
        return self._size(self.root + name) is not None

    def absence(self) -> str:
        """What to call a member that is not there."""
        return "missing"

    def size(self, name: str) -> int:
        """Like all that follow, this raises `CorruptError` if there is no such member."""
        size = self._size(self.root + name)
        if size is None:
            raise CorruptError(f"the {self.part} {quote(self.root + name)} is {self.absence()}")
        return size

    def read(self, name: str, limit: str) -> bytes:
        """A whole member, which may be no larger than the `Limits` field called `limit`."""
        size, limits = self.size(name), self.inputs.limits
        if size > getattr(limits, limit):
            limits.check(limit, size, f"the {self.part} {quote(name)}")
        return self._read(self.root + name, limit)

    def head(self, name: str, size: int) -> bytes:
        """At most `size` of a member's first bytes."""
        return self._head(self.root + name, min(size, self.size(name)))

    def source(self, name: str, *, pin: bool = True) -> Source:
        """A member, to be read at any offset until the inputs are closed. It is opened once.

        Without `pin` it may be a remote file that could change unnoticed.
        """
        self.size(name)
        return self._opened(self.root + name, pin=pin)

    __getitem__ = source

    def expect(self, names: Iterable[str]) -> None:
        """Say which members will be read later, so that local ones outlast being replaced."""

    def storages(self, folder: str) -> StorageTable:
        """For a pickle whose storage keys are the names of members in `folder`."""
        return _MemberTable(self, folder)

    def storage(self, name: str, dtype: DType | None = None, device: str = "cpu") -> Storage:
        """A whole member as a lazy storage. The same name gives the same storage."""
        self.size(name)
        if name not in self._whole:
            self._whole[name] = self.little_endian(self._storage(self.root + name, dtype, device))
        return self._whole[name]

    def little_endian(self, storage: Storage) -> Storage:
        """A member's storage with its numbers turned round, if the `byteorder` member asks it."""
        if not self._is_big_endian:
            return storage
        from .._lazy.derived import swapped  # Few files are big-endian.

        self.swapped = True
        return swapped(storage, storage.dtype._swap_width if storage.dtype else 1)

    @functools.cached_property
    def _is_big_endian(self) -> bool:
        if "byteorder" not in self:
            return False
        order = self.read("byteorder", "small_record_bytes")
        if order not in (b"little", b"big"):
            raise CorruptError(f"the byte order is {quote(order)}, neither 'little' nor 'big'")
        return order == b"big"

    def _opened(self, path: str, *, pin: bool) -> Source:
        with self.inputs.lock:
            self.inputs.check_open()
            if path not in self._sources:
                self._sources[path] = self._open(path)
            if pin and not self._sources[path].pinned:
                self._sources[path] = self.inputs.hold(self._sources[path].pin())
            return self._sources[path]

    def _paths(self) -> Iterator[str]:
        """The paths that begin with `root`."""
        raise NotImplementedError

    def _size(self, path: str) -> int | None:
        raise NotImplementedError

    def _open(self, path: str) -> Source:
        """A new source, which is closed with the inputs."""
        raise NotImplementedError

    def _read(self, path: str, limit: str) -> bytes:
        source = self._opened(path, pin=True)
        refuse_pointer(source)
        return source.read(0, source.size)

    def _head(self, path: str, size: int) -> bytes:
        return self._opened(path, pin=False).read(0, size)

    def _storage(self, path: str, dtype: DType | None, device: str) -> Storage:
        """A member as it is stored."""
        source = self._opened(path, pin=True)
        # An offset would not say which of the bundle's files it is in.
        store = ExtentStore(source, self.inputs.limits, has_offset=False, mmap=self.inputs.mmap)
        return Storage(store, 0, source.size, dtype, device)

    def _storages(
        self,
        folder: str,
        keys: list[str],
        sizes: Sequence[int],
        dtypes: Sequence[DType | None],
        devices: Sequence[str],
        tag: str,
    ) -> list[Storage] | None:
        """`_storage` in bulk, or None unless every key is a member of its size."""
        return None


class _MemberTable(StorageTable):
    def __init__(self, bundle: Bundle, folder: str) -> None:
        super().__init__()
        self._bundle = bundle
        self._folder = bundle.root + folder
        self._is_big_endian = bundle._is_big_endian

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        bundle, path = self._bundle, self._folder + key
        size = bundle._size(path)
        if size is None:
            raise CorruptError(f"there is no {bundle.part} {quote(path)} for its data")
        if size != nbytes:
            raise CorruptError(
                f"its storage should have {nbytes:,} bytes, but the {bundle.part} {quote(path)} "
                f"has {size:,}"
            )
        return bundle.little_endian(bundle._storage(path, dtype, device))

    def locate_many(
        self,
        keys: list[str],
        sizes: Sequence[int],
        dtypes: Sequence[DType | None],
        devices: Sequence[str],
    ) -> list[Storage] | None:
        storages = self._bundle._storages(self._folder, keys, sizes, dtypes, devices, self.tag)
        if storages is None or not self._is_big_endian:
            return storages
        return list(map(self._bundle.little_endian, storages))
