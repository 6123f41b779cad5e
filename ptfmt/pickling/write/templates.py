"""A plain tensor's opcodes, kept so that the next one of the same form is written in one step.

Once every global is in the memo and memo indices take four bytes, two tensors of one form differ
only in their key and in their PUT indices, which all rise by the same amount. So the bytes after
the key are kept as one large integer, with a second that has a 1 at each index, and those of
another tensor are `constant + first_index * ones`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...storage.view import View

_LONG_PUT = 5  # an opcode and an index of four bytes
_LENGTH = 4  # what comes before the text of a key


class Template:
    """It is made from what the emitter wrote, so it knows nothing of how a tensor is spelled."""

    __slots__ = ("_constant", "_head", "_length", "_ones", "entries", "view")

    def __init__(
        self, view: View, out: bytearray, start: int, ends: Sequence[int], key: int, first: int
    ) -> None:
        """The tensor is in `out` from `start` on, and each of its PUTs ends at one of `ends`.

        The first of those follows the key, and has the index `first`.
        """
        after_key = ends[0] - _LONG_PUT
        self.view = view
        self.entries = len(ends)
        self._head = bytes(out[start : after_key - len(str(key)) - _LENGTH])
        self._length = len(out) - after_key
        self._ones = _ones_at_indices(*[end - after_key for end in ends])
        self._constant = int.from_bytes(out[after_key:], "little") - first * self._ones

    def spell(self, key: int, first: int) -> bytes:
        digits = b"%d" % key
        tail = (self._constant + first * self._ones).to_bytes(self._length, "little")
        return b"%b%c\0\0\0%b%b" % (self._head, len(digits), digits, tail)


@functools.lru_cache(maxsize=256)
def _ones_at_indices(*ends: int) -> int:
    """An integer with a 1 in the lowest byte of the index of each PUT."""
    return sum(1 << 8 * (end - _LONG_PUT + 1) for end in ends)
