"""What torch found in the cases of each kind of tensor, and ways to build wrong ones."""

import json

import numpy as np

import ptfmt
from ptfmt._opaque import Global, Opaque

from .arrays import numpy_dtype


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


def reference(name):
    return Opaque(Global(*name.rsplit(".", 1)))


def opaque_call(name, *args):
    """A value that is saved as a call of one of torch's functions, however wrong its arguments."""
    return reference(name)._called("call", args)
