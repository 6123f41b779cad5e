"""What the writers of the flat formats share. Those hold only names and dense tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple, Protocol

from ..dtypes import DType
from ..files.sink import Sink
from ..files.transfer import PIECE
from ..storage.view import Shape

Pieces = Callable[[str], Iterable[memoryview]]
"""Gives the bytes of the tensor of a name, little-endian and in C order."""


class Entry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FlatWriter(Protocol):
    """Writes one file. The table of formats names such a class for each flat format."""

    def __init__(self, entries: list[Entry], metadata: dict[str, str]) -> None:
        """Plan the file, and raise now if it cannot be written."""

    @staticmethod
    def objection(entry: Entry, names: Container[str]) -> str | None:
        """What the format cannot hold, if anything: the dtype's name, or "such names"."""

    def write(self, sink: Sink, pieces: Pieces) -> None: ...


def is_unicode(name: str) -> bool:
    """Whether UTF-8 can spell a name. A pickle's strings may hold lone surrogates."""
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)


class Appender:
    """A sink as a file that is written from start to end. Small writes are joined."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held = bytearray()
        self._written = 0

    def write(self, data: bytes | memoryview) -> int:
        if len(self._held) + len(data) > PIECE // 4:
            self.flush()
            self._sink.write_at(self._written, data)
            self._written += len(data)
        else:
            self._held += data
        return len(data)

    def flush(self) -> None:
        held, self._held = bytes(self._held), bytearray()
        self._sink.write_at(self._written, held)
        self._written += len(held)
