"""Tiny archives that need zip64, as every checkpoint over 4 GiB does."""

import struct
import zlib

from .containers import loose_records, model
from .tools import broken, derived

FULL = 0xFFFFFFFF


def zip64_field(*values):
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def archive(*, sizes=False, offsets=False, end=False, with_fields=True):
    """Records as torch writes them past 4 GiB, with the chosen numbers given only by zip64."""
    body = directory = b""
    records = loose_records()
    for name, payload in records.items():
        name, size, crc, at = (
            f"archive/{name}".encode(),
            len(payload),
            zlib.crc32(payload),
            len(body),
        )
        local = [size, 0] if sizes else []
        central = [size, size] if sizes else []
        if offsets:
            local.append(at)
            central.append(at)
        extra = zip64_field(*local)
        body += struct.pack("<4s2xH18xHH", b"PK\3\4", 0x0808, len(name), len(extra))
        body += name + extra + payload
        body += struct.pack("<4sIQQ" if extra else "<4sIII", b"PK\7\x08", crc, size, size)
        extra = zip64_field(*central) if with_fields else b""
        short_size, short_offset = FULL if sizes else size, FULL if offsets else at
        numbers = crc, short_size, short_size, len(name), len(extra), short_offset
        directory += struct.pack("<4s4xH6xIIIHH10xI", b"PK\1\2", 0x0808, *numbers) + name + extra
    wide = len(records), len(records), len(directory), len(body)
    short = (0xFFFF, 0xFFFF, FULL, FULL) if end else wide
    tail = struct.pack("<4sQHH8x4Q", b"PK\6\6", 44, 0x031E, 45, *wide)
    tail += struct.pack("<4sIQI", b"PK\6\7", 0, len(body) + len(directory), 1)
    tail += struct.pack("<4s4xHHIIH", b"PK\5\6", *short, 0)
    return body + directory + tail


def valid():
    variants = {
        "zip64_sizes": ("Sizes are only in zip64 fields.", archive(sizes=True)),
        "zip64_offsets": ("Offsets are only in zip64 fields.", archive(offsets=True)),
        "zip64_end_record": ("Only the zip64 end record finds the directory.", archive(end=True)),
        "zip64_all": ("All three, as past 4 GiB.", archive(sizes=True, offsets=True, end=True)),
    }
    for name, (about, data) in variants.items():
        yield derived(name, about, data, model())


def invalid():
    data = archive(sizes=True, with_fields=False)
    yield broken("zip64_field_missing", "Sizes of 0xFFFFFFFF, and no zip64 field.", data)
