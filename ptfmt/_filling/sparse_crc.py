"""The CRC of runs of bytes, with all that lies between them taken as zeros.

It is CRC-32 without the two inversions. That makes it linear: the CRC of two sets of runs together
is the XOR of theirs, if both are carried on to the same end. So a part can be taken out of a fill
by reading only that part, and the CRCs of fills add up to that of their storage.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from .._io.crc import crc32, crc_function, join_crcs

_ONES = 0xFFFFFFFF
_FEW = 32  # runs that do not repay a table for their gap


class SparseCrc:
    """Runs are added in order, from `start` on."""

    def __init__(self, start: int) -> None:
        self._position = start
        self._value = 0

    def append(self, data: bytes | memoryview) -> None:
        """A run that begins where the last one ended."""
        self._value = crc32(data, self._value ^ _ONES) ^ _ONES
        self._position += len(data)

    def add(self, offsets: Iterable[int], data: bytes | memoryview, run: int) -> None:
        """Successive pieces of `data`, each `run` bytes long, lie at `offsets`."""
        crc_of, value, position = crc_function(), self._value, self._position
        is_many = len(data) > _FEW * run
        for at, offset in zip(range(0, len(data), run), offsets, strict=True):
            if is_many:
                a, b, c, d = _tables_for(offset - position)
                value = a[value & 255] ^ b[value >> 8 & 255] ^ c[value >> 16 & 255] ^ d[value >> 24]
            else:
                value = _after_zeros(value, offset - position)
            value = crc_of(data[at : at + run], value ^ _ONES) ^ _ONES
            position = offset + run
        self._value, self._position = value, position

    def up_to(self, end: int) -> int:
        return _after_zeros(self._value, end - self._position)


def joined(crcs: Iterable[tuple[int, int]], size: int) -> int:
    """The ordinary CRC-32 of `size` bytes, from the (end, CRC) of each set of runs in them."""
    value, position = _ONES, 0
    for end, crc in [*sorted(crcs), (size, _ONES)]:
        value, position = _after_zeros(value, end - position) ^ crc, end
    return value


def from_ordinary(crc: int, size: int) -> int:
    """The CRC of one run, from its ordinary CRC-32."""
    return crc ^ joined((), size)


def _after_zeros(value: int, count: int) -> int:
    while value and count:
        step = count & -count
        a, b, c, d = _tables_for(step)
        value = a[value & 255] ^ b[value >> 8 & 255] ^ c[value >> 16 & 255] ^ d[value >> 24]
        count -= step
    return value


@functools.lru_cache(maxsize=128)
def _tables_for(count: int) -> list[list[int]]:
    """What `count` zeros do to each byte of a CRC. The rows of a shard all have the same gap."""
    tables = [[0], [0], [0], [0]]
    for bit in range(32):
        table, moved = tables[bit // 8], join_crcs([(1 << bit, 0), (0, count)])
        table += [entry ^ moved for entry in table]
    return tables
