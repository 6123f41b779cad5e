"""`to_torch`, against `torch.load` of the same file."""

import gc
import io
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptfmt
from tests.support.arrays import ml_type
from tests.support.saving import saved, torch_saved

from .tensors import families, quantized_tensors, sparse_tensors, tied_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ptfmt.UnsupportedError, match="pip install torch"):
        ptfmt.to_torch({})
    assert ptfmt.load(saved([1])) == [1]


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("mmap", [False, True])
def test_load_state_dict(torch, tmp_path, dtype, mmap):
    model, fresh = (tied_model(torch, getattr(torch, dtype)) for _ in range(2))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    arrays = ptfmt.load(tmp_path / "model.pt", mmap=mmap)
    state = ptfmt.to_torch(arrays)
    assert [t.data_ptr() for t in state.values()] == [a.ctypes.data for a in arrays.values()]
    del arrays
    gc.collect()
    # Equal bytes show the ties and `_metadata`, and that no storage is larger than it was.
    assert torch_saved(torch, state) == torch_saved(torch, model.state_dict())
    fresh.load_state_dict(state)
    assert torch_saved(torch, fresh.state_dict()) == torch_saved(torch, model.state_dict())


@pytest.mark.torch
@settings(max_examples=60)
@given(st.data())
def test_lazy_tensors_save_back_to_the_same_bytes(torch, data):
    groups = data.draw(st.lists(families(torch), min_size=1, max_size=3))
    groups = [group for group in groups if group[0].untyped_storage().nbytes()]
    expected = torch_saved(torch, groups)
    result = ptfmt.to_torch(ptfmt.open(expected).tree)
    assert saved(result) == torch_saved(torch, result) == expected


@pytest.mark.torch
def test_small_values_become_torchs(torch):
    values = [torch.bfloat16, torch.qint8, torch.Size([2, 3]), torch.Size([])]
    values += [torch.device("cpu"), torch.device("cuda", 1), torch.strided, torch.sparse_csr]
    values += [torch.per_tensor_affine, torch.per_channel_symmetric]
    obj = [values, dict.fromkeys(values, 1), {torch.int8}]
    result = ptfmt.to_torch(ptfmt.load(torch_saved(torch, obj)))
    assert result == obj
    assert list(map(type, result[0])) == list(map(type, result[1])) == list(map(type, values))
    for device in ("abacus:0", "cuda:257"):
        with pytest.raises(ptfmt.UnsupportedError, match=r"'bad'.*device"):
            ptfmt.to_torch({"bad": ptfmt.Device(device)})


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("read", [ptfmt.load, lambda f: ptfmt.open(f).tree])
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_quantized_module_takes_its_state(torch, read, config):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(4, 3))
        specs = {torch.nn.Linear: getattr(torch.ao.quantization, config)}
        return torch.ao.quantization.quantize_dynamic(model, specs)

    model, fresh, inputs = make(), make(), torch.rand(2, 4)
    fresh.load_state_dict(ptfmt.to_torch(read(torch_saved(torch, model.state_dict()))))
    assert torch.equal(fresh(inputs), model(inputs))


@pytest.mark.torch
@pytest.mark.parametrize("read", [ptfmt.load, lambda f: ptfmt.open(f).tree])
def test_an_optimizer_goes_on_from_its_state(torch, read):
    def step(optimizer):
        weight = optimizer.param_groups[0]["params"][0]
        weight.grad = weight.detach() ** 2
        optimizer.step()
        return weight

    first = torch.optim.AdamW([torch.nn.Parameter(torch.arange(6.0).bfloat16())], lr=0.1)
    second = torch.optim.AdamW([torch.nn.Parameter(step(first).detach().clone())], lr=0.5)
    second.load_state_dict(ptfmt.to_torch(read(torch_saved(torch, first.state_dict()))))
    assert torch.equal(step(second), step(first))


@pytest.mark.torch
@pytest.mark.parametrize("read", [ptfmt.load, lambda f: ptfmt.open(f).tree])
def test_sparse_and_quantized(torch, read):
    data = torch_saved(torch, [sparse_tensors(torch), quantized_tensors(torch)])
    sparse, quantized = ptfmt.to_torch(read(data))
    their_sparse, their_quantized = torch.load(io.BytesIO(data), weights_only=True)
    for name, theirs in their_sparse.items():
        ours = sparse[name]
        assert (type(ours), ours.layout) == (type(theirs), theirs.layout)
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert not sparse["uncoalesced"].is_coalesced()
    for name, theirs in their_quantized.items():
        ours = quantized[name]
        assert (ours.dtype, ours.qscheme()) == (theirs.dtype, theirs.qscheme())
        assert torch.equal(ours.dequantize(), theirs.dequantize())


@pytest.mark.torch
def test_views_of_an_array_share_one_storage(torch):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = [grid[1:3], grid.T[2:], grid[3, 1:2].reshape(()), grid[:0], grid.view(np.int32)]
    tensors = ptfmt.to_torch(views)
    grid += 1
    assert [t.tolist() for t in tensors] == [view.tolist() for view in views]
    assert len({t.untyped_storage().data_ptr() for t in tensors[:3]}) == 1
    assert torch.load(io.BytesIO(torch_saved(torch, tensors)))[1].tolist() == views[1].tolist()


@pytest.mark.torch
def test_what_torch_cannot_share_is_copied(torch):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    frozen = np.frombuffer(grid.tobytes(), np.float32)
    unaligned = np.frombuffer(bytearray(b"\0" + grid.tobytes()), np.float32, offset=1)
    fields = np.array([(1, 2.5), (3, 4.5)], "u1, f4")["f1"]
    huge = np.broadcast_to(grid[0], (2**40, 6))
    arrays = [grid[::-1], grid[:1][::-1], grid.astype(">f4"), frozen, unaligned, fields]
    *tensors, repeated = ptfmt.to_torch([*arrays, huge])
    assert [t.tolist() for t in tensors] == [array.tolist() for array in arrays]
    assert all(t.data_ptr() % 4 == 0 for t in tensors)
    assert repeated[2**39].tolist() == grid[0].tolist()
    tensors[3].zero_()
    assert frozen[1] == 1


@pytest.mark.torch
def test_the_rest_is_left_as_it_is(torch):
    rest = ["a", np.float32(1), np.array(["b"]), ptfmt.Opaque("a.B"), torch.ones(1)]
    obj = {"rest": rest, "pair": (np.ones(2, ml_type("bfloat16")), 1)}
    obj["self"] = obj
    result = ptfmt.to_torch(obj)
    assert list(map(id, result["rest"])) == list(map(id, rest))
    assert result["self"] is result
    assert result["pair"][0].dtype is torch.bfloat16
    assert type(obj["pair"][0]) is np.ndarray


@pytest.mark.torch
def test_an_open_checkpoint_meta_and_device_tags(torch):
    tagged = ptfmt.tensor(np.arange(3), device="cuda:0")
    with ptfmt.open(saved({"a": [tagged, ptfmt.empty((2, 3), "int8", device="meta")]})) as ck:
        state = ptfmt.to_torch(ck)
    assert (state["a.0"].device.type, state["a.0"].tolist()) == ("cpu", [0, 1, 2])
    assert (state["a.1"].device.type, state["a.1"].shape) == ("meta", (2, 3))


@pytest.mark.torch
def test_errors_name_the_tensor(torch):
    data = saved({"good": np.ones(2), "bad": np.frombuffer(b"precious", np.uint8)})
    with pytest.raises(ptfmt.CorruptError, match=r"'bad'.*CRC"):
        ptfmt.to_torch(ptfmt.open(data.replace(b"precious", b"Precious")).tree)
    with pytest.raises(ptfmt.NoDataError, match=r"'bad'.*reserved"):
        ptfmt.to_torch({"bad": ptfmt.empty(2, "int8")})
    sparse = ptfmt.SparseTensor(np.array([[1]]), np.ones(1), (2,))
    sparse.indices[...] = 9
    with pytest.raises(ptfmt.CorruptError, match=r"'bad'.*out of range"):
        ptfmt.to_torch({"bad": sparse})
