"""Sample files, and readers that owe nothing to ptfmt."""

import json
from pathlib import Path

import numpy as np

import ptfmt

ROOT = Path(__file__).parents[2]
CASES = ROOT / "spec" / "cases" / "valid"


def case(name):
    return CASES / f"{name}.pt"


def ramp(*shape, dtype="float32", start=0):
    return np.arange(start, start + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def saved(path, obj, **options):
    ptfmt.save(obj, path, **options)
    return Path(path)


def view(base, shape, stride, offset=0, storage=None):
    storage = storage or ptfmt.Storage.from_array(base)
    return ptfmt.Tensor.from_storage(storage, base.dtype, shape, stride, offset)


def flip(path, array, at=0):
    """Damage one bit of the place in a file where an array's bytes lie."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(array.tobytes()) + at] ^= 1
    Path(path).write_bytes(data)


def safetensors(path):
    """The metadata, and (dtype, shape, bytes) by name, read as the format's README describes."""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), data[start:]
    metadata = header.pop("__metadata__")
    found = {
        name: (entry["dtype"], entry["shape"], body[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }
    assert start % 8 == 0 and sum(len(entry[2]) for entry in found.values()) == len(body)
    return metadata, found


def training_state():
    shared = ramp(4, 3)
    return {
        "epoch": 3,
        "config": {"lr": 0.5, "layers": [1, 2]},
        "model": {"embed.weight": shared, "fc.bias": ramp(3, start=50), "head.weight": shared},
        "optimizer": {"state": {0: {"step": ramp(1, dtype="int64")}}, "groups": [{"lr": 0.5}]},
    }
