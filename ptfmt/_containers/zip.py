"""The records of a zip archive, as a bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._dtypes import DType
from .._io.source import Source, Window
from .._storage.check import check_whole
from .._storage.storage import Storage
from .._zip.directory import fold
from .._zip.reader import Archive
from .._zip.stores import RecordStorages
from .bundle import Bundle
from .inputs import Inputs

_QUICK_METHODS = (0, 8)  # stored and deflated
_BLOCK_STEPS = 20_000  # The other methods unpack a whole block before they give a byte.


class ZipBundle(Bundle):
    """Names are looked up as torch does it, without regard to case.

    A record that is opened as a source is read in place. Its CRC is checked at once if
    `needs_its_crc` says so, and otherwise before a tensor that has none of its own is read.
    """

    part = "record"

    def __init__(
        self, archive: Archive, inputs: Inputs, needs_its_crc: Callable[[Source], bool]
    ) -> None:
        super().__init__(archive.source.name, inputs)
        self.archive = archive
        self.records = RecordStorages(archive, verify=inputs.verify, mmap=inputs.mmap)
        self.remote = archive.source.remote
        self._needs_its_crc = needs_its_crc

    def exact_names(self) -> dict[str, int]:
        """The index of each file in the whole archive. "a" and "A" differ here."""
        entries = self.archive.directory.index.items()
        return {name: index for name, index in entries if not name.endswith("/")}

    def head_at(self, index: int, size: int) -> bytes:
        """At most `size` of the first bytes of the record at this place in the directory."""
        entries = self.archive.directory
        if entries.methods[index] not in _QUICK_METHODS:
            self.inputs.budget.work(_BLOCK_STEPS, "looking into compressed records")
        return self.archive.head(index, min(size, entries.size(index)))

    def index(self, path: str) -> int:
        """The place in the archive's directory of a record that is known to be there."""
        return self.archive.directory.folded_index[fold(path)]

    def __contains__(self, name: str) -> bool:
        return fold(self.root + name) in self.archive.directory.folded_index

    def _paths(self) -> Iterator[str]:
        root = fold(self.root)
        paths = (name.replace("\\", "/") for name in self.archive.directory.names)
        return (path for path in paths if fold(path).startswith(root) and not path.endswith("/"))

    def _size(self, path: str) -> int | None:
        entries = self.archive.directory
        index = entries.folded_index.get(fold(path))
        return None if index is None else entries.size(index)

    def _read(self, path: str, limit: str) -> bytes:
        return self.archive.read(self.index(path), limit, verify=self.inputs.verify)

    def _head(self, path: str, size: int) -> bytes:
        return self.head_at(self.index(path), size)

    def _open(self, path: str) -> Source:
        index = self.index(path)
        source = self.inputs.hold(self.archive.open(index, verify=self.inputs.verify))
        if self.inputs.verify and isinstance(source, Window):
            source.record = self.records.storage(index)
            if self._needs_its_crc(source):
                check_whole(source.record)
        return source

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
        paths = map(fold(folder).__add__, keys)
        found: list[Any] = list(map(entries.folded_index.get, paths))
        if None in found or entries.sizes[found].tolist() != list(sizes):
            return None
        return self.records.storages(found, sizes, dtypes, devices, tag)
