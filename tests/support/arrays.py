"""Helpers and hypothesis strategies for the tests of reading and writing."""

import io
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import ptfmt

CASES = Path(__file__).parents[2] / "spec" / "cases" / "valid"

NUMPY_NAMES = [
    *("float64", "float32", "float16", "complex128", "complex64", "bool"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
]
ML_NAMES = [
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", *(["complex32"] if hasattr(ml_dtypes, "complex32") else [])),
]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name) if name in ML_NAMES else name)


def saved(obj, **options):
    file = io.BytesIO()
    ptfmt.save(obj, file, **options)
    return file.getvalue()


def torch_saved(torch, obj):
    file = io.BytesIO()
    torch.save(obj, file)
    return file.getvalue()


def random_array(shape, name, seed=0):
    """Arbitrary bit patterns, NaNs included."""
    dtype = numpy_dtype(name)
    top = 2 if name == "bool" else 256
    count = int(np.prod(shape)) * dtype.itemsize
    octets = np.random.default_rng(seed).integers(0, top, count, np.uint8)
    return octets.view(dtype).reshape(shape).copy()


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def to_torch(torch, value, seen=None):
    """The same structure, with the same sharing, with `torch.from_numpy` of each array."""
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = _convert(torch, value, lambda member: to_torch(torch, member, seen))
    return seen[id(value)]


def _convert(torch, value, again):
    if isinstance(value, np.ndarray):
        if value.dtype.name not in ML_NAMES:
            return torch.from_numpy(value)
        as_integers = torch.from_numpy(value.view(f"i{value.itemsize}"))
        storage = as_integers.untyped_storage()
        tensor = torch.empty(0, dtype=getattr(torch, value.dtype.name))
        return tensor.set_(storage, 0, as_integers.shape, as_integers.stride())
    if type(value) in (list, tuple):
        return type(value)(map(again, value))
    if type(value) in (dict, OrderedDict):
        table = type(value)((key, again(member)) for key, member in value.items())
        if type(value) is OrderedDict:
            vars(table).update({name: again(member) for name, member in vars(value).items()})
        return table
    if isinstance(value, ptfmt.Size):
        return torch.Size(value)
    if isinstance(value, ptfmt.Device):
        return torch.device(str(value))
    if isinstance(value, (ptfmt.DType, ptfmt.TensorLayout, ptfmt.QScheme)):
        return getattr(torch, value.name)
    return value


@st.composite
def arrays(draw):
    """Arrays that fill their memory in some order, which are saved as they are."""
    shape = draw(st.lists(st.integers(0, 4), max_size=5))
    name = draw(st.sampled_from(NUMPY_NAMES + ML_NAMES))
    array = random_array(shape, name, draw(st.integers(0, 9)))
    return array.transpose(draw(st.permutations(range(len(shape))))) if shape else array


texts = st.text(max_size=4) | st.sampled_from(["cpu", "storage", "latin1", "0", "a", "\ud800"])
keys = texts | st.integers(-300, 70000) | st.none() | st.tuples(st.integers(0, 3), texts)
leaves = st.one_of(
    arrays(),
    arrays(),
    keys,
    st.booleans(),
    st.floats(),
    st.integers(-(2**80), 2**80),
    st.complex_numbers(),
    st.binary(min_size=1, max_size=3),
    st.binary(max_size=3).map(bytearray),
    st.sets(st.integers(0, 99) | texts, max_size=6),
    st.lists(texts, max_size=3).map(Counter),
    st.lists(st.integers(0, 9), max_size=4).map(ptfmt.Size),
    st.sampled_from(["cpu", "cuda:1", "meta"]).map(ptfmt.Device),
    st.sampled_from(NUMPY_NAMES).map(ptfmt.DType),
    st.sampled_from(["strided", "sparse_coo"]).map(ptfmt.TensorLayout),
    st.just(ptfmt.QScheme("per_tensor_affine")),
)


def _with_metadata(table):
    ordered = OrderedDict(table)
    ordered._metadata = OrderedDict((str(n), {"version": 1}) for n in range(len(table)))
    return ordered


def _containers(members):
    tables = st.dictionaries(keys, members, max_size=4)
    return st.one_of(
        st.lists(members, max_size=4),
        st.lists(members, max_size=5).map(tuple),
        st.lists(members, max_size=2).map(lambda items: items * 2),  # shared objects
        tables,
        tables.map(OrderedDict),
        tables.map(_with_metadata),
    )


structures = st.recursive(leaves, _containers, max_leaves=20)

FULL_MEMO = [str(n) + "!" for n in range(300)]
"""Put first, this brings on four-byte memo indices, and with them the fast paths."""
