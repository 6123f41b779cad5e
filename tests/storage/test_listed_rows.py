"""`t[list of rows]` gives what numpy gives, and reads neighbours together."""

import io

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import same
from tests.support.saving import saved

BLOCK = np.arange(600 * 6 * 50, dtype=np.float32).reshape(600, 6, 50)
ARRAYS = {
    "block": BLOCK,
    "labels": np.arange(600),
    "transposed": np.asfortranarray(BLOCK),
    "no columns": np.zeros((600, 0), np.int8),
}


class Counting(io.BytesIO):
    reads = nbytes = 0

    def readinto(self, out):
        self.reads += 1
        self.nbytes += len(out)
        return super().readinto(out)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
def test_any_list_gives_what_numpy_gives(name, mmap, tmp_path):
    array, generator = ARRAYS[name], np.random.default_rng(0)
    ptfmt.save({"x": array}, tmp_path / "model.pt")
    lists = [[7], [3, 3, 3], [-1, 0, 599, -600], list(range(600)), np.array(5), [[1, 9], [2, 1]]]
    lists += [generator.integers(-600, 600, count) for count in (5, 50, 2000)]
    lists += [np.array([255, 0, 254], np.uint8), np.array([-128, 127], np.int8)]
    rests = [(), (...,), (slice(None, None, -2),), (..., slice(3, 9))][: 2 * min(array.ndim, 2)]
    with ptfmt.open(tmp_path / "model.pt", mmap=mmap) as checkpoint:
        for rows in lists:
            for rest in rests:
                assert same(checkpoint["x"][(rows, *rest)], np.asarray(array[(rows, *rest)]))
        for rows in [0, 600], [-601], np.array([1 << 63], np.uint64):
            with pytest.raises(IndexError, match="out of range"):
                checkpoint["x"][rows]


def test_neighbours_are_one_read_and_far_rows_are_not_bridged():
    file = Counting(saved({"x": BLOCK}))
    with ptfmt.open(file) as checkpoint:
        checkpoint["x"][0]
        file.reads = file.nbytes = 0
        rows = [*range(149, 99, -1), 500, 120]
        assert same(checkpoint["x"][rows], BLOCK[rows])
    assert (file.reads, file.nbytes) == (2, 51 * BLOCK[0].nbytes)


def test_a_run_longer_than_a_span():
    array = np.arange(9 << 18, dtype=np.int32).reshape(-1, 1024)
    rows = np.random.default_rng(0).permutation(len(array))
    assert same(ptfmt.open(saved({"x": array}))["x"][rows], array[rows])


def test_unfilled_rows_between_the_listed_ones_are_not_asked_for(tmp_path):
    ptfmt.create({"x": ptfmt.empty((6, 2), "int64")}, tmp_path / "model.pt")
    with ptfmt.open(tmp_path / "model.pt", "r+") as skeleton:
        skeleton["x"][::2] = [[1, 2], [3, 4], [5, 6]]
        assert skeleton["x"][[4, 0, 2]].tolist() == [[5, 6], [1, 2], [3, 4]]
        with pytest.raises(ptfmt.NoDataError):
            skeleton["x"][[0, 1]]


def assert_read_as_rows(index, plain):
    values = np.arange(2000 * 512, dtype=np.float32).reshape(2000, 512)
    file = Counting(saved(values))
    with ptfmt.open(file, verify=False) as checkpoint:
        assert same(checkpoint[""][index], values[plain])
        assert same(checkpoint[""][index, 3:9], values[plain, 3:9])
    assert file.nbytes < 32 * 1024


@pytest.mark.parametrize(
    "index", [range(5, 1, -2), range(0), [], np.arange(2000) % 1500 == 2, [False] * 1999 + [True]]
)
def test_ranges_and_masks_are_rows(index):
    assert_read_as_rows(index, index)


@pytest.mark.torch
@pytest.mark.parametrize("index", [[1, 2], 1, [[3], [-1]], [True] + [False] * 1999])
def test_so_are_torchs_tensors(torch, index):
    assert_read_as_rows(torch.tensor(index), index)
