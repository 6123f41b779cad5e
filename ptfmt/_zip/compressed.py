"""The compression methods of zip records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._errors import CorruptError, UnsupportedError
from .._io import compression
from .._io.compression import Chunks
from .._io.deflate64 import deflate64
from .._io.source import Source
from .._storage.check import checked_pieces
from .records import STORED


class _Method(NamedTuple):
    decode: Callable[[Chunks, int], Chunks]
    best_ratio: int  # no stream of this method gives more bytes for each of its own


_METHODS = {
    STORED: _Method(lambda chunks, size: chunks, 1),
    8: _Method(compression.deflate, 1032),
    9: _Method(deflate64, 30_000),
    12: _Method(compression.bzip2, 5_000_000),
    14: _Method(compression.lzma, 8000),
}
_OTHERS = {93: " (Zstandard)", 95: " (XZ)", 98: " (PPMd)", 99: " (AES)"}


def check_method(method: int, packed_size: int, size: int) -> None:
    """Refuse a record that cannot be unpacked, before anything is allocated for it."""
    if method not in _METHODS:
        raise UnsupportedError(
            f"compression method {method}{_OTHERS.get(method, '')} is not supported",
            advice="unzip the file and open the folder",
        )
    if size > packed_size * _METHODS[method].best_ratio:
        raise CorruptError(f"its {packed_size:,} compressed bytes cannot hold the {size:,} claimed")


class Packed(NamedTuple):
    """A record's payload, with what it takes to read that from its start."""

    payload: Source
    method: int
    size: int
    crc: int | None

    def pieces(self) -> Iterator[bytes]:
        """Exactly `size` bytes, unchecked. The last piece comes only once the stream has ended."""
        done = 0
        held = b""
        pieces: Chunks = iter(())
        if self.payload.size:
            pieces = _METHODS[self.method].decode(compression.chunks_of(self.payload), self.size)
        for piece in pieces:
            done += len(piece)
            if done > self.size:
                raise compression.damaged(f"it holds more than the {self.size:,} bytes claimed")
            if done < self.size:
                yield piece
            else:
                held = held or piece
        if done < self.size:
            raise compression.damaged(f"it holds {done:,} bytes, not the {self.size:,} claimed")
        yield held

    def checked(self, verify: bool) -> Iterator[bytes]:
        """`pieces`, which are sound only if the iterator ends."""
        return checked_pieces(self.pieces(), self.crc if verify else None)
