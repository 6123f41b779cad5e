"""Files and tensors past what 32 bits can address. Any part that fits is read; the rest says so."""

import json
import os
import sys

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.support.marks import sparse_files
from tests.support.saving import saved

GiB = 1 << 30
LONG = 5 * GiB
SMALL = np.arange(4, dtype=np.float32)

narrow = pytest.mark.skipif(sys.maxsize > 1 << 32, reason="needs 32-bit addresses")


def write_holes(path, size):
    """A safetensors file: `size` bytes that are zero but for the last four, then a small tensor."""
    entries = {
        "long": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "small": {"dtype": "F32", "shape": [4], "data_offsets": [size, size + 16]},
    }
    with open(path, "wb") as file:
        file.write((248).to_bytes(8, "little") + json.dumps(entries).encode().ljust(248))
        file.seek(size - 4, os.SEEK_CUR)
        file.write(bytes([1, 2, 3, 4]) + SMALL.tobytes())
    return path


@pytest.fixture
def long_file(tmp_path):
    yield write_holes(tmp_path / "long.safetensors", LONG)
    os.unlink(tmp_path / "long.safetensors")


def view_of_small(shape, stride):
    return ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(SMALL), "float32", shape, stride)


@sparse_files
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("size", [2 * GiB - 512, 2 * GiB, LONG])
def test_any_part_of_a_long_file_is_read(size, mmap, tmp_path):
    path = write_holes(tmp_path / "long.safetensors", size)
    with ptfmt.open(path, mmap=mmap) as checkpoint:
        long = checkpoint["long"]
        assert checkpoint["small"].numpy().tolist() == SMALL.tolist()
        assert long[-5:].tolist() == [0, 1, 2, 3, 4] and long[size - 1] == 4
        assert long[:: size - 1].tolist() == [0, 4] and long[:: 1 - size].tolist() == [4, 0]
        assert long[[size - 2, 0, -1]].tolist() == [3, 0, 4] and next(iter(long)) == 0
        del long
    path.unlink()


@sparse_files
def test_parts_of_lazy_tensors_over_a_long_one_are_computed(long_file):
    with ptfmt.open(long_file) as checkpoint:
        long = checkpoint["long"]
        rows = lazy.reshape(long, (5, GiB))
        assert rows[-1:, -2:].tolist() == [[3, 4]] and rows[:, -1].tolist() == [0, 0, 0, 0, 4]
        assert lazy.transpose(rows)[-1].tolist() == [0, 0, 0, 0, 4]
        assert lazy.index(long, np.s_[1:])[-2:].tolist() == [3, 4]
        assert lazy.astype(long, "float32")[-2:].tolist() == [3.0, 4.0]
        assert lazy.elementwise(np.add, long, long)[-2:].tolist() == [6, 8]
        joined = lazy.concatenate([long, long])
        assert joined[LONG - 1 : LONG + 1].tolist() == [4, 0] and joined[-1] == 4
        assert joined.is_filled() and not joined.missing()


@sparse_files
def test_a_long_skeleton_is_filled_in_parts(tmp_path):
    path = tmp_path / "long.pt"
    ptfmt.create({"long": ptfmt.empty(LONG, "uint8"), "small": ptfmt.empty(4, "float32")}, path)
    with ptfmt.open(path, "r+") as skeleton:
        skeleton["small"] = SMALL
        skeleton["long"][-3:] = 7
        assert skeleton["long"].missing() == [(slice(0, LONG - 3),)]
        assert skeleton["long"][-3:].tolist() == [7, 7, 7]
        assert not lazy.astype(skeleton["long"], "int8").is_filled()
        start = skeleton["small"].file_offset
    path = tmp_path / "long.pt.partial" / "long.pt"
    with open(path, "rb") as file:
        file.seek(start)
        assert start > LONG and file.read(16) == SMALL.tobytes()
    path.unlink()


@narrow
@sparse_files
def test_one_number_for_more_than_can_be_addressed_is_refused(tmp_path):
    ptfmt.create({"long": ptfmt.empty(LONG, "uint8")}, tmp_path / "long.pt")
    refusal = pytest.raises(ptfmt.LimitError, match=r"'long'.*32-bit.*slices")
    with ptfmt.open(tmp_path / "long.pt", "r+") as skeleton, refusal:
        skeleton["long"][:] = 0
    os.unlink(tmp_path / "long.pt")


@narrow
@sparse_files
@pytest.mark.parametrize(
    "read",
    [
        lambda long: long.numpy(),
        lambda long: long.raw(),
        lambda long: long[1:],
        lambda long: long[::2],
        lambda long: long[: 2 * GiB],
        lambda long: long == 0,
        lambda long: long.storage.read(),
        lambda long: lazy.astype(long, "float64")[:GiB],
        lambda long: lazy.reshape(long, (5, GiB))[[0, 1, 2]],
        len,
    ],
)
def test_what_cannot_be_addressed_gets_an_error(read, long_file):
    refusal = pytest.raises(ptfmt.LimitError, match=r"32-bit|memory")
    with ptfmt.open(long_file) as checkpoint, refusal:
        read(checkpoint["long"])


@narrow
@sparse_files
@pytest.mark.parametrize("mmap", [False, True])
def test_load_names_the_tensor_that_cannot_be_addressed(mmap, long_file):
    with pytest.raises(ptfmt.LimitError, match="32-bit") as caught:
        ptfmt.load(long_file, mmap=mmap)
    assert (caught.value.file, caught.value.tensor) == (str(long_file), "long")


@pytest.mark.parametrize(("shape", "stride"), [((1, 4), (1 << 40, 1)), ((0, 4), (1, 1 << 40))])
def test_a_long_step_that_is_never_taken_does_no_harm(shape, stride):
    file = saved({"w": view_of_small(shape, stride)})
    expected = np.broadcast_to(SMALL, shape)
    np.testing.assert_array_equal(ptfmt.load(file)["w"], expected, strict=True)
    np.testing.assert_array_equal(ptfmt.open(file)["w"].numpy(), expected, strict=True)


@pytest.mark.parametrize("columns", [slice(None), slice(None, None, 3)])
def test_an_expanded_tensor_is_sliced_at_any_size(columns):
    file = saved({"w": view_of_small((LONG, 4), (0, 1))})
    expanded = ptfmt.open(file)["w"]
    assert expanded[-2:, columns].tolist() == 2 * [SMALL[columns].tolist()]
    for read in lambda: expanded[:, columns], lambda: ptfmt.load(file)["w"]:
        if sys.maxsize > LONG:
            assert read().shape[0] == LONG
        else:
            with pytest.raises(ptfmt.LimitError, match="32-bit"):
                read()


def test_what_no_machine_can_hold_is_an_error_of_both_kinds():
    made = lazy.from_function(np.zeros, (1 << 60,), "uint8")
    with pytest.raises(ptfmt.LimitError, match=r"memory|32-bit") as caught:
        made.numpy()
    assert isinstance(caught.value, MemoryError)


def test_memory_that_runs_out_after_the_read_is_named_too(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(ptfmt.Tensor, "_values", exhausted)
    with pytest.raises(ptfmt.LimitError, match="'w': there is not enough memory"):
        ptfmt.open(saved({"w": SMALL}))["w"][1:]


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_compressed_indices_of_64_bits_serve_on_any_platform(layout):
    indices = np.array([0, 1, 2], np.int64), np.array([1, 0], np.int64)
    file = saved({"w": ptfmt.SparseTensor(indices, np.float32([5, 5]), (2, 2), layout)})
    assert ptfmt.load(file)["w"].to_dense().tolist() == [[0, 5], [5, 0]]
    assert ptfmt.check(file).ok


def test_a_sparse_tensor_may_have_a_shape_too_large_to_address():
    indices = np.array([[LONG - 1]], np.int64)
    loaded = ptfmt.load(saved(ptfmt.SparseTensor(indices, np.float32([5]), (LONG,))))
    assert loaded.indices.tolist() == [[LONG - 1]] and loaded.shape == (LONG,)
    with pytest.raises(ptfmt.LimitError):
        loaded.to_dense()
