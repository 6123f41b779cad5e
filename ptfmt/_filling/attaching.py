"""Finding the journal of a file that is being opened, and answering for its fills."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checkpoint import Fills, OpenFile
from .._dtypes import UINT8
from .._errors import CREATE, Advice, CorruptError
from .._formats.reading import Reading
from .._io.in_place import call_at_end, written_anew
from .._io.journal_folder import JournalFolder, State
from .._io.partial import PartialFolder
from .._io.source import Source
from .._io.threads import PIECE, ranges
from .._storage.storage import Storage
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.dense import dense_parts
from .._tree.names import name_tensors
from .._zip.reader import Archive
from .._zip.records import PICKLE
from .archives import identity_of, is_as_saved, not_fillable, record_named, structure_of
from .assignment import assign_whole
from .journal import FixedJournal, Header, Journal, Member, read_header, start_journal
from .migration import translate
from .session import Session
from .stores import SkeletonStore, store_of


def session_of(partial: PartialFolder, reading: Reading) -> Session:
    """The one session for all the files in a folder."""
    if partial.path not in reading.sessions:
        folder = JournalFolder.latest(partial.file)
        header = read_header(folder)
        if not isinstance(header, Header):
            raise _without_journal(partial, "it has lost its journal")
        journal = Journal.open(folder, header)
        reading.sessions[partial.path] = Session(journal, writable=reading.mode != "r")
    session: Session = reading.sessions[partial.path]
    return session


def skeleton_store(
    source: Source, archive: Archive | None, unsealed: bool, reading: Reading
) -> SkeletonStore | None:
    """The store for a local .pt or safetensors file, if a journal tells of it."""
    path = str(source.path)
    partial = PartialFolder.around(path)
    if partial is not None and (partial.path in reading.sessions or partial.has_journal()):
        source.expect_writes()
        session, identity = session_of(partial, reading), None
        name = "" if path == partial.file else os.path.basename(path)
        members = [member[:3] for member in session.journal.header.files]
        found = name, source.size, structure_of(source, archive)
        if found not in members:
            raise _without_journal(partial, "this is not the file that its journal tells of")
        number = members.index(found)
    elif archive is not None and is_as_saved(archive):
        journal = _journal_beside(archive, unsealed, reading.mode)
        if journal is None:
            return None
        source.expect_writes()
        session = Session(journal, writable=reading.mode != "r")
        number, identity = 0, identity_of(archive)
    else:
        return None
    crcs = session.journal.header.files[number].written
    if archive is not None:
        crcs = dict(enumerate(archive.directory.crcs.tolist()))
        crcs = {record: crc for record, crc in crcs.items() if crc}
    store = SkeletonStore(
        session,
        number,
        source,
        reading.limits,
        locate=int if archive is None else archive.locate,
        crcs={slot: crc for slot, crc in crcs.items() if not session.has_entries((number, slot))},
        identity=identity,
        verify=reading.verify,
        mmap=reading.mmap,
    )
    if session.writable:
        call_at_end(store, session.flush_unclosed)
    return store


def _without_journal(partial: PartialFolder, cause: str) -> CorruptError:
    return CorruptError(
        f"{cause}, so what is filled cannot be known",
        advice=Advice.naming("move out of that folder what you would keep, and run {}", CREATE),
        place=partial.path,
    )


def sole_member(archive: Archive) -> list[Member]:
    """The files of a skeleton that is one .pt."""
    pickle = record_named(archive, PICKLE)
    written = {pickle: int(archive.directory.crcs[pickle])}  # 0 if torch's CRCs were off
    return [Member("", archive.source.size, structure_of(archive.source, archive), written)]


def _journal_beside(archive: Archive, unsealed: bool, mode: str) -> Journal | None:
    """That of a skeleton which is filled where it lies. Mode "r+" starts one if there is none."""
    path = str(archive.source.path)
    while True:
        folder = JournalFolder.latest(path)
        header, old = read_header(folder), None
        (member,) = members = sole_member(archive)
        if isinstance(header, Header) and [file[:3] for file in header.files] == [member[:3]]:
            journal = Journal.open(folder, header)
            # Only `finalize` adds CRCs. If it has not begun, this is another save.
            is_as_found = header.files == members and not archive.directory.has_every_crc
            if is_as_found or journal.state is State.SEALING:
                return journal
        if isinstance(header, dict):
            old = translate(folder, header, archive, with_crcs=mode != "r")
        if old is not None and mode == "r":
            return FixedJournal(folder, Header(str(header), members), old.log)
        if old is not None:
            log, is_patch, state = old
            start_journal(folder, members, path, log, is_patch=is_patch, state=state)
        elif mode == "r+" and (unsealed or _is_blank(archive)):
            start_journal(folder, members, path)
        elif JournalFolder.latest(path).number == folder.number:  # or else another rank was first
            return None


def _is_blank(archive: Archive) -> bool:
    """With torch's CRCs turned off, a skeleton differs from a whole file only in being all zeros.

    A whole file that is all zeros loses nothing by passing for one.
    """
    entries = archive.directory
    records = [index for index, name in enumerate(entries.names) if "/data/" in name]
    if entries.crcs.any() or not entries.sizes[records].any():
        return False
    for record in records:
        start = archive.locate(record)
        for low, high in ranges(start, start + entries.size(record), PIECE):
            if np.frombuffer(archive.source.read(low, high - low), np.uint8).any():
                return False
    return True


class SkeletonFills(Fills):
    """The fill state of one file. With no journal, nothing reserved is known to be filled."""

    def __init__(self, file: OpenFile) -> None:
        contents, survey = file.contents, file.survey()
        self.store = store_of(contents)
        self.journalled = self.store is not None
        # The shards of a set are asked in turn, and one reading of all the logs does for them all.
        self._is_first = self.store is not None and self.store.number == 0
        if self.store is None and file.reading.mode == "r+":
            raise not_fillable()
        self._reserves = self.store.reserves if self.store else contents.reserved.__contains__
        values = {id(value): value for value in survey.tensor_likes}.values()
        views = [pair for value in values for pair in _views_of(value) if self._reserves(pair[0])]
        self.storages = list({storage._identity: storage for storage, _ in views}.values())
        if self.store is not None:
            self.store.note_views(views)
        self.bare: dict[str, Storage] = {}  # saved as storages, so not listed by a checkpoint
        if any(type(value) is Storage and self._reserves(value) for value in values):
            self.bare = name_tensors(survey, file.reading.budget, Storage)

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        named: list[tuple[str, Any]] = [*tensors.items(), *self.bare.items()]
        if self.store is None:
            return [name for name, value in named if not self.is_filled(value)]
        state = self.store.session.look(everywhere=self._is_first)
        names = [name for name, value in named if not self.is_filled(value)]
        if names and state is State.GONE:
            raise written_anew(self.store.source.name)
        return names

    def is_filled(self, value: BaseTensor | Storage) -> bool:
        return all(
            self.store is not None and self.store.covers(storage, [view])
            for storage, view in _views_of(value)
            if view.size and self._reserves(storage)
        )

    def assign(self, tensor: BaseTensor, value: Any) -> None:
        assign_whole(tensor, value)

    def filled_bytes(self) -> tuple[int, int]:
        total = sum(storage.nbytes for storage in self.storages)
        if self.store is None:
            return 0, total
        self.store.session.look()
        return sum(map(self.store.filled_bytes, self.storages)), total

    def flush(self) -> None:
        if self.store is not None:
            self.store.session.flush()

    def close(self) -> None:
        if self.store is not None:
            self.store.session.close()


def _views_of(value: Any) -> list[tuple[Storage, View]]:
    if isinstance(value, Storage):
        return [(value, View(UINT8, (value.nbytes,), (1,)))]
    return [(part.storage, part._view) for part in dense_parts(value)]
