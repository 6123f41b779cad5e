"""The bytes that turn a .pt skeleton into what a plain save would have written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .._filling.archives import identity_of, not_fillable
from .._io.crc import crc32
from .._io.in_place import SharedFile
from .._zip.reader import Archive
from .._zip.records import CENTRAL_FIELDS, DESCRIPTOR_SIGNATURE
from .._zip.serialization_id import lookalike_crc, serialization_id

_CRC_IN_ENTRY = 16
_NAMES_HALF = 20  # digits of the id that the data has no part in


class Digest(NamedTuple):
    """What sealing needs of a record's bytes."""

    crc: int
    head: bytes  # the first eight


class Seal:
    """Working it out changes nothing. Records that have no digest keep their CRCs."""

    def __init__(self, archive: Archive, digests: Mapping[int, Digest]) -> None:
        entries = archive.directory
        self._offset = entries.offset
        last = len(entries.names) - 1  # the serialization id
        if not all(has_descriptor(archive, record) for record in (*digests, last)):
            raise not_fillable()
        crcs: list[int] = entries.crcs[:-1].tolist()
        heads = _other_heads(archive, digests)
        for record, digest in digests.items():
            crcs[record], heads[record] = digest
        identity = _identity_for(archive, crcs, heads)
        self._directory = bytearray(entries.raw)
        self._writes = [(archive.locate(last), identity)]
        changed = {record: digest.crc for record, digest in digests.items()}
        for record, crc in (changed | {last: crc32(identity)}).items():
            field, size = crc.to_bytes(4, "little"), entries.size(record)
            at = int(entries.name_starts[record]) - CENTRAL_FIELDS.itemsize + _CRC_IN_ENTRY
            self._directory[at : at + len(field)] = field
            if size:
                end = archive.locate(record) + size
                self._writes.append((end + len(DESCRIPTOR_SIGNATURE), field))
            if record == last:  # It must be right by the time that the last storage has its CRC.
                self._writes.append((entries.offset + at, field))

    def write(self, file: SharedFile) -> None:
        """The directory goes last, since it is what readers take as the sign of a sealed file."""
        for position, data in self._writes:
            file.write_at(position, data)
        file.sync()
        file.write_at(self._offset, bytes(self._directory))


def has_descriptor(archive: Archive, record: int) -> bool:
    """Whether the place for a record's CRC follows it, as in all that torch writes."""
    size = archive.directory.size(record)
    return not size or archive.source.read(archive.locate(record) + size, 4) == DESCRIPTOR_SIGNATURE


def _identity_for(archive: Archive, crcs: list[int], heads: Mapping[int, bytes]) -> bytes:
    """The serialization id that the archive would have with these CRCs."""
    entries = archive.directory
    names = [entries.raw_name(index).partition(b"/")[2] for index in range(len(crcs))]
    found = {record: lookalike_crc(head) for record, head in heads.items()}
    lookalikes = {record: crc for record, crc in found.items() if crc is not None}
    computed = serialization_id(names, entries.sizes[:-1].tolist(), crcs, lookalikes)
    _, old = identity_of(archive)
    return old[:_NAMES_HALF] + computed[_NAMES_HALF:]  # the first half varies by platform


def _other_heads(archive: Archive, digests: Mapping[int, Digest]) -> dict[int, bytes]:
    """Nearly always the id depends on none of them, which the old one shows without a read."""
    entries = archive.directory
    others = [record for record in range(len(entries.names) - 1) if record not in digests]
    _, old = identity_of(archive)
    if not others or _identity_for(archive, entries.crcs[:-1].tolist(), {}) == old:
        return {}
    return {record: archive.head(record, min(entries.size(record), 8)) for record in others}
