"""Sample arrays and views, and comparing them bit for bit."""

import numpy as np
import pytest

import ptfmt

from .marks import HAS_ML_DTYPES

if HAS_ML_DTYPES:
    import ml_dtypes

NUMPY_NAMES = [
    *("float64", "float32", "float16", "complex128", "complex64", "bool"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
]
_ALL_ML_NAMES = [
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "complex32"),
]
ML_NAMES = [name for name in _ALL_ML_NAMES if HAS_ML_DTYPES and hasattr(ml_dtypes, name)]
BFLOAT16 = "bfloat16" if HAS_ML_DTYPES else "float16"
"""For samples that many tests share, which should not all be lost where ml_dtypes is missing."""


def ml_type(name):
    """A type of ml_dtypes. Without that package, the test is skipped."""
    return getattr(pytest.importorskip("ml_dtypes"), name)


def ml_cases(make):
    """The list that `make` builds from ml_dtypes, or an empty one without that package."""
    return make(ml_dtypes) if HAS_ML_DTYPES else []


def numpy_dtype(name):
    return np.dtype(ml_type(name) if name in _ALL_ML_NAMES else name)


def random_array(shape, name, seed=0):
    """Arbitrary bit patterns, NaNs included."""
    dtype = numpy_dtype(name)
    top = 2 if name == "bool" else 256
    count = int(np.prod(shape)) * dtype.itemsize
    octets = np.random.default_rng(seed).integers(0, top, count, np.uint8)
    return octets.view(dtype).reshape(shape).copy()


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def ramp(*shape, dtype="float32", start=1):
    """Consecutive numbers. They start from 1, so that none looks like unwritten space."""
    return np.arange(start, start + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def arange(*shape, dtype="float32"):
    """A ramp whose values are their own positions."""
    return ramp(*shape, dtype=dtype, start=0)


def same(found, expected):
    """`same_bits` for lazy tensors, scalars and whatever else numpy can convert."""
    return same_bits(np.asarray(found), np.asarray(expected))


def view(base, shape, stride, offset=0, storage=None):
    storage = storage or ptfmt.Storage.from_array(base)
    return ptfmt.Tensor.from_storage(storage, base.dtype, shape, stride, offset)


def training_state():
    shared = arange(4, 3)
    return {
        "epoch": 3,
        "config": {"lr": 0.5, "layers": [1, 2]},
        "model": {"embed.weight": shared, "fc.bias": ramp(3, start=50), "head.weight": shared},
        "optimizer": {"state": {0: {"step": arange(1, dtype="int64")}}, "groups": [{"lr": 0.5}]},
    }


def repeated(number, *shape, dtype="int64"):
    """A tensor of any size that stores one element."""
    storage = ptfmt.Storage.from_array(np.array([number], dtype))
    return ptfmt.Tensor.from_storage(storage, dtype, shape, [0] * len(shape))


def many_tensors(count):
    values = np.arange(count * 256, dtype=np.float32).reshape(count, 256)
    return {f"model.layers.{n}.weight": values[n] for n in range(count)}
