"""One handle on a skeleton: asking what is filled, checking it, writing, and flushing.

The order of steps is what makes a kill harmless. Data is written, then synced, and only then
logged as filled. Before a filled byte is overwritten, its region is logged as void. That also
keeps writers and `finalize` apart with no lock: the writer logs and then rings the bell,
`finalize` takes the bell away and then reads the logs, so at least one of them sees the other.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._dtypes import Array
from .._errors import FINALIZE, Advice, CorruptError, Error, UnsupportedError
from .._io.forks import call_after_fork, process_id
from .._io.in_place import SharedFile, revalidate, written_anew
from .._io.journal_folder import State
from .._io.source import Source, closed_error
from .._limits import KiB, MiB
from .._storage.check import compare
from .journal import Journal, Key
from .ledger import Entry, Ledger
from .regions import Region
from .scatter import scatter
from .sparse_crc import SparseCrc

MAX_SHORT_WRITE = 64 * KiB  # Other threads wait for a write that is no longer than this.
_MAX_ROWS = 1 * MiB  # of short writes that make one fill, all of which damage would cost
_MAX_PENDING = 4096  # fills held back before a flush comes unasked
_MAX_OPEN_FILES = 32


class Space(NamedTuple):
    """One reserved storage."""

    key: Key
    size: int
    source: Source  # its file
    start: int  # in that
    # Bytes of the file, by offset, that would differ had another checkpoint been saved over it.
    identity: tuple[int, bytes] | None

    def read(self, offset: int, size: int) -> bytes:
        return self.source.read(self.start + offset, size)


@dataclass(slots=True)
class _Rows:
    """Short writes that each began where the last one ended. They become one fill."""

    space: Space
    start: int
    stop: int
    limit: int  # nothing is filled before this
    crc: SparseCrc


class Session:
    """It is safe on several threads. A copy in another process flushes after each assignment."""

    def __init__(self, journal: Journal, *, writable: bool) -> None:
        self.writable = writable
        self.is_copy = False  # so nobody will close it
        self.closed = False
        self._start(journal)
        call_after_fork(self)

    def _start(self, journal: Journal) -> None:
        self.journal = journal
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)
        self._flushing = threading.Lock()
        self._writing = 0  # long writes under way
        self._pending: list[tuple[Key, Entry]] = []  # written, but not yet synced and logged
        self._files: dict[int, SharedFile] = {}  # Each closes when its last user drops it.
        self._rows: _Rows | None = None
        self._checked: set[tuple[Key, Entry]] = set()

    def after_fork(self) -> None:
        """A child leaves its parent's work to its parent."""
        self.is_copy = True
        self._start(self.journal.afresh())

    def __reduce__(self) -> tuple[Any, ...]:
        self.flush()  # so that the copy can see what this handle has filled
        return _receive, (self.journal, self.writable)

    # What is filled.

    def look(self, *, everywhere: bool = False) -> State:
        """Catch up with what other handles have flushed."""
        with self._lock:
            if self.closed:
                raise closed_error()
            if self.journal.look(everywhere=everywhere):
                self._end_rows()
            return self.journal.state

    def has_entries(self, key: Key) -> bool:
        with self._lock:
            self._end_rows()
            return key in self.journal

    @contextlib.contextmanager
    def ledger(self, space: Space) -> Iterator[Ledger]:
        """What was filled at the last look."""
        with self._lock:
            self._end_rows()
            yield self.journal.ledger(space.key, space.size)

    def check(self, space: Space, regions: Sequence[Region]) -> bool:
        """Compare the fills in some regions with their CRCs, unless that was done before.

        Those that fail become missing again, and the answer is then False.
        """
        is_sound = True
        with self.ledger(space) as ledger:
            if self.journal.state is State.GONE:  # Nothing would tell of a later write.
                self._checked.clear()
            while self.journal.has_crcs:  # Checking may bring news of further fills.
                fills = {fill for region in regions for fill in ledger.fills_in(region)}
                unchecked = [fill for fill in fills if (space.key, fill) not in self._checked]
                if not unchecked:
                    break
                is_sound &= self._check_fills(space, ledger, unchecked)
        return is_sound

    def _check_fills(self, space: Space, ledger: Ledger, fills: Iterable[Entry]) -> bool:
        lost = []
        for fill in sorted(fills, key=lambda fill: fill.region):
            if (space.key, fill) in self._checked or self._is_intact(space, ledger, fill):
                self._checked.add((space.key, fill))
            else:
                lost.append((space.key, fill.undone(is_lost=True)))
        for key, void in lost:
            self.journal.add(key, void)
        if lost and self.writable and self.journal.state is not State.GONE:
            self.journal.log(lost)
        return not lost

    def _is_intact(self, space: Space, ledger: Ledger, fill: Entry) -> bool:
        """A mismatch counts only if it outlasts a look: a writer logs before it overwrites."""
        left = None
        while fill in ledger.fills:
            for crc in ledger.crcs_found(fill, space.read):
                with contextlib.suppress(CorruptError):
                    compare(crc, ledger.crc_of(fill))
                    return True
            if ledger.fills[fill] == left:
                return False
            left = ledger.fills[fill]
            revalidate(str(space.source.path))
            self.look(everywhere=True)
        return True

    # Writing.

    def write(self, space: Space, region: Region, values: Array) -> None:
        with self._lock:
            file = self._file_for(space)
            self._make_way(space, region)
            self._writing += 1
        try:
            crc = scatter(file, space.start, region, values)
            with self._lock:
                self._files.setdefault(space.key[0], file)  # A flush may have taken it.
                self._end_rows()
                self._note(space, region, crc)
        finally:
            with self._lock:
                self._writing -= 1
                self._idle.notify_all()
        self._flush_if_full()

    def write_short(self, space: Space, offset: int, data: memoryview) -> None:
        """`write` for one short run. Rows come this way by the million."""
        end = offset + len(data)
        with self._lock:
            file, rows = self._file_for(space), self._rows
            if rows is None or rows.space is not space or rows.stop != offset or rows.limit < end:
                ledger = self._make_way(space, Region(offset, len(data)))
                limit = ledger.unfilled_until(end, offset + _MAX_ROWS)
                rows = _Rows(space, offset, offset, limit, SparseCrc(offset))
            file.write_ahead(space.start + offset, data)
            rows.crc.append(data)
            rows.stop, self._rows = end, rows
        self._flush_if_full()

    def _file_for(self, space: Space) -> SharedFile:
        """The file is opened before the look, which then proves it to be this skeleton's."""
        number, source = space.key[0], space.source
        try:
            file = self._files.get(number) or SharedFile(str(source.path), source.name)
        except FileNotFoundError:
            self._check_writable(source.name)
            raise
        self._check_writable(source.name)
        if file.size != source.size or (space.identity and not file.holds(*space.identity)):
            raise written_anew(source.name)
        self._files[number] = file
        return file

    def _check_writable(self, name: str) -> None:
        if self.look() is not State.OPEN:
            raise self.refusal(name)

    def refusal(self, name: str) -> Error:
        """Why a journal that is no longer open takes no more entries."""
        if self.journal.state is State.GONE:
            return written_anew(name)
        return UnsupportedError(
            "it is being finalized, so it cannot be changed",
            advice=Advice.naming("if that was cut short, run {} again", FINALIZE),
            file=name,
        )

    def _make_way(self, space: Space, region: Region) -> Ledger:
        """Log as void whatever a write is about to replace."""
        self._end_rows()
        ledger = self.journal.ledger(space.key, space.size)
        if ledger.is_all(region, filled=False):
            return ledger
        self._check_fills(space, ledger, ledger.partly_in(region))
        void = ledger.void_of(region, space.read)
        if self.look(everywhere=bool(void.cuts)) is State.OPEN and void.cuts:
            # Had a replica begun to overwrite those bytes, a void with their cuts would be in some
            # log. Its bell may not have rung yet.
            left = {(fill.clock, fill.region.offset) for fill in ledger.partly_in(region)}
            void = void._replace(cuts=tuple(cut for cut in void.cuts if cut[:2] in left))
        void = void._replace(clock=ledger.clock + 1)
        self.journal.add(space.key, void)
        self._log([(space.key, void)], space.source.name)
        return ledger

    def _note(self, space: Space, region: Region, crc: int) -> None:
        fill = Entry(self.journal.ledger(space.key, space.size).clock + 1, False, region, crc)
        self.journal.add(space.key, fill)
        self._pending.append((space.key, fill))

    def _end_rows(self) -> None:
        rows, self._rows = self._rows, None
        if rows is not None:
            region = Region(rows.start, rows.stop - rows.start)
            self._note(rows.space, region, rows.crc.up_to(rows.stop))

    def _log(self, entries: list[tuple[Key, Entry]], name: str) -> None:
        self._check_writable(name)
        if not self.journal.log(entries):
            self.look()
            raise self.refusal(name)

    # Flushing.

    def flush(self) -> None:
        """If it fails, the fills stay missing: a second sync would prove nothing of a lost page."""
        with self._flushing:
            with self._lock:
                if self.closed:
                    raise closed_error()
                self._end_rows()
                batch, self._pending = self._pending, []
                files, self._files = list(self._files.values()), {}
            if not batch:
                return
            try:
                for file in files:
                    file.sync()
                self._log(batch, files[0].name)
            except BaseException:
                with self._lock:
                    for key, fill in batch:
                        self.journal.add(key, fill.undone())
                raise
            self.look()

    def _flush_if_full(self) -> None:
        if len(self._pending) >= _MAX_PENDING or len(self._files) >= _MAX_OPEN_FILES:
            self.flush()

    def flush_unclosed(self) -> None:
        """For a handle that nobody closed. If this fails, its work simply stays missing."""
        with contextlib.suppress(OSError, ValueError):
            self.flush()

    def close(self) -> None:
        while not self.closed:
            try:
                self.flush()
            except BaseException:
                self.closed = True
                raise
            with self._lock:
                self._idle.wait_for(lambda: not self._writing)
                if not (self._pending or self._rows or self.closed):
                    self.closed = True
                    self.journal.park()


def _receive(journal: Journal, writable: bool) -> Session:
    """A worker gets a new copy of a tensor with each task, but reads the logs once for them all."""
    copies = _copies_of(process_id(), journal.folder.path, journal.header.token)
    if writable not in copies:
        session = Session(journal, writable=writable)
        session.is_copy = True
        copies.setdefault(writable, session)
    return copies[writable]


@functools.lru_cache(maxsize=16)
def _copies_of(process: int, folder: str, token: str) -> dict[bool, Session]:
    return {}
