"""The bytes of zip structures, with the values that torch gives their fields."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from itertools import repeat
from struct import Struct
from typing import Any

import numpy as np

PICKLE = "data.pkl"
SERIALIZATION_ID = ".data/serialization_id"

LOCAL_SIGNATURE = b"PK\x03\x04"
DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
CENTRAL_SIGNATURE = b"PK\x01\x02"
END64_SIGNATURE = b"PK\x06\x06"
LOCATOR_SIGNATURE = b"PK\x06\x07"
END_SIGNATURE = b"PK\x05\x06"
SPLIT_MARKS = (b"PK\x07\x08", b"PK00")  # One opens an archive that was free to take several files.

# A local header and a central entry have these fields in common.
_SHARED_FIELDS = [
    ("flags", "<u2"),
    ("method", "<u2"),
    ("modified", "<u4"),
    ("crc", "<u4"),
    ("packed_size", "<u4"),
    ("size", "<u4"),
    ("name_length", "<u2"),
    ("extra_length", "<u2"),
]
LOCAL_FIELDS = np.dtype([("signature", "S4"), ("needed", "<u2"), *_SHARED_FIELDS])
CENTRAL_FIELDS = np.dtype(
    [
        *[("signature", "S4"), ("made_by", "<u2"), ("needed", "<u2"), *_SHARED_FIELDS],
        *[("comment_length", "<u2"), ("disk", "<u2"), ("attributes", "V6"), ("header", "<u4")],
    ]
)
LOCAL = Struct("<4s2xHH4xIIIHH")  # signature, flags, method, CRC, two sizes, two lengths
DESCRIPTOR = Struct("<4sIII")  # signature, CRC, two sizes
DESCRIPTOR64 = Struct("<4sIQQ")
END64 = Struct("<4sQHHIIQQQQ")
LOCATOR = Struct("<4sIQI")
END = Struct("<4sHHHHIIH")
EXTRA = Struct("<HH")  # kind, length
_ZIP64 = [Struct(f"<HH{count}Q") for count in range(4)]
_CENTRAL = Struct("<4s4xH6xIIIHH10xI")

STORED = 0
ENCRYPTED = 0x0041  # either kind
HAS_DESCRIPTOR = 0x0008
UTF8_NAME = 0x0800
ZIP64_EXTRA = 1
SATURATED = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 extra
LONGEST_FIELD = 0xFFFF
_PADDING_EXTRA = 0x4246  # "FB"
_PADDING = b"Z"
_FLAGS = (UTF8_NAME, UTF8_NAME | HAS_DESCRIPTOR)  # of an empty record, and of any other

# Records are given as parallel columns in file order, so that Python never loops over them.
Ints = Sequence[int]


def zip64_extra(header: int, size: int, packed_size: int) -> bytes:
    """The zip64 field, or nothing. torch's local copy has 0 for the packed size."""
    values = [size, packed_size] if size >= SATURATED else []
    if header >= SATURATED:
        values.append(header)
    return _ZIP64[len(values)].pack(ZIP64_EXTRA, 8 * len(values), *values) if values else b""


def framed(
    names: Sequence[bytes],
    headers: Ints,
    offsets: Ints,
    sizes: Ints,
    crcs: Ints,
    payloads: Sequence[Any],
) -> list[Any]:
    """Three parts for each record: all that comes before its payload, that, and its descriptor."""
    wide: Iterable[bytes] = repeat(b"")
    forms: Iterable[Struct] = repeat(DESCRIPTOR)
    if _may_be_wide(headers, sizes):
        wide = map(zip64_extra, headers, sizes, repeat(0))
        forms = [DESCRIPTOR64 if n >= SATURATED else DESCRIPTOR for n in map(max, headers, sizes)]
    lengths = map(len, names), map(operator.sub, offsets, headers)
    filled = repeat(True) if all(sizes) else list(map(bool, sizes))
    descriptors = map(Struct.pack, forms, repeat(DESCRIPTOR_SIGNATURE), crcs, sizes, sizes)
    parts: list[Any] = [b""] * (3 * len(names))
    parts[0::3] = map(bytes.join, names, map(_around_name, *lengths, filled, wide))
    parts[1::3] = payloads
    parts[2::3] = descriptors if all(sizes) else map(operator.mul, descriptors, filled)
    return parts


@functools.lru_cache(maxsize=256)
def _around_name(name_length: int, length: int, filled: bool, zip64: bytes) -> tuple[bytes, bytes]:
    extra_length = length - LOCAL.size - name_length
    padding = extra_length - len(zip64) - EXTRA.size
    fixed = LOCAL.pack(LOCAL_SIGNATURE, _FLAGS[filled], STORED, 0, 0, 0, name_length, extra_length)
    return fixed, zip64 + EXTRA.pack(_PADDING_EXTRA, padding) + _PADDING * padding


def central_entries(names: Sequence[bytes], headers: Ints, sizes: Ints, crcs: Ints) -> bytes:
    tails: Iterable[bytes] = names
    extra_lengths: Iterable[int] = repeat(0)
    if _may_be_wide(headers, sizes):
        wide = list(map(zip64_extra, headers, sizes, sizes))
        tails, extra_lengths = map(operator.add, names, wide), map(len, wide)
        headers, sizes = ([min(n, SATURATED) for n in column] for column in (headers, sizes))
    flags = repeat(_FLAGS[True]) if all(sizes) else [_FLAGS[size > 0] for size in sizes]
    fields = flags, crcs, sizes, sizes, map(len, names), extra_lengths, headers
    parts = [b""] * (2 * len(names))
    parts[0::2] = map(_CENTRAL.pack, repeat(CENTRAL_SIGNATURE), *fields)
    parts[1::2] = tails
    return b"".join(parts)


def _may_be_wide(headers: Ints, sizes: Ints) -> bool:
    """No record starts later than the last, or is longer than all up to the end of that."""
    return bool(sizes) and headers[-1] + sizes[-1] >= SATURATED


def tail(count: int, offset: int, size: int) -> bytes:
    """The end records for a directory. torch writes the zip64 ones however small the file."""
    short = min(count, LONGEST_FIELD)
    return (
        END64.pack(END64_SIGNATURE, 44, 0x031E, 45, 0, 0, count, count, size, offset)
        + LOCATOR.pack(LOCATOR_SIGNATURE, 0, offset + size, 1)
        + END.pack(END_SIGNATURE, 0, 0, short, short, size, min(offset, SATURATED), 0)
    )
