"""--dequantize, and wrapper subclasses."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, view
from tests.support.cases import case
from tests.support.damage import flip
from tests.support.memory import traced
from tests.support.saving import saved_at

REPORTED = Path(__file__).with_name("reported")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_known_values(cli):
    integers = np.array([[0, 1, 2], [3, 2, 1]], np.uint8)
    tree = {
        "whole": ptfmt.QuantizedTensor(integers, 0.5, 1, attrs={"tag": 7}),
        "rows": ptfmt.QuantizedTensor(integers, [1.0, 2.0], [0, 1], 0),
        "columns": ptfmt.QuantizedTensor(integers, [1, 2, 4], [0.5, 0, 1], 1, dtype="quint2x4"),
        "nibbles": ptfmt.QuantizedTensor(integers * 5, 2.0, 0, dtype="quint4x2"),
    }
    expected = {
        "whole": [[-0.5, 0, 0.5], [1, 0.5, 0]],
        "rows": [[0, 1, 2], [4, 2, 0]],
        "columns": [[-0.5, 2, 4], [2.5, 4, 0]],
        "nibbles": [[0, 10, 20], [30, 20, 10]],
    }
    for source in tree, saved_at("m.pt", tree):
        for target, dtype in ("o.safetensors", None), ("o.npz", "float64"), ("o.pt", "float16"):
            ptfmt.convert(source, target, dequantize=True, dtype=dtype)
            written = ptfmt.open(target)
            assert {name: t.numpy().tolist() for name, t in written.items()} == expected
            assert {t.torch_dtype for t in written.values()} == {dtype or "float32"}
        assert written["whole"].attrs == {"tag": 7}


def quantized_by_torch(torch, shape):
    generator = torch.Generator().manual_seed(0)
    floats = torch.randn(shape, generator=generator) * 3
    for name in "qint8", "quint8", "qint32", "quint4x2", "quint2x4":
        dtype = getattr(torch, name)
        scale = 1e-8 if name == "qint32" else 0.37
        yield name, torch.quantize_per_tensor(floats, scale, 2, dtype)
        for axis, size in enumerate(shape):
            scales = (torch.rand(size, generator=generator, dtype=torch.float64) + 0.1) * scale
            points = torch.randint(0, 3, (size,), generator=generator)
            if "x" not in name:
                made = torch.quantize_per_channel(floats, scales, points, axis, dtype)
                yield f"{name} axis {axis}", made
            if name != "qint32":
                made = torch.quantize_per_channel(floats, scales.float(), points + 0.3, axis, dtype)
                yield f"{name} axis {axis} floats", made


@pytest.mark.torch
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 5), (2, 3, 5), (1501, 1499)])
def test_every_scheme_equals_torch(cli, torch, shape):
    state = dict(quantized_by_torch(torch, shape))
    if shape == (1501, 1499):  # more than one block, with rows that end inside a byte
        state = {name: state[name] for name in ("qint8 axis 1", "quint2x4 axis 0 floats", "qint32")}
    if len(shape) == 2 and "qint8" in state:
        state["view"] = state["qint8"].T[1:]
    torch.save(state, "m.pt")
    for target in "o.pt", "o.safetensors":
        cli("convert", "m.pt", target, "--dequantize")
        for name, array in ptfmt.load(target).items():
            expected = state[name].dequantize().numpy()
            assert (array.shape, array.dtype) == (expected.shape, expected.dtype), name
            assert array.tobytes() == expected.tobytes(), name


def test_ties_are_kept(cli):
    integers = ptfmt.tensor(arange(4, dtype="int8"))
    pair = [ptfmt.QuantizedTensor(integers, scale, 0) for scale in (0.5, 0.5, 2.0)]
    saved_at("m.pt", pair)
    cli("convert", "m.pt", "o.pt", "--dequantize")
    first, tied, other = ptfmt.load("o.pt")
    assert np.shares_memory(first, tied) and other.tolist() == [0, 2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["quint8", "quint4x2"])
def test_it_streams(cli, dtype):
    integers = np.ones((1 << 12, 1 << 13), np.uint8)
    saved_at("m.pt", {"w": ptfmt.QuantizedTensor(integers, 0.5, 0, dtype=dtype)})
    with traced() as memory:
        ptfmt.convert("m.pt", "o.safetensors", dequantize=True)
    assert memory.peak < integers.size * 4 // 2
    assert (ptfmt.open("o.safetensors")["w"][-1] == 0.5).all()


@pytest.mark.parametrize("part", ["integers", "scale"])
def test_damage_is_not_dequantized(cli, part):
    parts = {"integers": arange(4, 25, dtype="int8"), "scale": np.array([0.1, 0.2, 0.3, 0.4])}
    saved_at("m.pt", {"w": ptfmt.QuantizedTensor(*parts.values(), [0] * 4, 0)})
    flip("m.pt", parts[part])
    for target in "o.pt", "o.safetensors":
        assert "tensor 'w'" in cli("convert", "m.pt", target, "--dequantize", status=3).err
    assert os.listdir() == ["m.pt"]


def test_one_byte_viewed_as_terabytes_is_refused(cli):
    integers = view(arange(1, dtype="int8"), (2**20, 2**20), (0, 0))
    saved_at("m.pt", {"w": ptfmt.QuantizedTensor(integers, 1.0, 0)})
    assert "expansion_bytes" in cli("convert", "m.pt", "o.pt", "--dequantize", status=3).err


def test_a_quantized_model(cli):
    source, name = REPORTED / "quant_linear.pt", "fc._packed_params._packed_params.0"
    assert "--dequantize" in cli("convert", source, "o.safetensors", status=3).err
    cli("convert", source, "o.safetensors", "--dequantize")
    with ptfmt.open(source) as original:
        written = ptfmt.load("o.safetensors")
        assert list(written) == list(original)
        expected = original[name].int_repr() * np.float32(original[name].scale)
    np.testing.assert_array_equal(written[name], expected, strict=True)


@pytest.mark.torch
@pytest.mark.corpus
def test_public_files_equal_torch(cli, torch, corpus):
    """Some are programs, so torch is given the parts of each tensor and not the file."""
    count = 0
    for file in json.loads((corpus / "public" / "expected.json").read_text()):
        path = corpus / "public" / file
        try:
            ck = ptfmt.open(path)
        except ptfmt.Error:  # Some are damaged, or are no checkpoints.
            continue
        with ck:
            if not any(isinstance(tensor, ptfmt.QuantizedTensor) for tensor in ck.values()):
                continue
            ptfmt.convert(ck, "o.safetensors", dequantize=True)
            written = ptfmt.load("o.safetensors")
            for name, q in ck.items():
                if isinstance(q, ptfmt.QuantizedTensor):
                    ptfmt.save(q, "one.pt")
                    expected = torch.load("one.pt", "cpu", weights_only=True).dequantize()
                    assert written[name].tobytes() == expected.numpy().tobytes(), (path, name)
        count += 1
    assert count


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors", "o.npz"])
@pytest.mark.parametrize("flags", [[], ["--max-shard-size", "200"]])
def test_a_wrapper_converts_as_its_inner_tensors(cli, target, flags):
    source = REPORTED / "torchao_int8.pt"
    result = cli("convert", source, target, *flags, "--json")
    assert "written as the tensors inside them: '0.weight'" in result.err
    with ptfmt.open(source) as original, ptfmt.open(result.json["files"][-1]) as written:
        inner = [f"0.weight.{part}" for part in ("qdata", "scale", "zero_point")]
        assert list(written) == [*inner, "0.bias"]
        for name, tensor in written.items():
            np.testing.assert_array_equal(tensor.numpy(), original[name].numpy(), strict=True)
    if target == "o.pt" and not flags:
        assert ptfmt.load(target, weights_only=True)["0.weight"]["block_size"] == [1, 32]
    else:
        assert "0.weight.block_size" in result.json["dropped"]


def test_wrappers_inside_wrappers(cli):
    inner = ptfmt.WrapperTensor("m.Inner", 2, "float32", attrs={"data": arange(2)})
    outer = ptfmt.WrapperTensor("m.Outer", 2, "float32", attrs={"inner": inner})
    tree = {"w": outer, "b": arange(1)}
    with pytest.warns(UserWarning, match="inside them: 'w', 'w.inner'"):
        ptfmt.convert(tree, "o.safetensors", dtype="float16")
    assert ptfmt.load("o.safetensors")["w.inner.data"].tolist() == [0, 1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ptfmt.convert(tree, "o.safetensors", include="b")
    cli("convert", case("objects/wrapper_subclass"), "o.pt")
    assert list(ptfmt.load("o.pt", weights_only=True)["x"]) == ["inner", "scale"]
