"""Distributed checkpoints. numpy's indexing of the whole array is the oracle for every slice."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from tests.support.archives import unzip, zipped
from tests.support.arrays import ramp, same
from tests.support.distributed import KINDS, QUARTERS, WHOLE, files, grid
from tests.support.pickles import dumps, new, record, spell
from tests.support.saving import saved

ONE_REPEATED = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(ramp(1)), "float32", 1 << 28, 0)


@st.composite
def cut_and_indexed(draw):
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    cuts = [sorted(draw(st.sets(st.integers(1, size), max_size=2)) - {size}) for size in shape]
    index = tuple(draw(st.integers(-size, size - 1) | st.slices(size)) for size in shape)
    return ramp(*shape, dtype=np.int16), cuts, (*index[: draw(st.integers(0, 3))], None)


@pytest.mark.slow
@given(cut_and_indexed(), st.integers(0, 250), st.integers(0, 250))
def test_any_part_of_any_grid(case, start, length):
    array, cuts, index = case
    with ptfmt.open(zipped(files(array.shape, grid(array, *cuts), "int16"))) as checkpoint:
        tensor = checkpoint["w"]
        assert same(tensor[index], array[index])
        assert same(tensor.read_into(np.empty_like(array, order="F")), array)
        flat = ptfmt.Tensor.from_storage(tensor.storage, "uint8", array.nbytes)
        assert flat[start : start + length].tobytes() == array.tobytes()[start : start + length]
        turned = ptfmt.Tensor.from_storage(
            tensor.storage, "int16", array.shape[::-1], tensor.stride[::-1]
        )
        assert same(turned, array.T)


def test_a_slice_reads_only_the_chunks_that_it_meets(tmp_path):
    contents = files(WHOLE.shape, QUARTERS)
    contents["__2_0.distcp"] = bytes(len(contents["__2_0.distcp"]))  # rows 1 to 3, columns 0 to 3
    with ptfmt.open(unzip(contents, tmp_path)) as checkpoint:
        assert (checkpoint.format, checkpoint.foreign_globals) == ("distributed", [])
        assert same(checkpoint["w"][:, 4:], WHOLE[:, 4:])
        assert same(checkpoint["w"][0], WHOLE[0])
        with pytest.raises(ptfmt.Error, match=r"tensor 'w': the chunk at \(1, 0\)"):
            checkpoint["w"][1]


def test_the_structure_comes_back_and_can_be_saved(tmp_path):
    unzip(files(WHOLE.shape, QUARTERS, path=("model", 1, "fc.w")), tmp_path)
    for mmap in (False, True):
        tree = ptfmt.load(tmp_path, weights_only=True, mmap=mmap)
        assert tree["model"][0] is None
        assert same(tree["model"][1]["fc.w"], WHOLE)
    with ptfmt.open(tmp_path, shared=True) as checkpoint:
        assert saved(checkpoint.tree) == saved(tree)
        assert same(pickle.loads(pickle.dumps(checkpoint["model.1.fc.w"]))[1:], WHOLE[1:])


def test_a_flipped_bit_is_found_however_it_is_read(tmp_path):
    contents = files(WHOLE.shape, QUARTERS)
    assert list(ptfmt.verify(unzip(contents, tmp_path)).verified) == ["w"]
    contents["__3_0.distcp"] = contents["__3_0.distcp"].replace(WHOLE[3, 4:].tobytes(), bytes(8))
    unzip(contents, tmp_path)
    with pytest.raises(ptfmt.CorruptError, match=r"'w'.*CRC"):
        ptfmt.load(tmp_path)
    with ptfmt.open(tmp_path) as checkpoint, pytest.raises(ptfmt.CorruptError, match="CRC"):
        saved(checkpoint.tree)
    assert [problem.tensor for problem in ptfmt.verify(tmp_path).problems] == ["w"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (files((5, 6), QUARTERS), "do not cover"),
        (files((4, 6), {(0, 0): WHOLE[:2], (1, 0): WHOLE[:2]}), "do not cover"),
        (files((4, 6), {}), "do not cover"),
        (files((4, 5), QUARTERS), "lies outside"),
        (files((4, 6), QUARTERS, "int32"), "should be a tensor of int32"),
        (files((4, 6), QUARTERS, file="../__{}_0.distcp"), "4 of its 4 files are missing"),
        (files((4, 6), QUARTERS, offset=-1), "no file has"),
        (files((4, 6), QUARTERS, length=1 << 40), "cut short"),
        (files((4, 6), QUARTERS, transform_descriptors=["stream.zstd/1"]), "zstd"),
        (files((1 << 20, 1 << 20), QUARTERS), "do not cover"),
        (files((1 << 28,), {(0,): ONE_REPEATED}), "assembling the tensors"),
    ],
)
def test_no_value_is_invented(tmp_path, contents, cause):
    (tmp_path / "inner").mkdir()
    unzip(contents, tmp_path)
    with pytest.raises(ptfmt.Error, match=cause):
        ptfmt.load(unzip(contents, tmp_path / "inner"))


def test_a_value_may_be_any_bytes_but_not_a_damaged_checkpoint(tmp_path):
    def load(data):
        place = record(f"{KINDS}._StorageInfo", relative_path="v", offset=0, length=len(data))
        metadata = record(
            f"{KINDS}.Metadata",
            state_dict_metadata={"step": new(f"{KINDS}.BytesStorageMetadata")},
            storage_data={record(f"{KINDS}.MetadataIndex", fqn="step"): place},
        )
        return ptfmt.load(unzip({".metadata": dumps(metadata), "v": data}, tmp_path))["step"]

    assert (load(saved(7)), load(b"\1\2\3")) == (7, b"\1\2\3")
    for damaged in (b"Q" + saved(7)[1:], bytes(len(saved(7)))):
        with pytest.raises(ptfmt.CorruptError, match="'step'"):
            load(damaged)


@pytest.mark.parametrize("path", [("a", "b"), ("w",) * 3, ()])
def test_a_path_that_does_not_spell_its_name_is_ignored(tmp_path, path):
    contents = files(WHOLE.shape, QUARTERS)
    contents[".metadata"] = contents[".metadata"].replace(spell(("w",)), spell(path))
    assert list(ptfmt.load(unzip(contents, tmp_path))) == ["w"]


def test_every_missing_file_is_named(tmp_path):
    unzip(files(WHOLE.shape, QUARTERS), tmp_path)
    for rank in (1, 3):
        (tmp_path / f"__{rank}_0.distcp").unlink()
    with pytest.raises(ptfmt.CorruptError, match=r"'__1_0\.distcp', '__3_0\.distcp'"):
        ptfmt.open(tmp_path)


def test_ranks_that_each_wrote_their_own_metadata(tmp_path):
    for rank, (offsets, chunk) in enumerate(QUARTERS.items()):
        own = files(WHOLE.shape, {offsets: chunk}, file=f"__{rank}_0.distcp")
        renamed = {
            f"__{rank}.metadata": own[".metadata"],
            f"__{rank}_0.distcp": own["__0_0.distcp"],
        }
        unzip(renamed, tmp_path)
    with pytest.raises(ptfmt.CorruptError, match=r"4 were found.*assume_complete=True"):
        ptfmt.load(tmp_path)
    assert same(ptfmt.load(tmp_path, assume_complete=True)["w"], WHOLE)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_what_torch_saves(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
    odd = [torch.rand(2, 3).t().bfloat16(), torch.empty(0, 2), torch.rand(4)[1:]]
    groups = [{"lr": 0.5, "betas": (0.9, 0.99)}]
    dcp.save({"model": model, "odd": odd, "groups": groups, "step": 7}, checkpoint_id=tmp_path)
    tree = ptfmt.load(tmp_path)
    assert (tree["step"], tree["groups"], list(tree["model"])) == (7, groups, list(model))
    assert all(same(tree["model"][key], value.numpy()) for key, value in model.items())
    assert [array.tolist() for array in tree["odd"]] == [tensor.tolist() for tensor in odd]


def test_a_chunk_of_a_wrapper_subclass_is_not_called_corrupt(tmp_path):
    wrapper = ptfmt.WrapperTensor("ao.Float8", WHOLE.shape, WHOLE.dtype, attrs={"_tensor": WHOLE})
    ptfmt.save(wrapper, tmp_path / "chunk.pt", allow_globals=["ao.Float8"])
    data = (tmp_path / "chunk.pt").read_bytes()
    contents = files(WHOLE.shape, {(0, 0): WHOLE}, offset=0, length=len(data))
    contents["__0_0.distcp"] = data
    with ptfmt.open(zipped(contents)) as checkpoint:
        assert checkpoint["w"].shape == WHOLE.shape
        with pytest.raises(ptfmt.UnsupportedError, match=r"'w'.*saved as a 'ao\.Float8'"):
            checkpoint["w"].numpy()


@pytest.mark.torch
@pytest.mark.needs("safetensors")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_chunks_saved_as_safetensors(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=form)
    dcp.save({"model": model, "step": 7}, storage_writer=writer)
    tree = ptfmt.load(tmp_path)
    assert tree["step"] == 7
    assert all(same(tree["model"][key], value.numpy()) for key, value in model.items())
