"""Inputs for the formats that torch no longer writes, or writes only with a cluster."""

import io
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ptfmt

CASES = Path(__file__).parents[2] / "spec" / "cases" / "valid"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class Code(bytes):
    """Opcodes, which `spell` passes through."""


def name(dotted):
    module, _, qualname = dotted.rpartition(".")
    return Code(f"c{module}\n{qualname}\n".encode())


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
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 3)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def dumps(value):
    return b"\x80\x02" + spell(value) + b"."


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


def saved(value, **options):
    file = io.BytesIO()
    ptfmt.save(value, file, **options)
    return file.getvalue()


def torch_saved(torch, value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def zipped(records):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for path, data in records.items():
            archive.writestr(path, data)
    return file.getvalue()


def ramp(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)


def same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    alike = (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return alike and found.tobytes() == expected.tobytes()


def assert_no_cut_or_flip_escapes(data):
    """Damage gives a ptfmt error or some result, and a file cut short always gives an error."""
    step = len(data) // 400 + 1
    for at in range(0, len(data), step):
        with pytest.raises(ptfmt.Error):
            ptfmt.load(data[:at])
        for mask in (0x01, 0x80):
            try:
                ptfmt.load(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
            except ptfmt.Error:
                continue


class CountingFile(io.RawIOBase):
    def __init__(self, data):
        self._file, self.bytes_read = io.BytesIO(data), 0

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, *args):
        return self._file.seek(*args)

    def readinto(self, out):
        count = self._file.readinto(out)
        self.bytes_read += count
        return count
