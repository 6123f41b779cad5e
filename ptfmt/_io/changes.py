"""Noticing that an open file was rewritten in place, as `torch.save` and `cp` do.

While a file's size and times stay the same, so do its bytes, and that takes one system call to
learn. A shorter file has other bytes. Other times need not mean that, because `touch`, `chmod` and
replacing the path all move them. Then two things decide:

- A write moves the modification time but not the access time, where `touch` moves both. The next
  read may move the access time too, so callers ask before they read as well as after.
- Stretches of the file whose CRC was noted at the start must still have it. A zip's directory
  stands for every record. Of any other file there are only samples.

Ranks that finalize one skeleton write the same bytes over each other's. So a write that leaves a
zip's directory as it was is only counted, and each record's own CRC then decides. What looks like a
`touch` of a zip is counted too, since a write and a read in one tick of the clock look the same.

A longer file may only have gained another save. That is believed if the noted stretches are as they
were, and among them is all that says where the data lies.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from .._errors import CorruptError
from .._limits import KiB
from .crc import crc32

Read = Callable[[int, int], bytes]
"""Called with (offset, size)."""

_SAMPLES = 16  # Each is a seek on a cold disk.
_SAMPLE_BYTES = 512
_MAX_WHOLE = 64 * KiB  # One read of this much costs less than the samples do.


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int  # It moves even if a program puts the modification time back.

    @staticmethod
    def of(status: os.stat_result) -> Stamp:
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Excerpt(NamedTuple):
    """Stretches of a file, all of one length, with the CRC that they had."""

    offsets: range
    length: int
    crc: int
    lists_crcs: bool = False  # whether it has a CRC for all the rest of the file

    @staticmethod
    def of(offset: int, data: bytes, *, lists_crcs: bool = False) -> Excerpt:
        return Excerpt(range(offset, offset + 1), len(data), crc32(data), lists_crcs)

    @staticmethod
    def sampled(read: Read, size: int) -> Excerpt:
        if size <= _MAX_WHOLE:
            return Excerpt.of(0, read(0, size))
        last = size - _SAMPLE_BYTES
        offsets = range(0, last + 1, last // (_SAMPLES - 1))
        return Excerpt(offsets, _SAMPLE_BYTES, _crc_of(read, offsets, _SAMPLE_BYTES))

    def shifted(self, distance: int) -> Excerpt:
        start, stop, step = self.offsets.start, self.offsets.stop, self.offsets.step
        return self._replace(offsets=range(start + distance, stop + distance, step))

    def matches(self, read: Read) -> bool:
        return _crc_of(read, self.offsets, self.length) == self.crc


def _crc_of(read: Read, offsets: range, length: int) -> int:
    return crc32(b"".join(read(offset, length) for offset in offsets))


def shows_a_write(status: os.stat_result, before: Stamp) -> bool:
    """Whether the last thing done to a file since `before` was to write to it."""
    modified = status.st_mtime_ns
    if sys.platform == "win32":  # Its st_ctime is the time of creation, so a `touch` counts too.
        return modified != before.modified
    return modified != before.modified and status.st_atime_ns < modified == status.st_ctime_ns


def rewritten(name: str) -> CorruptError:
    return CorruptError(
        "the file was cut short or rewritten in place after it was opened",
        advice="open it again; to keep its readers going, write a new file and rename it over "
        "the old one, as ptfmt.save does",
        file=name,
    )
