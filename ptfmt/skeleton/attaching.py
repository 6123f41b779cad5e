"""Telling whether an opened archive is a skeleton, and putting its storages under guard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..archive.reader import Archive
from ..archive.stores import RecordStore
from ..dtypes import UINT8
from ..errors import Advice, UnsupportedError
from ..files.crc import crc32
from ..files.in_place import SharedFile, call_at_end, written_anew
from ..files.source import FileSource
from ..files.transfer import PIECE
from ..formats.reading import Contents
from ..limits import KiB
from ..storage.storage import EmptyStore, Storage, Store
from ..storage.view import View
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..tree.names import name_tensors
from ..tree.survey import Survey
from .fills import Fills
from .frame import frame_of, identity_of, is_as_saved, local_source, not_fillable
from .journal import Journal
from .session import Session
from .store import SkeletonStore, UnjournalledStore


class SkeletonFills(Fills):
    """The fill state of a skeleton. With no journal, nothing reserved is known to be filled."""

    def __init__(self, contents: Contents, archive: Archive, reserved: list[Storage]) -> None:
        survey = Survey(contents.tree, archive.budget.limits)
        self._reserved = {storage._slot: storage for storage in reserved}
        self._storages = set(reserved)
        self._views: dict[int, dict[View, None]] = {record: {} for record in self._reserved}
        self._all = set(contents.storages)
        for holder in {id(holder): holder for holder in survey.tensor_likes}.values():
            for storage, view in _views_of(holder):
                self._all.add(storage)
                if storage in self._storages:
                    self._views[storage._slot][view] = None
        self._bare: dict[str, Storage] = {}  # saved as storages, so not listed by a checkpoint
        if any(
            holder in self._storages for holder in survey.tensor_likes if type(holder) is Storage
        ):
            self._bare = name_tensors(survey, archive.budget, Storage)
        self._store: SkeletonStore | None = None

    def guard(self, old: RecordStore, session: Session | None) -> None:
        archive, new = old.archive, Store()
        if session is None:
            new = UnjournalledStore(archive, verify=old.verify, mmap=old.mmap)
        else:
            views = {record: list(views) for record, views in self._views.items()}
            recorded = enumerate(archive.directory.crcs.tolist() if old.verify else ())
            crcs = {record: crc for record, crc in recorded if crc}
            new = SkeletonStore(session, old.limits, archive.locate, views, crcs, mmap=old.mmap)
            self._store, self.journalled = new, True
            if session.file.writable:
                call_at_end(new, session.flush_unclosed)
        new.tag = old.tag
        for storage in self._all:
            if storage._store is old:
                storage._store = new

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        current = self._store is None or self._store.session.look()
        holders: list[tuple[str, Any]] = [*tensors.items(), *self._bare.items()]
        names = [name for name, holder in holders if not self._is_filled(holder)]
        if names and not current and self._store is not None:
            raise written_anew(self._store.source.name)
        return names

    def filled_bytes(self) -> tuple[int, int]:
        total = sum(storage.nbytes for storage in self._storages)
        if self._store is None:
            return 0, total
        self._store.session.look()
        return sum(map(self._store.filled_bytes, self._storages)), total

    def flush(self) -> None:
        if self._store is not None:
            self._store.source.check_open()
            self._store.session.flush()

    def close(self) -> None:
        if self._store is not None:
            self._store.session.close()

    def _is_filled(self, holder: BaseTensor | Storage) -> bool:
        return all(
            self._store is not None and self._store.covers(storage, [view])
            for storage, view in _views_of(holder)
            if storage in self._storages and view.size
        )


def attach(contents: Contents, archive: Archive, *, writable: bool) -> Fills:
    stored = [s for s in contents.storages if type(s._store) is not EmptyStore]
    crcs = archive.directory.crcs.tolist()
    reserved = [storage for storage in stored if storage.nbytes and not crcs[storage._slot]]
    old = stored[0]._store if stored else None
    source = (
        local_source(archive) if isinstance(old, RecordStore) and is_as_saved(archive) else None
    )
    session = _open_session(archive, source, writable, renew=False) if source and reserved else None
    try:
        if session is None and not _is_skeleton(contents, reserved, writable):
            contents.unsealed = False
            if writable:
                raise _sealed()
            return Fills()
        if writable and session is None:
            if source is None:
                raise not_fillable()
            session = _open_session(archive, source, writable, renew=True)
        contents.unsealed = True
        fills = SkeletonFills(contents, archive, reserved)
        if isinstance(old, RecordStore):
            fills.guard(old, session)
    except BaseException:
        if session is not None:
            session.close()
        raise
    return fills


def _open_session(
    archive: Archive, source: FileSource, writable: bool, *, renew: bool
) -> Session | None:
    identity, journal = identity_of(archive), None
    file = SharedFile.like(source, writable=writable)
    try:
        journal = Journal.find(file, frame_of(archive), identity, renew=renew)
    finally:
        if journal is None:
            file.close()
    return None if journal is None else Session(file, journal, identity)


def _is_skeleton(contents: Contents, reserved: list[Storage], writable: bool) -> bool:
    """What can be told without a journal. A CRC of 0 nearly always marks reserved space."""
    if len(reserved) == 1 and reserved[0].nbytes <= PIECE and not crc32(reserved[0].read()):
        return False  # 0 is the true CRC of its data
    if contents.unsealed or not reserved:
        return bool(reserved)
    # With torch's CRCs turned off, a skeleton differs from a whole file only in being blank.
    return writable and not any(s._read(0, min(s.nbytes, 4 * KiB)).any() for s in reserved)


def _views_of(holder: Any) -> Iterator[tuple[Storage, View]]:
    if isinstance(holder, Storage):
        yield holder, View(UINT8, (holder.nbytes,), (1,))
    elif isinstance(holder, Tensor):
        yield holder.storage, holder._view
    elif isinstance(holder, BaseTensor):
        for part in holder._parts().values():
            yield from _views_of(part)


def _sealed() -> UnsupportedError:
    return UnsupportedError(
        "this file is complete, and only a skeleton can be filled",
        advice=Advice(
            "mode 'r+' cannot change it, so save an edited copy of ptfmt.open(...).tree",
            "make one with 'ptfmt skeleton --like'",
        ),
    )
