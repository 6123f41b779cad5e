"""CRC-32, from zlib-ng where it is installed, and in parts so that threads can share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # polynomials are held with their bits reversed


@functools.cache
def fastest_zlib() -> Any:
    """It is looked for only once, since an import that fails searches the whole path each time."""
    try:
        from zlib_ng import zlib_ng as zlib
    except ImportError:
        import zlib
    return zlib


def crc_function() -> Callable[..., int]:
    """The fastest `crc32(data, value=0)` at hand. Loops fetch it once."""
    function: Callable[..., int] = fastest_zlib().crc32
    return function


def crc32(data: object, value: int = 0) -> int:
    crc: int = fastest_zlib().crc32(data, value)
    return crc


def join_crcs(parts: Iterable[tuple[int, int]]) -> int:
    """The CRC of consecutive runs of bytes, from the (CRC, length) of each."""
    whole = 0
    for crc, length in parts:
        if whole:
            whole = _multiply(whole, _shift(length))
        whole ^= crc
    return whole


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@functools.lru_cache(maxsize=1024)
def _shift(nbytes: int) -> int:
    """x^(8 * nbytes): what `nbytes` more bytes do to the CRC of those before them."""
    if nbytes <= 1:
        return _ONE >> (8 * nbytes)
    half = _shift(nbytes // 2)
    return _multiply(_multiply(half, half), _shift(nbytes % 2))
