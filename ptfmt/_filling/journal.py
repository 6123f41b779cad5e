"""A skeleton's journal: the text of its header and its logs, and one process's knowledge of them.

Each entry has a CRC of the bytes that it vouches for. So a journal that has outlived its file, or
that tells of a write which the disk lost, can claim too much but can never make it pass.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._errors import CorruptError, UnsupportedError
from .._io.crc import crc32
from .._io.forks import new_token
from .._io.journal_folder import JournalFolder, State
from .._limits import DEFAULT_LIMITS
from .._text import quote
from .ledger import Cut, Entry, Ledger
from .regions import Region, make_region

VERSION = 2
_FORMAT = "ptfmt-journal"
_MAX_CLOCK = 1 << 62
_MAX_PARKED = 4

Key = tuple[int, int]
"""A storage: the number of its file in the header, and its slot in that file."""

REGION = rb"\d{1,19} \d{1,19}(?: \d{1,19}x\d{1,19}){0,64}"
_KEY = re.compile(rb"(\d{1,9}) (\d{1,19}) ")
_ENTRY = re.compile(
    rb"\d+ \d+ (fill|void|lost) (\d{1,19}) (%b)"
    rb"(?: =([0-9a-f]{8})|((?: \d{1,19}@\d{1,19}=[0-9a-f]{8})*))" % REGION
)


class Member(NamedTuple):
    """One of a skeleton's files."""

    name: str  # of a shard; a skeleton that is one file may be renamed, and has ""
    size: int
    structure: int  # the CRC-32 of what says where its storages lie
    written: dict[
        int, int
    ]  # by slot, the CRC-32 of a pickle, or of what `create` put in safetensors


class Header(NamedTuple):
    token: str  # random, so that no two journals are alike
    files: list[Member]
    is_patch: bool = False  # whether it was a whole file, whose other storages are left unread

    def text(self) -> bytes:
        files = [member._asdict() for member in self.files]
        fields = {"token": self.token, "patch": self.is_patch, "files": files}
        return json.dumps({"format": _FORMAT, "version": VERSION, **fields}).encode() + b"\n"


def start_journal(
    previous: JournalFolder,
    files: list[Member],
    like: str,
    log: bytes = b"",
    *,
    is_patch: bool = False,
    state: State = State.OPEN,
) -> None:
    """Put a new journal in the place of `previous`, unless another process does so first."""
    header = Header(new_token(), files, is_patch)
    previous.supersede(header.text(), header.token, state, log, like)


def read_header(folder: JournalFolder) -> Header | dict[str, Any] | None:
    """The header, or the fields of one of version 1, or None if there is no journal."""
    data = folder.header(DEFAULT_LIMITS.index_bytes)
    if data is None:
        return None
    try:
        fields: dict[str, Any] = json.loads(data)
        version = fields["version"] if fields["format"] == _FORMAT else None
        if version == 1:
            return fields
        if version == VERSION and re.fullmatch("[0-9a-f]{16}", fields["token"]):
            return Header(fields["token"], list(map(_member, fields["files"])), fields["patch"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        version = None
    if version in (None, VERSION):
        raise damaged(folder, "header")
    raise UnsupportedError(
        f"the journal's version is {quote(version)}, but this ptfmt reads only up to {VERSION}",
        advice="upgrade ptfmt",
        place=folder.path,
    )


def _member(fields: dict[str, Any]) -> Member:
    member = Member(**fields)
    written = {int(slot): crc for slot, crc in member.written.items()}
    if type(member.name) is not str or any(type(crc) is not int for crc in written.values()):
        raise TypeError
    return member._replace(written=written)


def damaged(folder: JournalFolder, part: str) -> CorruptError:
    return CorruptError(
        f"the journal's {part} is damaged, so what is filled cannot be known",
        advice="make the skeleton again",
        place=folder.path,
    )


def text_of(key: Key, entry: Entry) -> bytes:
    offset, run, axes = entry.region
    kind = "lost" if entry.is_lost else "void" if entry.is_void else "fill"
    words = [f"{key[0]} {key[1]} {kind} {entry.clock} {offset} {run}"]
    words += [f"{count}x{stride}" for count, stride in axes]
    words += [f"{cut.clock}@{cut.offset}={cut.crc:08x}" for cut in entry.cuts]
    if not entry.is_void:
        words.append(f"={entry.crc:08x}")
    return " ".join(words).encode()


def format_log(entries: Iterable[tuple[Key, Entry]]) -> bytes:
    texts = (text_of(key, entry) for key, entry in entries)
    return b"".join(b"%08x %b\n" % (crc32(text), text) for text in texts)


def checked_text(line: bytes) -> bytes:
    """What a line of a log says. One that is torn or damaged says nothing."""
    text = line[9:-1]
    return text if line[:9] == b"%08x " % crc32(text) else b""


def parse_region(text: bytes) -> Region | None:
    offset, run, *numbers = map(int, text.replace(b"x", b" ").split())
    if not run or 0 in numbers:
        return None
    return make_region(offset, run, zip(numbers[::2], numbers[1::2], strict=True))


def _add_text(ledger: Ledger, text: bytes) -> None:
    match = _ENTRY.fullmatch(text)
    region = match and parse_region(match[3])
    if not (match and region) or region.end > ledger.size or int(match[2]) > _MAX_CLOCK:
        return
    cuts = (re.split(b"[@=]", word) for word in (match[5] or b"").split())
    taken = tuple(Cut(int(cut[0]), int(cut[1]), int(cut[2], 16)) for cut in cuts)
    kind, clock, crc = match[1], int(match[2]), int(match[4] or b"0", 16)
    ledger.add(Entry(clock, kind != b"fill", region, crc, taken, kind == b"lost"))


class Journal:
    """What one handle knows of a journal. It holds no descriptor, and callers take turns.

    The entries for a storage stay text until it is asked about.
    """

    has_crcs = True

    def __init__(self, folder: JournalFolder, header: Header) -> None:
        self.folder = folder
        self.header = header
        self.state = State.OPEN
        self._heard = 0  # how much of the bell
        self._known: dict[str, tuple[int, int]] = {}  # the length and CRC of each log so far
        self._texts: defaultdict[Key, bytearray] = defaultdict(bytearray)
        self._ledgers: dict[Key, Ledger] = {}
        self._own: set[bytes] = set()  # entries that were added here, and are in no log so far

    @staticmethod
    def open(folder: JournalFolder, header: Header) -> Journal:
        """It carries on from a handle that this process has closed, if the logs still agree."""
        journal = _parked.pop((folder.path, header.token), None)
        if journal is None or journal.header != header or not journal._is_start_of_logs():
            journal = Journal(folder, header)
        journal.look(everywhere=True)
        return journal

    def park(self) -> None:
        """Leave what is known for the next `open`, so that it parses only what is new."""
        if self._known and not self._own and self.state is State.OPEN:
            if len(_parked) >= _MAX_PARKED:
                _parked.clear()
            _parked[self.folder.path, self.header.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, (self.folder, self.header)

    def afresh(self) -> Journal:
        return Journal(self.folder, self.header)

    def look(self, *, everywhere: bool = False) -> bool:
        """Catch up with the logs, and say whether there was news. With none, it is one `stat`."""
        token = self.header.token
        rung = self.folder.bell_size(token)
        if rung == self._heard and not everywhere and self.state is State.OPEN:
            return False
        if everywhere or rung is None or not 0 < self._heard < rung:
            self.state, logs = self.folder.survey(token)
        else:
            self.state, logs = State.OPEN, self.folder.logs_in_bell(token, self._heard, rung)
        news = sum(map(self._read_log, logs))
        self._heard = rung or 0
        return news > 0

    def __contains__(self, key: Key) -> bool:
        return key in self._texts

    def is_empty(self) -> bool:
        return not self._texts

    def ledger(self, key: Key, size: int) -> Ledger:
        if key not in self._ledgers:
            ledger = Ledger(size)
            if key not in self._texts:
                return ledger
            for text in bytes(self._texts[key]).splitlines():
                _add_text(ledger, text)
            self._ledgers[key] = ledger
        return self._ledgers[key]

    def release(self, key: Key) -> None:
        """Free the memory of a storage's ledger."""
        self._ledgers.pop(key, None)

    def add(self, key: Key, entry: Entry) -> None:
        """Count an entry here. No one else knows of it until it is logged."""
        text = text_of(key, entry)
        self._own.add(text)
        self._texts[key] += text + b"\n"
        if key in self._ledgers:
            self._ledgers[key].add(entry)

    def log(self, entries: Iterable[tuple[Key, Entry]]) -> bool:
        """Make entries durable, and tell the other handles. False if it is no longer open."""
        return self.folder.ring(self.header.token, self.folder.append(format_log(entries)))

    def _read_log(self, name: str) -> int:
        start, crc = self._known.get(name, (0, 0))
        length = start
        for line in self.folder.lines(name, start):
            self._take(checked_text(line))
            length, crc = length + len(line), crc32(line, crc)
        self._known[name] = length, crc
        return length - start

    def _take(self, text: bytes) -> None:
        if text in self._own:
            self._own.remove(text)
        elif match := _KEY.match(text):
            key = int(match[1]), int(match[2])
            self._texts[key] += text + b"\n"
            if key in self._ledgers:
                _add_text(self._ledgers[key], text)

    def _is_start_of_logs(self) -> bool:
        known = self._known.items()
        return all(crc32(self.folder.read(name, size) or b"") == crc for name, (size, crc) in known)


class FixedJournal(Journal):
    """A journal of version 1, translated for a handle that may not write. It has no CRCs."""

    has_crcs = False

    def __init__(self, folder: JournalFolder, header: Header, log: bytes) -> None:
        super().__init__(folder, header)
        self._log = log
        for line in log.splitlines(keepends=True):
            self._take(checked_text(line))

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedJournal, (self.folder, self.header, self._log)

    def afresh(self) -> Journal:
        return FixedJournal(self.folder, self.header, self._log)

    def look(self, *, everywhere: bool = False) -> bool:
        self.state = State.GONE if self.folder.header(1) is None else State.OPEN
        return False


_parked: dict[tuple[str, str], Journal] = {}
