import io

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp
from tests.support.cases import case
from tests.support.saving import saved, saved_again, torch_loaded, torch_saved
from tests.support.tensors import both_ways

NEEDS_BYTES = [
    np.asarray,
    list,
    lambda x: x.numpy(),
    lambda x: x.raw(),
    lambda x: x[0],
    lambda x: x[0, 0],
    lambda x: x[[0, 1]],
    lambda x: x[:0],
    lambda x: x.read_into(np.empty((3, 2), np.float32)),
    lambda x: x.storage.read(),
]


def test_a_meta_tensor_answers_what_it_can():
    for x in both_ways(case("meta/transposed")):
        assert (x.shape, x.stride, x.dtype, x.size, x.nbytes) == ((3, 2), (1, 3), np.float32, 6, 24)
        assert (x.device, x.file_offset, x.storage.has_data) == ("meta", None, False)
        assert repr(x) == "<Tensor float32 (3, 2), stride (1, 3), no data, meta>"


@pytest.mark.parametrize("use", NEEDS_BYTES)
def test_a_meta_tensor_never_gives_zeros(use):
    for x in both_ways(case("meta/transposed")):
        with pytest.raises(ptfmt.NoDataError, match="meta"):
            use(x)


def test_size_is_no_obstacle_and_takes_no_record():
    huge = ptfmt.load(case("meta/huge"))["x"]
    with pytest.raises(ptfmt.NoDataError):
        huge.numpy()
    assert saved({"x": huge}) == case("meta/huge").read_bytes()
    assert saved({"x": ptfmt.empty((2**20, 2**20), "float32", device="meta")}) == saved({"x": huge})


def test_a_bare_meta_storage_needs_skip_data_as_in_torch():
    path = case("meta/storage")
    storage = ptfmt.load(path)["x"]
    assert (storage.nbytes, storage.device, storage.has_data) == (12, "meta", False)
    for use in (storage.read, lambda: saved(storage)):
        with pytest.raises(ptfmt.NoDataError):
            use()
    assert saved_again(path, skip_data=True) == path.read_bytes()
    assert saved({"x": ptfmt.Storage.empty(12, device="meta")}, skip_data=True) == path.read_bytes()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_kinds_with_no_data(device):
    def blank(shape, dtype="float32"):
        return ptfmt.empty(shape, dtype, device=device)

    uses = [
        (ptfmt.SparseTensor(blank((1, 2), "int64"), blank(2), [9]), "to_dense"),
        (ptfmt.SparseTensor([[0, 1]], blank(2), [9]), "to_dense"),
        (ptfmt.QuantizedTensor(blank(2, "int8"), 1.0, 0), "dequantize"),
        (ptfmt.QuantizedTensor(blank(2, "uint8"), 1.0, 0, dtype="quint4x2"), "int_repr"),
        (ptfmt.JaggedTensor(blank(3), blank(2, "int64")), "unbind"),
        (ptfmt.NestedTensor(blank(3), [[3]], [[1]], [0]), "unbind"),
    ]
    for tensor, method in uses:
        assert tensor.device == device
        assert not tensor.is_filled()
        with pytest.raises(ptfmt.NoDataError):
            getattr(tensor, method)()


def test_the_parts_of_a_skeleton_can_be_filled(tmp_path):
    def tree(part):
        indices = part(np.array([0, 1, 2])), part(np.array([1, 0]))
        return {
            "sparse": ptfmt.SparseTensor(indices, part(ramp(2)), (2, 2), "csr"),
            "quantized": ptfmt.QuantizedTensor(
                part(ramp(2, dtype="int8")), part(ramp(2)), [0.5] * 2, 0
            ),
            "jagged": ptfmt.JaggedTensor(part(ramp(3)), part(np.array([0, 1, 3]))),
        }

    path, full = tmp_path / "archive.pt", tree(np.asarray)
    ptfmt.create(tree(lambda array: ptfmt.empty(array.shape, array.dtype)), path)
    with ptfmt.open(path, "r+") as ck:
        assert ck.missing() == list(full)
        for name, tensor in full.items():
            assert not ck[name].is_filled()
            for label, values in tensor._parts().items():
                if not getattr(ck[name], label).is_filled():
                    getattr(ck[name], label)[...] = values
            assert ck[name].is_filled()
    ptfmt.finalize(path)
    assert path.read_bytes() == saved(full)


@pytest.mark.torch
def test_bare_storages_both_ways(torch):
    array = ramp(3)
    typed, untyped = torch.from_numpy(array).storage(), torch.from_numpy(array).untyped_storage()
    for theirs, is_typed in ((typed, True), (untyped, False)):
        data = torch_saved(torch, theirs)
        assert saved(ptfmt.Storage.from_array(array, typed=is_typed)) == data
        loaded = ptfmt.load(data)
        assert loaded.read() == array.tobytes()
        assert loaded.dtype is (ptfmt.DType("float32") if is_typed else None)
        assert saved(loaded) == data


@pytest.mark.torch
def test_a_jagged_tensor_on_meta_both_ways(torch):
    parts = torch.empty(5, 2, device="meta"), torch.empty(3, dtype=torch.int64, device="meta")
    data = torch_saved(torch, torch.nested.nested_tensor_from_jagged(*parts))
    assert saved_again(data) == data
    assert ptfmt.load(io.BytesIO(data)).shape == (2, None, 2)
    ours = ptfmt.JaggedTensor(ptfmt.empty((5, 2), "float32", device="meta"), [0, 1, 5])
    assert torch_loaded(torch, ours).is_meta
