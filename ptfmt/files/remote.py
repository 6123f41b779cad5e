"""A source whose every read is a request, and which believes no reply that it can check."""

from __future__ import annotations

import errno
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import CorruptError
from ..limits import KiB, MiB
from .range_requests import Ask, BrokenOff, Reply
from .source import Source
from .temporary import spool

if TYPE_CHECKING:
    from .urls import Address

_HEAD = 32 * KiB
_SLACK = 1 * KiB  # after a small read: a zip header is read in parts
_NEIGHBOURS = 16 * KiB  # after a prefetch: the small records that follow a pickle
_GROWTH, _MOST_AHEAD = 8, 4 * MiB  # for a pickle whose end is not known beforehand
_BLOCKS_KEPT = 16
_RETRIES = 2

_T = TypeVar("_T")


def open_remote(address: Address, version: Hashable = None) -> Source:
    """`version` is that of an earlier reply, which the file must still have."""
    return _with_retries(lambda: _open(address, version))


def replaced(name: str) -> CorruptError:
    cause = "the file was changed or replaced on the server after it was opened; open it again"
    return CorruptError(cause, file=name)


def _with_retries(attempt: Callable[[], _T]) -> _T:
    for _ in range(_RETRIES):
        with suppress(BrokenOff):
            return attempt()
    return attempt()


def _open(address: Address, version: Hashable) -> Source:
    """A server that will not serve ranges has its file copied, in the same request."""
    ask = address.asker()
    with ask(0, _HEAD) as reply:
        if version not in (None, reply.version):
            raise replaced(address.name)
        if reply.start == 0 and reply.length == reply.size:
            return spool(_all_of(reply, address.name), address.name)
        if reply.size is not None:
            source = RemoteSource(address, ask, reply)
            head = bytearray(min(_HEAD, reply.size))
            count = source._take(reply, 0, memoryview(head))
            source._blocks.append((0, bytes(head[:count])))
            return source
    with ask(0, None) as reply:  # it serves ranges, but keeps the size to itself
        if reply.start:
            raise _wrong_range(address.name)
        return spool(_all_of(reply, address.name), address.name)


class RemoteSource(Source):
    """`read` is for metadata, and keeps what it fetches; `read_into` is for bulk data."""

    remote = parallel = True
    piece = 32 * MiB
    gap = 256 * KiB

    def __init__(self, address: Address, ask: Ask, first: Reply) -> None:
        self.name, self.size, self.pinned = address.name, first.size or 0, first.pinned
        self._address = address
        self._version = first.version
        self._askers = {os.getpid(): ask}  # a connection does not survive a fork
        self._blocks: deque[tuple[int, bytes | bytearray]] = deque(maxlen=_BLOCKS_KEPT)

    def read(self, offset: int, size: int) -> bytes:
        self._check_range(offset, size)
        kept = self._kept(offset)
        if len(kept) < size:
            continued = self._kept(offset - 1) and size >= _HEAD // 2
            ahead = min(_GROWTH * max(size, offset), _MOST_AHEAD) if continued else _SLACK
            kept = self._fetch(offset, offset + size + ahead)
        return bytes(kept[:size])

    def prefetch(self, start: int, stop: int) -> None:
        start, stop = max(start, 0), min(stop, self.size)
        if len(self._kept(start)) < stop - start:
            self._fetch(start, stop + _NEIGHBOURS)

    def pin(self) -> Source:
        if self.pinned:
            return self
        with self._ask(0, None) as reply:
            if reply.start or reply.length not in (None, reply.size):
                raise _wrong_range(self.name)
            return spool(_all_of(reply, self.name), self.name)

    def close(self) -> None:
        super().close()
        self._blocks.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.check_open()
        return {**vars(self), "_askers": {}, "_blocks": deque(maxlen=_BLOCKS_KEPT)}

    def _ask(self, start: int, stop: int | None) -> AbstractContextManager[Reply]:
        if os.getpid() not in self._askers:
            self._askers[os.getpid()] = self._address.asker()
        return self._askers[os.getpid()](start, stop)

    def _kept(self, offset: int) -> memoryview:
        """The longest run from `offset` on that is at hand."""
        blocks = self._blocks.copy()
        runs = (memoryview(data)[offset - start :] for start, data in blocks if start <= offset)
        return max(runs, key=len, default=memoryview(b""))

    def _fetch(self, start: int, stop: int) -> memoryview:
        data = bytearray(min(stop, self.size) - start)
        self.read_into(start, memoryview(data))
        self._blocks.append((start, data))
        return memoryview(data)

    def _fill(self, offset: int, out: memoryview) -> int:
        kept = self._kept(offset)[: len(out)]
        if kept:
            out[: len(kept)] = kept
            return len(kept)

        def request() -> int:
            with self._ask(offset, offset + len(out)) as reply:
                return self._take(reply, offset, out)

        return _with_retries(request)

    def _take(self, reply: Reply, offset: int, out: memoryview) -> int:
        """Copy what a reply has of the bytes wanted. It may have more of them, or only some."""
        if reply.version != self._version or reply.size not in (None, self.size):
            raise replaced(self.name)
        end = self.size if reply.length is None else reply.start + reply.length
        if not reply.start <= offset < end <= self.size:
            raise _wrong_range(self.name)
        at, stop = reply.start, offset + len(out)
        try:
            for chunk in _all_of(reply._replace(length=end - reply.start), self.name):
                low, high = max(at, offset), min(at + len(chunk), stop)
                if low < high:
                    out[low - offset : high - offset] = memoryview(chunk)[low - at : high - at]
                at += len(chunk)
                if stop <= at < end and reply.length is not None:  # else only its end proves it
                    break
        except BrokenOff:  # the rest can be asked for anew
            if at <= offset:
                raise
        return min(at, stop) - offset


def _all_of(reply: Reply, name: str) -> Iterator[bytes]:
    count = 0
    for chunk in reply.chunks:
        count += len(chunk)
        if reply.length is not None and count > reply.length:
            raise OSError(errno.EPROTO, "the server sent more bytes than it said it would", name)
        yield chunk
    if reply.length not in (None, count):
        cause = f"the server sent {count:,} of the {reply.length:,} bytes that it should have"
        raise OSError(errno.EPROTO, cause, name)


def _wrong_range(name: str) -> OSError:
    cause = "the server sent other bytes than were asked for; download the file, and open the copy"
    return OSError(errno.EPROTO, cause, name)
