"""`unseal`: making some tensors of a whole checkpoint unfilled again, where they lie.

The order of steps is what makes a kill harmless. First comes a journal that names the records and
says which of their bytes are kept. It counts for nothing while the file has all its CRCs. Then one
CRC is cleared, that of the serialization id, and with that every named tensor is unfilled at once.
The records' own CRCs are cleared last, for readers that do not find the journal.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from .._checkpoint import OpenFile
from .._errors import ASSUME_FILLED, FINALIZE, Advice, RequestError, UnsupportedError, located
from .._io.in_place import SharedFile, written_anew
from .._io.journal_folder import FIRST_LOG, JournalFolder, random_name
from .._io.opening import display_name
from .._limits import Limits
from .._storage.boxes import blocks
from .._tensors.dense import Tensor, dense_parts
from .._text import quote, suggestion
from .._zip.reader import Archive
from .._zip.serialization_id import lookalike_crc
from .attaching import (
    attach_fills,
    frame_of,
    identity_of,
    is_as_saved,
    local_source,
    one_file,
    open_archive,
)
from .coverage import Coverage
from .finalizing import crc_positions, has_descriptor, identity_for, was_cut_short
from .journal import Change, Header, Journal, State, Witness, format_header, format_log
from .patch import Patch, format_patch, read_patch, records_without_crc
from .regions import Region
from .scatter import in_file_order

_NO_CRC = bytes(4)
_PROBES = 64  # places in each piece at which a witness is looked for


def unseal(
    path: str | os.PathLike[str], names: str | Iterable[str], *, limits: Limits | None = None
) -> None:
    """Make some tensors of a .pt unfilled again, so that they can be replaced where they lie.

    Their old values are given up, and all others stay as they are. Fill them through
    `ptfmt.open(path, "r+")`, and seal the file with `finalize`. No other tensor's storage is read
    or written. If this is cut short, call it again.
    """
    with located(file=display_name(path)):
        target = one_file(path, "unseal")
        with open_archive(target, limits) as file:
            _unseal(file, [names] if isinstance(names, str) else list(names))


def _unseal(opened: OpenFile, names: list[str]) -> None:
    archive = opened.archive
    source = None if archive is None else local_source(archive)
    if archive is None or source is None or not is_as_saved(archive):
        raise _not_patchable()
    folder = JournalFolder.latest(str(source.path))
    _check_state(archive, folder)
    tensors = [part for name in names for part in _parts_named(opened, name)]
    if not tensors:
        return
    with closing(SharedFile.like(source, writable=True)) as file:
        if opened.lacks_crcs():
            attach_fills(opened, writable=False)
        with closing(opened.fills), _writers_kept_out(opened, folder) as journal:
            patch, changes = _plan(opened, archive, journal, tensors)
            header = Header(random_name(), *frame_of(archive), file.inode, file.modified())
            log = format_log([*changes, State(True, file.inode)])
            positions = crc_positions(archive)
            if not file.is_at_path():
                raise written_anew(file.name)
            started = folder.supersede(format_header(header), format_patch(patch), log)
        current = Journal.read(started)
        if current is None or current.header != header:
            raise UnsupportedError("another process is unsealing it; let only one do that")
        file.write_at(positions[-1], _NO_CRC)
        file.sync()
        for record in patch.records:
            file.write_at(positions[record], _NO_CRC)
        file.sync()
        idle = format_log([State(False, file.modified())])
        started.write_log(FIRST_LOG, len(log), idle, sync=True)


def _check_state(archive: Archive, folder: JournalFolder) -> None:
    if was_cut_short(archive, folder):
        raise UnsupportedError(
            "it is being finalized, so it cannot be unsealed",
            advice=Advice.naming("if that was cut short, run {} first", FINALIZE),
        )
    if not frame_of(archive).pickle_crc:
        raise UnsupportedError(
            "it was saved with torch's checksums turned off, so it has no seal",
            advice=Advice.naming("give it one by running {} with {}", FINALIZE, ASSUME_FILLED),
        )


def _not_patchable() -> UnsupportedError:
    return UnsupportedError(
        "only a .pt as ptfmt or a recent torch wrote it can be changed in place",
        advice=Advice.naming("write it again with {} first", ("ptfmt.convert", "'ptfmt repack'")),
    )


def _parts_named(file: OpenFile, name: str) -> list[tuple[str, Tensor]]:
    """The dense parts of a tensor that have bytes, or one part under the name in its layout."""
    if not isinstance(name, str):
        raise UnsupportedError(f"a tensor's name must be a string, not {quote(name)}")
    tensors = file.tensors()
    owner, _, label = name.rpartition(".")
    found = tensors.get(name)
    if found is None and owner in tensors:
        found = tensors[owner]._parts().get(label)
    if found is None:
        raise RequestError(f"no tensor is named {quote(name)}; {suggestion(name, tensors)}")
    parts = [part for part in dense_parts(found) if part.size]
    with located(tensor=name):
        if any(part.storage._is_empty for part in parts) or not dense_parts(found):
            raise RequestError("it has no storage in the file, so there is nothing to fill")
        if any(part._conj or part._neg for part in parts):
            raise RequestError("a conjugated or negated view could not be filled again")
    return [(name, part) for part in parts]


@contextmanager
def _writers_kept_out(file: OpenFile, folder: JournalFolder) -> Iterator[Journal | None]:
    """Gives the journal, if the file is a skeleton already, and stops it from growing."""
    journal = Journal.read(folder) if file.fills.journalled else None
    if journal is None:
        yield None
        return
    try:
        folder.mark_sealing()
        journal.read_logs()
        yield journal
    finally:
        folder.unmark_sealing()


def _plan(
    file: OpenFile, archive: Archive, journal: Journal | None, tensors: list[tuple[str, Tensor]]
) -> tuple[Patch, list[Change]]:
    """The patch and the log of the next journal. They carry on from those of `journal`."""
    earlier = None if journal is None else read_patch(journal.folder, archive)
    records = set(records_without_crc(archive) if earlier is None else earlier.records)
    changes: list[Change] = []
    clock = 1
    if journal is not None:
        changes = [change for history in journal.histories.values() for change in history.changes]
        clock += journal.clock
    elif not file.contents.unsealed:  # 0 is the true CRC of these
        changes = [Change(True, 0, record, _extent(archive, record)) for record in records]
    by_record: defaultdict[int, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in tensors:
        by_record[_record_of(archive, tensor)].append((name, tensor))
    for record, group in by_record.items():
        name, first = group[0]
        extent = _extent(archive, record)
        if not has_descriptor(archive, record):
            raise _not_patchable()
        regions = {region for _, tensor in group for region in _regions(tensor, extent.offset)}
        if record not in records:
            given_up = Coverage()
            for region in regions:
                given_up.mark(region, True)
            if given_up.count(extent) == extent.nbytes:
                continue
            with located(tensor=name):
                witness = _check_kept(first, extent.offset, given_up)
            changes.append(Change(True, clock, record, extent, witness))
        changes += [Change(False, clock + 1, record, region) for region in sorted(regions)]
    lookalikes = _lookalikes(archive) if earlier is None else earlier.lookalikes
    return Patch(sorted({*records, *by_record}), lookalikes), changes


def _record_of(archive: Archive, tensor: Tensor) -> int:
    position = tensor.storage.file_offset
    if position is None:
        raise _not_patchable()
    return int(np.searchsorted(archive.directory.headers, position)) - 1


def _extent(archive: Archive, record: int) -> Region:
    return Region(archive.locate(record), int(archive.directory.sizes[record]))


def _regions(tensor: Tensor, base: int) -> Iterator[Region]:
    """Exactly the bytes that assigning to all of a tensor writes."""
    view = tensor._view.without_repeats()
    for part in map(view.part, blocks(view.shape, sys.maxsize // view.dtype.itemsize)):
        values = np.broadcast_to(np.zeros((), view.dtype._raw), part.shape)
        yield from (region for region, _ in in_file_order(part, values, base))


def _check_kept(tensor: Tensor, position: int, given_up: Coverage) -> Witness | None:
    """Check a storage of which some bytes are kept, or damage to them would get a new CRC.

    It gives a witness among those bytes, if it comes across one.
    """
    witness = None
    for piece in tensor.storage._stream():
        if witness is None and given_up.count(Region(position, len(piece))) < len(piece):
            nonzero = np.flatnonzero(np.frombuffer(piece, np.uint8))
            for at in [*nonzero[:: len(nonzero) // _PROBES + 1], *nonzero[-1:]]:
                if not given_up.count(Region(position + int(at), 1)):
                    witness = Witness(position + int(at), bytes([piece[at]]))
                    break
        position += len(piece)
    return witness


def _lookalikes(archive: Archive) -> dict[int, int]:
    """Nearly always there are none, which the serialization id shows without a record's help."""
    entries = archive.directory
    if identity_for(archive, entries.crcs[:-1].tolist(), {}) == identity_of(archive).data:
        return {}
    sizes = entries.sizes[:-1].tolist()
    found = {i: lookalike_crc(archive.head(i, min(size, 8))) for i, size in enumerate(sizes)}
    return {record: crc for record, crc in found.items() if crc is not None}
