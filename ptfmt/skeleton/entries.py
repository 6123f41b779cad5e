"""The bytes of a journal: its header and the lines of its logs. docs/skeletons.md gives both."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import (
    ASSUME_FILLED,
    Advice,
    CorruptError,
    UnsupportedError,
)
from ..files.crc import crc32
from ..text import quote
from .regions import Region, make_region

VERSION = 1
LONGEST_LINE = 4096  # a region with 64 axes fits
_FORMAT = "ptfmt-journal"

_NUMBER = rb"\d{1,19}"
_CHANGE = re.compile(
    rb"(fill|void) (N) (N) (N) (N)((?: NxN){0,64})(?: (N)=((?:[0-9a-f]{2}){1,16}))?".replace(
        b"N", _NUMBER
    )
)
_STATE = re.compile(rb"(busy|idle) (\d{1,39})")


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
        fields = json.loads(data[:LONGEST_LINE].decode())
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
    if match := _STATE.fullmatch(text):
        return State(match[1] == b"busy", int(match[2]))
    if not (match := _CHANGE.fullmatch(text)):
        return None
    clock, record, offset, run = map(int, match.group(2, 3, 4, 5))
    numbers = [int(number) for number in match[6].replace(b"x", b" ").split()]
    region = make_region(offset, run, zip(numbers[::2], numbers[1::2], strict=True))
    if region is None or not run or 0 in numbers or region.end > file_size or clock >> 62:
        return None
    witness = Witness(int(match[7]), bytes.fromhex(match[8].decode())) if match[7] else None
    if witness and not offset <= witness.offset <= region.end - len(witness.data):
        return None
    return Change(match[1] == b"fill", clock, record, region, witness)
