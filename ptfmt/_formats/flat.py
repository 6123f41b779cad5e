"""What the writers of the flat formats share. Those hold only names and dense tensors."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from typing import NamedTuple, Protocol

from .._dtypes import DType
from .._io.sink import Sink
from .._io.threads import PIECE
from .._storage.view import Shape


class FlatEntry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Values(Protocol):
    """The bytes of tensors, by name: little-endian and in C order."""

    def pieces(self, name: str) -> Iterable[memoryview]: ...

    def write_in_a_row(self, sink: Sink, offset: int, names: Iterable[str]) -> None:
        """Write these tensors end to end, which is quicker than taking each one's pieces."""


class FlatWriter(Protocol):
    """Writes one file. The table of formats names such a class for each flat format."""

    def __init__(self, entries: list[FlatEntry], metadata: dict[str, str]) -> None:
        """Plan the file, and raise now if it cannot be written."""

    @staticmethod
    def objection(entry: FlatEntry, names: Container[str]) -> str | None:
        """What the format cannot hold, if anything: the dtype's name, or "such names"."""

    def write(self, sink: Sink, values: Values) -> None: ...


def is_unicode(name: str) -> bool:
    """Whether UTF-8 can spell a name. A pickle's strings may hold lone surrogates."""
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)


class Appender:
    """A sink as a file that is written from start to end. Small writes are joined."""

    def __init__(self, sink: Sink, offset: int = 0) -> None:
        self._sink = sink
        self._held = bytearray()
        self._written = offset

    def write(self, data: bytes | memoryview) -> int:
        if len(self._held) + len(data) > PIECE // 4:
            self.flush()
            self._sink.write_at(self._written, data)
            self._written += len(data)
        else:
            self._held += data
        return len(data)

    def skip(self, size: int) -> None:
        """Leave room for bytes that are written to the sink in another way."""
        self.flush()
        self._written += size

    def flush(self) -> None:
        held, self._held = bytes(self._held), bytearray()
        if held:
            self._sink.write_at(self._written, held)
        self._written += len(held)
