"""What filling and sealing need to know of a skeleton's files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._dtypes import Array
from .._errors import CREATE, Advice, UnsupportedError
from .._io.crc import crc32
from .._io.source import Source
from .._zip.planner import ID_LENGTH
from .._zip.reader import Archive
from .._zip.records import PICKLE, SERIALIZATION_ID, STORED

_Ints = Sequence[int] | Array


def structure_of(source: Source, archive: Archive | None) -> int:
    """The CRC of what filling never changes, by which a journal knows a file."""
    if archive is None:  # safetensors
        return crc32(source.read(0, 8 + int.from_bytes(source.read(0, 8), "little")))
    entries = archive.directory
    pickle = archive.read(record_named(archive, PICKLE), "pickle_bytes", verify=False)
    return zip_structure(entries.headers, entries.sizes, entries.raw_name(0), pickle)


def zip_structure(headers: _Ints, sizes: _Ints, first_name: bytes, pickle: bytes) -> int:
    return crc32(pickle, crc32(first_name, _crc_of_layout(headers, sizes)))


def layout_crc(archive: Archive) -> int:
    return _crc_of_layout(archive.directory.headers, archive.directory.sizes)


def _crc_of_layout(headers: _Ints, sizes: _Ints) -> int:
    return crc32(np.array([headers, sizes], "<i8").tobytes())


def identity_of(archive: Archive) -> tuple[int, bytes]:
    """The serialization id, and where it lies. A save of any values changes it."""
    position = archive.locate(record_named(archive, SERIALIZATION_ID))
    return position, archive.source.read(position, ID_LENGTH)


def records_without_crc(archive: Archive) -> list[int]:
    """The serialization id, which comes last, is left out."""
    entries = archive.directory
    return list(map(int, np.flatnonzero((entries.crcs[:-1] == 0) & (entries.sizes[:-1] > 0))))


def is_as_saved(archive: Archive) -> bool:
    """Whether the archive is as torch or ptfmt wrote it, so that it can be filled and sealed."""
    entries = archive.directory
    last = record_named(archive, SERIALIZATION_ID)
    order = record_named(archive, "byteorder")
    return (
        last == len(entries.names) - 1
        and entries.sizes[last] == ID_LENGTH
        and record_named(archive, PICKLE) >= 0
        and (order < 0 or entries.sizes[order] == len("little"))
        and bool((entries.methods == STORED).all())
        and bool((np.diff(entries.headers) > 0).all())
    )


def record_named(archive: Archive, name: str) -> int:
    """The index of a record under the top folder, or -1."""
    entries = archive.directory
    top = entries.names[0].partition("/")[0]
    return entries.index.get(f"{top}/{name}", -1)


def not_fillable() -> UnsupportedError:
    return UnsupportedError(
        "only a skeleton as torch or ptfmt wrote it can be filled or finalized",
        advice=Advice.naming("make one with {}", CREATE),
    )
