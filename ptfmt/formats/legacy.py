"""The stream that `torch.save` wrote until 1.6: five pickles, and then the storages."""

from __future__ import annotations

import re
from typing import Any

from ..dtypes import DType
from ..errors import CorruptError, UnsupportedError
from ..files.source import Source, Window
from ..limits import KiB
from ..pickling.read.persistent import StorageTable, as_tuple
from ..pickling.read.unpickler import unpickle
from ..storage.counted import COUNT_BYTES, CountedStore
from ..storage.storage import Storage
from ..text import quote
from .diagnosis import cut_short
from .reading import Contents, Reading

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_MAGIC_PICKLE = rb"L%dL?\n\." % _MAGIC + rb"|\x80[\x02-\x05](?:\x95.{8})?\x8a\n%b\." % re.escape(
    _MAGIC.to_bytes(10, "little")
)


def is_legacy(head: bytes) -> bool:
    """Whether a file's first 32 bytes or more are the magic number, pickled in any protocol."""
    return re.match(_MAGIC_PICKLE, head, re.DOTALL) is not None


def read_legacy(source: Source, reading: Reading) -> Contents:
    head = source.read(0, min(source.size, 1 * KiB))
    _, position = unpickle(head, reading)
    version, position = unpickle(head, reading, start=position)
    if type(version) is not int or version != _VERSION:
        raise UnsupportedError(f"the stream has version {quote(version)}, not {_VERSION}")
    _, position = unpickle(head, reading, start=position)  # about the machine that wrote it

    table = _StreamTable(CountedStore(source, reading.limits, mmap=reading.mmap))
    tree, position = unpickle(source, reading, table, start=position)
    data_bytes = sum(COUNT_BYTES + storage.nbytes for storage in table.by_key.values())
    if position + data_bytes >= source.size:
        raise cut_short(source.size, position + data_bytes + 1, "about ")
    try:
        # The list of keys ends before the data, so reading it need not run on into that.
        keys, position = unpickle(
            Window(source, 0, source.size - data_bytes), reading, start=position
        )
    except CorruptError:
        position = unpickle(source, reading, start=position)[1]
        raise cut_short(source.size, position + data_bytes) from None
    table.lay_out(keys, position)
    source.consumed = position + data_bytes
    return Contents(tree, "legacy")


class _StreamTable(StorageTable):
    """The storages come after the pickle, so they are given their places once it has been read."""

    def __init__(self, store: CountedStore) -> None:
        super().__init__()
        self.store = store

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        return Storage(self.store, key, nbytes, dtype, device)

    def load(self, identity: Any) -> Any:
        match as_tuple(identity):
            case (str("module"), kind, _, _):  # the rest is the class's source, which is not run
                return kind
            case (str("storage"), kind, key, device, count, None):
                return self.storage(kind, key, device, count)
            case (str("storage"), kind, key, device, count, (_, offset, length)):
                return self.store.view(self.storage(kind, key, device, count), offset, length)
        raise CorruptError(f"{quote(identity)} is not the persistent id of a storage or a module")

    def lay_out(self, keys: Any, position: int) -> None:
        if type(keys) not in (list, tuple) or not all(type(key) is str for key in keys):
            raise CorruptError(f"{quote(keys)} stands where the list of storages should be")
        if len(keys) != len(self.by_key) or set(keys) != self.by_key.keys():
            raise CorruptError(
                f"the storages that the file lists ({len(keys):,}) are not those that its "
                f"pickle uses ({len(self.by_key):,}): the file is damaged"
            )
        for key in keys:
            storage: Storage = self.by_key[key]
            self.store.starts[key] = position + COUNT_BYTES
            position += COUNT_BYTES + storage.nbytes
