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
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...dtypes import UINT8, Array, DType
from ...errors import Error
from ...limits import KiB
from ...storage.view import Shape, View, check_fits, check_size
from ...tensors.base import check_differentiable
from ...tensors.dense import Tensor
from ..globals import known
from ..globals.known import named_by
from ..identity import fresh
from ..opcodes import SHORT_MEMO
from .context import ITEM_COST
from .machine import Machine, Skipped
from .persistent import element_type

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


_K = TypeVar("_K")
_V = TypeVar("_V")

# Only from 0 to 2**47, which no dtype's width takes out of range.
_INT = (
    rf"(?:K{BYTE}|M{BYTE}{{2}}|(?:J{BYTE}{{3}}|\x8a\x05{BYTE}{{4}}|\x8a\x06{BYTE}{{5}})[\0-\x7f])"
)
_TUPLE = rf"\)|(?:{_INT}\x85|{_INT}{{2}}\x86|{_INT}{{3}}\x87|\({_INT}{{4,32}}t){PUT}"
_TAIL = (
    rf"({GET}|X{BYTE}\0\0\0[a-z]+:[0-9]+{PUT})({_INT})t{PUT}Q"  # the device and element count
    rf"({_INT})({_TUPLE})({_TUPLE})"  # the offset, shape and stride
    rf"([\x88\x89])({GET})\)R{PUT}({GET}?)"  # requires_grad, hooks and v3's dtype
)
_FIXED_OPCODES = 19  # all but the PUTs, the items of the tuples and v3's dtype


class Kind(NamedTuple):
    """What nearly all of a file's tensors have in common."""

    tag: str
    storage_class: Any
    element: DType | None  # of the storage
    dtype: DType
    device: str
    inline_device: bool  # a string of its own, as "cuda:0" is
    v3: bool
    requires_grad: bool


class Form(NamedTuple):
    """What tensors with the same opcodes, but for their key, have in common."""

    view: View
    nbytes: int
    element: DType | None
    device: str
    requires_grad: bool
    opcodes: int  # without the PUTs
    cost: int
    kind: Kind


class _Unusual(Exception):
    pass


class _Cache(dict[_K, _V]):
    def __init__(self, make: Callable[[_K], _V]) -> None:
        self._make = make

    def __missing__(self, key: _K) -> _V:
        value = self[key] = self._make(key)
        return value


@functools.cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    return re.compile(_TAIL), re.compile(f"{_INT}|{GET}")


class Forms(dict[tuple[str, str], Form | None]):
    """Maps the head and tail that `tensor_scan` found to their `Form`, or to None if anything is
    unusual. That answer is not kept, since it may be due to a memo entry that comes later."""

    def __init__(self, machine: Machine) -> None:
        tail, operands = _patterns()
        numbers = _Cache(_number)
        self._match = tail.fullmatch
        self._limits = machine.limits
        self._numbers = numbers
        self._tuples = _Cache[str, Shape](
            lambda t: (*map(numbers.__getitem__, operands.findall(t)),)
        )
        self._kinds = _Cache(functools.partial(_kind, machine))

    def __missing__(self, spelling: tuple[str, str]) -> Form | None:
        match = self._match(spelling[1])
        if match is None:
            return None
        device, count, offset, sizes, steps, flag, hooks, v3 = match.groups()
        shape, stride = self._tuples[sizes], self._tuples[steps]
        rank = len(shape)
        if rank != len(stride) or rank > self._limits.dimensions:
            return None
        try:
            kind = self._kinds[spelling[0], device, flag, hooks, v3]
            view = View(kind.dtype, shape, stride, self._numbers[offset])
            nbytes = self._numbers[count] * (kind.element or UINT8).itemsize
            check_size(kind.dtype, shape)
            check_fits(view, nbytes)
        except (Error, _Unusual):
            return None
        opcodes = _FIXED_OPCODES + 2 * (rank + (rank > 3)) + kind.v3
        columns = kind.element, kind.device, kind.requires_grad, opcodes, ITEM_COST * (4 + rank)
        form = self[spelling] = Form(view, nbytes, *columns, kind)
        return form


def _number(opcode: str) -> int:
    """The operand of an integer or a GET."""
    return int.from_bytes(opcode[1 + (opcode[0] == "\x8a") :].encode("latin-1"), "little")


def _kind(machine: Machine, spelling: tuple[str, ...]) -> Kind:
    head, location, flag, *rest = spelling
    gets = _patterns()[1].findall(head + "".join(rest))
    function, tag, storage_class, hooks, *v3 = [machine.recall(_number(get)) for get in gets]
    inline = location[0] == "X"
    device = location[5 : -len(PUT)] if inline else machine.recall(_number(location))
    element = element_type(storage_class)
    dtype = v3[0] if v3 else element or UINT8
    usual = (
        named_by(function) == (known.TENSOR_V3 if v3 else known.TENSOR_V2)
        and named_by(hooks) == known.ORDERED_DICT
        and (type(tag), type(device), type(dtype)) == (str, str, DType)
        and (tag == "storage" and device != "meta" and dtype.kind != "quantized")
        and (not inline or ord(location[1]) == len(device))
    )
    if not usual:
        raise _Unusual
    if flag == "\x88":
        check_differentiable(dtype)
    return Kind(tag, storage_class, element, dtype, device, inline, bool(v3), flag == "\x88")


# A dtype's first use hides its other uses in the same window, and first uses come early.
_FIRST_WINDOW, _LARGEST_WINDOW = 8 * KiB, 128 * KiB
_WIDTH = len(Form._fields)


class _Run(NamedTuple):
    end: int
    first_put: int
    puts: int
    names: list[str]  # "" where a tensor has none, and for the first, whose name is already read
    keys: list[str]
    forms: list[Form]


class TensorRuns:
    """Called with the position of a GET. Returns the position to go on from, which is the same
    one unless a run starts there."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._forms: Forms | None = None
        self._runs: dict[int, _Run] = {}
        self._scanned = 0
        self._window = _FIRST_WINDOW

    def __call__(self, position: int) -> int:
        memo = self._machine.memo
        if position >= self._scanned and len(memo) >= SHORT_MEMO:
            self._look_ahead(position)
        run = self._runs.get(position)
        if run is None or run.first_put != len(memo):
            return position
        return run.end if self._take(run) else position

    def _look_ahead(self, position: int) -> None:
        machine = self._machine
        if b"((" not in machine.data[position + 2 : position + 7]:
            return
        self._scanned = position + self._window
        self._window = min(2 * self._window, _LARGEST_WINDOW)
        found = scan(machine.data, position, self._scanned, len(machine.memo))
        if found is None:
            return
        if self._forms is None:
            self._forms = Forms(machine)
        spellings = zip(found.heads, found.tails, strict=True)
        forms: list[Any] = list(map(self._forms.__getitem__, spellings))
        usable = found.sound & np.fromiter(map(bool, forms), bool, len(forms))
        joined = found.follows & usable & np.append(False, usable[:-1])
        firsts = np.flatnonzero(usable & ~joined)
        lasts = np.flatnonzero(usable & ~np.append(joined[1:], False))
        first_puts = found.first_puts[firsts]
        puts = found.last_puts[lasts] + 1 - first_puts
        columns = found.starts[firsts], firsts, lasts + 1, found.ends[lasts], first_puts, puts
        self._runs = {
            start: _Run(end, put, count, ["", *found.names[a + 1 : b]], found.keys[a:b], forms[a:b])
            for start, a, b, end, put, count in np.stack(columns, axis=1).tolist()
        }

    def _take(self, run: _Run) -> bool:
        machine = self._machine
        # Unlike zip(*forms), this makes nothing that sets off the garbage collector.
        fields: list[Any] = list(chain.from_iterable(run.forms))
        views, sizes, elements, devices, flags, opcodes, costs, _ = [
            fields[column::_WIDTH] for column in range(_WIDTH)
        ]
        storages = machine.storages and machine.storages.load_many(
            run.keys, sizes, elements, devices
        )
        if not storages:
            return False
        tensors = list(map(Tensor, storages, views))
        for tensor in compress(tensors, flags):
            tensor.requires_grad = True
        height = len(machine.stack)
        machine.stack += compress(_interleave(run.names, tensors), _interleave(run.names, opcodes))
        names = len(machine.stack) - height - len(tensors)
        machine.memo += [_Entries(run, tensors)] * run.puts
        machine.context.budget.repeat(sum(costs), "checking tensors")
        machine.account(sum(opcodes) + names + run.puts - 1)  # the interpreter counts the GET
        return True


def _interleave(firsts: list[Any], seconds: Sequence[Any]) -> list[Any]:
    both = firsts + firsts
    both[0::2], both[1::2] = firsts, seconds
    return both


class _Entries(Skipped):
    def __init__(self, run: _Run, tensors: list[Tensor]) -> None:
        self._run, self._tensors = run, tensors

    def fill(self, memo: list[Any]) -> None:
        run, entries = self._run, list[Any]()
        for name, key, form, tensor in zip(
            run.names, run.keys, run.forms, self._tensors, strict=True
        ):
            view, kind = form.view, form.kind
            # A string or tuple that the pickle spells again is another object.
            device = fresh(kind.device) if kind.inline_device else kind.device
            shape, stride = (*view.shape,), (*view.stride,)
            count = form.nbytes // (kind.element or UINT8).itemsize
            hooks: OrderedDict[Any, Any] = OrderedDict()
            args = (tensor.storage, view.offset, shape, stride, kind.requires_grad, hooks)
            entries += [name, key] if name else [key]
            entries += [device] * kind.inline_device
            entries += [(kind.tag, kind.storage_class, key, device, count)]
            entries += [shape, stride] if shape else []
            entries += [hooks, (*args, view.dtype) if kind.v3 else args, tensor]
        for index, entry in enumerate(entries, run.first_put):
            if memo[index] is self:
                memo[index] = entry
