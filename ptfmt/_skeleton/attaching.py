"""Telling whether an open file is a skeleton, finding its journal, and guarding its storages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from .._checkpoint import Fills, OpenFile
from .._dtypes import UINT8
from .._errors import CREATE, Advice, UnsupportedError
from .._formats.detect import read
from .._formats.reading import Contents, Reading
from .._io.in_place import SharedFile, call_at_end, local_path, written_anew
from .._io.opening import display_name
from .._io.source import FileSource
from .._limits import KiB, Limits
from .._storage.storage import Storage
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.dense import dense_parts, make_read_only
from .._tree.names import name_tensors
from .._zip.planner import ID_LENGTH
from .._zip.reader import Archive
from .._zip.records import PICKLE, SERIALIZATION_ID, STORED
from .._zip.stores import RecordStorages
from .assignment import assign_whole
from .edits import Snapshot
from .journal import Frame, Journal, Witness, make_frame
from .patch import read_patch
from .session import Session
from .stores import SkeletonStore


class SkeletonFills(Fills):
    """The fill state of a skeleton. With no journal, nothing reserved is known to be filled."""

    def __init__(self, file: OpenFile, reserved: list[Storage]) -> None:
        contents, survey = file.contents, file.survey()
        self._records = contents.storages
        self._storages = set(reserved)
        self._views: dict[int, dict[View, None]] = {self._records[s]: {} for s in reserved}
        self._all = set(contents.storages)
        for value in {id(value): value for value in survey.tensor_likes}.values():
            for storage, view in _views_of(value):
                self._all.add(storage)
                if storage in self._storages:
                    self._views[self._records[storage]][view] = None
        self._bare: dict[str, Storage] = {}  # saved as storages, so not listed by a checkpoint
        if any(value in self._storages for value in survey.tensor_likes if type(value) is Storage):
            self._bare = name_tensors(survey, file.reading.budget, Storage)
        self.store: SkeletonStore | None = None
        self._survey = survey
        self._snapshot: Snapshot | None = None
        self._is_edited = False

    def guard(self, records: RecordStorages, session: Session) -> None:
        """Put the file's storages into a store that knows which of them are filled."""
        archive, old = records.archive, records.in_place
        views = {record: list(views) for record, views in self._views.items()}
        crcs = {}
        if old.verify:
            recorded = archive.directory.crcs.tolist()
            crcs = {
                record: crc for record, crc in enumerate(recorded) if crc and record not in views
            }
        self.store = SkeletonStore(session, old.limits, archive.locate, views, crcs, mmap=old.mmap)
        self.journalled = True
        if session.file.writable:
            call_at_end(self.store, session.flush_unclosed)
            make_read_only(self._survey.tensor_likes)  # `ck["w"][0][1] = 7` would change a copy.
        records.hand_over(self._all, self.store)

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        current = self.store is None or self.store.session.look()
        named: list[tuple[str, Any]] = [*tensors.items(), *self._bare.items()]
        names = [name for name, value in named if not self._is_filled(value)]
        if names and not current and self.store is not None:
            raise written_anew(self.store.source.name)
        return names

    def assign(self, tensor: BaseTensor, value: Any) -> None:
        assign_whole(tensor, value)

    def filled_bytes(self) -> tuple[int, int]:
        total = sum(storage.nbytes for storage in self._storages)
        if self.store is None:
            return 0, total
        self.store.session.look()
        return sum(map(self.store.filled_bytes, self._storages)), total

    def watch_tree(self) -> None:
        if self._snapshot is None and self.store is not None and self.store.session.file.writable:
            self._snapshot = Snapshot(self._survey)

    def take_edit(self, tree: Any) -> bool:
        self.watch_tree()  # It may have been replaced without being read.
        if self._is_edited or self._snapshot is None:
            return False
        self._is_edited = self._snapshot.differs_from(tree)
        return self._is_edited

    def flush(self) -> None:
        if self.store is not None:
            self.store.source.check_open()
            self.store.session.flush()

    def close(self) -> None:
        if self.store is not None:
            self.store.session.close()

    def _is_filled(self, value: BaseTensor | Storage) -> bool:
        return all(
            self.store is not None and self.store.covers(storage, [view])
            for storage, view in _views_of(value)
            if storage in self._storages and view.size
        )


def attach_fills(file: OpenFile, *, writable: bool) -> None:
    """If `file` is a skeleton, give it its `fills`, and put its storages under guard."""
    contents, archive = file.contents, archive_of(file)
    crcs = archive.directory.crcs.tolist()
    records = contents.storages.items()
    reserved = [storage for storage, record in records if storage.nbytes and not crcs[record]]
    source = local_source(archive) if is_as_saved(archive) else None
    session = None
    if source is not None and file.lacks_crcs():
        session = _open_session(archive, source, writable, renew=False)
    try:
        patch = None if session is None else read_patch(session.journal.folder, archive)
        if patch is not None:
            opened = set(patch.records)
            reserved = [storage for storage, record in records if record in opened]
        if session is not None and not reserved:
            session.close()
            session = None
        if session is None and not _is_skeleton(contents, reserved, writable):
            contents.unsealed = False
            if writable:
                raise _sealed()
            return
        if writable and session is None:
            if source is None:
                raise not_fillable()
            session = _open_session(archive, source, writable, renew=True)
        contents.unsealed = True
        fills = SkeletonFills(file, reserved)
        archive.source.expect_writes()
        if contents.records is not None and session is not None:
            fills.guard(contents.records, session)
        file.fills = fills
    except BaseException:
        if session is not None:
            session.close()
        raise


@contextmanager
def open_archive(path: str, limits: Limits | None) -> Iterator[OpenFile]:
    """The .pt at `path`. Its fills are attached later, and only if they are to be checked."""
    with closing(Reading(limits=limits)) as reading:
        yield OpenFile(display_name(path), read(path, reading), reading)


def one_file(path: object, verb: str) -> str:
    """The local path in `path`. A folder gets an error that says what `verb` takes instead."""
    try:
        return local_path(path)
    except IsADirectoryError as error:
        cause = f"this is a folder, but {verb} takes one .pt file, so run it on each shard"
        raise IsADirectoryError(error.errno, cause, error.filename) from None


def archive_of(file: OpenFile) -> Archive:
    if file.archive is None:
        raise not_fillable()
    return file.archive


def _open_session(
    archive: Archive, source: FileSource, writable: bool, *, renew: bool
) -> Session | None:
    identity = identity_of(archive)
    journal = None
    file = SharedFile.like(source, writable=writable)
    try:
        journal = Journal.find(file, frame_of(archive), identity, renew=renew)
    finally:
        if journal is None:
            file.close()
    return None if journal is None else Session(file, journal, identity)


def _is_skeleton(contents: Contents, reserved: list[Storage], writable: bool) -> bool:
    """What can be told without a journal."""
    if not reserved:
        return False
    if contents.unsealed:
        return True
    # With torch's CRCs turned off, a skeleton differs from a whole file only in being blank.
    if not writable or contents.archive is None or contents.archive.directory.crcs.any():
        return False
    heads = (contents.archive.head(contents.storages[s], min(s.nbytes, 4 * KiB)) for s in reserved)
    return not any(map(any, heads))


def _views_of(value: Any) -> list[tuple[Storage, View]]:
    if isinstance(value, Storage):
        return [(value, View(UINT8, (value.nbytes,), (1,)))]
    return [(part.storage, part._view) for part in dense_parts(value)]


def _sealed() -> UnsupportedError:
    return UnsupportedError(
        "this file is complete, and only a skeleton can be filled",
        advice=Advice(
            "mode 'r+' cannot change it, so save an edited copy of ptfmt.open(...).tree",
            "make one with 'ptfmt skeleton --like'",
        ),
    )


def frame_of(archive: Archive) -> Frame:
    entries = archive.directory
    pickle_crc = int(entries.crcs[_record_named(archive, PICKLE)])
    return make_frame(archive.source.size, entries.headers, entries.sizes, pickle_crc)


def identity_of(archive: Archive) -> Witness:
    """The serialization id where it lies. Any other save, and finalizing, changes it."""
    position = archive.locate(_record_named(archive, SERIALIZATION_ID))
    return Witness(position, archive.source.read(position, ID_LENGTH))


def is_as_saved(archive: Archive) -> bool:
    """Whether the archive is as torch or ptfmt wrote it, so that it can be filled and sealed."""
    entries = archive.directory
    last = _record_named(archive, SERIALIZATION_ID)
    order = _record_named(archive, "byteorder")
    return (
        last == len(entries.names) - 1
        and entries.sizes[last] == ID_LENGTH
        and _record_named(archive, PICKLE) >= 0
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


def _record_named(archive: Archive, name: str) -> int:
    """The index of a record under the top folder, or -1."""
    entries = archive.directory
    top = entries.names[0].partition("/")[0]
    return entries.index.get(f"{top}/{name}", -1)
