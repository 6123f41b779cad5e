import hashlib
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, ramp, training_state, view
from tests.support.cases import VALID_CASES, case
from tests.support.damage import flip
from tests.support.safetensors_files import read_safetensors
from tests.support.saving import saved_at


def recorded_tensors(path):
    """The dense tensors at the top of a case, as torch described them."""
    value = json.loads(path.with_suffix(".json").read_text())["value"]
    items = value["items"] if value["type"] == "dict" else []
    return {key["value"]: item for key, item in items if item["type"] == "tensor"}


@pytest.mark.parametrize("tier", ["views", "containers"])
def test_values_are_those_that_torch_recorded(cli, tier):
    count = 0
    for path in sorted((VALID_CASES / tier).glob("*.pt")):
        result = cli("convert", path, "o.safetensors", "--force", status=None)
        if result.status:
            assert any(why in result.err for why in ("cannot hold", "no tensors", "ml_dtypes"))
            continue
        written = read_safetensors("o.safetensors")[1]
        for name, expected in recorded_tensors(path).items():
            _, shape, data = written[name]
            assert shape == expected["shape"], path
            if "data" in expected:
                assert data.hex() == expected["data"], path
            else:
                assert hashlib.sha256(data).hexdigest() == expected["sha256"], path
            count += 1
    assert count > 30


def test_numpy_reads_our_npz(cli):
    arrays = {
        "a/b": arange(3, 4).T,
        "é": arange(2, dtype="complex128"),
        "scalar": arange(dtype="bool"),
        "empty": arange(0, 3, dtype="uint16"),
        "long": arange(400_000),
    }
    saved_at("m.pt", arrays)
    cli("convert", "m.pt", "o.npz")
    assert zipfile.ZipFile("o.npz").testzip() is None
    with np.load("o.npz") as loaded:
        assert list(loaded) == list(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)
    cli("convert", "o.npz", "back.pt")
    cli("diff", "m.pt", "back.pt")


def test_every_tensor_in_safetensors_is_aligned(cli):
    saved_at(
        "m.pt",
        {"a": arange(3, dtype="uint8"), "b": arange(3, dtype="int16"), "c": arange(1, dtype="f8")},
    )
    cli("convert", "m.pt", "o.safetensors")
    offsets = {e["name"]: e["offset"] for e in cli("ls", "o.safetensors", "--json").json}
    assert offsets["b"] % 2 == 0 and offsets["c"] % 8 == 0


def test_what_is_lost_is_reported(cli):
    state = training_state()
    state["model"]["p"] = ptfmt.tensor(arange(1), parameter=True, device="cuda:0", attrs={"tag": 1})
    saved_at("m.pt", state)
    result = cli("convert", "m.pt", "o.safetensors", "--json")
    assert result.json["dropped"] == ["epoch", "config", "model.p.tag", "optimizer.groups"]
    for words in ("'epoch'", "Parameter", "device tag", "as copies: 'model.head.weight'"):
        assert words in result.err


def test_a_plain_conversion_is_quiet(cli):
    saved_at("m.pt", {"a": arange(2), "b": arange(3)})
    assert cli("convert", "m.pt", "o.safetensors").err == ""
    assert cli("convert", "o.safetensors", "o.pt").err == ""


def test_the_function_warns_and_returns_the_account(tmp_path):
    source = saved_at(tmp_path / "m.pt", {"epoch": 3, "w": arange(4)})
    with pytest.warns(UserWarning, match="'epoch'"):
        result = ptfmt.convert(source.read_bytes(), tmp_path / "o.npz", dtype=np.float16)
    assert (result.files, result.tensors, result.nbytes) == ([str(tmp_path / "o.npz")], 1, 8)
    assert result.dropped == ["epoch"]


def test_tied_weights(cli):
    saved_at("m.pt", training_state()["model"])
    cli("convert", "m.pt", "both.safetensors")
    written = read_safetensors("both.safetensors")[1]
    assert (
        written["head.weight"] == written["embed.weight"] == ("F32", [4, 3], arange(12).tobytes())
    )
    cli("convert", "m.pt", "once.safetensors", "--drop-tied")
    metadata, written = read_safetensors("once.safetensors")
    assert list(written) == ["embed.weight", "fc.bias"]
    assert metadata == {"format": "pt", "head.weight": "embed.weight"}
    cli("convert", "m.pt", "o.pt", "--dtype", "float16")
    loaded = ptfmt.load("o.pt")
    assert np.shares_memory(loaded["embed.weight"], loaded["head.weight"])


def test_safetensors_metadata_is_kept_or_reported(cli):
    header = b'{"__metadata__":{"by":"me"},"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    Path("m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert cli("convert", "m.safetensors", "o.safetensors").err == ""
    assert read_safetensors("o.safetensors")[0]["by"] == "me"
    assert "__metadata__.by" in cli("convert", "m.safetensors", "o.pt").err


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("sparse/coo", "o.safetensors", "sparse tensors ('x')"),
        ("quantized/qint8", "o.npz", "quantized tensors"),
        ("nested/jagged", "o.safetensors", "jagged tensors"),
        ("meta/beside_data", "o.safetensors", "no data"),
        ("dtypes/complex128", "o.safetensors", "complex128"),
        ("dtypes/bfloat16", "o.npz", "widen them with --dtype"),
        ("objects/dtensor_shard", "o.safetensors", "dtensor"),
        ("values/ints", "o.npz", "no tensors"),
    ],
)
def test_a_tensor_that_cannot_be_held_is_an_error(cli, source, target, words):
    assert words in cli("convert", case(source), target, status=3).err
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("__metadata__", "o.safetensors"),
        ("\ud800", "o.safetensors"),
        ("../up", "o.npz"),
        ("a\0b", "o.npz"),
        ("w.npy", "o.npz"),
    ],
)
def test_a_name_that_cannot_be_held_is_an_error(cli, name, target):
    saved_at("m.pt", {name: arange(1), "w": arange(2)})
    assert "such names" in cli("convert", "m.pt", target, status=3).err


@pytest.mark.parametrize("target", ["o.safetensors", "o.pt"])
@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--key", "model"], ["embed.weight", "fc.bias", "head.weight"]),
        (
            ["--include", "model", "--exclude", "model.embed", "--exclude", "*.head"],
            ["model.fc.bias"],
        ),
        (["--key", "model.fc"], ["bias"]),
        (["--key", "model.fc.bias"], ["bias"]),
        (["--key", "model", "--exclude", "head.*", "--exclude", "e*"], ["fc.bias"]),
        (
            ["--include", "*.bias", "--include", "*.step"],
            ["model.fc.bias", "optimizer.state.0.step"],
        ),
        (["--include", "*.bias", "--strip-prefix", "model."], ["fc.bias"]),
        (["--include", "*.bias", "--strip-prefix", "model"], ["fc.bias"]),
    ],
)
def test_selection(cli, flags, names, target):
    saved_at("m.pt", training_state())
    cli("convert", "m.pt", target, *flags)
    assert [row[0] for row in cli("ls", target).rows] == names


def test_a_pt_keeps_its_structure(cli):
    saved_at("m.pt", training_state())
    assert cli("convert", "m.pt", "o.pt", "--exclude", "optimizer.*").err == ""
    loaded = ptfmt.load("o.pt")
    assert list(loaded) == ["epoch", "config", "model"]
    assert loaded["config"] == {"lr": 0.5, "layers": [1, 2]}


def test_one_table_under_two_names_is_filtered_by_each(cli):
    table = {"a": arange(1), "b": arange(2)}
    saved_at("m.pt", {"x": table, "y": table})
    cli("convert", "m.pt", "o.pt", "--exclude", "x.a")
    assert [row[0] for row in cli("ls", "o.pt").rows] == ["x.b", "y.a", "y.b"]
    assert list(ptfmt.load("o.pt")) == ["x", "y"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--key", "modle"], "did you mean 'model'?"),
        (["--include", "nothing*"], "fits 'nothing*'"),
        (["--exclude", "modl.*"], "fits 'modl.*'"),
        (["--exclude", "mod"], "fits 'mod'"),
        (["--exclude", ""], "fits ''"),
        (["--dequantize"], "nothing to dequantize"),
        (["--dtype", "float16", "--keep", "modl"], "fits 'modl'"),
        (["--keep", "w"], "--keep goes with --dtype"),
        (["--force-dtype"], "--force-dtype goes with --dtype"),
        (["--whole-storages"], "only a .pt"),
        (["--exclude", "*"], "leave no tensor"),
        (["--strip-prefix", "module."], "no name begins"),
        (["--strip-prefix", "model."], "would have one name"),
        (["--dtype", "int8"], "only floats"),
        (["--dtype", "float"], "float32"),
        (["--max-shard-size", "big"], "not a size"),
        (["--max-shard-size", "0"], "count of bytes"),
    ],
)
def test_a_request_that_does_not_fit(cli, flags, words):
    saved_at("m.pt", {"model": {"w": arange(1)}, "w": arange(2)})
    assert words in cli("convert", "m.pt", "o.safetensors", *flags, status=2).err
    assert os.listdir() == ["m.pt"]


def test_an_unknown_extension(cli):
    assert ".safetensors" in cli("convert", case("dense/matrix"), "o.onnx", status=2).err


@pytest.mark.parametrize("extension", ["safetensors", "bin", "npz"])
def test_shards(cli, extension):
    sizes = {"a": 10, "b": 15, "huge": 100, "c": 1, "d": 24}
    saved_at("m.pt", {name: ramp(size, start=size) for name, size in sizes.items()})
    os.mkdir("out")
    cli("convert", "m.pt", f"out/model.{extension}", "--max-shard-size", "100B")
    index = json.loads(Path(f"out/model.{extension}.index.json").read_text())
    numbers = {"a": 1, "b": 1, "huge": 2, "c": 3, "d": 3}
    files = {name: f"model-0000{n}-of-00003.{extension}" for name, n in numbers.items()}
    assert index == {"metadata": {"total_size": 600}, "weight_map": files}
    assert len(os.listdir("out")) == 4
    cli("diff", "m.pt", f"out/model.{extension}.index.json")


def test_pt_shards_keep_ties_and_take_only_their_part_of_a_storage(cli):
    base = arange(2000)
    storage = ptfmt.Storage.from_array(base)
    first, second = (view(base, (1000,), (1,), at, storage) for at in (0, 1000))
    saved_at("m.pt", {"a": first, "b": second, "tied": first})
    assert "as copies: 'b'" in cli("convert", "m.pt", "o.pt", "--max-shard-size", "4KB").err
    shard = ptfmt.load("o-00001-of-00002.pt")
    assert np.shares_memory(shard["a"], shard["tied"])
    assert os.path.getsize("o-00002-of-00002.pt") < 6000
    cli("diff", "m.pt", "o.pt.index.json")


def test_shards_can_replace_their_own_source(cli):
    saved_at("m.pt", {name: ramp(25, start=n) for n, name in enumerate("abc")})
    again = ["o.safetensors", "--max-shard-size", "100"]
    cli("convert", "m.pt", *again)
    cli("convert", "o.safetensors.index.json", *again, status=3)
    cli("convert", "o.safetensors.index.json", *again, "--force")
    cli("diff", "m.pt", "o.safetensors.index.json")


def test_a_failure_leaves_the_old_shards(cli):
    command = ["convert", "m.pt", "o.safetensors", "--max-shard-size", "100", "--force"]
    saved_at("m.pt", {"a": arange(25), "b": ramp(25)})
    cli(*command)
    saved_at("m.pt", {"a": ramp(25, start=100), "b": ramp(25, start=200)})
    flip("m.pt", ramp(25, start=200))
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    cli(*command, status=3)
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize("target", ["o.safetensors", "o.npz", "o.pt"])
@pytest.mark.parametrize(
    "geometry", [((6, 8), (8, 1)), ((8, 6), (1, 8)), ((8,), (1,)), ((6,), (8,))]
)
def test_damage_is_never_copied(cli, target, geometry):
    saved_at("m.pt", {"w": view(arange(48), *geometry)}, whole_storages=True)
    flip("m.pt", arange(48))
    assert "tensor 'w'" in cli("convert", "m.pt", target, status=3).err
    assert os.listdir() == ["m.pt"]


def test_views_of_a_compressed_storage(cli):
    base = arange(600, 700)
    storage = ptfmt.Storage.from_array(base)
    views = {"t": view(base, (700, 600), (1, 700), 0, storage)}
    views["row"] = view(base, (700,), (1,), 1400, storage)
    with (
        zipfile.ZipFile(saved_at("m.pt", views)) as plain,
        zipfile.ZipFile("z.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    cli("convert", "z.pt", "o.safetensors")
    written = read_safetensors("o.safetensors")[1]
    assert (written["t"][2], written["row"][2]) == (base.T.tobytes(), base[2].tobytes())


def test_four_bytes_viewed_as_terabytes_are_refused(cli):
    saved_at("m.pt", {"w": view(arange(1), (2**20, 2**20), (0, 0))})
    for command in (("convert", "m.pt", "o.npz"), ("diff", "m.pt", "m.pt"), ("show", "m.pt", "w")):
        assert "--limit expansion_bytes=N" in cli(*command, status=3).err
    cli("convert", "m.pt", "o.pt", "--dtype", "float16")
    assert os.path.getsize("o.pt") < 2000


def test_an_unfinished_skeleton_is_refused(cli):
    for command, target in (("convert", "o.safetensors"), ("convert", "o.pt"), ("repack", "o.pt")):
        assert "finalize" in cli(command, case("skeleton/half_filled"), target, status=1).err
    assert os.listdir() == []


@pytest.mark.parametrize("command", ["convert", "repack"])
def test_a_skeleton_with_no_journal_is_taken_on_the_callers_word(cli, command):
    values = np.float32([1, 2, 3])
    layout = ptfmt.save({"w": values}, "m.pt", skip_data=True)
    with open("m.pt", "r+b") as file:
        file.seek(layout.tensors["w"].offset)
        file.write(values.tobytes())
    assert "--assume-complete" in cli(command, "m.pt", "o.pt", status=1).err
    assert cli(command, "m.pt", "o.pt", "--assume-complete").err == ""
    assert ptfmt.load("o.pt")["w"].tolist() == [1, 2, 3]
    for words in (["diff", "m.pt", "o.pt"], ["stats", "m.pt", "--nonfinite"]):
        cli(*words, status=1)
        cli(*words, "--assume-complete")


def test_no_word_outweighs_a_journal(cli):
    ptfmt.create({"w": ptfmt.empty(3, "float32")}, "m.pt")
    assert "--assume-complete" not in cli("convert", "m.pt", "o.pt", status=1).err
    cli("convert", "m.pt", "o.pt", "--assume-complete", status=1)
    assert not os.path.exists("o.pt")


@pytest.mark.parametrize("target", ["o.safetensors", "o.npz", "o.pt"])
def test_progress_moves_inside_one_tensor(tmp_path, target):
    source, calls = (
        saved_at(tmp_path / "m.pt", {"w": arange(2**21), "n": arange(9, dtype="int8")}),
        [],
    )
    ptfmt.convert(source, tmp_path / target, dtype="float64", progress=lambda *c: calls.append(c))
    assert calls == sorted(calls) and any(9 < done < 2**24 for done, _ in calls)
    assert calls[-1] == (2**24 + 9, 2**24 + 9)


@pytest.mark.needs("fsspec")
def test_urls(cli):
    source, target = "memory://cli/m.pt", "memory://cli/out/o.safetensors"
    ptfmt.save({"a": arange(30), "b": arange(20)}, source)
    cli("convert", source, target, "--max-shard-size", "120")
    assert "--force" in cli("convert", source, target, "--max-shard-size", "120", status=3).err
    cli("diff", source, target + ".index.json")
    assert cli("show", source, "b", "--json").json["max"] == 19


@pytest.mark.torch
@pytest.mark.needs("safetensors")
def test_the_safetensors_library_reads_every_dtype(cli, torch):
    from safetensors import safe_open

    names = ["float64", "float32", "float16", "bfloat16", "complex64", "bool", "float4_e2m1fn_x2"]
    names += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names += [f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    octets = torch.arange(48, dtype=torch.uint8).reshape(3, 16)
    state = {
        n: (octets % 2 if n == "bool" else octets).clone().view(getattr(torch, n)) for n in names
    }
    torch.save(state, "m.pt")
    cli("convert", "m.pt", "o.safetensors")
    with safe_open("o.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        for name, tensor in state.items():
            found = file.get_tensor(name)
            assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(found.view(torch.uint8), tensor.view(torch.uint8))


@pytest.fixture(scope="module")
def published():
    """This is the suite's one download. It is made before a test is held to loopback."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")


@pytest.mark.torch
@pytest.mark.needs("safetensors", "huggingface_hub")
def test_a_real_model_makes_the_trip(published, cli, torch):
    from safetensors.torch import load_file

    cli("convert", published, "model.pt")
    torch.save(torch.load("model.pt", weights_only=True), "from_torch.pt")
    cli("convert", "from_torch.pt", "back.safetensors")
    original, back = load_file(published), load_file("back.safetensors")
    assert len(original) > 100 and original.keys() == back.keys()
    for name, tensor in original.items():
        assert (back[name].dtype, back[name].shape) == (tensor.dtype, tensor.shape)
        assert back[name].numpy().tobytes() == tensor.numpy().tobytes()


@pytest.mark.parametrize("size", ["40B", "0.04 kB", np.int64(40)])
def test_the_function_takes_what_the_flags_take(tmp_path, size):
    source = saved_at(tmp_path / "m.pt", {"a": arange(20), "b": arange(20)})
    options = {"max_shard_size": size, "dtype": "BF16", "include": None, "exclude": None}
    *files, _ = ptfmt.convert(source, tmp_path / "o.safetensors", **options).files
    found = [entry[:2] for file in files for entry in read_safetensors(file)[1].values()]
    assert len(files) == 2 and found == [("BF16", [20])] * 2
