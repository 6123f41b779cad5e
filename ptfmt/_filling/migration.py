"""Translating a journal of version 1, which ptfmt 0.1 and 0.2 wrote.

It has no CRCs. A fill names instead a *witness*, one element that is not zero, and counts only
while the file holds that. The CRCs are taken from the bytes as they now are.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from .._io.crc import crc32
from .._io.journal_folder import JournalFolder, State
from .._limits import DEFAULT_LIMITS
from .._zip.reader import Archive
from .._zip.records import PICKLE
from .archives import layout_crc, record_named, records_without_crc
from .journal import REGION, Key, checked_text, damaged, format_log, parse_region
from .ledger import Entry, Ledger, Read
from .regions import Region

_CHANGE = re.compile(
    rb"(fill|void) (\d{1,18}) (\d{1,19}) (%b)(?: (\d{1,19})=((?:[0-9a-f]{2}){1,16}))?" % REGION
)
_Witness = tuple[int, bytes]  # with its offset in the storage


class Translation(NamedTuple):
    log: bytes
    is_patch: bool
    state: State


def translate(
    folder: JournalFolder, header: dict[str, Any], archive: Archive, *, with_crcs: bool
) -> Translation | None:
    """What the journal says, or None if it is not this file's."""
    entries = archive.directory
    state = State.SEALING if "sealing" in folder.names() else State.OPEN
    pickle_crcs = [int(entries.crcs[record_named(archive, PICKLE)])]
    if state is State.SEALING:  # A file that had no CRCs may have gained some.
        pickle_crcs.append(0)
    elif entries.has_every_crc:
        return None
    frame = header.get("size"), header.get("layout_crc")
    if frame != (archive.source.size, layout_crc(archive)):
        return None
    if header.get("pickle_crc") not in pickle_crcs:
        return None
    patched = _patched_records(folder, archive)
    changes = _changes(folder, archive)
    log: list[tuple[Key, Entry]] = []
    verdicts: list[bool | None] = []
    for record in sorted({*changes, *patched}):
        size, read = entries.size(record), partial(_read, archive, record)
        ledger, witnesses = Ledger(size), changes.get(record, {})
        # A storage that has entries is reserved, even if it still has its old CRC.
        kept = [Entry(0, True, Region(0, size)), *(entry for entry in witnesses if entry.is_void)]
        for entry in witnesses:
            ledger.add(entry)
        for fill in ledger.fills:
            witness = witnesses[fill]
            verdicts.append(_holds(witness, fill, ledger, read))
            if verdicts[-1] is False:
                kept.append(fill.undone())
            elif with_crcs and (witness or patched):
                kept.append(fill._replace(crc=ledger.crcs_in(fill.region, [fill], read)[fill]))
            else:  # A fill that has no witness was all zeros, whose CRC is 0.
                kept.append(fill)
        log += [((0, record), entry) for entry in kept]
    if False in verdicts and True not in verdicts:  # The file was written anew.
        return None
    return Translation(format_log(log), bool(patched), state)


def _holds(witness: _Witness | None, fill: Entry, ledger: Ledger, read: Read) -> bool | None:
    """Whether the file still has a witness. None if there is none, or it was overwritten."""
    if witness is None:
        return None
    offset, element = witness
    if ledger.fills_in(Region(offset, len(element)))[fill] < len(element):
        return None
    return read(offset, len(element)) == element


def _read(archive: Archive, record: int, offset: int, size: int) -> bytes:
    return archive.source.read(archive.locate(record) + offset, size)


def _changes(folder: JournalFolder, archive: Archive) -> dict[int, dict[Entry, _Witness | None]]:
    changes: defaultdict[int, dict[Entry, _Witness | None]] = defaultdict(dict)
    lines = (line for name in folder.logs() for line in folder.lines(name, 0))
    for match in filter(None, map(_CHANGE.fullmatch, map(checked_text, lines))):
        record, region = int(match[3]), parse_region(match[4])
        if region is None or record >= len(archive.directory.names):
            continue
        start = archive.locate(record)
        region = region._replace(offset=region.offset - start)
        witness = (int(match[5]) - start, bytes.fromhex(match[6].decode())) if match[5] else None
        if witness is not None and not region.offset <= witness[0] < region.end:
            continue
        if region.offset >= 0 and region.end <= archive.directory.size(record):
            changes[record][Entry(int(match[2]) + 1, match[1] == b"void", region)] = witness
    return changes


def _patched_records(folder: JournalFolder, archive: Archive) -> list[int]:
    """Those that `unseal` opened, if they account for every CRC that the file lacks."""
    data = folder.read("patch.json", DEFAULT_LIMITS.index_bytes)
    if data is None:
        return []
    try:
        fields = json.loads(data)
        content = json.dumps([fields["records"], fields["lookalikes"]], separators=(",", ":"))
        records, count = list(fields["records"]), len(archive.directory.names)
        is_sound = fields["version"] == 1 and fields["crc"] == crc32(content.encode())
    except (ValueError, TypeError, LookupError, RecursionError):
        raise damaged(folder, "patch.json") from None
    if not (is_sound and all(type(record) is int and 0 <= record < count for record in records)):
        raise damaged(folder, "patch.json")
    return records if set(records_without_crc(archive)) <= set(records) else []
