"""`unseal`: making some tensors of a whole checkpoint unfilled again.

Nothing is written to the file. A journal says that each storage concerned was filled with the CRC
that it has, and that the named tensors are void. One rename then puts the file beside that journal.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from .._checkpoint import OpenFile
from .._errors import ASSUME_FILLED, FINALIZE, Advice, RequestError, UnsupportedError, located
from .._filling.archives import is_as_saved, records_without_crc
from .._filling.attaching import sole_member
from .._filling.journal import Journal, Key, format_log, start_journal
from .._filling.ledger import Entry, Ledger
from .._filling.regions import Region
from .._filling.scatter import in_file_order
from .._filling.sparse_crc import from_ordinary
from .._filling.stores import SkeletonStore, store_of
from .._io.background import BACKGROUND
from .._io.in_place import local_path
from .._io.journal_folder import JournalFolder, State, remove_journal
from .._io.opening import display_name
from .._io.partial import PartialFolder, link_count
from .._limits import Limits
from .._lookup import tensor_or_part
from .._storage.boxes import blocks
from .._storage.check import check_whole
from .._tensors.dense import Tensor, dense_parts
from .._text import quote
from .._zip.reader import Archive
from .finalizing import opened_to_change
from .seals import has_descriptor


def unseal(
    path: str | os.PathLike[str], names: str | Iterable[str], *, limits: Limits | None = None
) -> None:
    """Make some tensors of a .pt unfilled again, so that they can be replaced where they lie.

    Their old values are given up, and all others stay as they are. The file moves into the folder
    `path` + ".partial". Fill it through `ptfmt.open(path, "r+")`, and `finalize` puts it back. No
    other tensor's storage is read or written. If this is cut short, call it again.
    """
    with located(file=display_name(path)):
        target = local_path(path)
        BACKGROUND.wait_for(target)
        partial = PartialFolder.for_file(target)
        with partial.turn():
            _unseal(target, partial, [names] if isinstance(names, str) else list(names), limits)


def _unseal(target: str, partial: PartialFolder, names: list[str], limits: Limits | None) -> None:
    with opened_to_change(target, limits) as opened:
        if opened.contents.shards is not None:
            raise UnsupportedError("unseal takes one .pt file, so run it on the shard itself")
        file = opened.whole()
        archive = _patchable(file)
        tensors = [part for name in names for part in _parts_named(file, name)]
        if not tensors:
            return
        store = store_of(file.contents)
        if store is not None:
            _unseal_more(store, archive, tensors)
            return
        is_patch = not file.contents.unsealed  # or else it is a skeleton that has no journal
        # In a whole file, 0 is the true CRC of these. They must not pass for reserved space.
        zeros = records_without_crc(archive) if is_patch else []
        entries = [((0, record), _as_fill(archive, record)) for record in zeros]
        log = format_log(entries + _entries(archive, None, tensors))
        members = sole_member(archive)
    partial.clear()
    remove_journal(partial.name)
    try:
        start_journal(JournalFolder(partial.file, 0), members, partial.name, log, is_patch=is_patch)
        partial.take([partial.name])
    finally:
        partial.clear()


def _patchable(file: OpenFile) -> Archive:
    archive = file.archive
    if archive is None or archive.source.path is None or not is_as_saved(archive):
        raise _not_patchable()
    if not archive.directory.crcs.any():
        raise UnsupportedError(
            "it was saved with torch's checksums turned off, so it has no seal",
            advice=Advice.naming("give it one by running {} with {}", FINALIZE, ASSUME_FILLED),
        )
    if link_count(archive.source.path) > 1:
        raise UnsupportedError(
            "the file has other hard links, under which it would change too",
            advice="copy it, and unseal the copy",
        )
    return archive


def _not_patchable() -> UnsupportedError:
    return UnsupportedError(
        "only a .pt as ptfmt or a recent torch wrote it can be changed in place",
        advice=Advice.naming("write it again with {} first", ("ptfmt.convert", "'ptfmt repack'")),
    )


def _parts_named(file: OpenFile, name: str) -> list[tuple[str, Tensor]]:
    """The dense parts of a tensor that have bytes, or one part under the name in its layout."""
    if not isinstance(name, str):
        raise UnsupportedError(f"a tensor's name must be a string, not {quote(name)}")
    found = tensor_or_part(file.tensors(), name)
    parts = [part for part in dense_parts(found) if part.size]
    with located(tensor=name):
        if any(part.storage._is_empty for part in parts) or not dense_parts(found):
            raise RequestError("it has no storage in the file, so there is nothing to fill")
        if any(part._conj or part._neg for part in parts):
            raise RequestError("a conjugated or negated view could not be filled again")
    return [(name, part) for part in parts]


def _unseal_more(store: SkeletonStore, archive: Archive, tensors: list[tuple[str, Tensor]]) -> None:
    """A skeleton stays where it is, and keeps its journal."""
    session, journal = store.session, store.session.journal
    if session.look() is not State.OPEN or not journal.log(_entries(archive, journal, tensors)):
        session.look()
        raise session.refusal(store.source.name)


def _entries(
    archive: Archive, journal: Journal | None, tensors: list[tuple[str, Tensor]]
) -> list[tuple[Key, Entry]]:
    by_record: defaultdict[int, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in tensors:
        by_record[_record_of(archive, tensor)].append((name, tensor))
    entries: list[tuple[Key, Entry]] = []
    for record, group in by_record.items():
        with located(tensor=group[0][0]):
            given_up = _give_up(archive, journal, record, [tensor for _, tensor in group])
        entries += [((0, record), entry) for entry in given_up]
    return entries


def _give_up(
    archive: Archive, journal: Journal | None, record: int, tensors: list[Tensor]
) -> list[Entry]:
    """The entries that take some tensors out of one storage."""
    if not has_descriptor(archive, record):
        raise _not_patchable()
    size, start = archive.directory.size(record), archive.locate(record)
    regions = sorted({region for tensor in tensors for region in _regions(tensor)})
    ledger = Ledger(size) if journal is None else journal.ledger((0, record), size)
    covered = Ledger(size)
    for region in regions:
        covered.add(Entry(1, False, region))
    if covered.filled == size:  # It need not be read, and so may be damaged.
        return [Entry(ledger.clock + 1, True, Region(0, size))]
    entries = []
    if tensors[0].storage._has_checksum:
        check_whole(tensors[0].storage)
        entries.append(_as_fill(archive, record))
        ledger.add(entries[-1])
    for region in regions:
        entries.append(ledger.void_of(region, lambda at, n: archive.source.read(start + at, n)))
        ledger.add(entries[-1])
    return entries


def _as_fill(archive: Archive, record: int) -> Entry:
    size, crc = archive.directory.size(record), int(archive.directory.crcs[record])
    return Entry(0, False, Region(0, size), from_ordinary(crc, size))


def _record_of(archive: Archive, tensor: Tensor) -> int:
    position = tensor.storage.file_offset
    if position is None:
        raise _not_patchable()
    return int(np.searchsorted(archive.directory.headers, position)) - 1


def _regions(tensor: Tensor) -> Iterator[Region]:
    """Exactly the bytes that assigning to all of a tensor writes."""
    view = tensor._view.without_repeats()
    for part in map(view.part, blocks(view.shape, sys.maxsize // view.dtype.itemsize)):
        values = np.broadcast_to(np.zeros((), view.dtype._raw), part.shape)
        yield from (region for region, _ in in_file_order(part, values))
