"""Runs of numbers and of strings, each taken in one step. `tensor_runs` does so for tensors.

Whatever is unusual is left to the interpreter, so this module never decides that a pickle is bad.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._dtypes import Array
from ..._limits import KiB
from ..opcodes import BINFLOAT, BINGET, BININT, BININT1, BININT2, BINUNICODE, LONG_BINGET
from .machine import Machine

# Runs of numbers

_NUMBERS: dict[bytes, np.dtype[Any]] = {
    BININT1: np.dtype("u1"),
    BININT2: np.dtype("<u2"),
    BININT: np.dtype("<i4"),
    BINFLOAT: np.dtype(">f8"),
}
_MIN_RUN, _MAX_RUN = 16, 1000  # pickle writes a list in batches of the second


def read_numbers(machine: Machine, at: int) -> int:
    """Push the number at `at` and all like it that follow, if there are enough of them."""
    data, opcode = machine.data, machine.data[at : at + 1]
    dtype = _NUMBERS[opcode]
    width = 1 + dtype.itemsize
    if data[at : at + _MIN_RUN * width : width] != opcode * _MIN_RUN:
        return at
    opcodes = data[at : min(at + _MAX_RUN * width, len(data) - dtype.itemsize) : width]
    count = len(opcodes) - len(opcodes.lstrip(opcode))
    machine.stack += np.ndarray(count, dtype, data, at + 1, (width,)).tolist()
    machine.opcodes += count
    machine.need(at + count * width)
    return at + count * width


# Runs of strings

_WINDOW = 32 * KiB
_WORTH_A_SEARCH = 128  # strings; the instructions would read fewer in the time that a search takes
_MIN_BYTES = 10 * _WORTH_A_SEARCH
_SHORT_PAUSE = 1024  # bytes
_MAX_LENGTH = 64  # a longer string is charged to the budget by itself
_X, _LONG_BINPUT, _EMPTY_DICT, _SETITEM = b"Xr}s"
_INTEGERS = BININT1 + BININT2 + BININT
_INTEGER_BYTES = np.zeros(256, np.int64)  # by opcode
_INTEGER_BYTES[list(_INTEGERS)] = 1, 2, 4


class Lookahead(NamedTuple):
    octets: Array
    words: Array  # the four bytes at each position, as a number
    puts: Array  # the positions that look like a PUT of an index that is about due
    indices: Array  # and those indices


def look_ahead(data: bytes, start: int, stop: int, memo_size: int) -> Lookahead:
    """A part of a pickle, for searching in bulk. It has at least four bytes."""
    size = min(stop, len(data)) - start
    octets = np.frombuffer(data, np.uint8, size, start)
    words = np.ndarray(size - 3, "<u4", data, start, (1,))
    puts = np.flatnonzero(octets[:-4] == _LONG_BINPUT)
    indices = words[puts + 1].astype(np.int64)
    likely = (indices >= memo_size) & (indices < memo_size + size // 5)
    return Lookahead(octets, words, puts[likely], indices[likely])


class StringRuns:
    """Reads strings that come alone, each with an integer, or each with a dict of one integer.

    Those are a list of words, a vocabulary, and a state_dict's `_metadata`.
    """

    def __init__(self) -> None:
        self._pause = _SHORT_PAUSE  # doubles with each search that finds nothing

    def read(self, machine: Machine, at: int) -> tuple[int, int]:
        """From a BINUNICODE, gives the position to go on from, and the next worth a try."""
        data = machine.data
        put = at + 5 + int.from_bytes(data[at + 1 : at + 5], "little")
        if put + _MIN_BYTES > len(data) or data[put] != _LONG_BINPUT or machine.scattered:
            return at, at + _SHORT_PAUSE
        following = data[put + 5]
        if following == _EMPTY_DICT and data[put + 11] in BINGET + LONG_BINGET:
            end = _read_versions(machine, at, put + 11)
        elif following in BINUNICODE + _INTEGERS:
            end = _read_words(machine, at, has_values=following != _X)
        else:
            return at, at + _SHORT_PAUSE
        if end == at:
            self._pause = min(2 * self._pause, 4 * _WINDOW)
            return at, at + self._pause
        self._pause = _SHORT_PAUSE
        machine.need(end)
        return end, end


def _read_words(machine: Machine, at: int, *, has_values: bool) -> int:
    window = look_ahead(machine.data, at, at + _WINDOW, len(machine.memo))
    puts = _puts_in_turn(window, len(machine.memo))
    sizes = _INTEGER_BYTES[window.octets[puts + 5]]
    ends = puts + 5 + (1 + sizes) * has_values
    strings = _strings(machine, at, window, puts, ends, (sizes > 0) | (not has_values))
    if not strings:
        return at
    count = len(strings)
    machine.memo += strings
    machine.opcodes += (2 + has_values) * count - 1  # The interpreter counts the first.
    if has_values:
        numbers = window.words[puts + 6] & ((1 << 8 * sizes) - 1)
        machine.stack += interleave(strings, numbers[:count].astype(np.int32).tolist())
    else:
        machine.stack += strings
    return at + int(ends[count - 1])


def _read_versions(machine: Machine, at: int, get: int) -> int:
    """Each string is followed by EMPTY_DICT, a PUT, the GET at `get`, BININT1 and SETITEM."""
    data, memo = machine.data, machine.memo
    recall = data[get : get + (2 if data[get : get + 1] == BINGET else 5)]
    index = int.from_bytes(recall[1:], "little")
    key = memo[index] if index < len(memo) else None
    if type(key) is not str:
        return at
    window = look_ahead(data, at, at + _WINDOW, len(memo))
    octets, every_put = window.octets, _puts_in_turn(window, len(memo))
    puts = every_put[:-1:2]
    ends = puts + 14 + len(recall)
    usual = (octets[puts + 5] == _EMPTY_DICT) & (every_put[1::2] == puts + 6)
    for offset, byte in enumerate(recall + BININT1, 11):
        usual &= octets[puts + offset] == byte
    strings = _strings(machine, at, window, puts, ends, usual & (octets[ends - 1] == _SETITEM))
    if not strings:
        return at
    count = len(strings)
    items = interleave(strings, [{key: version} for version in octets[ends[:count] - 2].tolist()])
    memo += items
    machine.stack += items
    machine.opcodes += 7 * count - 1
    return at + int(ends[count - 1])


def _puts_in_turn(window: Lookahead, first: int) -> Array:
    """The PUTs for as long as they count up from `first`, but for any near the window's end."""
    in_turn = window.indices == np.arange(first, first + len(window.indices))
    return window.puts[: _leading(in_turn & (window.puts < len(window.octets) - 32))]


def _strings(
    machine: Machine, at: int, window: Lookahead, puts: Array, ends: Array, usual: Array
) -> list[str]:
    """The strings of the leading items that are usual, or none if those are few.

    An item starts where the last one ends, with a string that reaches to its entry in `puts`.
    """
    starts = np.append(0, ends)[:-1]
    lengths = puts - starts - 5
    is_string = (window.octets[starts] == _X) & (window.words[starts + 1] == lengths)
    count = _leading(usual & is_string & (lengths <= _MAX_LENGTH))
    if count < _WORTH_A_SEARCH:
        return []
    # With all else cut out and a NUL in the place of each PUT, they decode as one string.
    firsts, stops = starts[:count] + 5, puts[:count]
    edges = np.zeros(stops[-1] + 2, np.int8)
    edges[firsts], edges[stops + 1] = 1, -1
    octets = window.octets[: len(edges)].copy()
    octets[stops] = 0
    try:
        strings = str(octets[edges.cumsum(dtype=np.int8).view(bool)].data, "utf-8").split("\0")
    except UnicodeDecodeError:
        return []
    del strings[-1]
    if len(strings) != count:  # One has a NUL of its own.
        return []
    for row in np.flatnonzero(lengths[:count] <= len("latin1")).tolist():
        if len(strings[row]) == 1 or strings[row] == "latin1":
            strings[row] = machine.strings.choose(strings[row], at + firsts.item(row))
    return strings


def _leading(flags: Array) -> int:
    """How many are true before the first that is false."""
    return len(flags) if flags.all() else int(flags.argmin())


def interleave(firsts: list[Any], seconds: list[Any]) -> list[Any]:
    both = firsts + firsts
    both[0::2], both[1::2] = firsts, seconds
    return both
