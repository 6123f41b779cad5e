"""Sources for bytes that come only in order."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._errors import UnsupportedError
from .._limits import KiB
from .forks import call_after_fork
from .sink import write_fully
from .source import BytesSource, FileSource, Source, Window
from .threads import PIECE

Pieces = Iterator[bytes | memoryview]

_IN_MEMORY = 32 * KiB  # a bundle may have more small members than a process has descriptors


def spool(pieces: Iterable[bytes | memoryview], name: str, *, placed: bool = True) -> Source:
    """Copy bytes into a nameless temporary file, or into memory if they are few.

    `placed` is false for decompressed bytes.
    """
    import tempfile

    source: Source
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as copy:
        for piece in pieces:
            copy.write(piece)
        if copy.tell() <= _IN_MEMORY:
            copy.seek(0)
            source = BytesSource(copy.read(), name)
        else:
            copy.flush()
            source = FileSource(os.dup(copy.fileno()), name)
    source.placed = placed
    return source


def pieces_of(stream: Any, name: str) -> Pieces:
    """What is left in a binary stream."""
    while (piece := stream.read(PIECE)) != b"":
        if piece is None:
            raise BlockingIOError(errno.EAGAIN, "the stream must be a blocking one", name)
        if isinstance(piece, str):
            raise UnsupportedError("the stream gives text, not bytes", file=name)
        yield piece


class Replayed(Source):
    """Bytes that `start` gives from the beginning each time that it is called.

    Reading forward goes on from the last read. Reading backward starts again, until that has cost
    as much as one whole pass; then the bytes are spooled. So any order takes linear time.
    With `at_once` they are spooled at the first read, so that all are checked before any is used.
    """

    placed = False

    def __init__(
        self, start: Callable[[], Pieces], size: int, name: str, *, at_once: bool = False
    ) -> None:
        self.name = name
        self.size = size
        self._start = start
        self._lock = threading.Lock()
        self._pieces: Pieces | None = None
        self._piece = memoryview(b"")
        self._offset = 0  # of `_piece`
        self._spare = -1 if at_once else size  # bytes that may yet be made a second time
        self._copy: Source | None = None
        call_after_fork(self)

    def after_fork(self) -> None:
        if self._lock.locked():  # Its thread left the generator in the middle of a step.
            self._lock = threading.Lock()
            self._rewind()

    def _fill(self, offset: int, out: memoryview) -> int:
        with self._lock:
            if self._copy is None and offset < self._offset:
                self._spare -= self._offset
                self._rewind()
            if self._copy is None and self._spare < 0:
                self._copy = spool(self._start(), self.name)
            if self._copy is None:
                return self._take(offset, out)
        return self._copy._fill(offset, out)

    def _take(self, offset: int, out: memoryview) -> int:
        self._pieces = self._pieces or self._start()
        try:
            while offset >= self._offset + len(self._piece):
                self._offset += len(self._piece)
                self._piece = memoryview(next(self._pieces))
        except BaseException:
            self._rewind()  # a generator that has raised is spent
            raise
        part = self._piece[offset - self._offset :][: len(out)]
        out[: len(part)] = part
        return len(part)

    def _rewind(self) -> None:
        self._pieces, self._piece, self._offset = None, memoryview(b""), 0


class Scratch:
    """One nameless temporary file that holds any number of sources. Callers take turns to add."""

    def __init__(self) -> None:
        self._files: dict[int, FileSource] = {}  # A forked process must not add to its parent's.

    def append(self, pieces: Iterable[bytes | memoryview]) -> Source:
        import tempfile

        if os.getpid() not in self._files:
            with tempfile.TemporaryFile() as new:
                self._files[os.getpid()] = FileSource(os.dup(new.fileno()), "a temporary file")
        file = self._files[os.getpid()]
        start = file.size
        for piece in pieces:
            write_fully(file.fileno(), file.size, piece, file._lock)
            file.size += len(piece)
        return Window(file, start, file.size - start)
