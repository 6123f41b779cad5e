"""An edit is written, or raises."""

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.storage.test_contract import CHECKED, UNCHECKED, KiB, stored, values_of
from tests.support.archives import put
from tests.support.arrays import same

VALUES = values_of(4 * KiB)


def assert_read_only(tensor):
    for array in tensor.numpy(), tensor.raw(), np.asarray(tensor), tensor[0], tensor[[1, 0]]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 7
    assert np.array(tensor).flags.writeable


@pytest.mark.parametrize("store", CHECKED | UNCHECKED)
def test_the_arrays_of_a_mapped_checkpoint_are_read_only(store, tmp_path):
    source = stored((CHECKED | UNCHECKED)[store](VALUES), tmp_path)
    with ptfmt.open(source, mmap=True) as ck:
        assert_read_only(ck["w"])
    ptfmt.load(source, mmap=True)["w"][0] = 7
    assert same(ptfmt.load(source)["w"], VALUES)


def test_so_are_those_of_a_skeleton_that_is_being_filled(tmp_path):
    ptfmt.create({"w": ptfmt.empty(VALUES.shape, "float32")}, tmp_path / "model.pt")
    with ptfmt.open(tmp_path / "model.pt", "r+") as ck:
        ck["w"] = VALUES
        assert_read_only(ck["w"])
        assert_read_only(ck.tree["w"])


@pytest.mark.torch
def test_torch_gets_a_map_of_its_own(torch, tmp_path):
    with ptfmt.open(put(tmp_path, CHECKED["pt"](VALUES)), mmap=True) as ck:
        before = ck["w"].numpy()
        ptfmt.to_torch(ck.tree)["w"].zero_()
        assert same(before, VALUES) and same(ptfmt.to_torch(ck.tree)["w"].numpy(), VALUES)


def test_a_writer_takes_a_skeletons_values_as_they_are_now(tmp_path):
    ptfmt.create({"buffer": ptfmt.empty(4, "float32")}, tmp_path / "scratch.pt")
    with ptfmt.open(tmp_path / "scratch.pt", "r+") as ck, ptfmt.Writer(tmp_path / "out.pt") as out:
        for step in range(3):
            ck["buffer"] = float(step)
            out[f"plain {step}"] = ck["buffer"]
            out[f"cast {step}"] = lazy.astype(ck["buffer"], "float16")
    assert [array[0] for array in ptfmt.load(tmp_path / "out.pt").values()] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8}], ids=["whole", "shards"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda ck: setattr(ck["w"], "requires_grad", True),
        lambda ck: ck["w"].attrs.update(note=1),
        lambda ck: setattr(ck["q"], "scale", 0.25),
    ],
    ids=["flag", "attribute", "scale"],
)
def test_a_change_to_a_tensor_of_a_skeleton_raises(tmp_path, edit, options):
    quantized = ptfmt.QuantizedTensor(ptfmt.empty(3, "int8"), scale=1.0, zero_point=0)
    ptfmt.create({"w": ptfmt.empty(3, "float32"), "q": quantized}, tmp_path / "m.pt", **options)
    with ptfmt.open(tmp_path / "m.pt", "r+") as ck:
        ck["w"] = 1.0
        assert ck["w"].attrs == {} and ck["q"].scale == 1
    ck = ptfmt.open(tmp_path / "m.pt", "r+")
    edit(ck)
    with pytest.raises(ptfmt.UnsupportedError, match="is not written"):
        ck.close()
