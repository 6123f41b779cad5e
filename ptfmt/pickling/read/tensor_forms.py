"""Making sense of a plain tensor's opcodes in one step, as the instructions and builders would."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...dtypes import UINT8, DType
from ...errors import Error
from ...storage.view import Shape, View, check_fits, check_size
from ...tensors.base import check_differentiable
from ..globals import known
from ..globals.known import named_by
from .context import ITEM_COST
from .machine import Machine
from .persistent import element_type
from .tensor_scan import BYTE, GET, PUT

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
