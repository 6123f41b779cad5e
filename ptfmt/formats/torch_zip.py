"""The zip format that `torch.save` has written since 1.6."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..archive.directory import fold
from ..archive.planner import PICKLE
from ..archive.reader import Archive
from ..archive.store import RecordStore
from ..errors import CorruptError, NotACheckpointError, UnsupportedError
from ..pickling.persistent import StorageTable
from ..pickling.unpickler import unpickle
from ..text import quote
from .reading import Contents, Reading


class RecordTable(StorageTable):
    """Storages whose keys are the names of records in one folder of an archive."""

    def __init__(self, archive: Archive, folder: str, reading: Reading) -> None:
        super().__init__(RecordStore(archive, verify=reading.verify, mmap=reading.mmap))
        self._entries = archive.directory
        self._folder = folder

    def locate(self, key: str, nbytes: int) -> int:
        index = self._entries.folded_index.get(self._folder + fold(key))
        if index is None:
            raise CorruptError(
                f"the archive has no record {quote(self._folder + key)} for its data"
            )
        if self._entries.sizes[index] != nbytes:
            raise CorruptError(
                f"its storage should have {nbytes:,} bytes, but the record "
                f"{quote(self._entries.names[index])} has {self._entries.sizes[index]:,}"
            )
        return index

    def locate_many(self, keys: list[str], sizes: Sequence[int]) -> list[Any] | None:
        found: list[Any] = list(
            map(self._entries.folded_index.get, map(self._folder.__add__, keys))
        )
        if None in found or self._entries.sizes[found].tolist() != list(sizes):
            return None
        return found


def read_torch_zip(archive: Archive, reading: Reading) -> Contents:
    entries, index = archive.directory, archive.directory.folded_index
    root = fold(entries.names[0]).partition("/")[0] + "/" if entries.names else ""
    if root + PICKLE not in index:
        raise NotACheckpointError(f"this zip archive has no {PICKLE}, so it is not a checkpoint")
    if root + "byteorder" in index:
        order = archive.read(index[root + "byteorder"], "small_record_bytes", verify=reading.verify)
        if order != b"little":
            raise UnsupportedError(f"the byte order {quote(order)} is not supported")
    table = RecordTable(archive, root + "data/", reading)
    pickle = archive.read(index[root + PICKLE], "pickle_bytes", verify=reading.verify)
    tree, _ = unpickle(pickle, reading, table)
    storages = list(table.by_key.values())
    lacking = set(((entries.crcs == 0) & (entries.sizes > 0)).nonzero()[0].tolist())
    unsealed = bool(lacking) and index[root + PICKLE] not in lacking
    return Contents(tree, "zip", archive, storages, unsealed)
