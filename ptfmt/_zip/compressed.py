"""The compression methods of zip records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._errors import CorruptError, UnsupportedError
from .._io import compression
from .._io.compression import Chunks
from .._io.crc import crc_function
from .._io.deflate64 import deflate64
from .._io.source import Source
from .._storage.storage import crc_mismatch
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
    crc: int  # 0 if there is none to check

    def pieces(self) -> Iterator[bytes]:
        """Exactly `size` bytes. The last piece comes only once the record has proved sound."""
        crc32 = crc_function()
        crc = done = 0
        held = b""
        pieces: Chunks = iter(())
        if self.payload.size:
            pieces = _METHODS[self.method].decode(compression.chunks_of(self.payload), self.size)
        for piece in pieces:
            done += len(piece)
            if done > self.size:
                raise compression.damaged(f"it holds more than the {self.size:,} bytes claimed")
            crc = crc32(piece, crc) if self.crc else 0
            if done < self.size:
                yield piece
            else:
                held = held or piece
        if done < self.size:
            raise compression.damaged(f"it holds {done:,} bytes, not the {self.size:,} claimed")
        if crc != self.crc:
            raise crc_mismatch(crc, self.crc)
        yield held
