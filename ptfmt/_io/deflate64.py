"""Deflate64, which Windows Explorer uses for large files, through either of two packages.

zlib must never stand in: it takes some Deflate64 streams, and gives wrong bytes.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable
from typing import Any

from .._errors import UnsupportedError
from .compression import Chunks, cut_short, damaged
from .forks import lock_between_forks
from .threads import ranges

_SLICE = 1024  # neither package can limit its output, and this much gives 30 MB at most
_buffers_lock = lock_between_forks()


def deflate64(chunks: Chunks, size: int) -> Chunks:
    decoder, feed = _decoder()
    for chunk in chunks:
        for low, high in ranges(0, len(chunk), _SLICE):
            try:
                piece = feed(chunk[low:high])
            except ValueError as error:
                raise damaged(str(error)) from None
            yield piece
            if decoder.eof:
                return
    raise cut_short()


def _decoder() -> tuple[Any, Callable[[bytes], bytes]]:
    extension = _extension()
    if extension is not None:
        decoder = extension.Deflate64()
        return decoder, decoder.decompress
    try:
        from inflate64 import Inflater
    except ImportError:
        raise UnsupportedError(
            "it is compressed with Deflate64, as Windows Explorer does",
            advice="pip install 'ptfmt[deflate64]' (or inflate64, which needs no compiler), or "
            "unzip the file first",
        ) from None
    inflater = Inflater()

    def feed(data: bytes) -> bytes:
        with _buffers_lock:
            buffer = _buffer(len(data))
            buffer[:] = data
            piece: bytes = inflater.inflate(buffer)
        return piece

    return inflater, feed


@functools.cache
def _buffer(size: int) -> bytearray:
    """inflate64 leaks a reference to every input, so one buffer of each size is reused."""
    return bytearray(size)


@functools.cache
def _extension() -> Any:
    """zipfile-deflate64's C module alone: importing its package would patch `zipfile`."""
    package = importlib.util.find_spec("zipfile_deflate64")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("deflate64", folders) if folders else None
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
