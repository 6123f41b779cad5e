"""Deciding where each record of an archive goes.

torch's layout depends on nothing but the records' names and sizes, their order and the
alignment. Each record is a local header, padded so that the payload is aligned, then the payload
and a descriptor, with nothing between records. So a whole file can be laid out before any data
exists, and saving, planning and sealing a skeleton cannot disagree: they all ask this module.
"""

from __future__ import annotations

import operator
import os
import re
import sys
from collections.abc import Iterable, Sequence

from .._errors import UnsupportedError
from .._text import quote
from . import records
from .records import (
    DESCRIPTOR,
    DESCRIPTOR64,
    EXTRA,
    LOCAL,
    LONGEST_FIELD,
    PICKLE,
    SATURATED,
    SERIALIZATION_ID,
)

ID_LENGTH = 40
VERSION = ("version", b"3\n")
CLOSING = {VERSION[0]: len(VERSION[1]), SERIALIZATION_ID: ID_LENGTH}
"""The sizes of the two records that end every archive, which `ArchiveWriter.finish` writes."""
DEFAULT_NAME = "archive"
_TAIL_SIZE = len(records.tail(0, 0, 0))
_SEPARATOR = re.compile(r"[/\\\0]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAX_ALIGNMENT = 65536  # the padding's length is a 16-bit field
_MAX_FILE_BYTES = (1 << 63) - (1 << 32)  # an offset is signed, and the directory needs room
_MAX_NAME_BYTES = 400  # torch reads a record's whole name into 512 bytes


class Plan:
    """The records of one archive, as parallel lists. Records can be added as they are written."""

    def __init__(self, name: str, alignment: int = 64) -> None:
        if sys.byteorder != "little":
            raise UnsupportedError("ptfmt runs only on little-endian machines")
        self.name = _checked_name(name)
        self.alignment = _checked_alignment(alignment)
        self.prefix = f"{name}/".encode()
        self.names: list[bytes] = []  # with the prefix
        self.sizes: list[int] = []
        self.headers: list[int] = []  # where each local header starts
        self.offsets: list[int] = []  # where each payload starts
        self.end = 0  # of the last record: the directory starts here
        self._directory_size = 0

    def add(self, names: Iterable[str], sizes: Iterable[int]) -> None:
        """Place more records. `names` leave out the archive's top folder."""
        prefix = self.prefix
        full_names = [prefix + name.encode() for name in names]
        sizes = list(sizes)
        alignment, header, zip64_total = self.alignment, self.end, 0
        fixed, usual_descriptor = LOCAL.size + EXTRA.size, DESCRIPTOR.size
        max_padding = LONGEST_FIELD - EXTRA.size
        headers, offsets = [], []
        for name, size in zip(full_names, sizes, strict=True):
            zip64, descriptor = 0, usual_descriptor
            if header >= SATURATED or size >= SATURATED:
                if header + size >= _MAX_FILE_BYTES:
                    raise UnsupportedError("the file would be too large for any file system")
                zip64, descriptor = len(records.zip64_extra(header, size, 0)), DESCRIPTOR64.size
                zip64_total += zip64
            unpadded = header + fixed + len(name) + zip64
            padding = -unpadded % alignment
            if zip64 + padding > max_padding:
                raise UnsupportedError(
                    f"with alignment {alignment}, the record {quote(name.decode())} needs more "
                    "padding than a zip header can hold",
                    advice="use a smaller alignment",
                )
            offset = unpadded + padding
            headers.append(header)
            offsets.append(offset)
            header = offset + size + descriptor if size else offset
        self.names += full_names
        self.sizes += sizes
        self.headers += headers
        self.offsets += offsets
        self.end = header
        entries = records.CENTRAL_FIELDS.itemsize * len(sizes) + sum(map(len, full_names))
        self._directory_size += entries + zip64_total

    @property
    def size(self) -> int:
        """The length of the whole file."""
        return self.end + self._directory_size + _TAIL_SIZE

    def directory(self, crcs: Sequence[int]) -> bytes:
        """Everything from `end` on: the central directory and the end records."""
        entries = records.central_entries(self.names, self.headers, self.sizes, crcs)
        return entries + records.tail(len(self.names), self.end, len(entries))


def leading_records(pickle: bytes, alignment: int) -> dict[str, bytes]:
    """What torch writes before the storages."""
    return {
        PICKLE: pickle,
        ".format_version": b"1",  # promises exactly this layout: torch computes offsets from it
        ".storage_alignment": b"%d" % alignment,
        "byteorder": b"little",
    }


def default_name(path: str | None) -> str:
    """The top folder that torch would choose for a path, or for a file object."""
    if path is None or not path.isascii():
        return DEFAULT_NAME
    base = os.path.basename(path).rpartition("\\")[2]
    return (base.rpartition(".")[0] if "." in base else base) or DEFAULT_NAME


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not name or _SEPARATOR.search(name):
        raise UnsupportedError(f"name must be one folder's name, with no slash, not {quote(name)}")
    if _SURROGATE.search(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise UnsupportedError(f"name must be valid text of at most {_MAX_NAME_BYTES} bytes")
    return name


def _checked_alignment(alignment: int) -> int:
    whole = hasattr(alignment, "__index__") and not isinstance(alignment, bool)
    if not whole or not 1 <= alignment <= _MAX_ALIGNMENT:
        raise UnsupportedError(
            f"alignment must be an integer from 1 to {_MAX_ALIGNMENT}, which is the most that "
            f"torch can read back, not {quote(alignment)}"
        )
    return operator.index(alignment)
