"""The opcodes that protocol 2 needs, and the shortest spelling of simple things in them."""

from __future__ import annotations

import functools
import pickle
from struct import Struct

PROTO, STOP, MARK = b"\x80", b".", b"("
NONE, NEWTRUE, NEWFALSE, BINFLOAT = b"N", b"\x88", b"\x89", b"G"
BININT1, BININT2, BININT, LONG1, BINUNICODE = b"K", b"M", b"J", b"\x8a", b"X"
EMPTY_TUPLE, TUPLE, SHORT_TUPLES = b")", b"t", (b")", b"\x85", b"\x86", b"\x87")
EMPTY_LIST, APPEND, APPENDS = b"]", b"a", b"e"
EMPTY_DICT, SETITEM, SETITEMS = b"}", b"s", b"u"
GLOBAL, REDUCE, NEWOBJ, BUILD, BINPERSID = b"c", b"R", b"\x81", b"b", b"Q"
BINPUT, LONG_BINPUT, BINGET, LONG_BINGET = b"q", b"r", b"h", b"j"

HEADER = PROTO + b"\x02"

SHORT_MEMO = 256  # indices below this take one byte

WITH_U8, WITH_U16, WITH_U32, WITH_I32 = (Struct(f"<c{code}").pack for code in "BHIi")
WITH_DOUBLE = Struct(">cd").pack
SHORT_PUTS = [WITH_U8(BINPUT, index) for index in range(SHORT_MEMO)]
SHORT_GETS = [WITH_U8(BINGET, index) for index in range(SHORT_MEMO)]
BYTE_SIZED = [WITH_U8(BININT1, value) for value in range(256)]
_AROUND_ITEMS = slice(len(HEADER + MARK), -len(TUPLE + BINPUT + b"\0" + STOP))


def put(index: int) -> bytes:
    return SHORT_PUTS[index] if index < SHORT_MEMO else WITH_U32(LONG_BINPUT, index)


def get(index: int) -> bytes:
    return SHORT_GETS[index] if index < SHORT_MEMO else WITH_U32(LONG_BINGET, index)


def integer(value: int) -> bytes:
    """Any integer of up to 255 bytes."""
    if 0 <= value < 1 << 16:
        return BYTE_SIZED[value] if value < 1 << 8 else WITH_U16(BININT2, value)
    if -(1 << 31) <= value < 1 << 31:
        return WITH_I32(BININT, value)
    length = (~value if value < 0 else value).bit_length() // 8 + 1
    return WITH_U8(LONG1, length) + value.to_bytes(length, "little", signed=True)


def double(value: float) -> bytes:
    return WITH_DOUBLE(BINFLOAT, value)


@functools.lru_cache(maxsize=1024)
def counts(values: tuple[int, ...]) -> bytes:
    """A shape or a stride, without its PUT."""
    items = b"".join(map(integer, values))
    return MARK + items + TUPLE if len(values) > 3 else items + SHORT_TUPLES[len(values)]


def numbers(values: tuple[int | float | None, ...]) -> bytes:
    """Four or more in a row. They get no memo entries, so Python's own pickler can spell them."""
    return pickle.dumps(values, 2)[_AROUND_ITEMS]


def text(value: str) -> bytes:
    encoded = value.encode("utf-8", "surrogatepass")
    return WITH_U32(BINUNICODE, len(encoded)) + encoded
