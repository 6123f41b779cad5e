"""Holds the unpickler's fast path equal to the interpreter, down to the memo."""

import io
from collections import OrderedDict

import numpy as np

import ptfmt
from ptfmt._formats.reading import Reading
from ptfmt._pickling.read.machine import Machine, Skipped
from ptfmt._pickling.read.persistent import StorageTable
from ptfmt._pickling.read.unpickler import INSTRUCTIONS, add_fast_paths
from ptfmt._storage.storage import Store
from tests.support.archives import unzipped

from .oracle import LIMITS, check_refusal

# The fast path starts once memo indices take four bytes. No mutation is spent on getting there.
_FILLER = [str(number) + "!" for number in range(260)]
_STORE = Store()
_FILLED = 261  # entries: the outer list and the strings


class _AnyStorages(StorageTable):
    def locate(self, key, nbytes, dtype, device):
        return ptfmt.Storage(_STORE, key, nbytes, dtype, device)

    def locate_many(self, *columns):
        return list(map(self.locate, *columns))


def seeds():
    def tensor(shape, dtype="float32", **options):
        return ptfmt.tensor(np.zeros(shape, dtype), **options)

    shapes = [(2, 3), (), (114,), (1, 2, 3), (1, 1, 1, 2), (0, 70_000), (2, 3), (0, 1 << 33)]
    plain = [tensor(shape) for shape in shapes]
    mixed = [
        *(tensor((2,), device="cuda:1", requires_grad=True) for _ in range(3)),
        *(tensor((3, 1), "uint16") for _ in range(3)),
        *(tensor((2,), parameter=True) for _ in range(2)),
    ]
    named = OrderedDict((f"layer.{number}", value) for number, value in enumerate(plain))
    nested = {
        number: {"step": a, "avg": b} for number, (a, b) in enumerate([plain[:2], plain[2:4]])
    }
    shared = [named, [*named], plain[3], plain[2].storage]
    parameters = {key: tensor((2,), parameter=True, requires_grad=True) for key in named}
    words = [f"w{number}é"[number % 3 :] for number in range(400)]
    values = [dict(zip(words, range(-9, 80_000, 200), strict=False)), [0.5] * 20, [*range(20)]]
    versions = {word: {"version": 1} for word in words}
    others = [[*plain[:3], other] for other in (words, values, versions)]
    for state in (plain, mixed, named, nested, shared, [named, parameters], *others):
        file = io.BytesIO()
        ptfmt.save([*_FILLER, state], file)
        yield unzipped(file.getvalue())["archive/data.pkl"].partition(b"259!")[2][5:]


def compare(tail):
    fast, plain = (_outcome(tail, fast) for fast in (True, False))
    assert fast == plain or ptfmt.LimitError in (fast[0], plain[0])  # fewer steps are charged


def _outcome(tail, fast):
    reading = Reading(limits=LIMITS)
    machine = Machine(tail, 0, reading.context, _AnyStorages())
    machine.protocol, machine.memo = 2, [[], *_FILLER]
    machine.frames, machine.frames_height = [[machine.memo[0]]], 2  # as after the list's MARK
    if fast:
        add_fast_paths(machine, machine.storages)
    try:
        value, end = machine.run(INSTRUCTIONS)
    except ptfmt.Error as error:
        check_refusal(error)
        return type(error), str(error)
    for index, entry in enumerate(machine.memo):
        if isinstance(entry, Skipped):
            entry.fill(machine.memo, index)
    left = [value, machine.memo[_FILLED:], machine.stack, machine.frames, machine.scattered]
    return _picture([*left, machine.storages.by_key]), end, reading.budget._spent["opcodes"]


def _picture(root):
    """Every value reached, in order, with those that can change numbered to show their sharing."""
    numbers, lines, waiting = {}, [], [root]
    while waiting and len(lines) < 20_000:
        node = waiting.pop()
        if isinstance(node, (list, dict, ptfmt.BaseTensor, ptfmt.Storage, ptfmt.Opaque)):
            if id(node) in numbers:
                lines.append(numbers[id(node)][0])
                continue
            numbers[id(node)] = len(numbers), node
        if isinstance(node, (ptfmt.BaseTensor, ptfmt.Opaque)):
            members = [part for item in sorted(vars(node).items()) for part in item]
        elif isinstance(node, ptfmt.Storage):
            members = [node._slot, node.nbytes, node.dtype, node.device]
        elif isinstance(node, dict):
            members = [*node, *node.values(), *getattr(node, "__dict__", {}).items()]
        elif isinstance(node, (list, tuple)):
            members = node
        else:
            members = ()
            lines.append(repr(node) if " at 0x" not in repr(node) else None)
        lines.append((type(node), len(members)))
        waiting += members
    return lines
