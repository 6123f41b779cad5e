"""One handle on a journalled skeleton: asking what is filled, writing, and flushing.

The order of steps is what makes a kill harmless. Data is written, then synced, and only then
logged as filled. Before a filled byte is overwritten, its region is logged as void. That also
keeps writers and `finalize` apart with no lock: the writer logs and then looks for the mark,
`finalize` sets the mark and then reads the logs, so at least one of them sees the other.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import threading
import time
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import FINALIZE, Advice, Error, UnsupportedError
from .._io.forks import call_after_fork, process_id
from .._io.in_place import SharedFile, written_anew
from .._io.journal_folder import JournalFolder
from .._io.threads import SPAN
from .._limits import KiB
from .._storage.arrays import is_flat
from .._storage.view import View
from .journal import Change, Header, Journal, State, Witness
from .regions import Region, joined
from .scatter import find_witness, scatter

_MAX_PENDING = 4096  # changes held back before a flush comes unasked
MAX_SHORT_WRITE = 64 * KiB  # Other threads wait for a write that is no longer than this.
_POLL_FACTOR = 50  # the wait before the logs are read again unasked, over the time that it took
_MAX_POLL_INTERVAL = 1.0  # seconds
_AFTER_FORK: dict[int, threading.Lock] = {}  # by process, as a lock that is inherited may be held


class Session:
    """It is safe on several threads. A copy in another process flushes after each assignment."""

    def __init__(
        self, file: SharedFile, journal: Journal, identity: Witness, *, eager: bool = False
    ) -> None:
        self.file = file
        self.eager = eager  # whether to flush each assignment, as nobody will close this handle
        self._identity = identity
        self._start(journal)
        call_after_fork(self)

    def _start(self, journal: Journal) -> None:
        self._journal = journal
        self._pending: dict[Change, None] = {}  # written, but not yet synced and logged
        self._writing: set[object] = set()  # assignments under way
        self._closing: threading.Condition | None = None  # on which `close` waits for those
        self._lost = 0  # syncs that failed
        self._flushing = threading.Lock()
        self._current = False  # whether the last look found the file and the journal as they were
        self._next_look = 0.0
        self._is_inherited = False  # last: other threads take it to mean that all is ready

    def after_fork(self) -> None:
        self.eager = self._is_inherited = True

    @property
    def journal(self) -> Journal:
        if self._is_inherited:  # a forked child leaves its parent's work to its parent
            with _AFTER_FORK.setdefault(process_id(), threading.Lock()):
                if self._is_inherited:
                    self._start(_shared_journal(self._journal.folder, self._journal.header))
        return self._journal

    def look(self, *, force: bool = True) -> bool:
        """Catch up with the logs. False if the file has since been sealed or replaced."""
        with self.journal.lock:
            return self._look(force)

    def count(self, record: int, region: Region) -> int:
        """How many bytes of a region were filled at the last look."""
        with self.journal.lock:
            return self._journal.coverage(self.file, record).count(region)

    def is_all(self, record: int, region: Region, *, filled: bool) -> bool:
        """Whether a region was wholly filled at the last look, or else wholly unfilled."""
        with self.journal.lock:
            return self._journal.coverage(self.file, record).is_all(region, filled)

    def is_untouched(self, record: int) -> bool:
        history = self.journal.histories.get(record)
        return history is None or not history.changes

    def write(self, record: int, region: Region, values: Array, tensor: View) -> None:
        """This may carry on from the last write along any axis of `tensor`."""
        if region.run <= MAX_SHORT_WRITE and not region.axes and is_flat(values):
            self.write_short(record, region.offset, values, tensor)
            return
        lock, ticket = self.journal.lock, object()
        try:
            with lock:
                self._prepare(record, region)
                self._writing.add(ticket)
                lost = self._lost
            witness = scatter(self.file, region, values)
            with lock:
                if lost != self._lost:
                    raise OSError(errno.EIO, "a sync failed during this write", self.file.name)
                self._note(record, region, witness, tensor)
        finally:
            with lock:
                self._writing.discard(ticket)
                if self._closing is not None:
                    self._closing.notify_all()
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def write_short(self, record: int, offset: int, values: Array, tensor: View) -> None:
        """`write` for one short run of flat values. Rows come this way by the million."""
        data = np.frombuffer(values, np.uint8).data
        journal = self.journal
        with journal.lock:
            if self._carry_on(journal, record, offset, data):
                return
            region = Region(offset, len(data))
            self._prepare(record, region)
            self.file.write_at(offset, data)
            witness = find_witness(region, data, 0, values.itemsize)
            self._note(record, region, witness, tensor)
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        journal = self.journal
        with self._flushing:
            with journal.lock:
                if id(self) not in journal.writers:
                    return
                batch, self._pending = self._pending, {}
            self._sync(batch)
            with journal.lock:
                try:
                    self._log(batch)
                except BaseException as error:
                    if self.eager or isinstance(error, Error):
                        self._forget(batch)
                    else:
                        self._pending = batch | self._pending  # the next flush tries again
                    raise

    def close(self) -> None:
        if self.file.closed:
            return
        with self.journal.lock:
            if self._closing is None:
                self._closing = threading.Condition(self._journal.lock)
            closing = self._closing
            closing.wait_for(lambda: not self._writing)
        try:
            self.flush()
        finally:
            with closing:
                closing.wait_for(lambda: not self._writing)
                self.file.close()

    def flush_unclosed(self) -> None:
        """For a handle that nobody closed. If this fails, its work simply stays missing."""
        with contextlib.suppress(OSError, ValueError):
            self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        self.file.check_open()
        self.flush()  # so that the copy can see what this handle has filled
        return _resume, (self.file, self._journal.folder, self._journal.header, self._identity)

    def _look(self, force: bool) -> bool:
        journal, file = self._journal, self.file
        started = time.perf_counter()
        due = force or started >= self._next_look
        if due or not (journal.is_anchored(file) and file.holds(*self._identity)):
            file.fileno()  # a pickled copy opens the file here, and a closed one raises
            self._current, self._next_look = False, 0.0
            matches = journal.update(file)
            current = file.is_at_path() and file.holds(*self._identity) and journal.exists()
            if not matches and (current or journal.clock):
                raise written_anew(file.name)
            if not current and file.is_at_path() and journal.has_successor():
                raise written_anew(file.name)  # It was unsealed, so filled bytes may be changing.
            now = time.perf_counter()
            self._current = current
            self._next_look = now + min(_POLL_FACTOR * (now - started), _MAX_POLL_INTERVAL)
        return self._current

    def _carry_on(self, journal: Journal, record: int, offset: int, data: memoryview) -> bool:
        """Write a run that begins where the last one ended, as rows in order do, if it is one.

        It needs no witness or change of its own, and finding those costs as much as the write.
        """
        history, end = journal.histories[record], offset + len(data)
        if not history.can_extend(offset, end) or history.changes[-1] not in self._pending:
            return False
        self._check_writable(force=False)
        if history.settled() is None:  # That look brought news.
            return False
        self.file.write_at(offset, data)
        history.extend(end)
        if offset // SPAN < end // SPAN:  # The disk can work while Python takes the next rows.
            stop = end - end % SPAN
            self.file.begin_sync(max(stop - SPAN, history.changes[-1].region.offset), stop)
        return True

    def _prepare(self, record: int, region: Region) -> None:
        journal = self._journal
        is_first = id(self) not in journal.writers
        self._check_writable(force=is_first)
        if is_first:
            if not journal.writers:
                journal.append([State(True, self.file.inode)], sync=False)
            journal.writers.add(id(self))
        overwrites = not journal.coverage(self.file, record).is_all(region, False)
        history = journal.histories[record]
        if overwrites or history.doubted:  # a doubted fill is one that this write could revive
            regions = [change.region for change in history.doubted]
            if overwrites:
                regions.append(region)
            self._void(record, regions)

    def _check_writable(self, *, force: bool = True) -> None:
        if not self._look(force or self._journal.sealing):
            raise written_anew(self.file.name)
        if self._journal.sealing:
            raise UnsupportedError(
                "it is being finalized, so it takes no more data",
                advice=Advice.naming("if that was cut short, run {} again", FINALIZE),
                file=self.file.name,
            )

    def _void(self, record: int, regions: list[Region]) -> None:
        journal = self._journal
        history = journal.histories[record]
        self._check_writable()
        voids = [Change(False, journal.tick(), record, region) for region in regions]
        journal.append(voids, sync=True)
        history.doubted = []
        for void in voids:
            history.add_own(void)
        self._check_writable()

    def _note(self, record: int, region: Region, witness: Witness | None, tensor: View) -> None:
        journal = self._journal
        history = journal.histories[record]
        last = history.changes[-1] if history.changes else None
        union = None
        if last is not None and last in self._pending:
            union = joined(last.region, region, tensor.byte_strides)
        if last is not None and union is not None:
            history.widen_last(union, region)
            last.witness = last.witness or witness
            witness = last.witness
        else:
            change = Change(True, journal.tick(), record, region, witness)
            history.add_own(change)
            self._pending[change] = None
        if witness is not None:
            journal.note_witness(record, witness)

    def _sync(self, batch: dict[Change, None]) -> None:
        try:
            if batch:
                self.file.sync()
        except BaseException as error:
            with self._journal.lock:
                self._pending = batch | self._pending
                # The system reports a lost page once, so a second sync would prove nothing.
                if isinstance(error, OSError):
                    self._lost += 1
                    self._forget(self._pending)
                    self._pending = {}
            raise

    def _log(self, batch: dict[Change, None]) -> None:
        journal = self._journal
        if batch:
            self._check_writable()
        done = not self._writing and not self._pending
        entries: list[Change | State] = list(batch)
        if done and journal.writers == {id(self)} and (batch or journal.exists()):
            entries.append(State(False, self.file.modified()))
        if entries:
            journal.append(entries, sync=bool(batch))
        if done:
            journal.writers.discard(id(self))

    def _forget(self, lost: dict[Change, None]) -> None:
        for record in {change.record for change in lost}:
            self._journal.histories[record].forget(lost)


def _resume(file: SharedFile, folder: JournalFolder, header: Header, identity: Witness) -> Session:
    return Session(file, _shared_journal(folder, header), identity, eager=True)


def _shared_journal(folder: JournalFolder, header: Header) -> Journal:
    """A worker gets a new copy of a tensor with each task, but keeps one log for them all."""
    return _journal_of(process_id(), folder.skeleton, folder.number, header)


@functools.lru_cache(maxsize=16)
def _journal_of(process: int, skeleton: str, number: int, header: Header) -> Journal:
    return Journal(JournalFolder(skeleton, number), header)
