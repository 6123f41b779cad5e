"""Random compositions of the lazy functions, held to numpy's values and to torch's bytes."""

import math
import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt import lazy
from tests.support.arrays import ML_NAMES, NUMPY_NAMES, numpy_dtype, same
from tests.support.saving import saved, to_torch, torch_saved

# These hold every small whole number exactly, so numpy and torch cast alike among them.
EXACT = [name for name in NUMPY_NAMES if name != "bool"] + ["bfloat16"]
NAMES = NUMPY_NAMES + ML_NAMES
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 6, 0]), max_size=4).map(tuple)


class Sliceable:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, slices):
        return self.array[slices]


def choose(first, second):
    """Works on every dtype, and shows any mismatch between the two blocks."""
    return np.where(
        np.ascontiguousarray(second).view("u1")[..., :: second.itemsize] % 2, first, second
    )


def chosen(first, second):
    first, second = np.broadcast_arrays(first, second)
    return choose(first.reshape(-1), second.reshape(-1)).reshape(first.shape)


@st.composite
def keys(draw, shape):
    items = []
    for size in shape[: draw(st.integers(0, len(shape)))]:
        steps = st.sampled_from([1, 2, 3, 5, -1, -2]).map(lambda step: slice(None, None, step))
        integers = st.integers(-size, size - 1) if size else steps
        items.append(draw(st.one_of(steps, steps, st.slices(size), integers)))
        if draw(st.integers(0, 7)) == 7 and len(shape) < 5:
            items.append(None)
    return (*items, ...)


@st.composite
def operands(draw, shape, name):
    """(a tensor or array, its values)."""
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = numpy_dtype(name)
    if name in EXACT:
        values = np.asarray(generator.integers(0, 128, shape)).astype(dtype)
    else:
        bits = generator.integers(
            0, 2 if name == "bool" else 100, math.prod(shape) * dtype.itemsize
        )
        values = bits.astype("u1").view(dtype).reshape(shape)
    way = draw(st.sampled_from(["file", "transposed", "array", "foreign", "negated"]))
    if way == "array":
        return values, values
    if way == "foreign":
        return lazy.from_array(Sliceable(values)), values
    if way == "negated" and name in ("float32", "int16", "complex64"):
        t = ptfmt.open(saved({"w": np.asarray(-values.conj())}))["w"]
        t._neg, t._conj = True, name == "complex64"
        return t, values
    stored = values.T.copy().T if way == "transposed" else values
    return ptfmt.open(saved({"w": stored}))["w"], values


@st.composite
def compositions(draw):
    t, values = draw(operands(draw(shapes), draw(st.sampled_from(NAMES))))
    for _ in range(draw(st.integers(1, 7))):
        step = draw(st.sampled_from(["apply", "reshape", "transpose", "index", "join", "cast"]))
        name, shape = values.dtype.name, values.shape
        if step == "index":
            key = draw(keys(shape))
            t, values = lazy.index(t, key), values[key]
        elif step == "reshape":
            sizes, left = [], values.size
            for _ in range(draw(st.integers(0, 3))):
                sizes.append(draw(st.sampled_from([n for n in range(1, 13) if left % n == 0])))
                left //= sizes[-1]
            t, values = lazy.reshape(t, (*sizes, -1)), values.reshape(*sizes, left)
        elif step == "cast" and name in EXACT:
            target = draw(
                st.sampled_from([n for n in EXACT if "complex" in n or "complex" not in name])
            )
            t, values = lazy.astype(t, target), values.astype(numpy_dtype(target))
        elif step == "join" and shape:
            axis = draw(st.integers(0, len(shape) - 1))
            other_shape = (*shape[:axis], draw(st.integers(0, 3)), *shape[axis + 1 :])
            other, more = draw(operands(other_shape, name))
            t = lazy.concatenate([t, other, t], axis)
            values = np.concatenate([values, more, values], axis)
        elif step == "apply":
            other_shape = [draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, 1)) :]]
            other, more = draw(operands(tuple(other_shape), name))
            t, values = lazy.elementwise(choose, other, t, dtype=name), chosen(more, values)
        else:
            axes = draw(st.permutations(range(len(shape))))
            t, values = lazy.transpose(t, axes), values.transpose(axes)
    return t, values


def tiny_limits():
    """Small tensors then go through every path that large ones do, tiles included."""
    return [
        mock.patch("ptfmt._lazy.store.CHUNK", 3),
        mock.patch("ptfmt._lazy.store._MIN_BLOCK", 1),
        mock.patch("ptfmt._storage.gather.PIECE", 0),
        mock.patch("ptfmt._storage.gather._BLOCK", 256),
        mock.patch("ptfmt._storage.tiles._MIN_TILE_ROW", 2),
        mock.patch("ptfmt._storage.tiles._SIDE", 2),
    ]


@pytest.fixture(params=["usual", "tiny"])
def limits(request):
    for patch in tiny_limits() if request.param == "tiny" else []:
        patch.start()
        request.addfinalizer(patch.stop)


@given(data=st.data())
def test_compositions_and_their_slices_equal_numpys(limits, data):
    t, values = data.draw(compositions())
    assert same(t.numpy(), values)
    assert same(t.read_into(np.empty(t.shape, t.dtype, order="F")), values)
    assert same(ptfmt.load(saved({"t": t}))["t"], values)
    assert same(pickle.loads(pickle.dumps(t)), values)
    for _ in range(3):
        key = data.draw(keys(values.shape))
        assert same(t[key], values[key])


@pytest.mark.torch
@given(made=compositions())
def test_the_saved_bytes_are_torchs(torch, made):
    t, values = made
    theirs = to_torch(torch, np.array(values, order="C", ndmin=1).reshape(-1)).reshape(values.shape)
    theirs = theirs.clone(memory_format=torch.contiguous_format)
    assert saved({"t": t}) == torch_saved(torch, {"t": theirs})


@given(data=st.data())
def test_any_view_of_a_reshaped_computation(data):
    """Such a view is no box of what is computed, so it has to be cut into several."""
    values = np.arange(360, dtype=np.int32)
    layouts = st.sampled_from([(360,), (120, 3), (4, 9, 10), (2, 180), (6, 1, 5, 4, 3), (18, 20)])
    first, second = data.draw(layouts), data.draw(layouts)
    asked = []

    def block(slices):
        asked.extend(values.reshape(first)[slices].flat)
        return values.reshape(first)[slices]

    key = data.draw(keys(second))
    expected = values.reshape(second)[key]
    assert same(lazy.reshape(lazy.from_function(block, first, "int32"), second)[key], expected)
    assert sorted(asked) == sorted(expected.flat)
