"""The unpickler's fast path: many plain tensors in one step.

Most of a checkpoint's pickle is one sequence of about 30 opcodes, repeated. When the interpreter
reaches one, `tensor_scan` finds the others ahead and `tensor_forms` checks them. Each run of
neighbours then replaces its opcodes with a single step. Whatever is unusual is left to the
instructions, so this module never decides that a pickle is bad.

The memo entries that a run defines are hardly ever used. They are made only if one is.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from ...dtypes import UINT8
from ...limits import KiB
from ...tensors.dense import Tensor
from ..opcodes import SHORT_MEMO, fresh
from .machine import Machine, Skipped
from .tensor_forms import Form, Forms
from .tensor_scan import scan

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
