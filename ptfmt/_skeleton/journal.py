"""A skeleton's journal: its bytes, what its logs add up to, and whether they fit the file.

docs/skeletons.md gives the format of the header and of the lines of the logs.

The skeleton's bytes are torch's, so nothing in it points to its journal, and a program that
knows nothing of journals may write the same skeleton again, even into the same inode. So each
fill names a witness. While the file holds one of them, the journal is its own, even after the
two were copied; when it holds none, the journal is void. A journal with no witness yet goes by
the file's inode and modification time.
"""

from __future__ import annotations

import heapq
import json
import re
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._dtypes import Array
from .._errors import ASSUME_FILLED, Advice, CorruptError, UnsupportedError, located
from .._io.crc import crc32
from .._io.in_place import SharedFile, written_anew
from .._io.journal_folder import JournalFolder, random_name
from .._io.threads import PIECE
from .._text import quote
from .coverage import Coverage
from .regions import Region, make_region

VERSION = 1
_MAX_LINE = 4096  # a region with 64 axes fits
_MAX_CLOCK = (1 << 62) - 1
_FORMAT = "ptfmt-journal"

_NUMBER = rb"\d{1,19}"
_CHANGE = re.compile(
    rb"(fill|void) (N) (N) (N) (N)((?: NxN){0,64})(?: (N)=((?:[0-9a-f]{2}){1,16}))?".replace(
        b"N", _NUMBER
    )
)
_STATE = re.compile(rb"(busy|idle) (\d{1,39})")


# The format.


class Frame(NamedTuple):
    """The parts of a skeleton that filling never changes, by which its journal knows it."""

    size: int
    layout_crc: int
    pickle_crc: int


def make_frame(
    size: int, headers: Sequence[int] | Array, sizes: Sequence[int] | Array, pickle_crc: int
) -> Frame:
    layout = np.array([headers, sizes], "<i8")
    return Frame(size, crc32(layout.tobytes()), pickle_crc)


class Header(NamedTuple):
    """Which skeleton a journal belongs to."""

    token: str  # random, so that no two journals are alike
    size: int
    layout_crc: int
    pickle_crc: int
    inode: int
    modified: int  # nanoseconds


class Witness(NamedTuple):
    """One element that was written and is not zero. A skeleton made anew would have lost it."""

    offset: int
    data: bytes


@dataclass(eq=False, slots=True)
class Change:
    """A region of one record became filled, or is about to be overwritten."""

    filled: bool
    clock: int  # higher than that of every change that its writer had seen
    record: int
    region: Region
    witness: Witness | None = None


class State(NamedTuple):
    """A writer starts to write, or has flushed all that it wrote."""

    busy: bool
    value: int  # the file's inode if busy, else its modification time


def format_header(header: Header) -> bytes:
    return json.dumps({"format": _FORMAT, "version": VERSION, **header._asdict()}).encode() + b"\n"


def parse_header(data: bytes) -> Header:
    try:
        fields = json.loads(data[:_MAX_LINE].decode())
    except (ValueError, RecursionError):
        fields = None
    if type(fields) is dict and fields.get("format") == _FORMAT:
        if fields.get("version") != VERSION:
            raise UnsupportedError(
                f"the journal's version is {quote(fields.get('version'))}, but this ptfmt reads "
                f"only version {VERSION}; upgrade ptfmt"
            )
        token, *numbers = map(fields.get, Header._fields)
        if type(token) is str and all(type(number) is int for number in numbers):
            return Header._make([token, *numbers])
    raise CorruptError(
        "the journal's header is damaged, so what is filled cannot be known",
        advice=Advice.naming(
            "delete the journal's folder and fill again, or finalize with {}", ASSUME_FILLED
        ),
    )


def format_log(entries: Iterable[Change | State]) -> bytes:
    texts = (_words(entry).encode() for entry in entries)
    return b"".join(b"%08x %b\n" % (crc32(text), text) for text in texts)


def _words(entry: Change | State) -> str:
    if isinstance(entry, State):
        return f"{'busy' if entry.busy else 'idle'} {entry.value}"
    offset, run, axes = entry.region
    words = ["fill" if entry.filled else "void", f"{entry.clock} {entry.record} {offset} {run}"]
    words += [f"{count}x{stride}" for count, stride in axes]
    if entry.witness is not None:
        words.append(f"{entry.witness.offset}={entry.witness.data.hex()}")
    return " ".join(words)


def parse_log(data: bytes, file_size: int = 1 << 62) -> list[Change | State]:
    """The entries in any bytes. A line that is torn, damaged or out of range says nothing."""
    entries = (_parse_line(line, file_size) for line in data.split(b"\n")[:-1])
    return [entry for entry in entries if entry is not None]


def _parse_line(line: bytes, file_size: int) -> Change | State | None:
    text = line[9:]
    if line[:9] != b"%08x " % crc32(text):
        return None
    match = _STATE.fullmatch(text)
    if match:
        return State(match[1] == b"busy", int(match[2]))
    match = _CHANGE.fullmatch(text)
    if not match:
        return None
    clock, record, offset, run = map(int, match.group(2, 3, 4, 5))
    numbers = [int(number) for number in match[6].replace(b"x", b" ").split()]
    region = make_region(offset, run, zip(numbers[::2], numbers[1::2], strict=True))
    if region is None or not run or 0 in numbers:
        return None
    if region.end > file_size or clock > _MAX_CLOCK:
        return None
    witness = None
    if match[7]:
        witness = Witness(int(match[7]), bytes.fromhex(match[8].decode()))
        if not offset <= witness.offset <= region.end - len(witness.data):
            return None
    return Change(match[1] == b"fill", clock, record, region, witness)


# What the changes add up to.

WitnessTest = Callable[[Witness], bool]
"""Whether the file still holds a witness."""


class History:
    """Changes arrive from many logs in any order, and count in the order of their clocks.

    A fill whose witness is gone from the file, with no later change to explain that, is doubted:
    its region counts as missing.
    """

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.doubted: list[Change] = []
        self._coverage = Coverage()
        self._applied = 0  # how many of the changes `_coverage` has taken in; those are in order

    def settled(self) -> Coverage | None:
        """The coverage, if no change is waiting to be checked."""
        return self._coverage if self._applied == len(self.changes) else None

    def coverage(self, holds: WitnessTest) -> Coverage:
        if self.settled() is None:
            news = self.changes[self._applied :]
            witnesses = (change.witness for change in news if change.witness is not None)
            if self.doubted or not all(map(holds, witnesses)):
                self.replay(holds)
            else:
                self._catch_up(news)
        return self._coverage

    def replay(self, holds: WitnessTest) -> None:
        """Work everything out again."""
        self.doubted = [change for change, witness in self.witnessed() if not holds(witness)]
        doubted = set(self.doubted)
        self.changes.sort(key=_order)
        self._coverage = Coverage()
        self._applied = 0
        for change in self.changes:
            self._coverage.mark(change.region, change.filled and change not in doubted)
        self._applied = len(self.changes)

    def add_own(self, change: Change) -> None:
        """Add what this process has just done, which needs no check."""
        self.changes.append(change)
        if self._applied == len(self.changes) - 1:
            self._coverage.mark(change.region, change.filled)
            self._applied += 1

    def widen_last(self, union: Region, added: Region) -> None:
        self.changes[-1].region = union
        if self._applied == len(self.changes):
            self._coverage.mark(added, True)

    def can_extend(self, start: int, stop: int) -> bool:
        """Whether the last change is a witnessed run up to `start`, and the rest is unfilled."""
        changes = self.changes
        if not changes or self._applied < len(changes) or self.doubted:
            return False
        offset, run, axes = changes[-1].region
        if axes or offset + run != start or changes[-1].witness is None:
            return False
        return self._coverage.can_extend(start, stop)

    def extend(self, stop: int) -> None:
        last = self.changes[-1]
        offset, run, _ = last.region
        last.region = Region(offset, stop - offset)
        self._coverage.extend(offset + run, stop)

    def forget(self, lost: Collection[Change]) -> None:
        self.changes = [change for change in self.changes if change not in lost]
        self._coverage = Coverage()
        self._applied = 0

    def witnessed(self) -> Iterator[tuple[Change, Witness]]:
        """The witnesses that no later change wrote over, latest first."""
        news = sorted(self.changes[self._applied :], key=_order)[::-1]
        applied = map(self.changes.__getitem__, reversed(range(self._applied)))
        later = Coverage()
        for change in heapq.merge(news, applied, key=_order, reverse=True):
            witness = change.witness
            if witness and later.is_all(Region(witness.offset, len(witness.data)), False):
                yield change, witness
            later.mark(change.region, True)

    def _catch_up(self, news: list[Change]) -> None:
        """Put changes in their places. Those that they go before are laid over them again."""
        first = bisect_right(self.changes, min(map(_order, news)), 0, self._applied, key=_order)
        tail = sorted(self.changes[first:], key=_order)
        self.changes[first:] = tail
        self._applied = first
        fills_commute = all(change.filled for change in tail)
        for change in news if fills_commute else tail:
            self._coverage.mark(change.region, change.filled)
        self._applied = len(self.changes)


def _order(change: Change) -> tuple[int, bool]:
    return change.clock, not change.filled  # in a tie, missing is the safe answer


# The journal as a whole.


class Journal:
    """One process's knowledge of a journal. It holds no descriptor. Callers hold `lock`."""

    def __init__(self, folder: JournalFolder, header: Header) -> None:
        self.folder = folder
        self.header = header
        self.lock = threading.RLock()
        self.histories: defaultdict[int, History] = defaultdict(History)
        self.clock = 0
        self.sealing = False
        self.writers: set[int] = set()  # the ids of this process's sessions with something to flush
        self._progress: dict[str, int] = {}  # how much of each log is known
        self._log = f"{random_name()}.log"
        self._own_logs = {self._log}
        self._busy: set[str] = set()
        self._inodes = {header.inode}
        self._modified = header.modified
        self._witnessed: set[int] = set()  # the records that have a witness
        self._anchor: Witness | None = None  # the witness that was last seen to hold

    @staticmethod
    def find(file: SharedFile, frame: Frame, identity: Witness, *, renew: bool) -> Journal | None:
        """The journal of a file. With `renew`, one that is void or absent is started anew."""
        path = str(file.path)
        while True:
            folder = JournalFolder.latest(path)
            journal = Journal.read(folder)
            valid = journal is not None and journal._belongs_to(file, frame)
            if JournalFolder.latest(path).number != folder.number:
                continue  # the next journal's writers may have brought a witness back
            if valid:
                return journal
            if not renew:
                return None
            if not (file.is_at_path() and file.holds(*identity)):
                raise written_anew(file.name)
            start_journal(folder, file, frame)

    @staticmethod
    def read(folder: JournalFolder) -> Journal | None:
        data = folder.header(_MAX_LINE)
        if data is None:
            return None
        with located(place=folder.path):
            return Journal(folder, parse_header(data))

    def exists(self) -> bool:
        found = Journal.read(self.folder)
        return found is not None and found.header == self.header

    def has_successor(self) -> bool:
        found = Journal.read(JournalFolder.latest(self.folder.skeleton))
        return found is not None and found.header != self.header

    def fits(self, frame: Frame) -> bool:
        header = self.header
        gaining_crcs = self.sealing and not header.pickle_crc
        same_layout = (header.size, header.layout_crc) == (frame.size, frame.layout_crc)
        return same_layout and (header.pickle_crc == frame.pickle_crc or gaining_crcs)

    def is_anchored(self, file: SharedFile) -> bool:
        """A check that is cheap enough for every write: is one known witness still there?"""
        return self._anchor is None or file.holds(*self._anchor)

    def update(self, file: SharedFile) -> bool:
        """Read what is new in the logs, and tell whether the file still matches them.

        A journal that claims nothing can do a reader no harm, so only a writer minds whether
        some other program has written to the file.
        """
        modified = file.modified()  # first, since a writer says that it is busy before it writes
        self.read_logs()
        witnessed = self._find_anchor(file)
        if witnessed is False:  # the witnesses may have been overwritten a moment ago
            file.revalidate()
            self.read_logs()
            witnessed = self._find_anchor(file)
        if witnessed is not None:
            return witnessed
        explained = modified <= self._modified or bool(self._busy) or self.sealing
        harmless = not file.writable and not self.clock
        return file.inode in self._inodes and (explained or harmless)

    def coverage(self, file: SharedFile, record: int) -> Coverage:
        history = self.histories[record]
        known = history.settled()
        if known is not None:
            return known
        holds = _witness_test(file)
        doubted = set(history.doubted)
        history.coverage(holds)
        # Another writer may just have overwritten a witness. It logs that first, so a doubt counts
        # only if it outlasts a later reading of the logs.
        while not doubted.issuperset(history.doubted):
            doubted.update(history.doubted)
            file.revalidate()
            self.read_logs()
            history.replay(holds)
        return history.coverage(holds)

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def note_witness(self, record: int, witness: Witness) -> None:
        self._witnessed.add(record)
        self._anchor = self._anchor or witness

    def append(self, entries: Sequence[Change | State], *, sync: bool) -> None:
        """Write to this process's own log."""
        data, name = format_log(entries), self._log
        try:
            self.folder.write_log(name, self._progress.get(name, 0), data, sync=sync)
        except BaseException:
            self._log = f"{random_name()}.log"  # nothing may follow a torn line
            self._own_logs.add(self._log)
            self._busy.add(name)
            raise
        self._progress[name] = self._progress.get(name, 0) + len(data)
        for entry in entries:
            if isinstance(entry, State):
                self._take_state(name, entry)

    def read_logs(self) -> None:
        sizes, self.sealing = self.folder.survey()
        for name, size in sizes.items():
            start = self._progress.get(name, 0)
            while start < size and name not in self._own_logs:
                data = self.folder.read(name, start, PIECE) or b""
                whole = data.rfind(b"\n") + 1
                if not whole:  # a line still being written, a torn one, or no log at all
                    break
                self._take(name, parse_log(data, self.header.size))
                start = self._progress[name] = start + whole

    def _take(self, log: str, entries: list[Change | State]) -> None:
        for entry in entries:
            if isinstance(entry, State):
                self._take_state(log, entry)
            else:
                self.histories[entry.record].changes.append(entry)
                self.clock = max(self.clock, entry.clock)
                if entry.witness is not None:
                    self._witnessed.add(entry.record)

    def _take_state(self, log: str, state: State) -> None:
        if state.busy:
            self._busy.add(log)
            self._inodes.add(state.value)
        else:
            self._busy.discard(log)
            self._modified = max(self._modified, state.value)

    def _belongs_to(self, file: SharedFile, frame: Frame) -> bool:
        return self.header.size == file.size and self.update(file) and self.fits(frame)

    def _find_anchor(self, file: SharedFile) -> bool | None:
        """Whether the file holds any witness, or None if there are none."""
        if self._anchor is not None and file.holds(*self._anchor):
            return True
        self._anchor = None
        verdict = None
        for record in self._witnessed:
            for _, witness in self.histories[record].witnessed():
                if file.holds(*witness):
                    self._anchor = witness
                    return True
                verdict = False
        return verdict


def start_journal(previous: JournalFolder, file: SharedFile, frame: Frame) -> None:
    header = Header(random_name(), *frame, file.inode, file.modified())
    previous.supersede(format_header(header))


def _witness_test(file: SharedFile) -> WitnessTest:
    return lambda witness: file.holds(*witness)
