"""Finding the pickle and the storages as torch would, with its blind spots.

torch ignores CRCs, duplicate names and overlaps, so ptfmt's own zip reader cannot be used here.
"""

from __future__ import annotations

import io
import re
import struct
import zipfile
import zlib
from functools import partial
from typing import Any

from .._dtypes import UINT8, DType
from .._formats.table import LEGACY_MAGIC, TAR_ARCHIVE
from .._io.source import Source, Window
from .._text import quote
from .._zip.directory import zip64_values
from .._zip.records import END, END_SIGNATURE, LOCAL, LOCAL_SIGNATURE, SATURATED
from . import release_rules
from .dry_run import Unfollowed, dry_run
from .findings import Fault, Findings
from .standins import Global, Storage


def scan(source: Source, findings: Findings) -> bool:
    """Note all that the file needs of torch. Returns False if it is in none of torch's formats."""
    head = source.read(0, min(source.size, 262))
    try:
        if head.startswith(LOCAL_SIGNATURE):
            entries = _entries(source)
            if not any(entry.orig_filename.lower().endswith("data.pkl") for entry in entries):
                return False
            _Archive(source, entries, findings).scan()
        elif _has_legacy_magic(head[:32]):
            findings.need("format", release_rules.STREAM)
            _scan_stream(source, findings)
        elif TAR_ARCHIVE.recognises(head):
            findings.need("format", release_rules.TAR)
        else:
            return False
        if not findings.faults:
            for value_check in findings.value_checks:
                value_check()
    except Fault as fault:
        findings.faults.append(fault)
    return True


def _has_legacy_magic(start: bytes) -> bool:
    """This is looser than the table of formats, since the dry run decides what torch accepts."""
    return LEGACY_MAGIC.to_bytes(10, "little") in start or b"L%d" % LEGACY_MAGIC in start


def _storage_id(identifier: tuple[Any, ...], length: int) -> tuple[DType | None, str, int]:
    """The dtype, key and size in bytes. The dtype is None if the class is a foreign one."""
    if len(identifier) == length:
        _, cls, key, _, count = identifier[:5]
        sized = type(count) is int and 0 <= count < 1 << 63
        if isinstance(cls, Global) and type(key) in (str, int) and sized:
            untyped = cls.name == "torch.storage.UntypedStorage" and length == 5
            dtype = UINT8 if untyped else release_rules.STORAGE_CLASSES.get(cls.name)
            if dtype or cls.name not in release_rules.RULE_FOR:
                return dtype, str(key), count * (dtype or UINT8).itemsize
    raise Fault("opcode", "BINPERSID", "the id of a storage is malformed")


def _entries(source: Source, first_try: bool = True) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(SourceFile(source)) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        entries = []
    offsets = [entry.header_offset for entry in entries]
    if offsets and min(offsets) >= 0 and max(offsets) < source.size:
        if min(offsets) == 0:
            return entries
        # zipfile has shifted every offset to allow for leading bytes. torch does not, and so
        # finds a directory only if the file starts with another archive of the same length.
        length = source.size - min(offsets)
        if first_try and source.read(max(0, length - END.size), 4) == END_SIGNATURE:
            return _entries(Window(source, 0, length), first_try=False)
    raise Fault("format", "the zip directory", "it is missing, damaged or misplaced")


class _Archive:
    def __init__(self, source: Source, entries: list[zipfile.ZipInfo], findings: Findings) -> None:
        self._source, self._findings = source, findings
        self._storages: dict[str, Storage] = {}
        self._byteorder = "<"
        prefix, slash, _ = entries[0].orig_filename.partition("/")
        self._records = {}
        for entry in entries:
            if not slash or not entry.orig_filename.startswith(prefix + slash):
                raise Fault("record", entry.orig_filename, "it is not in the archive's top folder")
            self._records[entry.orig_filename[len(prefix) + 1 :].lower()] = entry
            # Old releases compare the size of the file with the number that stands for the offset.
            has_wide_offset = entry.extra and list(zip64_values(entry.extra)) == [
                entry.header_offset
            ]
            if has_wide_offset and SATURATED + LOCAL.size + entry.compress_size > source.size:
                findings.need("format", release_rules.NEEDLESS_ZIP64)

    def scan(self) -> None:
        version = self._small(".data/version" if ".data/version" in self._records else "version")
        if not re.match(rb"\s*0*(10|[1-9])(?!\d)", version):
            raise Fault("record", "version", f"it is {quote(version)}, not a number from 1 to 10")
        if "constants.pkl" in self._records:
            self._findings.need("format", release_rules.TORCHSCRIPT)
            return
        order = self._small("byteorder") if "byteorder" in self._records else b"little"
        self._byteorder = ">" if order == b"big" else "<"
        if order not in (b"little", b"big"):
            self._findings.need("record", release_rules.BAD_BYTEORDER)
        if ".storage_alignment" in self._records:
            alignment = self._small(".storage_alignment")
            if not alignment.strip().isdigit():
                raise Fault("record", ".storage_alignment", f"{quote(alignment)} is not a number")
        pickled = self._read("data.pkl", "pickle_bytes")
        dry_run(io.BytesIO(pickled), self._findings, self._persistent_load)

    def _persistent_load(self, identifier: tuple[Any, ...]) -> object:
        dtype, key, nbytes = _storage_id(identifier, 5)
        if dtype is None:
            return identifier[1]
        if key in self._storages:
            return self._storages[key]
        self._findings.budget.limits.check("name_bytes", len(key), "a storage's key")
        name = f"data/{key}"
        if self._locate(name)[0].file_size != nbytes:
            self._findings.need("record", release_rules.BAD_RECORD_SIZE)
        storage = Storage(dtype, nbytes, partial(self._read, name), self._byteorder)
        if nbytes:
            self._storages[key] = storage
        return storage

    def _locate(self, name: str) -> tuple[zipfile.ZipInfo, int]:
        entry = self._records.get(name.lower())
        if entry is None:
            raise Fault("record", name, "it is missing")
        if entry.flag_bits & 1:
            raise Fault("record", name, "it is encrypted")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Fault("record", name, f"torch lacks compression method {entry.compress_type}")
        start = entry.header_offset + LOCAL.size
        if start <= self._source.size:
            header = self._source.read(entry.header_offset, LOCAL.size)
            signature, *_, name_length, extra_length = LOCAL.unpack(header)
            start += name_length + extra_length
            if signature == LOCAL_SIGNATURE and start + entry.compress_size <= self._source.size:
                return entry, start
        raise Fault("record", name, "its header is damaged, or it passes the end of the file")

    def _small(self, name: str) -> bytes:
        return self._read(name, "small_record_bytes")

    def _read(self, name: str, limit: str | None = None) -> bytes:
        entry, start = self._locate(name)
        if limit:
            self._findings.budget.limits.check(limit, entry.file_size, f"the record {name}")
        data = self._source.read(start, entry.compress_size)
        if entry.compress_type == zipfile.ZIP_STORED or not entry.file_size:
            return data[: entry.file_size]
        self._findings.budget.expand(entry.file_size, f"inflating {name}")
        try:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, entry.file_size)
        except zlib.error:
            raise Fault("record", name, "its compressed data is damaged") from None


def _scan_stream(source: Source, findings: Findings) -> None:
    file = SourceFile(source)
    storages: dict[str, Storage] = {}

    def persistent_load(identifier: tuple[Any, ...]) -> object:
        dtype, key, nbytes = _storage_id(identifier, 6)
        if dtype is None:
            return identifier[1]
        # It reads as empty until its place is known, which is after the pickles.
        return storages.setdefault(key, Storage(dtype, nbytes, read=bytes))

    # The five pickles are the magic number, the version, system facts, the tree and the keys.
    results = [dry_run(file, findings, persistent_load) for _ in range(5)]
    if any(isinstance(result, Unfollowed) for result in results):
        return
    magic, version, _, _, keys = results
    if (magic, version) != (LEGACY_MAGIC, 1001) or not isinstance(keys, list):
        raise Fault("format", "the legacy header", "its version or its list of keys is wrong")
    position = file.tell()
    for key in keys:
        storage = storages.get(key) if isinstance(key, str) else None
        if storage is None:
            raise Fault("record", f"storage {quote(key)}", "it is listed, but never used")
        if position + 8 + storage.nbytes > source.size:
            raise Fault("record", f"storage {quote(key)}", "the file ends inside it")
        count = int.from_bytes(source.read(position, 8), "little")
        if count * storage.dtype.itemsize != storage.nbytes:
            raise Fault("record", f"storage {quote(key)}", "its length is not the pickle's")
        storage.read = partial(source.read, position + 8, storage.nbytes)
        position += 8 + storage.nbytes


class _RawFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._source.size
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        if count:
            self._source.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        return count


class SourceFile(io.BufferedReader):
    """A source as a file object, for the standard library's parsers.

    A read allocates no more than the file holds, whatever length the file declares.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(_RawFile(source), 1 << 16)
        self._size = source.size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(-1 if size is None else min(size, self._size))
