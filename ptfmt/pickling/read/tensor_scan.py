"""Finding, in bulk, the stretches of a pickle that look like plain tensors.

Tensors of one shape have the same opcodes but for their key and their PUT indices. So a window of
the pickle is copied as text in which each likely PUT is five characters that no byte decodes to.
One pattern then cuts the text into tensors, and equal shapes come out as equal strings.

A find is only a guess: it may lie inside a string, and a likely PUT may be part of an integer.
The caller uses a find only when the interpreter arrives at its first byte, and only if
`tensor_forms` accounts for its every character, which a misplaced mark makes impossible.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import numpy as np

from ...dtypes import Array

PUT = "\u0100\u0101\u0101\u0101\u0101"
BYTE = r"[\0-\xff]"
GET = rf"(?:h{BYTE}|j{BYTE}{{4}})"
_CALL = f"t{PUT}R{PUT}"  # how a tensor ends
_END = "\u0102" * len(_CALL)
_LONG_BINPUT, _BINUNICODE = b"rX"


class Finds(NamedTuple):
    """Parallel columns, with a row for each tensor."""

    names: list[str]  # the string just before it, if only that parts it from the last; else ""
    heads: list[str]  # its opcodes before the key
    keys: list[str]
    tails: list[str]  # and after the key, without the closing call
    starts: Array  # its extent in the pickle
    ends: Array
    first_puts: Array  # the memo indices that it sets
    last_puts: Array
    sound: Array  # whether its key has the stated length and its PUTs count up by one
    follows: Array  # whether nothing, or only its name, parts it from the last


@functools.cache
def _pattern() -> re.Pattern[str]:
    head = rf"({GET}\(\({GET}{GET})"
    return re.compile(rf"{head}X{BYTE}\0\0\0([0-9]+){PUT}([^{_END[0]}]{{0,512}}){_END}")


def scan(data: bytes, start: int, stop: int, memo_size: int) -> Finds | None:
    """The tensors between `start`, where the memo has `memo_size` entries, and `stop`."""
    window = data[start:stop]
    octets = np.frombuffer(window, np.uint8)
    words = np.ndarray((max(len(window) - 3, 0),), "<u4", window, 0, (1,))
    puts = np.flatnonzero(octets[:-4] == _LONG_BINPUT)
    indices = words[puts + 1].astype(np.int64)
    likely = (indices >= memo_size) & (indices < memo_size + len(window) // len(PUT))
    puts, indices = puts[likely], indices[likely]

    parts = _pattern().split(_marked(octets, puts).replace(_CALL, _END))
    if len(parts) == 1:
        return None
    gaps, heads, keys, tails = (parts[column:-1:4] for column in range(4))
    lengths = np.fromiter(map(len, parts), np.int64, len(parts) - 1).reshape(-1, 4)
    gap_lengths, head_lengths, key_lengths, _ = lengths.T
    ends = np.cumsum(lengths.sum(axis=1) + 5 + len(PUT) + len(_END))
    gap_starts = np.append(0, ends[:-1])
    starts = gap_starts + gap_lengths

    first, last = np.searchsorted(puts, starts), np.searchsorted(puts, ends) - 1
    series = np.cumsum(np.diff(indices, prepend=0) != 1)  # equal while the indices count up
    sound = (series[first] == series[last]) & (octets[starts + head_lengths + 1] == key_lengths)
    names = [gap[5:-5] for gap in gaps]
    named = (
        (octets[gap_starts] == _BINUNICODE)
        & (words[gap_starts + 1] == gap_lengths - 5 - len(PUT))
        & (puts[first - 1] == starts - len(PUT))
        & (first - np.append(0, last[:-1]) == 2)
        & np.fromiter(map(str.isascii, names), bool, len(names))
    )
    # The instructions take care over the identity of single characters and of "latin1".
    named &= (gap_lengths > 6 + len(PUT)) & ("latin1" not in names)
    follows = (named | (gap_lengths == 0)) & (series[first] == np.append(-1, series[last[:-1]]))
    extents = start + starts, start + ends, indices[first], indices[last]
    return Finds(names, heads, keys, tails, *extents, sound, follows)


def _marked(octets: Array, puts: Array) -> str:
    wide = octets.astype("<u2")
    for offset in range(len(PUT) - 1, -1, -1):  # openers last, so that an overlap shows
        wide[puts + offset] = ord(PUT[offset])
    return str(wide.data, "utf-16-le")
