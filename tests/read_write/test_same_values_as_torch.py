"""`load` and `open` against what a live torch sees in its own files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from tests.support.arrays import ML_NAMES, NUMPY_NAMES, numpy_dtype, random_array, same_bits
from tests.support.saving import saved, to_torch, torch_saved

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:ComplexHalf")]


def bits(torch, tensor):
    resolved = tensor.resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(resolved.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


@given(st.sampled_from(NUMPY_NAMES + ML_NAMES), st.data())
def test_any_view(torch, name, data):
    base = to_torch(torch, random_array((400,), name))
    shape = data.draw(st.lists(st.integers(0, 4), max_size=4))
    stride = [data.draw(st.integers(0, 30)) for _ in shape]
    view = base.as_strided(shape, stride, data.draw(st.integers(0, 30)))
    file = torch_saved(torch, {"view": view, "base": base})
    loaded, lazy = ptfmt.load(file), ptfmt.open(file)["view"]
    out = np.empty(shape, numpy_dtype(name))
    for array in (loaded["view"], lazy.numpy(), np.asarray(lazy), lazy.read_into(out)):
        assert (array.dtype, array.shape) == (numpy_dtype(name), tuple(shape))
        assert array.tobytes() == bits(torch, view)
    assert (lazy.stride, lazy.storage_offset) == (view.stride(), view.storage_offset())
    assert np.shares_memory(loaded["view"], loaded["base"]) == (view.numel() > 0)


@pytest.mark.parametrize("name", [n for n in ML_NAMES if n != "complex32"])
def test_every_bit_pattern_means_the_same_number(torch, name):
    dtype = numpy_dtype(name)
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    tensor = to_torch(torch, patterns)
    with np.errstate(invalid="ignore"):
        ours = ptfmt.load(torch_saved(torch, tensor)).astype(np.float32)
    assert np.array_equal(ours, tensor.float().numpy(), equal_nan=True)


@pytest.mark.parametrize("name", ["complex64", "complex128", "float32", "bfloat16", "int16"])
@pytest.mark.parametrize("expand", [False, True])
def test_conj_and_neg(torch, name, expand):
    values = torch.arange(-5, 7).reshape(3, 4) * (1 + 2j if "complex" in name else 1)
    base = values.to(getattr(torch, name)).t()[1:]
    base = base[:1].expand(5, 3) if expand else base
    for view in (base.conj(), base._neg_view(), base.conj()._neg_view()):
        file = torch_saved(torch, view)
        expected = view.resolve_conj().resolve_neg().tolist()
        lazy = ptfmt.open(file)[""]
        assert ptfmt.load(file).tolist() == lazy.numpy().tolist() == expected
        assert lazy[::-1].tolist() == expected[::-1]
        assert lazy.read_into(np.empty(lazy.shape, lazy.dtype)).tolist() == expected
        assert saved(lazy, whole_storages=True) == file


@pytest.mark.parametrize("name", ["bits8", "bits16", "bits1x8", "bits4x2", "float4_e2m1fn_x2"])
def test_packed_dtypes_stay_tensors(torch, name):
    octets = random_array((2, 8), "uint8")
    file = torch_saved(torch, torch.from_numpy(octets).view(getattr(torch, name)))
    loaded = ptfmt.load(file)
    assert loaded.torch_dtype == name
    assert loaded.raw().tobytes() == octets.tobytes()
    with pytest.raises(ptfmt.UnsupportedError, match=r"\.raw\(\)"):
        loaded.numpy()
    assert saved(loaded) == file


def test_trained_model_round_trip(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "adam": optimizer.state_dict()}, tmp_path / "a.pt")

    state = ptfmt.load(tmp_path / "a.pt")
    assert same_bits(state["model"]["0.weight"], model[0].weight.detach().numpy())
    state["model"]["1.bias"] += 1
    ptfmt.save(state, tmp_path / "a.pt")

    expected = model[1].bias.detach() + 1
    again = torch.load(tmp_path / "a.pt", weights_only=True)
    assert again["model"]["0.weight"].is_contiguous(memory_format=torch.channels_last)
    model.load_state_dict(again["model"])
    optimizer.load_state_dict(again["adam"])
    assert torch.equal(model[1].bias, expected)
