"""Decompressing in bounded steps.

Each function here turns compressed chunks into pieces of about `PIECE` bytes at most, and raises
`CorruptError` unless the compressed stream comes to its proper end.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from .._errors import FETCH_AGAIN, CorruptError, UnsupportedError
from .._limits import KiB, MiB
from .crc import fastest_zlib
from .source import Source
from .threads import PIECE, ranges

Chunks = Iterator[bytes]

_CHUNK = 128 * KiB  # zlib copies what it has not used yet at every step
_FIRST_PIECE = 128  # enough for a .npy header, so that damage further on does not fail its read
_XZ_MEMORY = 256 * MiB  # `xz -9` needs 65 MiB; the header can ask for 4 GiB
_GZIP_WINDOW_BITS = 31  # the largest window, plus 16 to ask for a gzip header
_LZMA_PREFACE = 9  # in a zip: a version, a length, and five bytes of settings


def chunks_of(source: Source) -> Chunks:
    for start, stop in ranges(0, source.size, source.piece):
        fetched = memoryview(bytearray(stop - start))
        source.read_into(start, fetched)
        yield from (bytes(fetched[low:high]) for low, high in ranges(0, len(fetched), _CHUNK))


def deflate(chunks: Chunks, size: int) -> Chunks:
    return _one_stream(_Zlib(-15), chunks)


def bzip2(chunks: Chunks, size: int) -> Chunks:
    return _one_stream(_module("bz2").BZ2Decompressor(), chunks)


def lzma(chunks: Chunks, size: int) -> Chunks:
    """A zip's LZMA need not mark its end. Under a .lzma file's header, the size stands for it."""
    module, first = _module("lzma"), next(chunks, b"")
    if len(first) < _LZMA_PREFACE or first[2:4] != b"\x05\x00":
        raise damaged("it has no LZMA header")
    rest, context_bits = divmod(first[4], 9)
    position_bits, literal_bits = divmod(rest, 5)
    if position_bits > 4:
        raise damaged("its LZMA settings are out of range")
    if context_bits + literal_bits > 4:
        raise UnsupportedError(
            "Python's lzma cannot read a record that has lc + lp above 4",
            advice="unzip the file with 7-Zip and open the folder",
        )
    window = min(int.from_bytes(first[5:9], "little"), size)
    header = first[4:5] + window.to_bytes(4, "little") + size.to_bytes(8, "little")
    decoder = module.LZMADecompressor(module.FORMAT_ALONE)
    return _pieces(decoder, chain([header + first[_LZMA_PREFACE:]], chunks), module.LZMAError)


def whole_file(kind: str, chunks: Chunks) -> Chunks:
    """A "gzip", "bzip2" or "xz" file, which is any number of streams and may end in zeros."""
    make: Callable[[], Any]
    failure: type[Exception] = OSError
    if kind == "xz":
        module = _module("lzma")
        make = partial(module.LZMADecompressor, memlimit=_XZ_MEMORY)
        failure = module.LZMAError
    elif kind == "bzip2":
        make = _module("bz2").BZ2Decompressor
    else:
        make = partial(_Zlib, _GZIP_WINDOW_BITS)
    left: bytes | None = b""
    while left is not None:
        left = left.lstrip(b"\0")
        if left:
            decoder = make()
            yield from _one_stream(decoder, chain([left], chunks), failure)
            left = decoder.unused_data
        else:
            left = next(chunks, None)


def _one_stream(decoder: Any, chunks: Chunks, failure: type[Exception] = OSError) -> Chunks:
    yield from _pieces(decoder, chunks, failure)
    if not decoder.eof:
        raise cut_short()


def _pieces(decoder: Any, chunks: Chunks, failure: type[Exception]) -> Chunks:
    max_length = _FIRST_PIECE
    while not decoder.eof:
        chunk = next(chunks, None) if decoder.needs_input else b""
        if chunk is None:
            return
        try:
            piece = decoder.decompress(chunk, max_length)
        except failure as error:
            raise damaged(str(error)) from None
        yield piece
        if piece:
            max_length = PIECE


class _Zlib:
    """zlib with the interface that bz2 and lzma share."""

    needs_input = True
    eof = False
    unused_data = b""

    def __init__(self, window_bits: int) -> None:
        zlib = fastest_zlib()
        self._decoder, self._failure = zlib.decompressobj(window_bits), zlib.error

    def decompress(self, chunk: bytes, max_length: int) -> bytes:
        decoder = self._decoder
        try:
            piece: bytes = decoder.decompress(chunk or decoder.unconsumed_tail, max_length)
        except self._failure as error:
            raise damaged(str(error)) from None
        self.needs_input = len(piece) < max_length and not decoder.unconsumed_tail
        self.eof, self.unused_data = decoder.eof, decoder.unused_data
        return piece


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f"this Python was built without the {name} module; decompress the file first"
        ) from None


def damaged(detail: str) -> CorruptError:
    return CorruptError(f"the compressed data is damaged: {detail}", advice=FETCH_AGAIN)


def cut_short() -> CorruptError:
    return CorruptError("the compressed data is cut short", advice=FETCH_AGAIN)
