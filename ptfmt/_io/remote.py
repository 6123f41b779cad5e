"""A source whose every read is a request. Each reply's range, size and version are checked."""

from __future__ import annotations

import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Protocol, TypeVar

import numpy as np

from .._errors import CorruptError
from .._limits import KiB, MiB
from .read_ahead import Follower, Stretch, is_planned, planned_bytes
from .replies import IncompleteTransfer, Reply, RequestRange
from .source import Source
from .temporary import spool
from .threads import PIECE
from .width import GAP

_HEAD = 32 * KiB
_SLACK = 1 * KiB  # after a small read: a zip header is read in parts
_NEIGHBOURS = 16 * KiB  # after a prefetch: the small records that follow a pickle
# Reading ahead grows with the offset, for a pickle whose end is not known beforehand.
_READ_AHEAD_FACTOR = 8
_MAX_READ_AHEAD = 4 * MiB
_MAX_CACHED_BLOCKS = 16
_RETRIES = 2

_T = TypeVar("_T")
_connecting: dict[int, threading.RLock] = {}  # by process, whose threads then share one client


class Reachable(Protocol):
    """Where a file is. It holds no connection, so it can be sent to another process."""

    @property
    def name(self) -> str: ...

    @property
    def commits(self) -> dict[str, str]: ...

    def requester(self) -> RequestRange: ...


def open_remote(address: Reachable, version: Hashable = None) -> Source:
    """`version` is that of an earlier reply, which the file must still have."""
    return _with_retries(lambda: _open(address, version))


def replaced(name: str) -> CorruptError:
    cause = "the file was changed or replaced on the server after it was opened; open it again"
    return CorruptError(cause, file=name)


def _with_retries(attempt: Callable[[], _T]) -> _T:
    """A client retries a request only until the reply begins. This is for what breaks off later."""
    for _ in range(_RETRIES):
        with suppress(IncompleteTransfer):
            return attempt()
    return attempt()


def _open(address: Reachable, version: Hashable) -> Source:
    """A server that will not serve ranges has its file copied, in the same request."""
    request = address.requester()
    with request(0, _HEAD) as reply:
        if version not in (None, reply.version):
            raise replaced(address.name)
        if reply.start == 0 and reply.length == reply.size:
            return _spooled(reply, address)
        if reply.size is not None:
            file = _RemoteFile(address, request, reply)
            head = bytearray(min(_HEAD, reply.size))
            count = file.copy_reply(reply, 0, memoryview(head))
            return RemoteSource(file, bytes(head[:count]))
    with request(0, None) as reply:  # the server gives ranges, but not the file's size
        if reply.start:
            raise _wrong_range(address.name)
        return _spooled(reply, address)


def _spooled(reply: Reply, address: Reachable) -> Source:
    source = spool(_Body(reply, address.name).pieces(), address.name)
    source.commits = address.commits
    return source


class RemoteSource(Source):
    """`read` is for metadata, and keeps what it fetches; `read_into` is for bulk data."""

    remote = True
    reads_ahead = True
    piece = 32 * MiB
    gap = GAP

    def __init__(self, file: _RemoteFile, head: bytes = b"") -> None:
        self.name, self.size, self.commits = file.address.name, file.size, file.address.commits
        self.pinned, self.parallel = file.pinned, file.parallel
        self._file = file
        self._follower = Follower(file)
        self._blocks: deque[tuple[int, bytes | bytearray]] = deque([(0, head)], _MAX_CACHED_BLOCKS)

    def read(self, offset: int, size: int) -> bytes:
        self.check_range(offset, size)
        cached = self._cached(offset)
        if len(cached) >= size:
            return bytes(cached[:size])
        if is_planned(self._file, offset + len(cached)):
            return super().read(offset, size)
        ahead = _SLACK
        if self._cached(offset - 1) and size >= _HEAD // 2:
            ahead = min(_READ_AHEAD_FACTOR * max(size, offset), _MAX_READ_AHEAD)
        return bytes(self._keep(offset, offset + size + ahead)[:size])

    def prefetch(self, start: int, stop: int) -> None:
        start, stop = max(start, 0), min(stop, self.size)
        missing = start + len(self._cached(start))
        if missing < stop and not is_planned(self._file, missing):
            self._keep(start, stop + _NEIGHBOURS)

    def stretch(self, start: int, stop: int, step: int = 0) -> Stretch:
        while start < stop and (cached := self._cached(start)):
            start += len(cached)
        # What is kept from the end of a zip, with its directory, may reach back into the stretch.
        tails = (at for at, data in self._blocks.copy() if at < stop <= at + len(data))
        return Stretch(self._file, start, min([stop, self.size, *tails]), step)

    def expecting(self, start: int, stop: int, *, gap: int = 0) -> AbstractContextManager[None]:
        self.check_open()
        _, start, stop, _ = self.stretch(start, stop)
        if start >= stop or is_planned(self._file, start):
            return nullcontext()
        return self._follower.reading(start, stop, gap=gap)

    def pin(self) -> Source:
        return self if self.pinned else _with_retries(self._file.download)

    def close(self) -> None:
        super().close()
        self._follower.close()
        self._blocks.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        return RemoteSource, (self._file,), {"shared": self.shared}

    def _cached(self, offset: int) -> memoryview:
        """The longest cached run of bytes that starts at `offset`."""
        blocks = self._blocks.copy()
        runs = (memoryview(data)[offset - start :] for start, data in blocks if start <= offset)
        return max(runs, key=len, default=memoryview(b""))

    def _keep(self, start: int, stop: int) -> memoryview:
        data = bytearray(min(stop, self.size) - start)
        self.read_into(start, memoryview(data))
        self._blocks.append((start, data))
        return memoryview(data)

    def _fill(self, offset: int, out: memoryview) -> int:
        at_hand = self._cached(offset) or planned_bytes(self._file, offset)
        self.check_open()
        if not at_hand:
            self._file.fetch(offset, out)
            return len(out)
        count = min(len(at_hand), len(out))
        np.asarray(out)[:count] = at_hand[:count]  # numpy releases the GIL.
        return count


class _RemoteFile:
    """One version of a file, as its first reply described it."""

    def __init__(self, address: Reachable, request: RequestRange, first: Reply) -> None:
        self.address = address
        self.size, self.pinned, self.parallel = first.size or 0, first.pinned, first.parallel
        self._version = first.version
        self._requesters = {os.getpid(): request}  # a connection does not survive a fork

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_requesters": {}}

    def fetch(self, offset: int, out: memoryview) -> None:
        done = 0

        def attempt() -> int:
            with self._request(offset + done, offset + len(out)) as reply:
                return self.copy_reply(reply, offset + done, out[done:])

        while done < len(out):
            done += _with_retries(attempt)

    def download(self) -> Source:
        name = self.address.name
        with self._request(0, None) as reply:
            if reply.start or reply.length not in (None, reply.size):
                raise _wrong_range(name)
            return _spooled(reply, self.address)

    def _request(self, start: int, stop: int | None) -> AbstractContextManager[Reply]:
        process = os.getpid()
        if process not in self._requesters:
            with _connecting.setdefault(process, threading.RLock()):
                if process not in self._requesters:
                    self._requesters[process] = self.address.requester()
        return self._requesters[process](start, stop)

    def copy_reply(self, reply: Reply, offset: int, out: memoryview) -> int:
        """Copy what a reply has of the bytes wanted. It may have more of them, or only some."""
        name = self.address.name
        if reply.version != self._version or reply.size not in (None, self.size):
            raise replaced(name)
        end = self.size if reply.length is None else reply.start + reply.length
        if not reply.start <= offset < end <= self.size:
            raise _wrong_range(name)
        body, done = _Body(reply._replace(length=end - reply.start), name), 0
        out = out[: end - offset]
        try:
            body.skip(offset - reply.start)
            while done < len(out):
                done += body.read_into(out[done : done + PIECE])
            # A reply that states no length can be checked only by reading it to its end.
            if offset + done == end or reply.length is None:
                deque(body.pieces(), maxlen=0)
        except IncompleteTransfer:  # the rest can be asked for anew
            if not done:
                raise
        return done


class _Body:
    """The bytes of a reply, which must be as many as it said."""

    def __init__(self, reply: Reply, name: str) -> None:
        self._reply, self._name = reply, name
        self._count = 0

    def read_into(self, out: memoryview) -> int:
        count, length = self._reply.read_into(out), self._reply.length
        self._count += count
        if length is not None and self._count > length:
            cause = "the server sent more bytes than it said it would"
            raise OSError(errno.EPROTO, cause, self._name)
        if length is not None and self._count < length and not count:
            cause = f"the server sent {self._count:,} of the {length:,} bytes that it should have"
            raise OSError(errno.EPROTO, cause, self._name)
        return count

    def skip(self, count: int) -> None:
        buffer = memoryview(bytearray(min(count, PIECE)))
        while count:
            count -= self.read_into(buffer[:count])

    def pieces(self) -> Iterator[memoryview]:
        """The rest, in pieces that last until the next."""
        buffer = np.empty(PIECE if self._count != self._reply.length else 1, np.uint8).data
        while count := self.read_into(buffer):
            yield buffer[:count]


def _wrong_range(name: str) -> OSError:
    cause = "the server sent other bytes than were asked for; download the file, and open the copy"
    return OSError(errno.EPROTO, cause, name)
