"""A plain tensor's opcodes, kept so that the next one of the same form is written in one step.

Once every global is in the memo and memo indices take four bytes, two tensors of one form differ
only in their key and in their PUT indices, which all rise by the same amount. So the bytes after
the key are kept as one large integer, with a second that has a 1 at each index, and those of
another tensor are `constant + first_index * ones`.
"""

from __future__ import annotations

import functools
from itertools import pairwise
from typing import Any

from ..._storage.view import View
from .. import opcodes as op
from .memo import Memo

_ROOM_FOR_PUT = bytes(5)
_KEY_LENGTHS = [length.to_bytes(4, "little") for length in range(20)]


class Template:
    """`head` leads up to the key, and each of `segments` to a PUT. `size` is the storage's."""

    __slots__ = ("_constant", "_head", "_length", "_ones", "_segments", "_size", "view")

    def __init__(self, view: View, size: int, head: bytes, segments: list[bytes]) -> None:
        self.view = view
        self._head = head
        puts, self._ones, self._length = _numbering(*map(len, segments))
        self._constant = int.from_bytes(_ROOM_FOR_PUT.join(segments), "little") + puts
        self._size = size
        self._segments = segments

    @staticmethod
    def cut(
        view: View, size: int, key: int, out: bytearray, start: int, ends: list[int]
    ) -> Template:
        """From a tensor that was written to `out` at `start`. A PUT ends at each of `ends`."""
        room = len(_ROOM_FOR_PUT)
        head = bytes(out[start : ends[0] - room - len(str(key)) - len(_KEY_LENGTHS[0])])
        segments = [bytes(out[low : high - room]) for low, high in pairwise(ends)]
        return Template(view, size, head, [b"", *segments])

    def spell(self, tensor: Any, key: int, memo: Memo) -> bytes:
        """The opcodes of a tensor whose storage is new, and its entries in `memo`."""
        first = memo.count
        memo.count = end = first + len(self._segments)
        memo.storage_keys.append(first)
        memo.by_identity[id(tensor)] = end - 1
        memo.alive.append(tensor)
        tail = (self._constant + first * self._ones).to_bytes(self._length, "little")
        digits = b"%d" % key
        return self._head + _KEY_LENGTHS[len(digits)] + digits + tail

    def reshaped(self, view: View, size: int) -> Template:
        """For a tensor that differs only in its geometry. Neither of the two may be a scalar."""
        segments = self._segments.copy()
        # The persistent id ends with the size. A device's tag may have a segment before that.
        at = 1 if segments[2].startswith(op.BINPERSID) else 2
        device = segments[at][: -len(op.integer(self._size) + op.TUPLE)]
        segments[at] = device + op.integer(size) + op.TUPLE
        segments[at + 1] = op.BINPERSID + op.integer(view.offset) + op.counts(view.shape)
        segments[at + 2] = op.counts(view.stride)
        return Template(view, size, self._head, segments)


@functools.lru_cache(maxsize=256)
def _numbering(*lengths: int) -> tuple[int, int, int]:
    """For a PUT after each segment: the PUTs counting from 0, a 1 at each index, the length."""
    puts = ones = at = 0
    for number, length in enumerate(lengths):
        at += length
        puts += (number << 8 | ord(op.LONG_BINPUT)) << 8 * at
        ones += 1 << 8 * (at + 1)
        at += len(_ROOM_FOR_PUT)
    return puts, ones, at
