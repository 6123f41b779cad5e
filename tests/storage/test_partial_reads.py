"""Partial reads give what numpy would, and read little else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import ptfmt
from ptfmt._storage.storage import ArrayStore
from tests.support.arrays import same_bits
from tests.support.saving import saved
from tests.support.streams import CountingFile


@st.composite
def lazy_views(draw):
    """A lazy tensor, with tiny read sizes so that every way of gathering is used, and numpy's."""
    flat = np.arange(3000, dtype=np.int16)
    shape = draw(st.lists(st.integers(0, 6), max_size=4))
    if draw(st.booleans()):
        stride = [draw(st.integers(0, 140)) for _ in shape]
        offset = draw(st.integers(0, 99))
    else:
        flat = flat[: int(np.prod(shape))]
        permuted = flat.reshape(shape).transpose(draw(st.permutations(range(len(shape)))))
        shape, stride, offset = permuted.shape, [step // 2 for step in permuted.strides], 0
    view = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(flat), "int16", shape, stride, offset)
    lazy = ptfmt.open(saved(view, whole_storages=True))[""]
    piece, gap = draw(st.sampled_from([2, 14, 256, 1 << 20])), draw(st.sampled_from([0, 8, 1024]))
    store = lazy.storage._store
    store.hints = store.hints._replace(piece=piece, gap=gap)
    return lazy, np.lib.stride_tricks.as_strided(flat[offset:], shape, [2 * s for s in stride])


@given(lazy_views(), st.data())
def test_basic_indices(pair, data):
    lazy, array = pair
    for _ in range(5):
        index = data.draw(basic_indices(array.shape, allow_newaxis=True))
        assert type(lazy[index]) is type(array[index])
        assert same_bits(lazy[index], array[index])


@given(lazy_views(), st.sampled_from("CF"), st.sampled_from([1, 2, -1]))
def test_read_into_any_array(pair, order, step):
    lazy, array = pair
    whole = np.full([abs(step) * size for size in array.shape], -1, np.int16, order)
    out = whole[(*[slice(None, None, step)] * array.ndim, ...)]
    assert lazy.read_into(out) is out
    assert same_bits(out, array)
    assert np.count_nonzero(whole != -1) == array.size


@given(st.data())
def test_compacting_an_array_from_any_byte(data):
    array = np.arange(240, dtype=">i4").reshape(4, 5, 12)[::-1, 1:, ::3].transpose(1, 0, 2)
    expected = array.astype("<i4").tobytes()
    start = data.draw(st.integers(0, len(expected)))
    out = bytearray(data.draw(st.integers(0, len(expected) - start)))
    ArrayStore(array).read_into(None, start, memoryview(out), None)
    assert out == expected[start : start + len(out)]


GRID = np.arange(60.0).reshape(5, 4, 3)


@pytest.mark.parametrize(
    "index",
    [
        [3, 0, -1],
        np.array([[0, 1], [4, 4]]),
        ([1, 2], slice(1, None)),
        ([1, 2], ..., 0),
        ([1, 2], [0, 3]),
        (slice(None), [2, 0]),
        GRID > 20,
        [],
        True,
    ],
)
def test_advanced_indices(index):
    assert same_bits(ptfmt.open(saved(GRID))[""][index], GRID[index])


@pytest.mark.parametrize("index", [5, -6, (0, 0, 0, 0), (..., ...), [9], 1.5, "a"])
def test_bad_indices(index):
    with pytest.raises(IndexError):
        ptfmt.open(saved(GRID))[""][index]


@pytest.mark.parametrize(
    "index", [7, slice(100, 110), (slice(None), slice(8, 24)), (3, 4), [5, 900], slice(0, None, 99)]
)
@pytest.mark.parametrize("verify", [False, True])
def test_a_slice_reads_only_its_bytes_once_its_storage_is_checked(index, verify):
    matrix = np.arange(1000 * 1024, dtype=np.float32).reshape(1000, 1024)
    file = CountingFile(saved({"w": matrix}))
    ck = ptfmt.open(file, verify=verify)
    assert file.bytes_read < 4096
    if verify:
        assert same_bits(ck["w"][index], matrix[index])
        assert matrix.nbytes < file.bytes_read < matrix.nbytes + matrix[index].nbytes + 4096
    file.bytes_read = 0
    assert same_bits(ck["w"][index], matrix[index])
    assert file.bytes_read <= matrix[index].nbytes + 200


@pytest.mark.parametrize("piece", [12, 13, 40, 64, 100, 4096])
@pytest.mark.parametrize("index", [np.s_[:, 2:5], np.s_[3:9, -3:], np.s_[::3, 0], np.s_[::2, :3]])
def test_the_first_columns_are_taken_from_what_the_check_reads(index, piece):
    matrix = np.arange(20 * 10, dtype=np.float32).reshape(20, 10)
    tensor = ptfmt.open(saved({"w": matrix}))["w"]
    store = tensor.storage._store
    store.hints = store.hints._replace(piece=piece, gap=0)
    assert same_bits(tensor[index], matrix[index])


def test_a_first_slice_of_columns_reads_each_byte_once():
    matrix = np.arange(3000 * 1000, dtype=np.float32).reshape(3000, 1000)
    file = CountingFile(saved({"w": matrix}))
    tensor = ptfmt.open(file)["w"]
    assert same_bits(tensor[:, 100:600], matrix[:, 100:600])
    assert file.bytes_read < matrix.nbytes + 4096


def test_repeated_elements_are_not_copied():
    storage = ptfmt.Storage.from_array(np.arange(10_000, dtype=np.float32))
    file = saved(
        ptfmt.Tensor.from_storage(storage, "float32", (2**40, 2), (0, 5000)), whole_storages=True
    )
    lazy = ptfmt.open(file)[""]
    assert lazy.numpy()[2**39].tolist() == ptfmt.load(file)[2**39].tolist() == [0, 5000]
    with pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
        np.asarray(lazy, np.float64)


@pytest.mark.parametrize("out", [np.empty((5, 4, 3), "f4"), np.empty(60), GRID.astype(">f8"), []])
def test_read_into_never_casts_or_reshapes(out):
    with pytest.raises(ptfmt.UnsupportedError, match="read_into needs"):
        ptfmt.open(saved(GRID))[""].read_into(out)


def test_single_values():
    ck = ptfmt.open(saved({"step": np.array(7.5), "off": np.array([False]), "grid": GRID}))
    assert (float(ck["step"]), int(ck["step"]), bool(ck["off"])) == (7.5, 7, False)
    with pytest.raises(ValueError, match="60 elements"):
        bool(ck["grid"])
