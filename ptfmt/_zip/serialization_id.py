"""The `.data/serialization_id` record, as torch computes it on 64-bit Linux.

It is two numbers of 20 digits. The second folds together the records' CRCs in file order. The
first folds together hashes of their names, in the order in which a libstdc++ `unordered_set`
happens to hold them, so that order is reproduced here.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from .._dtypes import Array
from .._errors import UnsupportedError
from .records import DESCRIPTOR_SIGNATURE

_SEED = np.uint64(0xC70F6907)
_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)
_MAX_REMEMBERED = 256  # names
_BUCKET_COUNTS = (
    *(13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273, 20753, 42043, 85229),
    *(172933, 351061, 712697, 1447153, 2938679, 5967347, 12117689),
)


def serialization_id(
    names: Sequence[bytes], sizes: Sequence[int], crcs: Sequence[int], lookalikes: dict[int, int]
) -> bytes:
    """The id for the records before it. `names` lack the prefix.

    `lookalikes` maps a record's index to its `lookalike_crc`, for the few that have one.
    """
    contents: Iterable[int] = compress(crcs, sizes)
    if lookalikes:
        contents = []
        for index, size in enumerate(sizes):
            if index in lookalikes:
                contents.append(lookalikes[index])
            if size:
                contents.append(crcs[index])
    fold_names = _fold_few_names if len(names) <= _MAX_REMEMBERED else _fold_names
    return b"%020d%020d" % (fold_names(tuple(names)), _fold(contents))


def lookalike_crc(head: bytes) -> int | None:
    """torch finds CRCs by watching for descriptors in its own output, so a payload whose first
    eight bytes look like one is counted too."""
    if len(head) >= 8 and head.startswith(DESCRIPTOR_SIGNATURE):
        return int.from_bytes(head[4:8], "little")
    return None


def _fold(values: Iterable[int]) -> int:
    seed = 0
    for value in values:
        seed ^= (value + 0x9E3779B9 + (seed << 6) + (seed >> 2)) & 0xFFFFFFFFFFFFFFFF
    return seed


def _fold_names(names: tuple[bytes, ...]) -> int:
    return _fold(_in_set_order(_hashes(names)).tolist())


# Files with as many storages have the same names, and in a small file these take the most time.
_fold_few_names = functools.lru_cache(maxsize=64)(_fold_names)


def _hashes(names: Sequence[bytes]) -> Array:
    """MurmurHash64A of every name at once, one 8-byte word at a time."""
    lengths = np.fromiter(map(len, names), np.int64, len(names))
    width = -(-int(lengths.max()) // 8)
    words = np.array(names, f"S{8 * width}").view("<u8").reshape(len(names), width)
    hashes: Array = _SEED ^ (lengths.astype(np.uint64) * _MULTIPLIER)
    for column in range(width):
        word, left = words[:, column], lengths - 8 * column
        word = np.where(left >= 8, _mix(word * _MULTIPLIER) * _MULTIPLIER, word)
        hashes = np.where(left > 0, (hashes ^ word) * _MULTIPLIER, hashes)
    return _mix(_mix(hashes) * _MULTIPLIER)


def _mix(values: Array) -> Array:
    mixed: Array = values ^ (values >> np.uint64(47))
    return mixed


def _in_set_order(hashes: Array) -> Array:
    """Each time the table grows, its members are grouped by bucket and the whole is reversed."""
    order = hashes[:0]
    for buckets in _BUCKET_COUNTS:
        order = np.concatenate([order, hashes[len(order) : buckets]])
        bucket = (order % np.uint64(buckets)).astype(np.int64)
        first_seen = np.full(buckets, len(order))
        np.minimum.at(first_seen, bucket, np.arange(len(order)))
        order = order[np.argsort(first_seen[bucket], kind="stable")][::-1]
        if len(order) == len(hashes):
            return order
    raise UnsupportedError(f"an archive can have at most {_BUCKET_COUNTS[-1]:,} records")
