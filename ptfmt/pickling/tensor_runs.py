"""The unpickler's fast path: many plain tensors in one step.

Most of a state_dict's pickle is one run of about 30 opcodes, repeated. After each tensor, a
regular expression looks for more such runs, and the checks that the instructions would make are
made on all of them together. If anything is unusual, nothing is changed and the instructions take
over for good, so this module never decides that a pickle is bad.

The memo entries that the runs define are hardly ever used. They are made only if one is.
"""

from __future__ import annotations

import functools
import re
from collections import OrderedDict
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..limits import KiB
from ..model.base import check_differentiable
from ..model.dtypes import UINT8, DType
from ..model.tensor import Tensor
from ..model.view import View, check_fits, checked_view
from . import known
from .context import ITEM_COST
from .known import named_by
from .machine import Machine, Skipped
from .persistent import element_type

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}))"
_TUPLE = rb"%b{1,3}[\x85-\x87]|\(%b{0,32}t" % (_INT, _INT)
_PUT = rb"r(....)"
_NAME = rb"X(.)\0\0\0([^\0]*)" + _PUT
_TENSOR = b"".join(
    [
        rb"(%b\(\(%b%b)" % (_GET, _GET, _GET),  # the function, "storage" and the storage class
        rb"X(.)\0\0\0([0-9]+)" + _PUT,  # the key
        rb"(?:X(.\0\0\0[a-z]+:[0-9]+)%b)?" % _PUT,  # a device such as "cuda:0"
        rb"(%b?%b)t%bQ" % (_GET, _INT, _PUT),  # any other device, and the element count
        rb"(%b(?:%b|\)))(?:%b)?" % (_INT, _TUPLE, _PUT),  # the offset and shape
        rb"(%b|\))(?:%b)?" % (_TUPLE, _PUT),  # the stride
        rb"([\x88\x89]%b)\)R%b" % (_GET, _PUT),  # requires_grad and the hooks
        rb"(%b?)t%bR%b" % (_GET, _PUT, _PUT),  # the dtype, if the storage is untyped
    ]
)
_FORM_GROUPS = (0, 4, 6, 8, 10, 12, 14)
_PUT_GROUPS = (3, 5, 7, 9, 11, 13, 15, 16)
_NAME_GROUPS = 3
_REACH = 256 * KiB  # twice a batch of 1000 tensors


@functools.cache
def _pattern(named: bool) -> re.Pattern[bytes]:
    # The last alternative swallows the rest, so that matches can only be consecutive.
    return re.compile((_NAME if named else b"") + _TENSOR + b"|.+", re.DOTALL)


class _Unusual(Exception):
    pass


class _Form(NamedTuple):
    """What tensors with the same opcodes, but for their key, have in common."""

    view: View
    nbytes: int
    element: DType | None
    device: str
    requires_grad: bool
    opcodes: int
    cost: int
    identity: tuple[Any, ...]  # the tag and class that start the persistent id, and its count
    inline_device: bool
    v3: bool


class TensorRuns:
    """Called with the position after a tensor; returns the position to go on from."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._forms: dict[tuple[bytes, ...], _Form] = {}
        self._tokens = re.compile(rb"%b|%b|." % (_GET, _INT), re.DOTALL).findall

    def __call__(self, position: int) -> int:
        data = self._machine.data
        named = data.startswith(b"X", position)
        if not (named or data.startswith((b"h", b"j"), position)):
            return position
        matches = list(_pattern(named).finditer(data, position, position + _REACH))
        if matches[-1].lastindex is None:
            matches.pop()
        if len(matches) < 2:
            return position
        try:
            self._accept(list(zip(*[match.groups(b"") for match in matches], strict=True)), named)
        except _Unusual:
            self._machine.skip_ahead = None
            return position
        return matches[-1].end()

    def _accept(self, columns: list[tuple[bytes, ...]], named: bool) -> None:
        machine, names = self._machine, None
        put_columns = []
        if named:
            names = _strings(columns[0], columns[1])
            put_columns, columns = [columns[2]], columns[_NAME_GROUPS:]
        put_columns += [columns[group] for group in _PUT_GROUPS]
        puts = b"".join(chain.from_iterable(zip(*put_columns, strict=True)))
        first, count = len(machine.memo), len(puts) // 4
        if puts != np.arange(first, first + count, dtype="<u4").tobytes():
            raise _Unusual
        spellings = list(zip(*[columns[group] for group in _FORM_GROUPS], strict=True))
        for spelling in set(spellings).difference(self._forms):
            self._forms[spelling] = self._decode(*spelling)
        forms = list(map(self._forms.__getitem__, spellings))
        views, sizes, elements, devices, flags, opcodes, costs, *_ = zip(*forms, strict=True)
        ranks = [len(view.shape) > 0 for view in views]
        if not list(map(bool, columns[9])) == list(map(bool, columns[11])) == ranks:
            raise _Unusual  # an empty tuple is never given a PUT, and any other always is
        keys = _strings(columns[1], columns[2])
        storages = machine.storages and machine.storages.load_many(keys, sizes, elements, devices)
        if not storages:
            raise _Unusual

        tensors = list(map(Tensor, storages, views))
        if any(flags):
            for tensor, requires_grad in zip(tensors, flags, strict=True):
                tensor.requires_grad = requires_grad
        machine.stack += tensors if names is None else _interleave(names, tensors)
        machine.memo += [_Run(first, names, keys, forms, tensors)] * count
        machine.context.budget.repeat(sum(costs), "checking tensors")
        machine.account(sum(opcodes) + count + len(names or ()))

    def _decode(self, *spelling: bytes) -> _Form:
        """Make sense of the opcodes of one tensor, as the instructions and builders would."""
        head, inline, count, geometry, stride, flag, dtype = spelling
        try:
            function, _, _, tag, kind = self._values(head)
            *device, elements = self._values(count)
            offset, *shape = self._values(geometry)
            requires_grad, hooks = self._values(flag)
            v3 = self._values(dtype)
            element = element_type(kind)
            if inline:
                device += _strings([inline[:1]], [inline[4:]])
            usual = (
                named_by(function) == (known.TENSOR_V3 if v3 else known.TENSOR_V2)
                and named_by(hooks) == known.ORDERED_DICT
                and [type(text) for text in (tag, *device)] == [str, str]
                and (tag == "storage" and device[0] != "meta" and elements >= 0)
                and all(type(value) is DType for value in v3)
            )
            viewed = v3[0] if v3 else element or UINT8
            if not usual or viewed.kind == "quantized":
                raise _Unusual
            strides = _items(self._values(stride))
            view = checked_view(viewed, _items(shape), strides, offset, self._machine.limits)
            nbytes = elements * (element.itemsize if element else 1)
            check_fits(view, nbytes)
            if requires_grad == b"\x88":
                check_differentiable(viewed)
        except Error:
            raise _Unusual from None
        opcodes = 17 + 2 * (len(view.shape) + (len(view.shape) > 3)) + len(v3) + 2
        cost = ITEM_COST * (4 + len(view.shape))
        rest = opcodes, cost, (tag, kind, elements), bool(inline), bool(v3)
        return _Form(view, nbytes, element, device[0], requires_grad == b"\x88", *rest)

    def _values(self, opcodes: bytes) -> list[Any]:
        """Integers and memo entries as values; any other opcode as its byte."""
        values: list[Any] = []
        for token in self._tokens(opcodes):
            code = token[0]
            if code in b"KM":
                values.append(int.from_bytes(token[1:], "little"))
            elif code in b"hj":
                values.append(self._machine.recall(int.from_bytes(token[1:], "little")))
            elif code in b"J\x8a":
                values.append(int.from_bytes(token[1 + (code != 74) :], "little", signed=True))
            else:
                values.append(token)
        return values


def _items(values: list[Any]) -> list[int]:
    """The items of a tuple of integers, if its closing opcode takes just those."""
    *items, close = values
    if close == b"t":
        return items[1:]
    if len(items) != (0 if close == b")" else close[0] - 0x84):
        raise _Unusual
    return items


def _strings(lengths: Any, texts: Any) -> list[str]:
    """Decode strings that hold no NUL, each of which must have the one-byte length given."""
    if list(map(len, texts)) != list(b"".join(lengths)):
        raise _Unusual
    try:
        return b"\0".join(texts).decode("utf-8", "surrogatepass").split("\0")
    except UnicodeDecodeError:
        raise _Unusual from None


def _interleave(names: list[str], tensors: list[Tensor]) -> list[Any]:
    both: list[Any] = names + names
    both[0::2], both[1::2] = names, tensors
    return both


class _Run(Skipped):
    def __init__(
        self,
        first: int,
        names: list[str] | None,
        keys: list[str],
        forms: list[_Form],
        tensors: list[Tensor],
    ) -> None:
        self._first, self._names, self._keys = first, names, keys
        self._forms, self._tensors = forms, tensors

    def fill(self, memo: list[Any]) -> None:
        entries: list[Any] = []
        for at, (key, form, tensor) in enumerate(
            zip(self._keys, self._forms, self._tensors, strict=True)
        ):
            view, (tag, kind, count) = form.view, form.identity
            shape, stride, hooks = (*view.shape,), (*view.stride,), OrderedDict[Any, Any]()
            args = (tensor.storage, view.offset, shape, stride, form.requires_grad, hooks)
            entries += [self._names[at], key] if self._names else [key]
            entries += [form.device] * form.inline_device
            entries += [(tag, kind, key, form.device, count), *([shape, stride] if shape else [])]
            entries += [hooks, (*args, view.dtype) if form.v3 else args, tensor]
        for index, entry in enumerate(entries, self._first):
            if memo[index] is self:
                memo[index] = entry
