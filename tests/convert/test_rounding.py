"""--dtype."""

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange
from tests.support.cases import case
from tests.support.safetensors_files import read_safetensors
from tests.support.saving import saved_at

FLOATS = ["float64", "float32", "float16", "bfloat16"]
FLOATS += [f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]


@pytest.mark.parametrize(
    ("dtype", "value", "bits"),
    [
        ("bf16", 1 + 2**-8, 0x3F80),  # a tie goes to the even neighbour
        ("bf16", 1 + 3 * 2**-8, 0x3F82),
        ("bf16", np.nan, 0x7FC0),
        ("fp16", 1 + 2**-11 + 2**-40, 0x3C00),  # float32 first makes it a tie
        ("fp16", 65520, 0x7C00),
        ("float8_e4m3fn", 1000, 0x7E),  # saturates
        ("float8_e4m3fn", -np.inf, 0xFE),
        ("float8_e4m3fn", np.nan, 0x7F),
        ("float8_e5m2", 1e6, 0x7C),
        ("float8_e4m3fnuz", 1000, 0x80),  # NaN
        ("float8_e8m0fnu", -3.0, 129),
    ],
)
def test_known_roundings(cli, dtype, value, bits):
    saved_at("m.pt", {"w": np.array([value], np.float64)})
    cli("convert", "m.pt", "o.safetensors", "--dtype", dtype)
    assert int.from_bytes(read_safetensors("o.safetensors")[1]["w"][2], "little") == bits


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
def test_only_floats_are_rounded_and_overflow_is_reported(cli, target):
    values = np.array([1e5, -1e6, 1, np.inf, np.nan], np.float32)
    saved_at(
        "m.pt", {"w": values, "n": arange(2, dtype="int64"), "z": arange(2, dtype="complex64")}
    )
    assert "2 in 'w'" in cli("convert", "m.pt", target, "--dtype", "half").err
    assert [row[1] for row in cli("ls", target).rows] == ["float16", "int64", "complex64"]


def test_parts_of_other_kinds(cli):
    cli("convert", case("sparse/csr"), "sparse.pt", "--dtype", "float64")
    dense = ptfmt.load(case("sparse/csr"))["x"].to_dense().astype(np.float64)
    np.testing.assert_array_equal(ptfmt.load("sparse.pt")["x"].to_dense(), dense, strict=True)
    cli("convert", case("quantized/per_channel_float"), "q.pt", "--dtype", "float16")
    cli("diff", case("quantized/per_channel_float"), "q.pt")


def edge_values(torch, name):
    """Every value of a narrow dtype. Of a wide one, those at and beside each tie of any other."""
    dtype = getattr(torch, name)
    if dtype.itemsize < 4:
        every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
        return torch.from_numpy(every.view(np.uint8)).view(dtype)
    ties = np.arange(2**20, dtype=np.uint32) << 12
    floats = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    if name == "float32":
        return torch.from_numpy(floats)
    with np.errstate(invalid="ignore"):
        exact = ties.view(np.float32).astype(np.float64)
        beside = [np.nextafter(exact, side) for side in (-np.inf, np.inf)]
    return torch.from_numpy(np.concatenate([exact, *beside, [1e300, -1e39, 1e-46, 5e-324]]))


@pytest.mark.torch
@pytest.mark.parametrize("target", FLOATS)
def test_rounding_equals_torch(cli, torch, target):
    state = {name: edge_values(torch, name) for name in FLOATS}
    torch.save(state, "m.pt")
    cli("convert", "m.pt", "o.pt", "--dtype", target)
    for name, found in torch.load("o.pt", weights_only=True).items():
        expected = state[name].to(getattr(torch, target))
        assert found.dtype == expected.dtype
        nan = expected.float().isnan().numpy()
        assert np.array_equal(found.float().isnan().numpy(), nan), name
        bits = [t.view(torch.uint8).numpy().view(f"u{t.itemsize}") for t in (found, expected)]
        assert np.array_equal(bits[0][~nan], bits[1][~nan]), name


@pytest.mark.torch
def test_views_are_rounded_as_torch_rounds_them(cli, torch):
    base = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    state = {
        "t": base.T,
        "column": base[:, 1],
        "neg": base._neg_view(),
        "wide": base[0].expand(3, 8),
    }
    state["p"] = torch.nn.Parameter(base[2:4])
    torch.save(state, "m.pt")
    cli("convert", "m.pt", "o.pt", "--dtype", "bfloat16")
    loaded = torch.load("o.pt", weights_only=True)
    for name, tensor in state.items():
        torch.testing.assert_close(loaded[name], tensor.bfloat16(), rtol=0, atol=0)
    assert type(loaded["p"]) is torch.nn.Parameter


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
@pytest.mark.parametrize(
    ("dtype", "least"),
    [
        ("float32", 2.0**-149),
        ("bfloat16", 2.0**-133),
        ("float16", 2.0**-24),
        ("float8_e4m3fn", 2.0**-9),
        ("float8_e4m3fnuz", 2.0**-10),
        ("float8_e5m2", 2.0**-16),
        ("float8_e5m2fnuz", 2.0**-17),
    ],
)
def test_values_flushed_to_zero_are_counted(cli, target, dtype, least):
    values = np.array([0, -0.0, least, -0.75 * least, least / 2, -least / 4, 1e-300, np.nan, 1])
    saved_at("m.pt", {"sound": values[:4].copy(), "v": np.tile(values, 40_000)})
    result = cli("convert", "m.pt", target, "--dtype", dtype, "--json")
    assert (result.json["flushed"], result.json["overflows"]) == ({"v": 120_000}, {})
    assert "flushed to zero: 120,000 in 'v'" in result.err


def test_each_copy_of_tied_weights_is_counted_once(cli):
    tied = np.array([1e9, 1e-9], np.float32)
    saved_at("m.pt", {"a": tied, "b": tied})
    for target, counts in ("o.safetensors", {"a": 1, "b": 1}), ("o.pt", {"a": 1}):
        result = cli("convert", "m.pt", target, "--dtype", "float16", "--json").json
        assert result["overflows"] == result["flushed"] == counts


@pytest.mark.parametrize("scale", ["fc.weight_scale_inv", "fc.scale_weight", "fc.weight.scale"])
def test_widening_float8_warns_of_its_scales(cli, scale):
    weight = arange(4, dtype="float8_e4m3fn")
    saved_at("m.pt", {"fc.weight": weight, scale: arange(1), "other.weight": weight.copy()})
    command = ["convert", "m.pt", "o.safetensors", "--force"]
    for flags in [], ["--exclude", scale]:
        notes = cli(*command, "--dtype", "bfloat16", *flags, "--json").json["notes"]
        assert len(notes) == 1 and notes[0].endswith("were not applied: 'fc.weight'")
    assert cli(*command).err == cli(*command, "--dtype", "float8_e5m2").err == ""
