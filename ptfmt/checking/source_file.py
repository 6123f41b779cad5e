"""A source as a file object, for the standard library's parsers."""

from __future__ import annotations

import io
from typing import Any

from ..files.source import Source


class _RawFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        if count:
            self._source.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        return count


class SourceFile(io.BufferedReader):
    """A length that the file declares allocates no more than the file holds."""

    def __init__(self, source: Source) -> None:
        super().__init__(_RawFile(source), 1 << 16)
        self._size = source.size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(-1 if size is None else min(size, self._size))
