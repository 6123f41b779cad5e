"""Reading what is left of a file that its format's own reader refuses as cut short or damaged.

The result is the whole structure. A tensor whose bytes are gone raises when it is read, so
`verify` can say which are lost.

A zip's records are found without its directory: a record is a local header together with a data
descriptor whose size is exactly their distance. The other formats give every offset at the
start, so they are read as if the file had its full length.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..._containers.bundle import Bundle
from ..._dtypes import DType
from ..._errors import CorruptError
from ..._io.source import Source, Window
from ..._io.threads import SPAN
from ..._limits import Budget, Limits, Steps
from ..._pickling.read.persistent import StorageTable
from ..._storage.file_stores import ExtentStore
from ..._storage.storage import Storage
from ..._text import quote
from ..._zip import records
from ..._zip.directory import find_signatures, fold, zip64_values
from ..._zip.records import DESCRIPTOR, DESCRIPTOR64, LOCAL, PICKLE, SATURATED
from .. import safetensors
from ..byte_order import settle_widths
from ..legacy import read_legacy
from ..reading import Contents, Reading
from ..torch_zip import read_torch_zip

_GONE = "its bytes are not all there: the file is cut short or damaged"


def recover_legacy(source: Source, reading: Reading) -> Contents:
    lengthened = _Lengthened(source, 1 << 62)
    contents = read_legacy(lengthened, reading)
    source.consumed = lengthened.consumed  # Further saves may follow.
    lengthened.opening = False
    return contents


def recover_safetensors(source: Source, reading: Reading) -> Contents | None:
    """None unless the header is whole, and promises more or less than the file has."""
    try:
        header, base = safetensors.read_header(source, reading)
        entries = (entry for name, entry in header.items() if name != safetensors.METADATA)
        length = base + max(int(entry["data_offsets"][1]) for entry in entries)
    except (ValueError, TypeError, LookupError, OverflowError):
        return None
    if length == source.size or length < base:
        return None
    if length < source.size:
        contents = safetensors.contents_of(header, base, Window(source, 0, length), reading)
        contents.remarks.append(
            f"{source.size - length:,} bytes after the last tensor are left out"
        )
        return contents
    lengthened = _Lengthened(source, length)
    contents = safetensors.contents_of(header, base, lengthened, reading)
    lengthened.opening = False
    return contents


class _Lengthened(Source):
    """A file with a longer size. While it is being opened, a reader may look past its true end."""

    def __init__(self, source: Source, size: int) -> None:
        self._source = source
        self.name = source.name
        self.size = size
        self.opening = True

    def stamp(self) -> Hashable:
        self.check_open()
        return self._source.stamp()

    def _fill(self, offset: int, out: memoryview) -> int:
        count = min(max(self._source.size - offset, 0), len(out))
        if count < len(out) and (not self.opening or len(out) - count > SPAN):
            raise CorruptError(_GONE)
        if count:
            self._source.read_into(offset, out[:count])
        out[count:] = bytes(len(out) - count)
        return len(out)


class _Record(NamedTuple):
    position: int
    size: int
    crc: int


def recover_zip(source: Source, reading: Reading) -> Contents | None:
    found = _scan(source, reading.budget)
    root = next((name[: -len(PICKLE)] for name in found if name.endswith("/" + PICKLE)), None)
    if root is None:
        return None
    bundle = _Remains(source, found, root, reading)
    contents = read_torch_zip(bundle, reading)
    if bundle.swapped:
        settle_widths(contents.tree, reading.limits)
    return contents


def _scan(source: Source, budget: Budget) -> dict[str, _Record]:
    """The stored records that are whole, by their folded names."""
    headers: list[int] = []
    described: dict[int, _Record] = {}
    for signature, at in _signatures(source, budget):
        if signature == records.LOCAL_SIGNATURE:
            headers.append(at)
            continue
        data = source.read(at, min(DESCRIPTOR64.size, source.size - at))
        for form in (DESCRIPTOR, DESCRIPTOR64):
            _, crc, packed, size = form.unpack_from(data.ljust(form.size, b"\xff"))
            if packed == size > 0:
                described.setdefault(at - size, _Record(at - size, size, crc))
    whole: dict[str, _Record] = {}
    names: set[str] = set()
    reach = 0
    for at in headers:
        entry = _entry(source, at, described, budget) if at >= reach else None
        if entry is None:
            continue
        name, record = entry
        if name in names and len(whole) == len(names):
            raise CorruptError(f"two records are named {quote(name)}")
        if name in names:  # This is a checkpoint inside the data of a record that is not whole.
            break
        names.add(name)
        if record is not None:
            whole[name] = record
            reach = record.position + record.size
    return whole


def _signatures(source: Source, budget: Budget) -> Iterator[tuple[bytes, int]]:
    for found in find_signatures(source, records.LOCAL_SIGNATURE, records.DESCRIPTOR_SIGNATURE):
        budget.work(Steps.POSSIBLE_RECORD, "looking for records")
        yield found


def _entry(
    source: Source, at: int, described: dict[int, _Record], budget: Budget
) -> tuple[str, _Record | None] | None:
    """The name in a local header, and its record if that is whole."""
    if at + LOCAL.size > source.size:
        return None
    _, flags, method, crc, _, size, name_length, extra_length = LOCAL.unpack(
        source.read(at, LOCAL.size)
    )
    position = at + LOCAL.size + name_length + extra_length
    if position > source.size or name_length > budget.limits.name_bytes:
        return None
    name = fold(source.read(at + LOCAL.size, name_length).decode(errors="surrogateescape"))
    if method != records.STORED:
        return name, None
    if flags & records.HAS_DESCRIPTOR:
        return name, described.get(position)
    if size == SATURATED:
        wide = zip64_values(source.read(position - extra_length, extra_length))
        size = wide[0] if wide else size
    return name, _Record(position, size, crc) if position + size <= source.size else None


class _Remains(Bundle):
    """The records that are whole. Any other is there too, until it is read."""

    part = "record"

    def __init__(self, source: Source, found: dict[str, _Record], root: str, reading: Reading):
        super().__init__(source.name, reading)
        self.root = root
        self._source = source
        self._found = found
        self._has_crcs = found[root + PICKLE].crc != 0

    def storages(self, folder: str) -> StorageTable:
        return _RemainingTable(self, self.root + folder)

    def record(self, path: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        source, record = self._source, self._found.get(path)
        if record is None or record.size != nbytes:
            source, position, crc = _Gone(source.name, nbytes), 0, None
        else:
            # Beside a pickle that has a CRC, 0 is what an unfilled skeleton has, so it must match.
            position = record.position
            crc = record.crc if self._has_crcs else None
        store = ExtentStore(source, self.inputs.limits, crc=crc, place=f"record {quote(path)}")
        return Storage(store, position, nbytes, dtype, device)

    def _size(self, path: str) -> int | None:
        record = self._found.get(path)
        return None if record is None else record.size

    def _read(self, path: str, limit: str) -> bytes:
        return self.record(path, self._found[path].size, None, "cpu").read()


class _RemainingTable(StorageTable):
    def __init__(self, remains: _Remains, folder: str) -> None:
        super().__init__()
        self._remains = remains
        self._folder = folder

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        stored = self._remains.record(self._folder + fold(key), nbytes, dtype, device)
        return self._remains.little_endian(stored)


def lost_storage(file: str, limits: Limits, nbytes: int, error: CorruptError) -> Storage:
    """Stands for a storage that is too short for its tensor."""
    if nbytes >> 63:
        raise error
    return Storage(ExtentStore(_Gone(file, nbytes, error.cause), limits), 0, nbytes, None, "cpu")


class _Gone(Source):
    """Stands for a record that is not whole."""

    def __init__(self, name: str, size: int, cause: str = _GONE) -> None:
        self.name, self.size = name, size
        self._cause = cause

    def _fill(self, offset: int, out: memoryview) -> int:
        raise CorruptError(self._cause)
