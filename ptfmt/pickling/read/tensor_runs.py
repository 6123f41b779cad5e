"""The unpickler's fast path: many plain tensors in one step.

Most of a checkpoint's pickle is one sequence of about 30 opcodes, repeated. When the interpreter
reaches one, three steps deal with the others ahead. Whatever is unusual is left to the
instructions, so this module never decides that a pickle is bad.

1. `_scan` finds them. Tensors of one shape have the same opcodes but for their key and their PUT
   indices. So a window of the pickle is copied as text in which each likely PUT is five characters
   that no byte decodes to. One pattern then cuts the text into tensors, and equal shapes come out
   as equal strings.
2. `_Forms` checks each distinct string once, as the instructions and builders would.
3. `TensorRuns` replaces the opcodes of each run of neighbours with a single step. The memo entries
   that a run defines are hardly ever used, so they are made only if one is.

What the scan finds is only a guess: it may lie inside a string, and a likely PUT may be part of an
integer. It is used only when the interpreter arrives at its first byte, and only if its form
accounts for its every character, which a misplaced mark makes impossible.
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
from ..globals.family import ITEM_COST, Args
from ..globals.known import named_by
from ..identity import fresh
from ..opcodes import SHORT_MEMO
from .machine import Machine, Skipped
from .persistent import element_type

_PUT = "\u0100\u0101\u0101\u0101\u0101"
_BYTE = r"[\0-\xff]"
_GET = rf"(?:h{_BYTE}|j{_BYTE}{{4}})"
_CALL = f"t{_PUT}R{_PUT}"  # how a tensor ends
_END = "\u0102" * len(_CALL)
_LONG_BINPUT, _BINUNICODE = b"rX"


# Finding the tensors


class _Finds(NamedTuple):
    """Parallel columns, with a row for each tensor."""

    names: list[str]  # the string just before it, if only that parts it from the last; else ""
    heads: list[str]  # its opcodes before the key
    keys: list[str]
    tails: list[str]  # and after the key, without the closing call
    starts: Array  # its extent in the pickle
    ends: Array
    first_puts: Array  # the memo indices that it sets
    last_puts: Array
    valid: Array  # whether its key has the stated length and its PUTs count up by one
    follows: Array  # whether nothing, or only its name, parts it from the last


@functools.cache
def _tensor_pattern() -> re.Pattern[str]:
    head = rf"({_GET}\(\({_GET}{_GET})"
    return re.compile(rf"{head}X{_BYTE}\0\0\0([0-9]+){_PUT}([^{_END[0]}]{{0,512}}){_END}")


def _scan(data: bytes, start: int, stop: int, memo_size: int) -> _Finds | None:
    """The tensors between `start`, where the memo has `memo_size` entries, and `stop`."""
    window = data[start:stop]
    octets = np.frombuffer(window, np.uint8)
    words = np.ndarray((max(len(window) - 3, 0),), "<u4", window, 0, (1,))
    puts = np.flatnonzero(octets[:-4] == _LONG_BINPUT)
    indices = words[puts + 1].astype(np.int64)
    likely = (indices >= memo_size) & (indices < memo_size + len(window) // len(_PUT))
    puts, indices = puts[likely], indices[likely]

    parts = _tensor_pattern().split(_marked(octets, puts).replace(_CALL, _END))
    if len(parts) == 1:
        return None
    gaps, heads, keys, tails = (parts[column:-1:4] for column in range(4))
    lengths = np.fromiter(map(len, parts), np.int64, len(parts) - 1).reshape(-1, 4)
    gap_lengths, head_lengths, key_lengths, _ = lengths.T
    ends = np.cumsum(lengths.sum(axis=1) + 5 + len(_PUT) + len(_END))
    gap_starts = np.append(0, ends[:-1])
    starts = gap_starts + gap_lengths

    first, last = np.searchsorted(puts, starts), np.searchsorted(puts, ends) - 1
    series = np.cumsum(np.diff(indices, prepend=0) != 1)  # equal while the indices count up
    valid = (series[first] == series[last]) & (octets[starts + head_lengths + 1] == key_lengths)
    names = [gap[5:-5] for gap in gaps]
    named = (
        (octets[gap_starts] == _BINUNICODE)
        & (words[gap_starts + 1] == gap_lengths - 5 - len(_PUT))
        & (puts[first - 1] == starts - len(_PUT))
        & (first - np.append(0, last[:-1]) == 2)
        & np.fromiter(map(str.isascii, names), bool, len(names))
    )
    # The instructions take care over the identity of single characters and of "latin1".
    named &= (gap_lengths > 6 + len(_PUT)) & ("latin1" not in names)
    follows = (named | (gap_lengths == 0)) & (series[first] == np.append(-1, series[last[:-1]]))
    extents = start + starts, start + ends, indices[first], indices[last]
    return _Finds(names, heads, keys, tails, *extents, valid, follows)


def _marked(octets: Array, puts: Array) -> str:
    wide = octets.astype("<u2")
    for offset in range(len(_PUT) - 1, -1, -1):  # openers last, so that an overlap shows
        wide[puts + offset] = ord(_PUT[offset])
    return str(wide.data, "utf-16-le")


# Checking each form

_K = TypeVar("_K")
_V = TypeVar("_V")

# Only from 0 to 2**47, which no dtype's width takes out of range.
_INT = (
    rf"(?:K{_BYTE}|M{_BYTE}{{2}}|"
    rf"(?:J{_BYTE}{{3}}|\x8a\x05{_BYTE}{{4}}|\x8a\x06{_BYTE}{{5}})[\0-\x7f])"
)
_TUPLE = rf"\)|(?:{_INT}\x85|{_INT}{{2}}\x86|{_INT}{{3}}\x87|\({_INT}{{4,32}}t){_PUT}"
_TAIL = (
    rf"({_GET}|X{_BYTE}\0\0\0[a-z]+:[0-9]+{_PUT})({_INT})t{_PUT}Q"  # the device and element count
    rf"({_INT})({_TUPLE})({_TUPLE})"  # the offset, shape and stride
    rf"([\x88\x89])({_GET})\)R{_PUT}({_GET}?)"  # requires_grad, hooks and v3's dtype
)
_FIXED_OPCODES = 19  # all but the PUTs, the items of the tuples and v3's dtype


class _Kind(NamedTuple):
    """What nearly all of a file's tensors have in common."""

    tag: str
    storage_class: Any
    element: DType | None  # of the storage
    dtype: DType
    device: str
    inline_device: bool  # a string of its own, as "cuda:0" is
    v3: bool
    requires_grad: bool


class _Form(NamedTuple):
    """What tensors with the same opcodes, but for their key, have in common."""

    view: View
    nbytes: int
    element: DType | None
    device: str
    requires_grad: bool
    opcodes: int  # without the PUTs
    cost: int
    kind: _Kind


class _Unusual(Exception):
    pass


class _Cache(dict[_K, _V]):
    def __init__(self, make: Callable[[_K], _V]) -> None:
        self._make = make

    def __missing__(self, key: _K) -> _V:
        value = self[key] = self._make(key)
        return value


@functools.cache
def _form_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    return re.compile(_TAIL), re.compile(f"{_INT}|{_GET}")


class _Forms(dict[tuple[str, str], _Form | None]):
    """Maps the head and tail that `_scan` found to their `_Form`, or to None if anything is
    unusual. That answer is not kept, since it may be due to a memo entry that comes later."""

    def __init__(self, machine: Machine) -> None:
        tail, operands = _form_patterns()
        numbers = _Cache(_number)
        self._match = tail.fullmatch
        self._limits = machine.limits
        self._numbers = numbers
        self._tuples = _Cache[str, Shape](
            lambda t: (*map(numbers.__getitem__, operands.findall(t)),)
        )
        self._kinds = _Cache(functools.partial(_kind, machine))

    def __missing__(self, spelling: tuple[str, str]) -> _Form | None:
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
        opcodes = _FIXED_OPCODES + 2 * rank
        if rank > 3:  # the shape and the stride each need a MARK
            opcodes += 2
        if kind.v3:
            opcodes += 1
        columns = kind.element, kind.device, kind.requires_grad, opcodes, ITEM_COST * (4 + rank)
        form = self[spelling] = _Form(view, nbytes, *columns, kind)
        return form


def _number(opcode: str) -> int:
    """The operand of an integer or a GET."""
    start = 2 if opcode[0] == "\x8a" else 1  # LONG1 has a length before its operand
    return int.from_bytes(opcode[start:].encode("latin-1"), "little")


def _kind(machine: Machine, spelling: tuple[str, ...]) -> _Kind:
    head, location, flag, *rest = spelling
    gets = _form_patterns()[1].findall(head + "".join(rest))
    function, tag, storage_class, hooks, *v3 = [machine.recall(_number(get)) for get in gets]
    inline = location[0] == "X"
    device = location[5 : -len(_PUT)] if inline else machine.recall(_number(location))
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
    requires_grad = flag == "\x88"
    if requires_grad:
        check_differentiable(dtype)
    return _Kind(tag, storage_class, element, dtype, device, inline, bool(v3), requires_grad)


# Taking each run

# A dtype's first use hides its other uses in the same window, and first uses come early.
_FIRST_WINDOW, _MAX_WINDOW = 8 * KiB, 128 * KiB
_WIDTH = len(_Form._fields)


class _Run(NamedTuple):
    end: int
    first_put: int
    puts: int
    names: list[str]  # "" where a tensor has none, and for the first, whose name is already read
    keys: list[str]
    forms: list[_Form]


class TensorRuns:
    """Called with the position of a GET. Returns the position to go on from, which is the same
    one unless a run starts there."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._forms: _Forms | None = None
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
        self._window = min(2 * self._window, _MAX_WINDOW)
        found = _scan(machine.data, position, self._scanned, len(machine.memo))
        if found is None:
            return
        if self._forms is None:
            self._forms = _Forms(machine)
        spellings = zip(found.heads, found.tails, strict=True)
        forms: list[Any] = list(map(self._forms.__getitem__, spellings))
        usable = found.valid & np.fromiter(map(bool, forms), bool, len(forms))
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
        if machine.storages is None:
            return False
        storages = machine.storages.load_many(run.keys, sizes, elements, devices)
        if not storages:
            return False
        tensors = list(map(Tensor, storages, views))
        for tensor in compress(tensors, flags):
            tensor.requires_grad = True
        height = len(machine.stack)
        # Names that are empty are left out. No count of opcodes is 0, so every tensor is kept.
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
        run = self._run
        entries: list[Any] = []
        for name, key, form, tensor in zip(
            run.names, run.keys, run.forms, self._tensors, strict=True
        ):
            view, kind = form.view, form.kind
            # A string or tuple that the pickle spells again is another object.
            device = fresh(kind.device) if kind.inline_device else kind.device
            shape, stride = (*view.shape,), (*view.stride,)
            count = form.nbytes // (kind.element or UINT8).itemsize
            hooks: OrderedDict[Any, Any] = OrderedDict()
            args: Args = (tensor.storage, view.offset, shape, stride, kind.requires_grad, hooks)
            if kind.v3:
                args += (view.dtype,)
            if name:
                entries.append(name)
            entries.append(key)
            if kind.inline_device:
                entries.append(device)
            entries.append((kind.tag, kind.storage_class, key, device, count))
            if shape:
                entries += shape, stride
            entries += hooks, args, tensor
        for index, entry in enumerate(entries, run.first_put):
            if memo[index] is self:
                memo[index] = entry
