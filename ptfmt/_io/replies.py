"""What a server says that it sent, when it was asked for a range of bytes."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from email.utils import parsedate_to_datetime
from typing import NamedTuple

ReadInto = Callable[[memoryview], int]
"""Puts a body's next bytes into a buffer, and gives their count, which is 0 at its end."""


class IncompleteTransfer(ConnectionError):
    """A transfer that stopped early. The bytes that did arrive are good."""


class Reply(NamedTuple):
    start: int  # where its bytes begin in the file
    length: int | None  # how many there should be
    size: int | None  # of the whole file
    version: Hashable  # differs once the file has changed, if `pinned`
    pinned: bool
    read_into: ReadInto  # may raise `IncompleteTransfer`
    parallel: bool = True  # whether other threads can make requests meanwhile


RequestRange = Callable[[int, int | None], AbstractContextManager[Reply]]
"""Asks for the bytes from a start to a stop, or to the end."""

# For a range past the end: the file is empty, or else it is no longer the one that was opened.
EMPTY = Reply(0, 0, 0, None, True, lambda out: 0)


def reader_of(chunks: Iterator[bytes]) -> ReadInto:
    rest = memoryview(b"")

    def read_into(out: memoryview) -> int:
        nonlocal rest
        rest = rest or memoryview(next(chunks, b""))
        count = min(len(rest), len(out))
        out[:count], rest = rest[:count], rest[count:]
        return count

    return read_into


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def reply_from(headers: Mapping[str, str], read_into: ReadInto, name: str) -> Reply:
    declared, extent = headers.get("content-length", ""), headers.get("content-range")
    length = int(declared) if re.fullmatch("[0-9]{1,19}", declared) else None
    tag = headers.get("etag")
    validator = tag if is_strong(tag) else (tag, headers.get("last-modified"))
    version = (validator, headers.get("content-encoding"))
    pinned = is_strong(tag) or _has_settled(headers)
    if extent is None:
        return Reply(0, length, length, version, pinned, read_into)
    found = re.fullmatch(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", extent.strip(), re.ASCII)
    if found:
        start = int(found[1])
        range_length = int(found[2]) + 1 - start
        size = None if found[3] == "*" else int(found[3])
        if length in (None, range_length):
            return Reply(start, range_length, size, version, pinned, read_into)
    raise OSError(errno.EPROTO, "the server's reply contradicts its own Content-Range", name)


def is_strong(tag: object) -> bool:
    """A weak ETag promises the same meaning, not the same bytes (RFC 9110, 8.8.1)."""
    return bool(tag) and not str(tag).startswith(("W/", "w/"))


def _has_settled(headers: Mapping[str, str]) -> bool:
    """A time counts whole seconds, so it tells versions apart only once its second is over."""
    try:
        changed, now = (parsedate_to_datetime(headers[key]) for key in ("last-modified", "date"))
        return changed < now
    except (KeyError, TypeError, ValueError, OverflowError):
        return False
