"""The bytes of zip structures, with the values that torch gives their fields."""

from __future__ import annotations

from struct import Struct

import numpy as np

LOCAL_SIGNATURE = b"PK\x03\x04"
DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
CENTRAL_SIGNATURE = b"PK\x01\x02"
END64_SIGNATURE = b"PK\x06\x06"
LOCATOR_SIGNATURE = b"PK\x06\x07"
END_SIGNATURE = b"PK\x05\x06"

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


def zip64_extra(header: int, size: int, packed_size: int) -> bytes:
    """The zip64 field, or nothing. torch's local copy has 0 for the packed size."""
    values = ([size, packed_size] if size >= SATURATED else []) + [header] * (header >= SATURATED)
    body = b"".join(value.to_bytes(8, "little") for value in values)
    return body and EXTRA.pack(ZIP64_EXTRA, len(body)) + body


def local_header(name: bytes, header: int, offset: int, size: int) -> bytes:
    """Everything from `header` up to the payload at `offset`."""
    extra_length = offset - header - LOCAL.size - len(name)
    zip64 = zip64_extra(header, size, 0) if header >= SATURATED or size >= SATURATED else b""
    padding = extra_length - len(zip64) - EXTRA.size
    flags = UTF8_NAME | HAS_DESCRIPTOR if size else UTF8_NAME
    fixed = LOCAL.pack(LOCAL_SIGNATURE, flags, STORED, 0, 0, 0, len(name), extra_length)
    return b"".join((fixed, name, zip64, EXTRA.pack(_PADDING_EXTRA, padding), _PADDING * padding))


def descriptor(header: int, size: int, crc: int) -> bytes:
    """What follows the payload. An empty record has none."""
    form = DESCRIPTOR64 if header >= SATURATED or size >= SATURATED else DESCRIPTOR
    return form.pack(DESCRIPTOR_SIGNATURE, crc, size, size) if size else b""


def central_entry(name: bytes, header: int, size: int, crc: int) -> bytes:
    flags = UTF8_NAME | HAS_DESCRIPTOR if size else UTF8_NAME
    zip64 = b""
    if header >= SATURATED or size >= SATURATED:
        zip64 = zip64_extra(header, size, size)
        header, size = min(header, SATURATED), min(size, SATURATED)
    fixed = _CENTRAL.pack(CENTRAL_SIGNATURE, flags, crc, size, size, len(name), len(zip64), header)
    return fixed + name + zip64


def tail(count: int, offset: int, size: int) -> bytes:
    """The end records for a directory. torch writes the zip64 ones however small the file."""
    short = min(count, LONGEST_FIELD)
    return (
        END64.pack(END64_SIGNATURE, 44, 0x031E, 45, 0, 0, count, count, size, offset)
        + LOCATOR.pack(LOCATOR_SIGNATURE, 0, offset + size, 1)
        + END.pack(END_SIGNATURE, 0, 0, short, short, size, min(offset, SATURATED), 0)
    )
