"""What a journal says of a file that was unsealed: which records are open, and how to seal it."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

from .._errors import ASSUME_FILLED, Advice, CorruptError, UnsupportedError
from .._io.crc import crc32
from .._io.journal_folder import JournalFolder
from .._limits import KiB
from .._text import quote
from .._zip.reader import Archive

VERSION = 1
_FORMAT = "ptfmt-patch"
_MAX_BYTES_PER_RECORD = 64


class Patch(NamedTuple):
    records: list[int]  # those that can be filled, in order; all others keep their CRCs
    lookalikes: dict[int, int]  # what the serialization id takes from the others' first bytes


def format_patch(patch: Patch) -> bytes:
    content = [patch.records, sorted(patch.lookalikes.items())]
    fields = dict(zip(Patch._fields, content, strict=True))
    text = json.dumps({"format": _FORMAT, "version": VERSION, **fields, "crc": _crc_of(content)})
    return text.encode() + b"\n"


def read_patch(folder: JournalFolder, archive: Archive) -> Patch | None:
    """The journal's patch, if it has one that accounts for every CRC that the file lacks."""
    count = len(archive.directory.names)
    data = folder.patch(KiB + count * _MAX_BYTES_PER_RECORD)
    if data is None:
        return None
    patch = _parse(data, count - 1)
    return patch if set(records_without_crc(archive)) <= set(patch.records) else None


def records_without_crc(archive: Archive) -> list[int]:
    """The serialization id, which comes last, is left out."""
    entries = archive.directory
    return list(map(int, np.flatnonzero((entries.crcs[:-1] == 0) & (entries.sizes[:-1] > 0))))


def _parse(data: bytes, count: int) -> Patch:
    try:
        fields = json.loads(data)
        is_patch, version = fields["format"] == _FORMAT, fields["version"]
        if is_patch and version == VERSION:
            content = [fields[name] for name in Patch._fields]
            patch = Patch(list(content[0]), dict(content[1]))
            if fields["crc"] == _crc_of(content) and _is_in_range(patch, count):
                return patch
    except (ValueError, TypeError, KeyError, RecursionError):
        is_patch = False
    if is_patch and version != VERSION:
        raise UnsupportedError(
            f"the version of the journal's patch is {quote(version)}, but this ptfmt reads only "
            f"version {VERSION}; upgrade ptfmt"
        )
    raise CorruptError(
        "the journal's patch.json is damaged, so what was unsealed cannot be known",
        advice=Advice.naming(
            "delete that file, and then fill what is missing or finalize with {}", ASSUME_FILLED
        ),
    )


def _is_in_range(patch: Patch, count: int) -> bool:
    def are_below(limit: int, numbers: Any) -> bool:
        return all(type(number) is int and 0 <= number < limit for number in numbers)

    return (
        are_below(count, [*patch.records, *patch.lookalikes])
        and are_below(1 << 32, patch.lookalikes.values())
        and patch.records == sorted(set(patch.records))
    )


def _crc_of(content: list[Any]) -> int:
    return crc32(json.dumps(content, separators=(",", ":")).encode())
