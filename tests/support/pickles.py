"""Pickles of nested Python values, for the formats that torch no longer writes unaided.

Unlike in `opcodes`, bytes are a value here, and only `Code` is taken for opcodes.
"""

import struct

from . import opcodes
from .opcodes import LEGACY_MAGIC


class Code(bytes):
    """Opcodes, which `spell` passes through."""


def name(dotted):
    return Code(opcodes.name(dotted))


def call(function, *args):
    return Code((name(function) if type(function) is str else function) + spell(args) + b"R")


def new(kind, *args):
    return Code((name(kind) if type(kind) is str else kind) + spell(args) + b"\x81")


def built(target, state):
    return Code(target + spell(state) + b"b")


def record(kind, **fields):
    return built(new(kind), fields)


def persistent(identity):
    return Code(spell(identity) + b"Q")


def old_string(data):
    """Python 2's `str`."""
    return Code(b"T" + struct.pack("<I", len(data)) + data)


def spell(value):
    """Opcodes for a value, without a memo, so that they can be put together freely."""
    if type(value) is Code:
        return value
    if type(value) in (tuple, list):
        return b"(" + b"".join(map(spell, value)) + (b"t" if type(value) is tuple else b"l")
    if type(value) is dict:
        return b"(" + b"".join(spell(key) + spell(item) for key, item in value.items()) + b"d"
    return opcodes.value(value)


def dumps(value):
    return opcodes.whole(spell(value))


def storage_id(key, count, *view, kind="torch.FloatStorage"):
    return persistent(("storage", name(kind), key, "cpu", count, *view))


def dense(storage, shape, stride, offset=0):
    hooks = call("collections.OrderedDict")
    return call("torch._utils._rebuild_tensor_v2", storage, offset, shape, stride, False, hooks)


def counted(array):
    return struct.pack("<q", array.size) + array.tobytes()


def legacy(value, storages, keys=None):
    head = b"".join(map(dumps, (LEGACY_MAGIC, 1001, {"little_endian": True})))
    listed = dumps(list(storages) if keys is None else keys)
    return head + dumps(value) + listed + b"".join(map(counted, storages.values()))
