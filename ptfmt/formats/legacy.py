"""The stream that `torch.save` wrote until 1.6: five pickles, and then the storages."""

from __future__ import annotations

import re
import struct
from typing import Any

from ..dtypes import DType
from ..errors import CorruptError, Error, UnsupportedError
from ..files.source import Source, Window
from ..limits import KiB
from ..pickling.globals.known import TENSOR_CLASSES, named_by
from ..pickling.globals.old_tensors import old_tensor
from ..pickling.read.persistent import StorageTable, as_tuple
from ..pickling.read.unpickler import unpickle
from ..storage.counted import COUNT_BYTES, CountedStore, read_count
from ..storage.storage import Storage
from ..text import quote, quote_all
from .damage.diagnosis import cut_short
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


MEMBERS = ("storages", "tensors", "pickle")  # what makes a tar archive a checkpoint
_ENTRY_BYTES = 256  # far more than the pickle that opens an entry takes


def is_tar(head: bytes) -> bool:
    """Whether a file's first 512 bytes or more begin a tar archive."""
    return head[257:262] == b"ustar"


def read_tar(members: dict[str, Source], reading: Reading) -> Contents:
    missing = [name for name in MEMBERS if name not in members]
    if missing:
        raise CorruptError(
            f"this checkpoint in torch's tar format lacks {quote_all(missing)}, so it was "
            "probably cut short; fetch or copy it again"
        )
    table = _TarTable(members["storages"], reading)
    name = "storages"
    try:
        table.read_storages()
        table.read_tensors(members[name := "tensors"])
        return Contents(unpickle(members[name := "pickle"], reading, table)[0], "tar")
    except Error as error:
        raise error.inside(f"member '{name}'") from None


class _TarTable(StorageTable):
    def __init__(self, storages: Source, reading: Reading) -> None:
        super().__init__()
        self.store = CountedStore(storages, reading.limits, mmap=reading.mmap)
        self._reading = reading
        self._objects: dict[str, Any] = {}

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        return Storage(self.store, key, nbytes, dtype, device)

    def load(self, identity: Any) -> Any:
        if type(identity) is tuple and len(identity) == 3:
            return identity[0]  # a module's class. The rest is its source, which is not run
        return self._find(identity)

    def read_storages(self) -> None:
        source = self.store.source
        number, position = self._count(source)
        for _ in range(number):
            (key, device, kind), position = self._entry(source, position)
            storage = self.storage(kind, _key(key), device, read_count(source, position))
            self._add(key, storage)
            self.store.starts[_key(key)] = position + COUNT_BYTES
            source._check_range(position + COUNT_BYTES, storage.nbytes)
            position += COUNT_BYTES + storage.nbytes
        views, _ = unpickle(source, self._reading, start=position)
        for view in views if type(views) is list else [None]:
            match view:
                case (key, root, offset, count) if type(self._find(root)) is Storage:
                    self._add(key, self.store.view(self._find(root), offset, count))
                case _:
                    raise CorruptError("the list of storage views is damaged")

    def read_tensors(self, source: Source) -> None:
        number, position = self._count(source)
        for _ in range(number):
            (key, storage_key, kind), position = self._entry(source, position)
            rank = int.from_bytes(source.read(position, 4), "little")  # then four unused bytes
            self._reading.limits.check("dimensions", rank, "the number of dimensions")
            form = struct.Struct(f"<{2 * rank + 1}q")
            *sizes, offset = form.unpack(source.read(position + 8, form.size))
            position += 8 + form.size
            storage = None if storage_key is None else self._find(storage_key)
            name = named_by(kind)
            dtype = TENSOR_CLASSES.get(name) if name and storage is None else None
            state = (storage, offset, sizes[:rank] or [0], sizes[rank:] or [1])
            self._add(key, old_tensor(self._reading, dtype, state))

    def _pickle(self, source: Source, position: int) -> tuple[Any, int]:
        data = source.read(position, min(_ENTRY_BYTES, source.size - position))
        value, length = unpickle(data, self._reading)
        return value, position + length

    def _count(self, source: Source) -> tuple[int, int]:
        number, position = self._pickle(source, 0)
        if type(number) is not int or not 0 <= number <= source.size:
            raise CorruptError(f"it claims {quote(number)} entries")
        return number, position

    def _entry(self, source: Source, position: int) -> tuple[tuple[Any, ...], int]:
        entry, position = self._pickle(source, position)
        if type(entry) is not tuple or len(entry) != 3:
            raise CorruptError(f"an entry begins with {quote(entry)}, not with three values")
        return entry, position

    def _add(self, key: Any, value: Any) -> None:
        if _key(key) in self._objects:
            raise CorruptError(f"two entries have the key {quote(key)}")
        self._objects[_key(key)] = value

    def _find(self, key: Any) -> Any:
        if _key(key) not in self._objects:
            raise CorruptError(f"no storage or tensor has the key {quote(key)}")
        return self._objects[_key(key)]


def _key(key: Any) -> str:
    """Keys are addresses: integers in the tables, and their digits in the pickle."""
    if type(key) is not str and (type(key) is not int or key.bit_length() > 64):
        raise CorruptError(f"{quote(key)} is not the key of a storage or tensor")
    return str(key)
