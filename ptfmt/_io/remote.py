"""A source whose every read is a request. Each reply's range, size and version are checked."""

from __future__ import annotations

import errno
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from .._errors import CorruptError
from .._limits import KiB, MiB
from .range_requests import IncompleteTransfer, Reply, RequestRange
from .source import Source
from .temporary import spool

_HEAD = 32 * KiB
_SLACK = 1 * KiB  # after a small read: a zip header is read in parts
_NEIGHBOURS = 16 * KiB  # after a prefetch: the small records that follow a pickle
# Reading ahead grows with the offset, for a pickle whose end is not known beforehand.
_READ_AHEAD_FACTOR = 8
_MAX_READ_AHEAD = 4 * MiB
_MAX_CACHED_BLOCKS = 16
_RETRIES = 2

_T = TypeVar("_T")


class RemoteFile(Protocol):
    """Where a file is. It holds no connection, so it can be sent to another process."""

    @property
    def name(self) -> str: ...

    def requester(self) -> RequestRange: ...


def open_remote(address: RemoteFile, version: Hashable = None) -> Source:
    """`version` is that of an earlier reply, which the file must still have."""
    return _with_retries(lambda: _open(address, version))


def replaced(name: str) -> CorruptError:
    cause = "the file was changed or replaced on the server after it was opened; open it again"
    return CorruptError(cause, file=name)


def _with_retries(attempt: Callable[[], _T]) -> _T:
    for _ in range(_RETRIES):
        try:
            return attempt()
        except IncompleteTransfer as error:
            if isinstance(error, TimeoutError):  # the caller has waited long enough
                raise
    return attempt()


def _open(address: RemoteFile, version: Hashable) -> Source:
    """A server that will not serve ranges has its file copied, in the same request."""
    request = address.requester()
    with request(0, _HEAD) as reply:
        if version not in (None, reply.version):
            raise replaced(address.name)
        if reply.start == 0 and reply.length == reply.size:
            return spool(_checked_chunks(reply, address.name), address.name)
        if reply.size is not None:
            source = RemoteSource(address, request, reply)
            head = bytearray(min(_HEAD, reply.size))
            count = source._copy_reply(reply, 0, memoryview(head))
            source._blocks.append((0, bytes(head[:count])))
            return source
    with request(0, None) as reply:  # the server gives ranges, but not the file's size
        if reply.start:
            raise _wrong_range(address.name)
        return spool(_checked_chunks(reply, address.name), address.name)


class RemoteSource(Source):
    """`read` is for metadata, and keeps what it fetches; `read_into` is for bulk data."""

    remote = True
    piece = 32 * MiB
    gap = 256 * KiB

    def __init__(self, address: RemoteFile, request: RequestRange, first: Reply) -> None:
        self.name, self.size, self.pinned = address.name, first.size or 0, first.pinned
        self.parallel = first.parallel
        self._address = address
        self._version = first.version
        self._requesters = {os.getpid(): request}  # a connection does not survive a fork
        self._blocks: deque[tuple[int, bytes | bytearray]] = deque(maxlen=_MAX_CACHED_BLOCKS)

    def read(self, offset: int, size: int) -> bytes:
        self.check_range(offset, size)
        cached = self._cached(offset)
        if len(cached) < size:
            continued = self._cached(offset - 1) and size >= _HEAD // 2
            ahead = _SLACK
            if continued:
                ahead = min(_READ_AHEAD_FACTOR * max(size, offset), _MAX_READ_AHEAD)
            cached = self._fetch(offset, offset + size + ahead)
        return bytes(cached[:size])

    def prefetch(self, start: int, stop: int) -> None:
        start, stop = max(start, 0), min(stop, self.size)
        if len(self._cached(start)) < stop - start:
            self._fetch(start, stop + _NEIGHBOURS)

    def pin(self) -> Source:
        return self if self.pinned else _with_retries(self._download)

    def _download(self) -> Source:
        with self._request(0, None) as reply:
            if reply.start or reply.length not in (None, reply.size):
                raise _wrong_range(self.name)
            return spool(_checked_chunks(reply, self.name), self.name)

    def close(self) -> None:
        super().close()
        self._blocks.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.check_open()
        return {**vars(self), "_requesters": {}, "_blocks": deque(maxlen=_MAX_CACHED_BLOCKS)}

    def _request(self, start: int, stop: int | None) -> AbstractContextManager[Reply]:
        if os.getpid() not in self._requesters:
            self._requesters[os.getpid()] = self._address.requester()
        return self._requesters[os.getpid()](start, stop)

    def _cached(self, offset: int) -> memoryview:
        """The longest cached run of bytes that starts at `offset`."""
        blocks = self._blocks.copy()
        runs = (memoryview(data)[offset - start :] for start, data in blocks if start <= offset)
        return max(runs, key=len, default=memoryview(b""))

    def _fetch(self, start: int, stop: int) -> memoryview:
        data = bytearray(min(stop, self.size) - start)
        self.read_into(start, memoryview(data))
        self._blocks.append((start, data))
        return memoryview(data)

    def _fill(self, offset: int, out: memoryview) -> int:
        cached = self._cached(offset)[: len(out)]
        if cached:
            out[: len(cached)] = cached
            return len(cached)

        def attempt() -> int:
            with self._request(offset, offset + len(out)) as reply:
                return self._copy_reply(reply, offset, out)

        return _with_retries(attempt)

    def _copy_reply(self, reply: Reply, offset: int, out: memoryview) -> int:
        """Copy what a reply has of the bytes wanted. It may have more of them, or only some."""
        if reply.version != self._version or reply.size not in (None, self.size):
            raise replaced(self.name)
        end = self.size if reply.length is None else reply.start + reply.length
        if not reply.start <= offset < end <= self.size:
            raise _wrong_range(self.name)
        at, stop = reply.start, offset + len(out)
        try:
            for chunk in _checked_chunks(reply._replace(length=end - reply.start), self.name):
                low, high = max(at, offset), min(at + len(chunk), stop)
                if low < high:
                    out[low - offset : high - offset] = memoryview(chunk)[low - at : high - at]
                at += len(chunk)
                # A reply that states no length can be checked only by reading it to its end.
                if stop <= at < end and reply.length is not None:
                    break
        except IncompleteTransfer:  # the rest can be asked for anew
            if at <= offset:
                raise
        return min(at, stop) - offset


def _checked_chunks(reply: Reply, name: str) -> Iterator[bytes]:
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
