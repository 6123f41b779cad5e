"""The records of a zip archive, as a bundle."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ..archive.directory import fold
from ..archive.reader import Archive
from ..archive.storages import RecordStorages
from ..dtypes import DType
from ..errors import Error
from ..files.source import Source, Window
from ..formats.kinds import HEAD, kind_of_head
from ..formats.reading import Reading
from ..storage.storage import Storage
from .bundle import Bundle


class ZipBundle(Bundle):
    """Names are looked up as torch does it, without regard to case."""

    part = "record"

    def __init__(self, archive: Archive, reading: Reading) -> None:
        super().__init__(archive.source.name, reading)
        self.archive = archive
        self.records = RecordStorages(archive, verify=reading.verify, mmap=reading.mmap)
        self.remote = archive.source.remote

    def index(self, path: str) -> int:
        """The place in the archive's directory of a record that is known to be there."""
        return self.archive.directory.folded_index[fold(path)]

    def _paths(self) -> Iterator[str]:
        root = fold(self.root)
        paths = (name.replace("\\", "/") for name in self.archive.directory.names)
        return (path for path in paths if fold(path).startswith(root) and not path.endswith("/"))

    def _size(self, path: str) -> int | None:
        entries = self.archive.directory
        index = entries.folded_index.get(fold(path))
        return None if index is None else int(entries.sizes[index])

    def _read(self, path: str, limit: str) -> bytes:
        return self.archive.read(self.index(path), limit, verify=self.reading.verify)

    def _head(self, path: str, size: int) -> bytes:
        return self.archive.head(self.index(path), size)

    def _open(self, path: str) -> Source:
        reading, index = self.reading, self.index(path)
        source = reading.hold(self.archive.open(index, verify=reading.verify))
        if reading.verify and isinstance(source, Window) and self._needs_its_crc(source):
            try:
                deque(self.archive.packed(index, verify=True).pieces(), maxlen=0)
            except Error as error:
                raise error.at(file=self.name, place=self.archive.place(index)) from None
        return source

    def _needs_its_crc(self, member: Source) -> bool:
        """Whether a member that is read in place will be read whole, and has no CRCs inside."""
        kind = kind_of_head(member.read(0, min(member.size, HEAD)))
        loading = not (self.reading.lossless or self.reading.mmap)
        return kind == "json" or (loading and kind != "zip")

    def _storage(self, path: str, dtype: DType | None, device: str) -> Storage:
        return self.records.storage(self.index(path), dtype, device)

    def _storages(
        self,
        folder: str,
        keys: list[str],
        sizes: Sequence[int],
        dtypes: Sequence[DType | None],
        devices: Sequence[str],
        tag: str,
    ) -> list[Storage] | None:
        entries = self.archive.directory
        found: list[Any] = list(map(entries.folded_index.get, map(fold(folder).__add__, keys)))
        if None in found or entries.sizes[found].tolist() != list(sizes):
            return None
        return self.records.storages(found, sizes, dtypes, devices, tag)
