"""`finalize`: checking that a skeleton is filled, and sealing it as a plain save would be."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from .._checkpoint import OpenFile
from .._errors import ASSUME_FILLED, FILL_MODE, Advice, CorruptError, NoDataError, located
from .._io.crc import crc_function
from .._io.in_place import SharedFile
from .._io.journal_folder import JournalFolder, remove_journal
from .._io.opening import display_name
from .._io.threads import Meter, Progress
from .._limits import Limits
from .._storage.check import compare
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .._storage.transfer import Receiver, transfer
from .._text import quote_all
from .._zip.reader import Archive
from .._zip.records import CENTRAL_FIELDS, DESCRIPTOR_SIGNATURE
from .._zip.serialization_id import lookalike_crc, serialization_id
from .attaching import (
    archive_of,
    attach_fills,
    frame_of,
    identity_of,
    is_as_saved,
    local_source,
    not_fillable,
    one_file,
    open_archive,
)
from .journal import Journal
from .patch import Patch, read_patch

_ATTEMPTS = 4  # another process that finalizes the same file writes to it in three steps
_CRC_IN_ENTRY = 16
_NAMES_HALF = 20  # digits of the id that the data has no part in


def finalize(
    path: str | os.PathLike[str],
    *,
    assume_filled: bool = False,
    progress: Progress | None = None,
    limits: Limits | None = None,
) -> bool:
    """Seal a filled skeleton with its checksums, so that it equals a plain save of the data.

    It raises `NoDataError` while anything is missing. `assume_filled=True` takes the bytes as
    they are, for a file that other programs filled through the offsets. It can be run again
    after a crash. It returns True, or False for a file that was already sealed, which it leaves
    as it is.
    """
    with located(file=display_name(path)):
        target = one_file(path, "finalize")
        for _ in range(_ATTEMPTS):
            try:
                with open_archive(target, limits) as skeleton:
                    return _finalize(skeleton, assume_filled, progress)
            except _ChangedMeanwhile:
                pass
            except (CorruptError, NoDataError, FileNotFoundError):
                # Another process may have sealed it meanwhile, and removed the journal.
                with open_archive(target, limits) as skeleton:
                    if skeleton.lacks_crcs():
                        raise
        raise NoDataError("it is still being written to; finalize it once every writer is done")


class _ChangedMeanwhile(Exception):
    """The file was written to while it was hashed."""


def _finalize(skeleton: OpenFile, assume_filled: bool, progress: Progress | None) -> bool:
    archive = archive_of(skeleton)
    source = local_source(archive)
    if source is None:
        raise not_fillable()
    folder = JournalFolder.latest(str(source.path))
    resumed = was_cut_short(archive, folder)
    is_unsealed = resumed or skeleton.lacks_crcs()
    if is_unsealed:
        if not is_as_saved(archive):
            raise not_fillable()
        patch = _patch_of(archive, folder)
        with closing(SharedFile.like(source, writable=True)) as file:
            checking = nullcontext(lambda: None) if assume_filled else _checking(skeleton)
            with checking as check_complete, _marked(folder, resumed, check_complete):
                seal = _hash(archive, patch, file, progress)
                # An `unseal` that was cut short leaves old CRCs on records that may be filled.
                is_patched = patch is not None and skeleton.fills.journalled
                if not (assume_filled or resumed or is_patched):
                    seal.confirm()
            seal.write(file)
    remove_journal(folder.skeleton)
    return is_unsealed


def _patch_of(archive: Archive, folder: JournalFolder) -> Patch | None:
    journal = Journal.read(folder)
    if journal is None or not journal.fits(frame_of(archive)):
        return None
    return read_patch(folder, archive)


@contextmanager
def _checking(skeleton: OpenFile) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if anything is missing at that moment."""
    contents = skeleton.contents
    without_any_crcs = not archive_of(skeleton).directory.crcs.any()
    attach_fills(skeleton, writable=False)
    with closing(skeleton.fills) as fills:
        tensors = skeleton.tensors()

        def check() -> None:
            if not fills.journalled and (contents.unsealed or without_any_crcs):
                raise NoDataError(
                    "it has no journal, so nothing shows that it was filled",
                    advice=Advice.naming(
                        "if it was moved or renamed, do the same to its .journal folder; "
                        "otherwise fill it with {}, or if another program filled it, pass {}",
                        FILL_MODE,
                        ASSUME_FILLED,
                    ),
                )
            missing = fills.missing(tensors)
            if missing:
                raise NoDataError(
                    f"it cannot be finalized until {quote_all(missing, 5)} "
                    f"{'is' if len(missing) == 1 else 'are'} wholly filled and flushed",
                    advice=Advice.naming(
                        "if another program filled it through its offsets, pass {}", ASSUME_FILLED
                    ),
                )

        yield check


@contextmanager
def _marked(folder: JournalFolder, resumed: bool, check: Callable[[], None]) -> Iterator[None]:
    """Keep writers out from now on, unless the block fails with the file still as it was."""
    try:
        check()  # first, so that asking too early does not disturb the writers
        if folder.number:
            folder.mark_sealing()
        check()
        yield
        check()
    except BaseException as error:
        if not resumed or isinstance(error, NoDataError):
            folder.unmark_sealing()
        raise


def _hash(
    archive: Archive, patch: Patch | None, file: SharedFile, progress: Progress | None
) -> Seal:
    file.revalidate()
    file.sync()  # other programs may not have synced what they filled
    identity, modified = identity_of(archive), file.modified()
    seal = Seal(archive, patch, progress)
    if not (file.is_at_path() and file.holds(*identity) and file.modified() == modified):
        raise _ChangedMeanwhile
    return seal


def was_cut_short(archive: Archive, folder: JournalFolder) -> bool:
    """Whether an earlier call may have written only part of the seal."""
    _, is_marked = folder.survey()
    if not is_marked:
        return False
    journal = Journal.read(folder)
    if journal is None or not is_as_saved(archive):
        return False
    journal.sealing = True
    return journal.fits(frame_of(archive))


def has_descriptor(archive: Archive, record: int) -> bool:
    """Whether the place for a record's CRC follows it, as in all that torch writes."""
    size = int(archive.directory.sizes[record])
    return not size or archive.source.read(archive.locate(record) + size, 4) == DESCRIPTOR_SIGNATURE


def crc_positions(archive: Archive) -> list[int]:
    """Where in the file the zip directory has each record's CRC."""
    entries = archive.directory
    starts = entries.name_starts - CENTRAL_FIELDS.itemsize + _CRC_IN_ENTRY
    return [entries.offset + start for start in starts.tolist()]


def identity_for(archive: Archive, crcs: list[int], lookalikes: dict[int, int]) -> bytes:
    """The serialization id that the archive would have with these CRCs."""
    entries = archive.directory
    names = [entries.raw_name(index).partition(b"/")[2] for index in range(len(crcs))]
    computed = serialization_id(names, entries.sizes[:-1].tolist(), crcs, lookalikes)
    old = identity_of(archive).data
    return old[:_NAMES_HALF] + computed[_NAMES_HALF:]  # the first half varies by platform


class Seal:
    """The bytes that finish an archive. Working them out changes nothing.

    With a `patch`, only its records are read and written, and the others keep their CRCs.
    """

    def __init__(self, archive: Archive, patch: Patch | None, progress: Progress | None) -> None:
        self._archive = archive
        self._sizes: list[int] = archive.directory.sizes.tolist()
        self._last = len(self._sizes) - 1  # the serialization id
        self._is_patch = patch is not None
        self._records = range(self._last) if patch is None else patch.records
        self._offsets = {index: archive.locate(index) for index in (*self._records, self._last)}
        if not all(has_descriptor(archive, index) for index in self._offsets):
            raise not_fillable()
        known = {} if patch is None else patch.lookalikes
        self._lookalikes = {index: known[index] for index in known.keys() - self._offsets.keys()}
        self._crcs = self._hash(Meter(progress, sum(self._sizes[i] for i in self._records)))
        self._identity = identity_for(archive, self._crcs, self._lookalikes)

    def confirm(self) -> None:
        """Raise unless what already had a CRC still matches it."""
        recorded = self._archive.directory.crcs.tolist()
        for index, crc in enumerate(self._crcs):
            try:
                compare(crc, recorded[index] or None)
            except CorruptError as error:
                raise error.at(place=self._archive.place(index)) from None

    def write(self, file: SharedFile) -> None:
        """The directory goes last, since it is what readers take as the sign of a sealed file."""
        crcs = [*self._crcs, crc_function()(self._identity)]
        fields = {index: crcs[index].to_bytes(4, "little") for index in self._offsets}
        for index, field in fields.items():
            if self._sizes[index]:
                end = self._offsets[index] + self._sizes[index]
                file.write_at(end + len(DESCRIPTOR_SIGNATURE), field)
        file.write_at(self._offsets[self._last], self._identity)
        for step in self._directory_steps(fields):
            for position, data in step:
                file.write_at(position, data)
            file.sync()

    def _directory_steps(self, fields: dict[int, bytes]) -> list[list[tuple[int, bytes]]]:
        """Two lists of writes, the first of which must be durable before the second begins."""
        entries, positions = self._archive.directory, crc_positions(self._archive)
        writes = [(positions[index], field) for index, field in fields.items()]
        if self._is_patch:  # Its journal counts for as long as the id lacks its CRC.
            return [writes[:-1], writes[-1:]]
        directory = bytearray(entries.raw)
        for position, field in writes:
            start = position - entries.offset
            directory[start : start + len(field)] = field
        return [writes[-1:], [(entries.offset, bytes(directory))]]

    def _hash(self, meter: Meter) -> list[int]:
        """The CRC of every record but the id."""
        crcs: list[int] = self._archive.directory.crcs[:-1].tolist()
        source = self._archive.source
        source.expect_writes()  # Other ranks may be sealing it too, with the same bytes.
        store = SourceStore(source, self._archive.budget.limits)
        hasher = _Hasher([Storage(store, self._offsets[i], self._sizes[i]) for i in self._records])
        transfer(hasher.storages, hasher, meter)
        for index, crc, head in zip(self._records, hasher.crcs, hasher.heads, strict=True):
            crcs[index] = crc
            lookalike = lookalike_crc(head)
            if lookalike is not None:
                self._lookalikes[index] = lookalike
        return crcs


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
