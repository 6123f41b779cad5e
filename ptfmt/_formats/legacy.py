"""The two formats before the zip.

Until 1.6, `torch.save` wrote a stream: five pickles, and then the storages. The first releases
wrote a tar archive, in which `storages` and `tensors` are runs of small pickles and raw numbers,
and `pickle` refers to their entries by key.
"""

from __future__ import annotations

import struct
from typing import Any

from .._containers.bundle import Bundle
from .._containers.downloads import cut_short
from .._dtypes import DType
from .._errors import CorruptError, Error, UnsupportedError
from .._io.source import Source, Window
from .._limits import KiB
from .._pickling.globals.known import TENSOR_CLASSES, named_by
from .._pickling.globals.old_tensors import old_tensor
from .._pickling.read.persistent import StorageTable, as_tuple, key_text
from .._pickling.read.unpickler import unpickle
from .._storage.legacy_store import COUNT_BYTES, CountedStore, read_count
from .._storage.storage import Storage
from .._text import quote
from .reading import Contents, Reading

_VERSION = 1001
_ENTRY_BYTES = 256  # This is far more than the pickle that opens an entry of a tar member takes.


# The stream


def read_legacy(source: Source, reading: Reading) -> Contents:
    context = reading.context
    head = source.read(0, min(source.size, 1 * KiB))
    _, position = unpickle(head, context)
    version, position = unpickle(head, context, start=position)
    if type(version) is not int or version != _VERSION:
        raise UnsupportedError(f"the stream has version {quote(version)}, not {_VERSION}")
    _, position = unpickle(head, context, start=position)  # about the machine that wrote it

    table = _StreamTable(CountedStore(source, reading.limits, mmap=reading.mmap))
    tree, position = unpickle(source, context, table, start=position)
    data_bytes = sum(COUNT_BYTES + storage.nbytes for storage in table.by_key.values())
    if position + data_bytes >= source.size:
        raise cut_short(source.size, position + data_bytes + 1, "about ")
    try:
        # The list of keys ends before the data, so reading it need not run on into that.
        keys, position = unpickle(
            Window(source, 0, source.size - data_bytes), context, start=position
        )
    except CorruptError:
        position = unpickle(source, context, start=position)[1]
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


# The tar archive


def read_tar(bundle: Bundle, reading: Reading) -> Contents:
    table = _TarTable(bundle.source("storages"), reading)
    name = "storages"
    try:
        table.read_storages()
        name = "tensors"
        table.read_tensors(bundle.source(name))
        name = "pickle"
        tree, _ = unpickle(bundle.source(name), reading.context, table)
    except Error as error:
        raise error.inside(f"member '{name}'") from None
    return Contents(tree, "tar")


class _TarTable(StorageTable):
    def __init__(self, storages: Source, reading: Reading) -> None:
        super().__init__()
        self.store = CountedStore(storages, reading.limits, mmap=reading.mmap)
        self._context = reading.context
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
            storage = self.storage(kind, key_text(key), device, read_count(source, position))
            self._add(key, storage)
            self.store.starts[key_text(key)] = position + COUNT_BYTES
            source.check_range(position + COUNT_BYTES, storage.nbytes)
            position += COUNT_BYTES + storage.nbytes
        views, _ = unpickle(source, self._context, start=position)
        if type(views) is not list:
            raise CorruptError("the list of storage views is damaged")
        for view in views:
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
            self._context.limits.check("dimensions", rank, "the number of dimensions")
            form = struct.Struct(f"<{2 * rank + 1}q")
            *sizes, offset = form.unpack(source.read(position + 8, form.size))
            position += 8 + form.size
            storage = None if storage_key is None else self._find(storage_key)
            name = named_by(kind)
            dtype = TENSOR_CLASSES.get(name) if name and storage is None else None
            state = (storage, offset, sizes[:rank] or [0], sizes[rank:] or [1])
            self._add(key, old_tensor(self._context, dtype, state))

    def _pickle(self, source: Source, position: int) -> tuple[Any, int]:
        data = source.read(position, min(_ENTRY_BYTES, source.size - position))
        value, length = unpickle(data, self._context)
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
        if key_text(key) in self._objects:
            raise CorruptError(f"two entries have the key {quote(key)}")
        self._objects[key_text(key)] = value

    def _find(self, key: Any) -> Any:
        if key_text(key) not in self._objects:
            raise CorruptError(f"no storage or tensor has the key {quote(key)}")
        return self._objects[key_text(key)]
