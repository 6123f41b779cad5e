"""The parts of a skeleton that filling never changes, by which its journal knows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..archive.planner import ID_LENGTH, PICKLE, SERIALIZATION_ID
from ..archive.reader import Archive
from ..archive.records import STORED
from ..dtypes import Array
from ..errors import CREATE, Advice, UnsupportedError
from ..files.crc import crc32
from ..files.source import FileSource
from .entries import Witness


class Frame(NamedTuple):
    size: int
    layout_crc: int
    pickle_crc: int


def make_frame(
    size: int, headers: Sequence[int] | Array, sizes: Sequence[int] | Array, pickle_crc: int
) -> Frame:
    return Frame(size, crc32(np.array([headers, sizes], "<i8").tobytes()), pickle_crc)


def frame_of(archive: Archive) -> Frame:
    entries = archive.directory
    pickle_crc = int(entries.crcs[record_named(archive, PICKLE)])
    return make_frame(archive.source.size, entries.headers, entries.sizes, pickle_crc)


def identity_of(archive: Archive) -> Witness:
    """The serialization id where it lies. Any other save, and finalizing, changes it."""
    position = archive.locate(record_named(archive, SERIALIZATION_ID))
    return Witness(position, archive.source.read(position, ID_LENGTH))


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


def local_source(archive: Archive) -> FileSource | None:
    """The archive's file, if it is a local one that was opened by its path."""
    source = archive.source
    return source if isinstance(source, FileSource) and source.path is not None else None


def not_fillable() -> UnsupportedError:
    return UnsupportedError(
        "only a skeleton as torch or ptfmt wrote it, in a local file given by its path, can be "
        "filled or finalized",
        advice=Advice.naming("make one with {}", CREATE),
    )


def record_named(archive: Archive, name: str) -> int:
    """The index of a record under the top folder, or -1."""
    entries = archive.directory
    return entries.index.get(f"{entries.names[0].partition('/')[0]}/{name}", -1)
