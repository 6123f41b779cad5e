"""`finalize`: checking that a skeleton is filled, and sealing it as a plain save would be."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import numpy as np

from ..archive.reader import Archive
from ..archive.records import CENTRAL_FIELDS, DESCRIPTOR_SIGNATURE
from ..archive.serialization_id import lookalike_crc, serialization_id
from ..checkpoint import OpenFile
from ..errors import (
    ASSUME_FILLED,
    FILL_MODE,
    Advice,
    CorruptError,
    NoDataError,
    located,
)
from ..files.crc import crc_function, join_crcs
from ..files.in_place import SharedFile, local_path
from ..files.journal_folder import JournalFolder, remove_journal
from ..files.opening import display_name
from ..files.transfer import PIECE, SPAN, Meter, Progress, ranges, run_jobs
from ..limits import Limits
from ..storage.storage import crc_mismatch
from ..text import quote_all
from .attaching import (
    archive_of,
    attach_fills,
    frame_of,
    identity_of,
    is_as_saved,
    local_source,
    not_fillable,
    open_archive,
)
from .journal import Journal

_ATTEMPTS = 4  # another process that finalizes the same file writes to it in three steps
_CRC_IN_ENTRY = 16
_NAMES_HALF = 20  # digits of the id that the data has no part in
_JOBS_AT_ONCE = 4096  # so that memory does not grow with the file


def finalize(
    path: str | os.PathLike[str],
    *,
    assume_filled: bool = False,
    progress: Progress | None = None,
    limits: Limits | None = None,
) -> None:
    """Seal a filled skeleton with its checksums, so that it equals a plain save of the data.

    It raises `NoDataError` while anything is missing. `assume_filled=True` takes the bytes as
    they are, for a file that other programs filled through the offsets. It can be run again
    after a crash, and leaves a file that is already sealed as it is.
    """
    with located(file=display_name(path)):
        target = local_path(path)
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


def _finalize(skeleton: OpenFile, assume_filled: bool, progress: Progress | None) -> None:
    archive = archive_of(skeleton)
    source = local_source(archive)
    if source is None:
        raise not_fillable()
    folder = JournalFolder.latest(str(source.path))
    resumed = _was_cut_short(archive, folder)
    if resumed or skeleton.lacks_crcs():
        if not is_as_saved(archive):
            raise not_fillable()
        with closing(SharedFile.like(source, writable=True)) as file:
            checking = nullcontext(lambda: None) if assume_filled else _checking(skeleton)
            with checking as check_complete, _marked(folder, resumed, check_complete):
                seal = _hash(archive, file, progress)
                if not (assume_filled or resumed):
                    seal.confirm()
            seal.write(file)
    remove_journal(folder.skeleton)


@contextmanager
def _checking(skeleton: OpenFile) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if anything is missing at that moment."""
    contents = skeleton.contents
    without_any_crcs = skeleton.lacks_crcs() and not contents.unsealed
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


def _hash(archive: Archive, file: SharedFile, progress: Progress | None) -> Seal:
    file.revalidate()
    file.sync()  # other programs may not have synced what they filled
    identity, modified = identity_of(archive), file.modified()
    seal = Seal(archive, progress)
    if not (file.is_at_path() and file.holds(*identity) and file.modified() == modified):
        raise _ChangedMeanwhile
    return seal


def _was_cut_short(archive: Archive, folder: JournalFolder) -> bool:
    """Whether an earlier call may have written only part of the seal."""
    _, is_marked = folder.survey()
    if not is_marked:
        return False
    journal = Journal.read(folder)
    if journal is None or not is_as_saved(archive):
        return False
    journal.sealing = True
    return journal.fits(frame_of(archive))


class Seal:
    """The bytes that finish an archive. Working them out changes nothing."""

    def __init__(self, archive: Archive, progress: Progress | None) -> None:
        self._archive = archive
        self._sizes: list[int] = archive.directory.sizes.tolist()
        self._offsets = [archive.locate(index) for index in range(len(self._sizes))]
        for offset, size in zip(self._offsets, self._sizes, strict=True):
            if size and archive.source.read(offset + size, 4) != DESCRIPTOR_SIGNATURE:
                raise not_fillable()
        self._lookalikes: dict[int, int] = {}
        self._crcs = self._hash(Meter(progress, sum(self._sizes[:-1])))

    def confirm(self) -> None:
        """Raise unless what already had a CRC still matches it."""
        recorded = self._archive.directory.crcs.tolist()
        for index, crc in enumerate(self._crcs):
            if recorded[index] not in (0, crc):
                raise crc_mismatch(crc, recorded[index]).at(place=self._archive.place(index))

    def write(self, file: SharedFile) -> None:
        """The directory goes last, since it is what readers take as the sign of a sealed file."""
        entries = self._archive.directory
        position, old = identity_of(self._archive)
        names = [entries.raw_name(index).partition(b"/")[2] for index in range(len(self._crcs))]
        computed = serialization_id(names, self._sizes[:-1], self._crcs, self._lookalikes)
        identity = old[:_NAMES_HALF] + computed[_NAMES_HALF:]  # the first half varies by platform
        crcs = [*self._crcs, crc_function()(identity)]
        directory = bytearray(entries.raw)
        starts = entries.name_starts - CENTRAL_FIELDS.itemsize + _CRC_IN_ENTRY
        for start, offset, size, crc in zip(
            starts.tolist(), self._offsets, self._sizes, crcs, strict=True
        ):
            field = crc.to_bytes(4, "little")
            directory[start : start + 4] = field
            if size:
                file.write_at(offset + size + len(DESCRIPTOR_SIGNATURE), field)
        file.write_at(position, identity)
        file.write_at(entries.offset + int(starts[-1]), crcs[-1].to_bytes(4, "little"))
        file.sync()
        file.write_at(entries.offset, bytes(directory))
        file.sync()

    def _hash(self, meter: Meter) -> list[int]:
        """The CRC of every record but the id."""
        crcs = [0] * (len(self._sizes) - 1)
        found: dict[tuple[int, int], tuple[int, int]] = {}
        spans: list[tuple[int, int, int]] = []

        def hash_span(index: int, start: int, stop: int) -> int:
            found[index, start] = self._crc_of(index, start, stop), stop - start
            return stop - start

        def run() -> None:
            bulk = sum(stop - start for _, start, stop in spans) > PIECE
            run_jobs([partial(hash_span, *span) for span in spans], meter, parallel=bulk)
            for index, start, _ in spans:
                crcs[index] = join_crcs([(crcs[index], start), found.pop((index, start))])
            spans.clear()

        for index, size in enumerate(self._sizes[:-1]):
            for start, stop in ranges(0, size, SPAN):
                spans.append((index, start, stop))
                if len(spans) == _JOBS_AT_ONCE:
                    run()
        run()
        return crcs

    def _crc_of(self, index: int, start: int, stop: int) -> int:
        buffer = np.empty(min(PIECE, stop - start), np.uint8).data
        crc32 = crc_function()
        crc = 0
        for low, high in ranges(start, stop, PIECE):
            piece = buffer[: high - low]
            self._archive.source.read_into(self._offsets[index] + low, piece)
            if low == 0:
                lookalike = lookalike_crc(bytes(piece[:8]))
                if lookalike is not None:
                    self._lookalikes[index] = lookalike
            crc = crc32(piece, crc)
        return crc
