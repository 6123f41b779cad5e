"""`finalize`: checking that a skeleton holds what was filled, sealing it, and giving it its name.

Writers are kept out from before the first byte is read. Every step can be taken twice, so after a
kill the next call starts again from the top.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

from .._checkpoint import Opened, OpenFile
from .._errors import (
    ASSUME_FILLED,
    CREATE,
    FILL_MODE,
    FINALIZE,
    Advice,
    CorruptError,
    NoDataError,
    UnsupportedError,
    located,
)
from .._filling.archives import is_as_saved, not_fillable
from .._filling.attaching import SkeletonFills, sole_member
from .._filling.journal import Key, start_journal
from .._filling.ledger import Entry
from .._filling.regions import Region
from .._filling.sparse_crc import from_ordinary
from .._filling.stores import SkeletonStore
from .._formats.reading import Reading
from .._io.crc import crc_function
from .._io.in_place import SharedFile, local_path
from .._io.journal_folder import JournalFolder, State, remove_journal
from .._io.opening import display_name, open_source
from .._io.partial import PartialFolder
from .._io.threads import Meter, Progress
from .._limits import Limits
from .._load import Shards, open_input
from .._storage.check import compare
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .._storage.transfer import Receiver, transfer
from .._tensors.dense import storages_of
from .._text import quote_all
from .seals import Digest, Seal


def finalize(
    path: str | os.PathLike[str],
    *,
    assume_filled: bool = False,
    progress: Progress | None = None,
    limits: Limits | None = None,
) -> bool:
    """Seal a filled skeleton, so that it equals a plain save of the data, and give it its name.

    It raises `NoDataError` while anything is missing. Bytes that no longer match the CRC of their
    fill become missing again. `assume_filled=True` takes the unfilled bytes as they are, for a
    file that other programs filled through the offsets. It can be run again after a crash. It
    returns True, or False for a checkpoint that was already sealed, which it leaves as it is.
    """
    with located(file=display_name(path)):
        target = local_path(path)
        partial, beside = PartialFolder.of(target), PartialFolder.for_file(target).name
        around = PartialFolder.around(beside)
        if around is not None and around.has_journal():
            advice = f"finalize {around.name} instead"
            raise UnsupportedError("this file is in a skeleton's folder", advice=advice)
        with partial.turn():
            did_seal = None
            while did_seal is None:
                did_seal = _finalize(target, partial, assume_filled, progress, limits)
            partial.clear()
            remove_journal(beside)
    return did_seal


@contextmanager
def opened_to_change(path: str, limits: Limits | None, mode: str = "seal") -> Iterator[Opened]:
    """What "r+" would open. See `Reading` for the modes."""
    with closing(Reading(limits=limits, mode=mode)) as reading:
        opened = open_input(path, reading)
        with closing(opened.fills):
            yield opened


def _finalize(
    target: str,
    partial: PartialFolder,
    assume_filled: bool,
    progress: Progress | None,
    limits: Limits | None,
) -> bool | None:
    """None if a journal was started, and it must be called again."""
    is_partial = partial.main() is not None
    with opened_to_change(target, limits) as opened:
        is_set = isinstance(opened, Shards)
        files = opened.every_file()
        if not is_partial and (is_set or not files[0].fills.journalled):
            return _without_journal(opened, assume_filled)
        parts = list(map(_Part, files))
        journal = parts[0].store.session.journal
        with _writers_kept_out(parts, assume_filled):
            _check_bytes(parts, is_partial, assume_filled, progress)
            seals = [part.seal() for part in parts]
            if assume_filled:  # so that a second call needs no assumption
                journal.log([entry for part in parts for entry in part.assumed_fills()])
    for part, seal in zip(parts, seals, strict=True):
        with closing(SharedFile(part.path, part.name)) as file:
            if seal is not None:
                seal.write(file)
            file.sync()
    if is_partial:
        partial.publish([os.path.basename(part.path) for part in parts] if is_set else [])
    journal.folder.end()
    return True


def _without_journal(opened: Opened, assume_filled: bool) -> bool | None:
    if isinstance(opened, Shards):
        if any(file.contents.unsealed for file in opened.every_file()):
            advice = Advice.naming("run {} on each of those", FINALIZE)
            raise UnsupportedError("some shards are skeletons of their own", advice=advice)
        return False
    archive = opened.whole().archive
    # A file that torch saved with its CRCs turned off may be a skeleton too.
    if archive is None or not (opened.contents.unsealed or not archive.directory.crcs.any()):
        return False
    path = archive.source.path
    if path is None or not is_as_saved(archive):
        raise not_fillable()
    if assume_filled:
        start_journal(JournalFolder.latest(path), sole_member(archive), path)
        return None
    raise NoDataError(
        "it has no journal, so nothing shows that it was filled",
        advice=Advice.naming(
            "if it was moved or renamed, do the same to its .journal folder; "
            "otherwise fill it with {}, or if another program filled it, pass {}",
            FILL_MODE,
            ASSUME_FILLED,
        ),
    )


@contextmanager
def _writers_kept_out(parts: list[_Part], assume_filled: bool) -> Iterator[None]:
    """They are let in again if the block fails, unless a seal may have been half written."""
    session = parts[0].store.session
    journal = session.journal
    was_open = journal.state is State.OPEN
    try:
        _take_stock(parts, assume_filled)  # first, so that asking too early disturbs no writer
        journal.folder.switch(journal.header.token, State.OPEN, State.SEALING)
        if journal.look(everywhere=True):
            _take_stock(parts, assume_filled)
        if journal.state is not State.SEALING:
            raise session.refusal(parts[0].name)
        yield
    except BaseException as error:
        if was_open or isinstance(error, (NoDataError, CorruptError)):
            journal.folder.switch(journal.header.token, State.SEALING, State.OPEN)
        raise


def _take_stock(parts: list[_Part], assume_filled: bool) -> None:
    missing = [name for part in parts for name in part.take_stock(assume_filled)]
    if missing and assume_filled:
        raise _changed(missing)
    if missing:
        raise NoDataError(
            f"it cannot be finalized until {quote_all(missing, 5)} "
            f"{'is' if len(missing) == 1 else 'are'} wholly filled and flushed",
            advice=Advice.naming(
                "if another program filled it through its offsets, pass {}", ASSUME_FILLED
            ),
        )


def _check_bytes(
    parts: list[_Part], is_partial: bool, assume_filled: bool, progress: Progress | None
) -> None:
    meter = Meter(progress, sum(sum(part.sizes.values()) for part in parts))
    lost = [name for part in parts for name in part.check(meter)]
    if lost:
        raise _changed(lost)
    is_new = is_partial and parts[0].store.session.journal.is_empty()
    reserved = [part for part in parts if part.fills.storages]
    if assume_filled and is_new and reserved and all(part.is_as_expected() for part in reserved):
        raise NoDataError(
            f"nothing but zeros was written to {reserved[0].path}",
            advice=Advice.naming(
                "write to the path that the layout gives for each tensor, or fill zeros with {}",
                FILL_MODE,
            ),
        )


def _changed(names: list[str]) -> NoDataError:
    return NoDataError(
        f"bytes of {quote_all(names, 5)} have changed since they were filled, going by their CRC, "
        "and are missing again",
        advice=Advice(
            "fill what each tensor's missing() gives in mode 'r+', and finalize again",
            "fill those tensors, and finalize again",
        ),
    )


class _Part:
    """One file of the skeleton."""

    def __init__(self, file: OpenFile) -> None:
        assert isinstance(file.fills, SkeletonFills) and file.fills.store is not None
        self.fills = file.fills
        self.store: SkeletonStore = file.fills.store
        self.name, self.path = file.name, str(self.store.source.path)
        self._file = file
        self.sizes = self._sizes_to_read()  # by slot
        self._expected: dict[Storage, int] = {}  # the CRC-32 of each reserved storage
        self._digests: dict[int, Digest] = {}

    def _sizes_to_read(self) -> dict[int, int]:
        archive, store = self._file.archive, self.store
        if archive is None:
            storages = (
                storage for t in self._file.tensors().values() for storage in storages_of(t)
            )
            slots = ((store.slot_of(storage), storage.nbytes) for storage in storages)
            return dict(sorted((slot, size) for slot, size in slots if slot is not None))
        records = enumerate(archive.directory.sizes[:-1].tolist())
        if store.session.journal.header.is_patch:
            return {record: size for record, size in records if record not in store.crcs}
        return dict(records)

    def take_stock(self, assume_filled: bool) -> list[str]:
        """Work out the CRC that each storage should have, and give the names that are missing.

        Bytes that have failed their CRC are never assumed to be filled.
        """
        store, incomplete = self.store, []
        for storage in self.fills.storages:
            space = store.space(storage)
            with store.session.ledger(space) as ledger:
                self._expected[storage] = ledger.whole_crc()
            if (ledger.lost or not assume_filled) and not store.is_complete(storage):
                incomplete.append(storage)
            store.session.journal.release(space.key)
        return self._unfilled_names(incomplete)

    def check(self, meter: Meter) -> list[str]:
        """Read the file once, and give the names whose bytes are not those that were filled."""
        self._digests = self._read(meter)
        for slot, recorded in self.store.crcs.items():
            if slot in self._digests:
                self._check_written(slot, recorded)
        # Only where the fills do not add up is each read by itself.
        store, damaged = self.store, []
        for storage, expected in self._expected.items():
            if self._crc_of(storage) != expected:
                space = store.space(storage)
                if not store.session.check(space, [Region(0, space.size)]):
                    damaged.append(storage)
        return self._unfilled_names(damaged)

    def is_as_expected(self) -> bool:
        return all(self._crc_of(storage) == crc for storage, crc in self._expected.items())

    def assumed_fills(self) -> Iterator[tuple[Key, Entry]]:
        """Entries that say that each reserved storage was filled with what was read."""
        for storage in self.fills.storages:
            space = self.store.space(storage)
            crc = from_ordinary(self._crc_of(storage), space.size)
            with self.store.session.ledger(space) as ledger:
                yield space.key, Entry(ledger.clock + 1, False, Region(0, space.size), crc)
            self.store.session.journal.release(space.key)

    def seal(self) -> Seal | None:
        """safetensors has no place for a CRC."""
        archive = self._file.archive
        return None if archive is None else Seal(archive, self._digests)

    def _crc_of(self, storage: Storage) -> int:
        return self._digests[self.store.space(storage).key[1]].crc

    def _unfilled_names(self, storages: Collection[Storage]) -> list[str]:
        chosen = {storage._identity for storage in storages}
        named: dict[str, Any] = {**self._file.tensors(), **self.fills.bare} if chosen else {}
        return [
            name
            for name, value in named.items()
            if any(storage._identity in chosen for storage in storages_of(value))
            and not self.fills.is_filled(value)
        ]

    def _check_written(self, slot: int, recorded: int) -> None:
        try:
            compare(self._digests[slot].crc, recorded)
        except CorruptError as error:
            tensors = self._file.tensors().items()
            names = (n for n, t in tensors if slot in map(self.store.slot_of, storages_of(t)))
            raise CorruptError(
                error._problem,
                advice=Advice.naming("run {} again", CREATE),
                file=self.name,
                tensor=next(names, None),
                place=None if self._file.archive is None else self._file.archive.place(slot),
            ) from None

    def _read(self, meter: Meter) -> dict[int, Digest]:
        """Through a handle of its own, which shows what other machines wrote, and if they stop."""
        archive = self._file.archive
        locate = int if archive is None else archive.locate
        with closing(open_source(self.path)) as source:
            store = SourceStore(source, self.store.limits)
            hasher = _Hasher([Storage(store, locate(s), size) for s, size in self.sizes.items()])
            try:
                transfer(hasher.storages, hasher, meter)
                source.check_unchanged()
            except CorruptError:
                if source.stamp() is None:
                    raise
                cause = "it is still being written to; finalize it once every writer is done"
                raise NoDataError(cause) from None
        return dict(zip(self.sizes, map(Digest, hasher.crcs, hasher.heads), strict=True))


class _Hasher(Receiver):
    """Keeps the CRC and the first bytes of each storage."""

    wants_crcs = True

    def __init__(self, storages: list[Storage]) -> None:
        self.storages = storages
        self.crcs = [0] * len(storages)
        self.heads = [b""] * len(storages)

    def take_batch(self, first: int, placed: list[Any]) -> None:
        crc32 = crc_function()
        for index, (block, start) in enumerate(placed, first):
            data = block.data[start : start + self.storages[index].nbytes]
            self.take_piece(index, 0, data)
            self.end(index, crc32(data))

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        if start == 0:
            self.heads[index] = bytes(piece[:8])

    def end(self, index: int, crc: int | None) -> None:
        self.crcs[index] = crc or 0
