"""The files of a folder, as a bundle."""

from __future__ import annotations

from collections.abc import Iterator

from ..dtypes import Bytes
from ..errors import Error
from ..files.folders import Files, stays_inside
from ..files.source import Source
from ..formats.diagnosis import refuse_pointer
from ..formats.reading import Reading
from ..limits import Limits
from ..storage.sources import SourceStore
from ..storage.storage import Storage, Store
from .bundle import Bundle


class Folder(Bundle):
    """A local or remote folder."""

    def __init__(self, files: Files, reading: Reading) -> None:
        super().__init__(files.name, reading)
        self.remote = files.remote
        self._files = files

    def _paths(self) -> Iterator[str]:
        return filter(stays_inside, self._files.names(self.root))

    def _size(self, path: str) -> int | None:
        return self._files.size(path) if stays_inside(path) else None

    def _open(self, path: str) -> Source:
        return self.reading.admit(self._files.open(path))

    def _read(self, path: str, limit: str) -> bytes:
        refuse_pointer(self._opened(path, pin=True))
        return super()._read(path, limit)

    def _store(self) -> Store:
        return _WholeFiles(self.reading.limits, mmap=self.reading.mmap)

    def _slot(self, path: str) -> Source:
        return self._opened(path, pin=True)


class _WholeFiles(Store):
    """A slot is a source, all of whose bytes are the storage."""

    parallel = True

    def __init__(self, limits: Limits, *, mmap: bool) -> None:
        self.limits = limits
        self._mmap = mmap

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        try:
            storage._slot.read_into(start, out)
        except Error as error:
            raise self.blame(storage, error) from None

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        storage._slot.check_open()

    def map(self, storage: Storage) -> Bytes | None:
        store = SourceStore(storage._slot, self.limits, mmap=self._mmap)
        return store.map(Storage(store, 0, storage.nbytes, storage.dtype))
