"""Helpers for the tests of the kinds of tensor."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

import ptfmt
from ptfmt.opaque import Global, Opaque
from tests.support.arrays import numpy_dtype, saved

ROOT = Path(__file__).parents[2]
CASES = ROOT / "spec" / "cases"


def case(name):
    return CASES / "valid" / f"{name}.pt"


def cases(*tiers, validity="valid"):
    return [path for tier in tiers for path in sorted((CASES / validity / tier).glob("*.pt"))]


def case_id(path):
    return f"{path.parent.name}/{path.stem}"


def described(path):
    """What torch found in a case."""
    return json.loads(path.with_suffix(".json").read_text())


def described_x(path):
    return described(path)["value"]["items"][0][1]


def array_of(node):
    return np.frombuffer(bytes.fromhex(node["data"]), numpy_dtype(node["dtype"])).reshape(
        node["shape"]
    )


def both_ways(f):
    """The tensor "x" of a file, loaded and then lazy."""
    yield ptfmt.load(f)["x"]
    with ptfmt.open(f) as ck:
        yield ck["x"]


def saved_again(f, **options):
    with zipfile.ZipFile(io.BytesIO(f) if isinstance(f, bytes) else f) as archive:
        name = archive.namelist()[0].partition("/")[0]
    with ptfmt.open(f) as ck:
        return saved(ck.tree, name=name, allow_globals=ck.foreign_globals, **options)


def torch_loaded(torch, obj, **options):
    return torch.load(io.BytesIO(saved(obj, **options)), weights_only=True)


def run_python(*arguments, cwd):
    """The output of another interpreter, which imports the ptfmt that is under test."""
    environment = os.environ | {"PYTHONPATH": str(Path(ptfmt.__file__).parents[1])}
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=cwd, env=environment, text=True
    )


def call(name, *args):
    """A value that is saved as a call of one of torch's functions, however wrong its arguments."""
    return reference(name)._called("call", args)


def reference(name):
    return Opaque(Global(*name.rsplit(".", 1)))


def ramp(*shape, dtype="float32"):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def repeated(number, *shape, dtype="int64"):
    """A tensor of any size that stores one element."""
    storage = ptfmt.Storage.from_array(np.array([number], dtype))
    return ptfmt.Tensor.from_storage(storage, dtype, shape, [0] * len(shape))
