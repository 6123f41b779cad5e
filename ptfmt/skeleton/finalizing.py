"""`finalize`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

from ..archive.reader import Archive
from ..checkpoint import OpenFile
from ..errors import (
    ASSUME_FILLED,
    FILL_MODE,
    Advice,
    CorruptError,
    Error,
    NoDataError,
)
from ..files.in_place import SharedFile, local_path
from ..files.journal_folder import JournalFolder, remove_journal
from ..files.opening import display_name
from ..files.transfer import Progress
from ..formats.detect import read
from ..formats.reading import Reading
from ..limits import Limits
from ..text import quote_all
from .attaching import archive_of, attach_fills
from .frame import frame_of, identity_of, is_as_saved, local_source, not_fillable
from .journal import Journal
from .sealing import Seal

_ATTEMPTS = 4  # another process that finalizes the same file writes to it in three steps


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
    try:
        target = local_path(path)
        for _ in range(_ATTEMPTS):
            try:
                with _open(target, limits) as skeleton:
                    return _finalize(skeleton, assume_filled, progress)
            except _ChangedMeanwhile:
                pass
            except (CorruptError, NoDataError, FileNotFoundError):
                # Another process may have sealed it meanwhile, and removed the journal.
                with _open(target, limits) as skeleton:
                    if skeleton.lacks_crcs():
                        raise
        raise NoDataError("it is still being written to; finalize it once every writer is done")
    except Error as error:
        raise error.at(file=display_name(path)) from None


class _ChangedMeanwhile(Exception):
    """The file was written to while it was hashed."""


@contextmanager
def _open(path: str, limits: Limits | None) -> Iterator[OpenFile]:
    """The .pt at `path`. Its fills are attached later, and only if they are to be checked."""
    with closing(Reading(limits=limits)) as reading:
        skeleton = OpenFile(display_name(path), read(path, reading), reading)
        if skeleton.archive is None:
            raise not_fillable()
        yield skeleton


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
    journal = Journal.read(folder) if folder.survey()[1] else None
    if journal is None or not is_as_saved(archive):
        return False
    journal.sealing = True
    return journal.fits(frame_of(archive))
