"""Hypothesis strategies for arrays, and for the structures that hold them."""

from collections import Counter, OrderedDict

from hypothesis import strategies as st

import ptfmt

from .arrays import ML_NAMES, NUMPY_NAMES, random_array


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
