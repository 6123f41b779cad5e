"""Sources for bytes that come only in order."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import UnsupportedError
from .._limits import KiB
from .sink import write_fully
from .source import BytesSource, FileSource, Source, Window
from .threads import PIECE

Pieces = Iterator[bytes | memoryview]

_IN_MEMORY = 32 * KiB  # a bundle may have more small members than a process has descriptors
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


def spool(pieces: Iterable[bytes | memoryview], name: str, *, placed: bool = True) -> Source:
    """Copy bytes into a nameless temporary file, or into memory if they are few.

    `placed` is false for decompressed bytes.
    """
    import tempfile

    source: Source
    with naming_the_folder(), tempfile.SpooledTemporaryFile(_IN_MEMORY) as copy:
        for piece in pieces:
            copy.write(piece)
        if copy.tell() <= _IN_MEMORY:
            copy.seek(0)
            source = BytesSource(copy.read(), name)
        else:
            copy.flush()
            source = FileSource(os.dup(copy.fileno()), name)
            source.shared = 1  # It has no path to give away.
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


class Cursor:
    """A place in bytes that come in order, which can only go forward."""

    def __init__(self, pieces: Pieces) -> None:
        self.position = 0
        self._pieces = pieces
        self._rest = memoryview(b"")  # of the last piece

    def read_into(self, out: memoryview) -> None:
        done = 0
        while done < len(out):
            self._rest = self._rest or memoryview(next(self._pieces))
            count = min(len(self._rest), len(out) - done)
            out[done : done + count] = self._rest[:count]
            self._rest = self._rest[count:]
            done += count
        self.position += done


class Scratch:
    """One nameless temporary file that holds any number of sources. Callers take turns to add."""

    def __init__(self) -> None:
        self._files: dict[int, FileSource] = {}  # A forked process must not add to its parent's.

    def append(self, pieces: Iterable[bytes | memoryview]) -> Source:
        import tempfile

        with naming_the_folder():
            if os.getpid() not in self._files:
                with tempfile.TemporaryFile() as new:
                    self._files[os.getpid()] = FileSource(os.dup(new.fileno()), "a temporary file")
            file = self._files[os.getpid()]
            start = file.size
            for piece in pieces:
                write_fully(file.fileno(), file.size, piece, file._lock)
                file.size += len(piece)
        return Window(file, start, file.size - start)


@contextmanager
def naming_the_folder() -> Iterator[None]:
    """A nameless file gives an error that names nothing, so the user would look at the target."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM or error.filename is not None:
            raise
        import tempfile

        cause = f"{error.strerror} in the temporary folder; free some, or set TMPDIR to another"
        raise OSError(error.errno, cause, tempfile.gettempdir()) from None
