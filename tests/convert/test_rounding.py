"""--dtype."""

import os
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, view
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
    cli("convert", "m.pt", "o.safetensors", "--dtype", dtype, "--force-dtype")
    assert int.from_bytes(read_safetensors("o.safetensors")[1]["w"][2], "little") == bits


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
def test_only_floats_are_cast_and_forced_overflows_are_counted(cli, target):
    values = np.array([1e5, -1e6, 1, np.inf, np.nan], np.float32)
    saved_at(
        "m.pt", {"w": values, "n": arange(2, dtype="int64"), "z": arange(2, dtype="complex64")}
    )
    result = cli("convert", "m.pt", target, "--dtype", "half", "--force-dtype", "--json")
    assert (result.json["overflows"], result.err) == ({"w": 2}, "")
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
    cli("convert", "m.pt", "o.pt", "--dtype", target, "--force-dtype")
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


def test_each_of_many_small_tensors_has_its_own_count(tmp_path):
    arrays = {f"t{n}": np.full(n % 5, 1.5, ["f4", "f8"][n % 2]) for n in range(60)}
    arrays["t14"][:2], arrays["t23"][-1], arrays["t24"][0] = 1e6, 1e-9, 1e-9
    source, target = saved_at(tmp_path / "m.pt", arrays), tmp_path / "o.pt"
    result = ptfmt.convert(source, target, dtype="float16", force_dtype=True)
    assert (result.overflows, result.flushed) == ({"t14": 2}, {"t23": 1, "t24": 1})
    with np.errstate(all="ignore"):
        for name, found in ptfmt.load(target).items():
            np.testing.assert_array_equal(found, arrays[name].astype("f2"), strict=True)


def test_two_tensors_of_one_array_are_tied_as_save_ties_them(tmp_path):
    array = np.array([1e9, 1], np.float32)
    tree = {"a": ptfmt.tensor(array), "b": ptfmt.tensor(array)}
    assert ptfmt.convert(tree, tmp_path / "o.safetensors", drop_tied=True).tensors == 1
    ptfmt.convert(tree, tmp_path / "o.pt", dtype="float16", keep="a")
    found = ptfmt.load(tmp_path / "o.pt")
    assert found["b"].dtype == np.float32 and np.shares_memory(found["a"], found["b"])


def test_each_copy_of_tied_weights_is_counted_once(cli):
    tied = np.array([1e9, 1e-9], np.float32)
    saved_at("m.pt", {"a": tied, "b": tied})
    for target, counts in ("o.safetensors", {"a": 1, "b": 1}), ("o.pt", {"a": 1}):
        result = cli(
            "convert", "m.pt", target, "--dtype", "float16", "--force-dtype", "--json"
        ).json
        assert result["overflows"] == result["flushed"] == counts


TARGETS = [
    ["o.pt"],
    ["o.safetensors"],
    ["o.npz"],
    ["o.pt", "--max-shard-size", "8"],
    ["o.safetensors", "--max-shard-size", "8"],
]


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("target", TARGETS, ids=" ".join)
@pytest.mark.parametrize("size", [2, 1_100_000])
@pytest.mark.parametrize(
    ("usual", "last", "words"),
    [(1, -1e5, "range of float16: 1 in 'model.w'"), (0, 1e-9, "'model.w' would be all zeros")],
)
def test_a_cast_that_does_more_than_round_leaves_the_old_target(
    cli, target, size, usual, last, words
):
    saved_at("m.pt", {"model.b": arange(2), "model.w": arange(2)})
    command = ["convert", "m.pt", *target, "--dtype", "fp16", "--strip-prefix", "model.", "--force"]
    cli(*command)
    values = np.full(size, usual, np.float32)
    values[-1] = last
    saved_at("m.pt", {"model.b": arange(2), "model.w": values})
    before = files()
    refusal = cli(*command, status=2).err
    assert words in refusal and "--keep" in refusal and "--force-dtype" in refusal
    assert files() == before
    written = ptfmt.load(cli(*command, "--keep", "model.w", "--json").json["files"][-1])
    np.testing.assert_array_equal(written["w"], values, strict=True)
    assert written["b"].dtype == np.float16


@pytest.mark.parametrize(
    ("dtype", "largest", "rounds_to_it", "overflows"),
    [
        ("float32", (2 - 2.0**-23) * 2.0**127, (2 - 1.1 * 2.0**-24) * 2.0**127, 2.0**128),
        ("bfloat16", 255 * 2.0**120, 255.49 * 2.0**120, 255.5 * 2.0**120),
        ("float16", 65504, 65519, 65520),
        ("float8_e4m3fn", 448, 464, 465),
        ("float8_e4m3fn", 448, 448, np.inf),  # It has no infinity.
        ("float8_e4m3fnuz", 240, 247, 248),
        ("float8_e5m2", 57344, 61439, 61440),
        ("float8_e5m2fnuz", 57344, 57344, -np.inf),
        ("float8_e8m0fnu", 2.0**127, 1.4 * 2.0**127, -1),  # It has no sign.
    ],
)
def test_the_end_of_each_range(dtype, largest, rounds_to_it, overflows, tmp_path):
    target = tmp_path / "o.pt"
    ptfmt.convert({"w": np.array([rounds_to_it], np.float64)}, target, dtype=dtype)
    assert float(ptfmt.load(target)["w"][0]) == largest
    with pytest.raises(ptfmt.UnsupportedError, match=r"beyond the range.*force_dtype=True"):
        ptfmt.convert({"w": np.array([overflows], np.float64)}, target, dtype=dtype)


def test_zeros_infinities_and_nans_are_no_faults(cli):
    special = np.array([np.inf, -np.inf, np.nan], np.float32)
    saved_at("m.pt", {"zeros": np.zeros(3, np.float32), "mask": special, "empty": arange(0)})
    assert cli("convert", "m.pt", "o.pt", "--dtype", "float16").err == ""
    np.testing.assert_array_equal(ptfmt.load("o.pt")["mask"], special)


@pytest.mark.parametrize("target", [*TARGETS, ["o.pt", "--whole-storages"]], ids=" ".join)
def test_a_view_is_judged_by_what_it_shows(cli, target):
    base = np.array([1, 2, 1e-9, 1e-9, 1e9, 3], np.float32)
    storage = ptfmt.Storage.from_array(base)
    tree = {
        "first": view(base, (4,), (1,), 0, storage),
        "tiny": view(base, (2,), (1,), 2, storage),
        "last": view(base, (1,), (1,), 5, storage),
    }
    ptfmt.save(tree, "m.pt", whole_storages=True)
    command = ["convert", "m.pt", *target, "--dtype", "float16"]
    refusal = cli(*command, status=2).err
    assert "'tiny' would be all zeros" in refusal and "range" not in refusal
    assert cli(*command, "--exclude", "tiny", "--json").json["flushed"] == {"first": 2}


def test_the_values_of_a_sparse_tensor_are_judged(cli):
    with ptfmt.open(case("sparse/coo")) as checkpoint:
        sparse = checkpoint["x"]
        sparse.values = np.full(sparse.values.shape, 1e9, np.float32)
        with pytest.raises(ptfmt.UnsupportedError, match="in 'x'"):
            ptfmt.convert({"x": sparse}, "o.pt", dtype="float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("packed", ["float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_float8_and_float4_are_refused_for_their_scales(cli, dtype, packed):
    weight = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(arange(4, dtype="u1")), packed, 4)
    scale = np.array([0.001234567], np.float32)
    saved_at("m.pt", {"fc": {"weight": weight, "scale": scale}, "norm": arange(2)})
    command = ["convert", "m.pt", "o.safetensors", "--dtype", dtype]
    assert "scales are not known: 'fc.weight'; " in cli(*command, status=2).err
    assert os.listdir() == ["m.pt"]
    cli(*command, "--keep", "fc")
    assert [row[1] for row in cli("ls", "o.safetensors").rows] == [packed, "float32", dtype]
    cli(*command, "--exclude", "fc.weight", "--include", "norm", "--force")


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
def test_a_whole_number_that_rounding_would_change_keeps_its_dtype(cli, target):
    scalars = {"step": 1001.0, "exact": 1000.0, "huge": 1e9, "rate": 0.1, "infinite": np.inf}
    tree = {name: np.array(value, np.float32) for name, value in scalars.items()}
    tree["wide"] = np.array(1001.0)
    tree["vector"] = np.array([1001], np.float32)
    tree["view"] = view(np.array([0.5, 1001], np.float32), (), (), 1)
    ptfmt.save(tree, "m.pt", whole_storages=True)
    assert cli("convert", "m.pt", target, "--dtype", "bfloat16").err == ""
    kept = {name: a.item() for name, a in ptfmt.load(target).items() if a.itemsize > 2}
    assert kept == {"step": 1001, "huge": 1e9, "wide": 1001, "view": 1001}
    cli("convert", "m.pt", target, "--dtype", "bfloat16", "--force-dtype", "--force")
    assert float(ptfmt.load(target)["step"]) == 1000


@pytest.mark.torch
def test_adam_resumes_at_its_step(torch, tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight])
    weight.grad = torch.ones(2)
    optimizer.step()
    optimizer.state[weight]["step"] += 1000
    ptfmt.convert(optimizer.state_dict(), tmp_path / "o.pt", dtype="bfloat16")
    optimizer.load_state_dict(torch.load(tmp_path / "o.pt", weights_only=True))
    assert optimizer.state[weight]["step"].item() == 1001


def test_tied_weights_are_kept_together(cli):
    tied = arange(2)
    saved_at("m.pt", {"embed": tied, "head": tied, "other": arange(3)})
    cli("convert", "m.pt", "o.pt", "--dtype", "float16", "--keep", "head")
    loaded = ptfmt.load("o.pt")
    assert [array.dtype for array in loaded.values()] == ["float32", "float32", "float16"]
    assert np.shares_memory(loaded["embed"], loaded["head"])


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        (np.array([1, 1e5], np.float32), "float16", "beyond the range"),
        (np.array([0, 1e-9], np.float32), "float16", "all zeros"),
        (np.array(2049, np.float32), "float16", "whole number 2049"),
    ],
)
def test_fill_only_rounds(cli, values, dtype, words):
    ptfmt.create({"w": ptfmt.empty(values.shape, dtype)}, "s.pt")
    np.save("a.npy", values)
    refusal = cli("fill", "s.pt", "w", "a.npy", "--round", status=2).err
    assert words in refusal and "--force-dtype" in refusal
    with ptfmt.open("s.pt", "r+") as skeleton:
        assert skeleton.missing() == ["w"]
    assert cli("fill", "s.pt", "w", "a.npy", "--force-dtype").err == ""
    ptfmt.finalize("s.pt")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(ptfmt.load("s.pt")["w"], values.astype(dtype))
