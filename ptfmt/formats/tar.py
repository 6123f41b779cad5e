"""The tar archive that the first releases of torch wrote.

`storages` and `tensors` are runs of small pickles and raw numbers, and `pickle` refers to their
entries by key.
"""

from __future__ import annotations

import re
import struct
from typing import Any

from ..dtypes import DType
from ..errors import CorruptError, Error
from ..files.source import Source, Window
from ..limits import Budget
from ..pickling.globals.known import TENSOR_CLASSES, named_by
from ..pickling.globals.old_tensors import old_tensor
from ..pickling.read.persistent import StorageTable
from ..pickling.read.unpickler import unpickle
from ..storage.counted import COUNT_BYTES, CountedStore, read_count
from ..storage.storage import Storage
from ..text import quote, quote_all
from .reading import Contents, Reading

_BLOCK = 512
_HEADER_STEPS = 150
MEMBERS = ("storages", "tensors", "pickle")  # what makes a tar archive a checkpoint
_ENTRY_BYTES = 256  # far more than the pickle that opens an entry takes
_EXTENDED = re.compile(rb"(?m)^\d+ (path|size(?==\d{1,19}$))=(.*)$")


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


def tar_members(source: Source, budget: Budget) -> dict[str, Source]:
    """The regular files of any tar archive, by name."""
    members: dict[str, Source] = {}
    extended: dict[bytes, bytes] = {}  # what earlier headers say of the next member
    position, limits = 0, budget.limits
    while position < source.size and any(header := source.read(position, _BLOCK)):
        budget.work(_HEADER_STEPS, "listing a tar archive")
        if _number(header[148:156]) != sum(header[:148] + b" " * 8 + header[156:]):
            raise CorruptError(f"the tar header at byte {position:,} is damaged")
        kind, size = header[156:157], _number(header[124:136])
        if kind in (b"x", b"L"):
            limits.check("name_bytes", size // 4, "a tar header")
            text = source.read(position + _BLOCK, size)
            extended.update(_EXTENDED.findall(text) if kind == b"x" else [(b"path", text)])
        else:
            size = int(extended.get(b"size", size))
            folder = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
            name = _text(extended.get(b"path", b"")) or f"{folder}/{_text(header[:100])}"
            name, extended = name.lstrip("/").removeprefix("./"), {}
            if kind in (b"0", b"\0"):
                if name in members:
                    raise CorruptError(f"the tar archive has two members named {quote(name)}")
                members[name] = Window(source, position + _BLOCK, size)
                limits.check("zip_entries", len(members), "the number of members")
        position += _BLOCK + size + -size % _BLOCK
    return members


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "replace")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU tar's form for what octal cannot hold
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise CorruptError(f"a tar header has {quote(field)} in place of a number")
    return int(digits or b"0", 8)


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
