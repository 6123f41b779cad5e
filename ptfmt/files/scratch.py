"""A nameless temporary file for bytes that must be read again, out of order."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

from .sink import write_fully
from .source import FileSource


class Scratch(FileSource):
    """A source that grows, for one thread. It is gone once it is closed or collected."""

    def __init__(self) -> None:
        import tempfile

        with tempfile.TemporaryFile() as file:
            super().__init__(os.dup(file.fileno()), "a temporary file")

    def append(self, pieces: Iterable[memoryview]) -> int:
        """Add bytes at the end, and give the offset of the first."""
        start = self.size
        for piece in pieces:
            write_fully(self.fileno(), self.size, piece, threading.Lock())
            self.size += len(piece)
        return start
