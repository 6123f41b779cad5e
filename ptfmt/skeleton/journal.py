"""A skeleton's journal: what all the logs say, and whether they still speak of this file.

The skeleton's bytes are torch's, so nothing in it points to its journal, and a program that
knows nothing of journals may write the same skeleton again, even into the same inode. So each
fill names a witness. While the file holds one of them, the journal is its own, even after the
two were copied; when it holds none, the journal is void. A journal with no witness yet goes by
the file's inode and modification time.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence

from ..errors import Error
from ..files.in_place import SharedFile, written_anew
from ..files.journal_folder import JournalFolder, random_name
from ..files.transfer import PIECE
from .coverage import Coverage
from .entries import (
    LONGEST_LINE,
    Change,
    Header,
    State,
    Witness,
    format_header,
    format_log,
    parse_header,
    parse_log,
)
from .frame import Frame
from .history import Check, History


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
            if valid or not renew:
                return journal if valid else None
            if not (file.is_at_path() and file.holds(*identity)):
                raise written_anew(file.name)
            start_journal(folder, file, frame)

    @staticmethod
    def read(folder: JournalFolder) -> Journal | None:
        data = folder.header(LONGEST_LINE)
        try:
            return None if data is None else Journal(folder, parse_header(data))
        except Error as error:
            raise error.at(place=folder.path) from None

    def exists(self) -> bool:
        found = Journal.read(self.folder)
        return found is not None and found.header == self.header

    def fits(self, frame: Frame) -> bool:
        header = self.header
        gaining_crcs = self.sealing and not header.pickle_crc
        same_layout = (header.size, header.layout_crc) == (frame.size, frame.layout_crc)
        return same_layout and (header.pickle_crc == frame.pickle_crc or gaining_crcs)

    def is_anchored(self, file: SharedFile) -> bool:
        """A check that is cheap enough for every write: is one known witness still there?"""
        return self._anchor is None or file.holds(*self._anchor)

    def update(self, file: SharedFile) -> bool:
        """Read what is new in the logs, and tell whether the file still bears them out.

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
        return file.inode in self._inodes and (explained or not (file.writable or self.clock))

    def coverage(self, file: SharedFile, record: int) -> Coverage:
        history = self.histories[record]
        if (known := history.settled()) is not None:
            return known
        holds, doubted = _check(file), len(history.doubted)
        history.coverage(holds)
        if len(history.doubted) > doubted:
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
        self._anchor = verdict = None
        for record in self._witnessed:
            for _, witness in self.histories[record].witnessed():
                if file.holds(*witness):
                    self._anchor = witness
                    return True
                verdict = False
        return verdict


def start_journal(previous: JournalFolder, file: SharedFile, frame: Frame) -> None:
    previous.supersede(format_header(Header(random_name(), *frame, file.inode, file.modified())))


def _check(file: SharedFile) -> Check:
    return lambda witness: file.holds(*witness)
