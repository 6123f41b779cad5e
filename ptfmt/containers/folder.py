"""The files of a folder, as a bundle."""

from __future__ import annotations

from collections.abc import Iterator

from ..dtypes import DType
from ..files.folders import Files, stays_inside
from ..files.source import Source
from ..formats.damage.diagnosis import refuse_pointer
from ..formats.reading import Reading
from ..storage.sources import ExtentStore
from ..storage.storage import Storage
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

    def _storage(self, path: str, dtype: DType | None, device: str) -> Storage:
        source, reading = self._opened(path, pin=True), self.reading
        # An offset would not say which of the folder's files it is in.
        store = ExtentStore(source, reading.limits, has_offset=False, mmap=reading.mmap)
        return Storage(store, 0, source.size, dtype, device)
