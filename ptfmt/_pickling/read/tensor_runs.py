"""The unpickler's fast path: many plain tensors or Parameters in one step.

Most of a checkpoint's pickle is one sequence of about 30 opcodes, repeated. When the interpreter
reaches one, three steps deal with the others ahead. Whatever is unusual is left to the
instructions, so this module never decides that a pickle is bad.

1. `_scan` finds them. Tensors of one shape have the same opcodes but for their key and their PUT
   indices. So a window of the pickle is copied as text in which each likely PUT is five characters
   that no byte decodes to. One pattern then cuts the text into tensors, and equal shapes come out
   as equal strings.
2. `_Forms` checks each distinct string once, as the instructions and builders would.
3. `_make_batch` makes all the window's tensors at once, and `TensorRuns` replaces the opcodes of
   each run of neighbours with a single step. The memo entries that a run defines are hardly ever
   used, so they are made only if one is.

What the scan finds is only a guess: it may lie inside a string, and a likely PUT may be part of an
integer. It is used only when the interpreter arrives at its first byte, and only if its form
accounts for its every character, which a misplaced mark makes impossible.
"""

from __future__ import annotations

import functools
import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain, compress
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._dtypes import UINT8, Array, DType
from ..._errors import Error
from ..._limits import KiB
from ..._storage.storage import Storage
from ..._storage.view import Shape, View, check_fits, check_size
from ..._tensors.base import check_differentiable
from ..._tensors.dense import Tensor
from ..globals import known
from ..globals.family import Args
from ..globals.known import named_by
from ..identity import fresh
from ..opcodes import SHORT_MEMO
from .machine import Machine, Skipped
from .persistent import StorageTable, element_type
from .shortcuts import interleave, look_ahead

_PUT = "\u0100\u0101\u0101\u0101\u0101"
_BYTE = r"[\0-\xff]"
_GET = rf"(?:h{_BYTE}|j{_BYTE}{{4}})"
_CALL = f"t{_PUT}R{_PUT}"  # how a tensor ends
_END = "\u0102" * len(_CALL)
_AS_PARAMETER = rf"[\x88\x89]{_GET}\)R{_PUT}\x87{_PUT}R{_PUT}"  # may follow a tensor
_BINUNICODE, _BINGET, _LONG_BINGET, _TUPLE3 = b"Xhj\x87"


# Finding the tensors


class _Finds(NamedTuple):
    """Parallel columns, with a row for each tensor."""

    heads: list[str]  # its opcodes before the key
    keys: list[str]
    tails: list[str]  # and after the key
    starts: Array  # its extent in the pickle
    ends: Array
    first_puts: Array  # the memo indices that it sets
    last_puts: Array
    valid: Array  # whether its key has the stated length and its PUTs count up by one
    # Between it and the last there may be a name, and then the function that makes a Parameter.
    follows: Array  # whether there is nothing else
    names: list[str]  # "" for none
    spelled: Array  # whether the name is spelled out, and does not come from the memo


@functools.cache
def _tensor_pattern() -> re.Pattern[str]:
    head = rf"({_GET}\(\({_GET}{_GET})"
    tail = rf"([^{_END[0]}]{{0,512}}{_END}(?:{_AS_PARAMETER}|))"
    return re.compile(rf"{head}X{_BYTE}\0\0\0([0-9]+){_PUT}{tail}")


def _scan(data: bytes, start: int, stop: int, memo: list[Any]) -> _Finds | None:
    """The tensors from `start`, where the interpreter stands with this memo, to `stop`."""
    octets, words, puts, indices = look_ahead(data, start, stop, len(memo))
    if not len(puts):
        return None
    parts = _tensor_pattern().split(_marked(octets, puts).replace(_CALL, _END))
    if len(parts) == 1:
        return None
    gaps, heads, keys, tails = (parts[column:-1:4] for column in range(4))
    lengths = np.fromiter(map(len, parts), np.int64, len(parts) - 1).reshape(-1, 4)
    gap_lengths, head_lengths, key_lengths, tail_lengths = lengths.T
    ends = np.cumsum(gap_lengths + head_lengths + 5 + key_lengths + len(_PUT) + tail_lengths)
    gap_starts = _shifted(ends, 0)
    starts = gap_starts + gap_lengths

    first, last = puts.searchsorted(starts), puts.searchsorted(ends) - 1
    series = np.cumsum(indices - _shifted(indices, 0) != 1)  # equal while the indices count up
    valid = (series[first] == series[last]) & (octets[starts + head_lengths + 1] == key_lengths)
    follows = series[first] == _shifted(series[last], -1)

    name_ends = starts
    wrapped = octets[ends - len(_CALL)] == _TUPLE3
    if wrapped.any():
        is_long = (octets[starts - 5] == _LONG_BINGET) & (octets[starts - 1] == 0)
        name_ends = starts - wrapped * np.where(is_long, 5, 2)
        functions = _gets(octets, words, name_ends, starts, len(memo))
        known_good = [n for n in set(functions.tolist()) if n >= 0 and _makes_parameter(memo[n])]
        follows &= ~wrapped | np.isin(functions, known_good)
    sizes = name_ends - gap_starts - 5 - len(_PUT)
    spelled = (
        (octets[gap_starts] == _BINUNICODE)
        & (words[gap_starts + 1] == sizes)
        & (puts[first - 1] == name_ends - len(_PUT))
        & (sizes > 1)  # The instructions take care over the identity of single characters,
    )
    follows &= first - _shifted(last, 0) == 1 + spelled  # Nothing else looks like a PUT.
    names = [""] * len(gaps)
    if spelled.any():
        stops = ((5 + sizes) * spelled).tolist()
        names = [gap[5:stop] for gap, stop in zip(gaps, stops, strict=True)]
    if "latin1" in names or not "".join(names).isascii():  # and of "latin1".
        names = [name if name.isascii() and name != "latin1" else "" for name in names]
    recalled = _gets(octets, words, gap_starts, name_ends, len(memo))
    rows = np.flatnonzero(recalled >= 0)
    for row, index in zip(rows.tolist(), recalled[rows].tolist(), strict=True):
        if type(memo[index]) is str:
            names[row] = memo[index]
    follows &= np.fromiter(map(bool, names), bool, len(names)) | (name_ends == gap_starts)
    extents = start + starts, start + ends, indices[first], indices[last]
    return _Finds(heads, keys, tails, *extents, valid, follows, names, spelled)


def _shifted(column: Array, first: int) -> Array:
    """For each row, the value of the row before it."""
    return np.concatenate((np.array([first], column.dtype), column[:-1]))


def _gets(octets: Array, words: Array, starts: Array, ends: Array, memo_size: int) -> Array:
    """The index in each range that is just one GET of an entry that exists, and -1 in the rest."""
    opcodes, operands = octets[starts], words[starts + 1].astype(np.int64)
    is_short = (opcodes == _BINGET) & (ends - starts == 2)
    is_long = (opcodes == _LONG_BINGET) & (ends - starts == 5)
    indices = np.where(is_short, operands & 0xFF, operands)
    return np.where((is_short | is_long) & (indices < memo_size) & (starts >= 0), indices, -1)


def _makes_parameter(function: Any) -> bool:
    return named_by(function) == known.PLAIN_PARAMETER


def _marked(octets: Array, puts: Array) -> str:
    wide = octets.astype("<u2")
    operands = np.ndarray(len(wide) - 4, "<u8", wide, 2, (2,))  # the four after each position
    operands[puts] = int.from_bytes(_PUT[1:].encode("utf-16-le"), "little")
    wide[puts] = ord(_PUT[0])  # These come last, so that an overlap shows.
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
    rf"{_END}(?:([\x88\x89])({_GET})\)R{_PUT}\x87{_PUT}R{_PUT}|)"  # and a Parameter's own
)
_FIXED_OPCODES = 19  # all but the PUTs, the items of the tuples and v3's dtype
_PARAMETER_OPCODES = 6  # likewise, and without its function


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
    is_parameter: bool
    opcodes: int  # without the PUTs and the items of the tuples


class _Form(NamedTuple):
    """What tensors with the same opcodes, but for their key, have in common."""

    view: View
    nbytes: int
    element: DType | None
    device: str
    requires_grad: bool
    is_parameter: bool
    opcodes: int  # without the PUTs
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
        device, count, offset, sizes, steps, flag, hooks, v3, outer_flag, outer_hooks = (
            match.groups("")
        )
        shape, stride = self._tuples[sizes], self._tuples[steps]
        rank = len(shape)
        if rank != len(stride) or rank > self._limits.dimensions:
            return None
        try:
            kind = self._kinds[spelling[0], device, flag, outer_flag, hooks, outer_hooks, v3]
            view = View(kind.dtype, shape, stride, self._numbers[offset])
            nbytes = self._numbers[count] * (kind.element or UINT8).itemsize
            check_size(kind.dtype, shape)
            check_fits(view, nbytes)
        except (Error, _Unusual):
            return None
        opcodes = kind.opcodes + 2 * rank
        if rank > 3:  # the shape and the stride each need a MARK
            opcodes += 2
        columns = kind.element, kind.device, kind.requires_grad, kind.is_parameter, opcodes
        form = self[spelling] = _Form(view, nbytes, *columns, kind)
        return form


def _number(opcode: str) -> int:
    """The operand of an integer or a GET."""
    start = 2 if opcode[0] == "\x8a" else 1  # LONG1 has a length before its operand
    return int.from_bytes(opcode[start:].encode("latin-1"), "little")


def _kind(machine: Machine, spelling: tuple[str, ...]) -> _Kind:
    def recalled(gets: str) -> list[Any]:
        return [machine.recall(_number(get)) for get in _form_patterns()[1].findall(gets)]

    head, location, flag, outer_flag, hooks, outer_hooks, dtype_get = spelling
    function, tag, storage_class = recalled(head)
    v3 = recalled(dtype_get)
    inline = location[0] == "X"
    device = location[5 : -len(_PUT)] if inline else recalled(location)[0]
    element = element_type(storage_class)
    dtype = v3[0] if v3 else element or UINT8
    is_parameter = bool(outer_flag)
    usual = (
        named_by(function) == (known.TENSOR_V3 if v3 else known.TENSOR_V2)
        and set(map(named_by, recalled(hooks + outer_hooks))) == {known.ORDERED_DICT}
        and (type(tag), type(device), type(dtype)) == (str, str, DType)
        and (tag == "storage" and device != "meta" and dtype.kind != "quantized")
        and (not inline or ord(location[1]) == len(device))
        and not (is_parameter and flag == "\x88")
    )
    if not usual:
        raise _Unusual
    requires_grad = "\x88" in (flag, outer_flag)
    if requires_grad:
        check_differentiable(dtype)
    opcodes = _FIXED_OPCODES + len(v3) + _PARAMETER_OPCODES * is_parameter
    flags = inline, bool(v3), requires_grad, is_parameter
    return _Kind(tag, storage_class, element, dtype, device, *flags, opcodes)


# Taking each run

# A dtype's first use hides its other uses in the same window, and first uses come early.
_FIRST_WINDOW, _MAX_WINDOW = 8 * KiB, 256 * KiB
_MAX_UNACCOUNTED = 32_000  # opcodes
_WIDTH = len(_Form._fields)


_Run = list[int]
"""Its end in the pickle, its first and its last memo index, its number of opcodes, the range of its
rows in the batch, and the range of its values. numpy makes such lists faster than any class."""


class TensorRuns:
    """The runs of one pickle, found a window at a time."""

    def __init__(self, machine: Machine, storages: StorageTable) -> None:
        self._machine = machine
        self._storages = storages
        self._forms: _Forms | None = None
        self._batch: _Batch | None = None
        self._scanned = 0
        self._window = _FIRST_WINDOW

    def skip(self, position: int) -> int:
        """From a GET, gives the position to go on from: the same, unless a run starts there."""
        if position >= self._scanned:
            # The table learns its tag from the first storage.
            if len(self._machine.memo) < SHORT_MEMO or not self._storages.by_key:
                return position
            self._batch = self._look_ahead(position)
        batch = self._batch
        if batch is None or (run := batch.runs.get(position)) is None:
            return position
        return run[0] if self._take(batch, run) else position

    def _look_ahead(self, position: int) -> _Batch | None:
        machine = self._machine
        self._scanned = position + self._window
        self._window = min(4 * self._window, _MAX_WINDOW)
        found = _scan(machine.data, position, self._scanned, machine.memo)
        if found is None:
            return None
        if self._forms is None:
            self._forms = _Forms(machine)
        spellings = zip(found.heads, found.tails, strict=True)
        forms: list[Any] = list(map(self._forms.__getitem__, spellings))
        return _make_batch(found, forms, self._storages)

    def _take(self, batch: _Batch, run: _Run) -> bool:
        machine, stack, by_key = self._machine, self._machine.stack, self._storages.by_key
        _, first_put, last_put, opcodes, start, stop, first_value, last_value = run
        keys = batch.keys[start:stop]
        if first_put != len(machine.memo) or not by_key.keys().isdisjoint(keys):
            return False
        if batch.forms[start].is_parameter:
            if not stack or not _makes_parameter(stack[-1]):
                return False
            stack.pop()
        for row in range(start, stop):
            by_key[batch.keys[row]] = batch.storages[row]
        stack += batch.values[first_value:last_value]
        machine.memo += [batch.skipped] * (last_put + 1 - first_put)
        machine.opcodes += opcodes - 1  # The interpreter counts the GET.
        batch.taken.append(run)
        if machine.opcodes > _MAX_UNACCOUNTED:
            machine.account()
        return True


class _Batch(NamedTuple):
    """The usable tensors of one window, and the runs that they form."""

    keys: list[str]
    forms: list[_Form]
    storages: list[Storage]
    values: list[Any]  # what the runs push: the tensors, and the names between them
    runs: dict[int, _Run]  # by their start in the pickle
    taken: list[_Run]  # the runs that the interpreter came to, in order
    skipped: Skipped


def _make_batch(found: _Finds, forms: list[Any], table: StorageTable) -> _Batch | None:
    usable, keys, names = found.valid, found.keys, found.names
    if not (all(forms) and usable.all()):
        usable = usable & np.fromiter(map(bool, forms), bool, len(forms))
        picked = usable.tolist()
        keys, names, forms = (list(compress(column, picked)) for column in (keys, names, forms))
    # Unlike zip(*forms), this makes nothing that sets off the garbage collector.
    fields: list[Any] = list(chain.from_iterable(forms))
    views, sizes, elements, devices, flags, wrapped, opcodes, _ = [
        fields[column::_WIDTH] for column in range(_WIDTH)
    ]
    if not keys or len(set(keys)) < len(keys):
        return None
    storages = table.locate_many(keys, sizes, elements, devices)
    if storages is None:
        return None
    tensors = list(map(Tensor, storages, views))
    for tensor in compress(tensors, wrapped):
        tensor.requires_grad, tensor.is_parameter = False, True
    for tensor in compress(tensors, flags):
        tensor.requires_grad = True

    # What comes before a run's first tensor is not the run's: the interpreter has read it.
    joined = (found.follows & _shifted(usable, False))[usable]
    named = joined & np.fromiter(map(bool, names), bool, len(names))
    is_value = interleave(named.tolist(), [True] * len(names))
    values = list(compress(interleave(names, tensors), is_value))
    counts = np.array(opcodes) + named
    if any(wrapped):
        counts += joined & wrapped  # for the function

    firsts = np.flatnonzero(~joined)
    stops = np.append(firsts[1:], len(keys))
    first_puts, last_puts = found.first_puts[usable][firsts], found.last_puts[usable][stops - 1]
    counts = np.add.reduceat(counts, firsts) + last_puts + 1 - first_puts
    bounds = np.append(0, np.cumsum(named + 1))
    ends = found.ends[usable][stops - 1]
    columns = ends, first_puts, last_puts, counts, firsts, stops, bounds[firsts], bounds[stops]
    starts = found.starts[usable][firsts].tolist()
    runs = dict(zip(starts, np.array(columns).T.tolist(), strict=True))
    taken: list[_Run] = []
    fill = functools.partial(_fill_memo, taken, keys, forms, found.spelled[usable], values)
    return _Batch(keys, forms, storages, values, runs, taken, Skipped(fill))


def _fill_memo(
    taken: list[_Run],
    keys: list[str],
    forms: list[_Form],
    spelled: Array,
    values: list[Any],
    memo: list[Any],
    wanted: int,
) -> None:
    """Make the entries of the run that has the index `wanted`, but for any since replaced."""
    run = taken[bisect_right(taken, wanted, key=itemgetter(1)) - 1]
    _, first_put, _, _, row, _, first_value, last_value = run
    entries: list[Any] = []
    for value in values[first_value:last_value]:
        if type(value) is Tensor:
            entries += _entries_before(value, keys[row], forms[row])
            entries.append(value)
            row += 1
        elif spelled[row]:
            entries.append(value)
    for index, entry in enumerate(entries, first_put):
        if type(memo[index]) is Skipped:
            memo[index] = entry


def _entries_before(tensor: Tensor, key: str, form: _Form) -> list[Any]:
    """What a tensor's opcodes put in the memo before the tensor itself."""
    view, kind = form.view, form.kind
    # A string or tuple that the pickle spells again is another object.
    device = fresh(kind.device) if kind.inline_device else kind.device
    shape, stride = (*view.shape,), (*view.stride,)
    count = form.nbytes // (kind.element or UINT8).itemsize
    hooks: OrderedDict[Any, Any] = OrderedDict()
    requires_grad = kind.requires_grad and not kind.is_parameter
    args: Args = (tensor.storage, view.offset, shape, stride, requires_grad, hooks)
    if kind.v3:
        args += (view.dtype,)
    entries: list[Any] = [key, device] if kind.inline_device else [key]
    entries.append((kind.tag, kind.storage_class, key, device, count))
    if shape:
        entries += shape, stride
    entries += hooks, args
    if kind.is_parameter:
        inner, hooks = Tensor(tensor.storage, view), OrderedDict()
        entries += inner, hooks, (inner, kind.requires_grad, hooks)
    return entries
