"""skeleton, fill and finalize."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, ml_type
from tests.support.cases import case
from tests.support.saving import saved_at
from tests.support.skeletons import file_of

SPEC = """{
  "dims": {"vocab": 6, "width": 4},
  "tensors": {
    "embed.weight": {"shape": ["vocab", "width"], "dtype": "bfloat16"},
    "norm": {"shape": [4], "dtype": "float32"}
  }
}
"""
SHAPES = [("embed.weight", "bfloat16", [6, 4]), ("norm", "float32", [4])]


def built(cli, spec, *flags):
    Path("spec.json").write_bytes(spec.encode() if isinstance(spec, str) else spec)
    cli("skeleton", "spec.json", "s.pt", *flags)
    return [(e["name"], e["dtype"], e["shape"]) for e in cli("ls", "s.pt", "--json").json]


def fill(cli, name, array, *flags, status=0):
    np.save("array.npy", array)
    return cli("fill", "s.pt", name, "array.npy", *flags, status=status)


def test_a_whole_life(cli):
    assert built(cli, SPEC) == SHAPES
    embed = arange(6, 4, dtype=ml_type("bfloat16"))
    assert "1 tensor left" in fill(cli, "norm", arange(4)).out
    fill(cli, "embed.weight", np.asfortranarray(embed[:, :3]), "--at", ":,:3")
    assert "'embed.weight'" in cli("finalize", "s.pt", status=1).err
    assert cli("finalize", "s.pt", "--json", status=1).json["missing"] == ["embed.weight"]
    cli("verify", "s.pt", status=1)
    last = fill(
        cli, "embed.weight", arange(6, 4)[::-1, 3], "--at", "[::-1, -1]", "--round", "--json"
    )
    assert last.json["missing"] == []
    cli("finalize", "s.pt")
    plain = saved_at("plain.pt", {"embed.weight": embed, "norm": arange(4)}, name="s")
    assert Path("s.pt").read_bytes() == plain.read_bytes()


def test_another_program_fills_through_the_layout(cli):
    built(cli, SPEC, "--layout", "layout.json", "--alignment", "4096")
    place = json.loads(Path("layout.json").read_text())["tensors"]["norm"]
    assert place["offset"] % 4096 == 0
    with open(place["path"], "r+b") as file:
        file.seek(place["offset"])
        file.write(arange(4).tobytes())
    assert "--assume-filled" in cli("finalize", "s.pt", status=1).err
    cli("finalize", "s.pt", "--assume-filled")
    assert ptfmt.load("s.pt")["norm"].tolist() == [0, 1, 2, 3]
    printed = cli("skeleton", "spec.json", "t.pt", "--layout").json
    assert printed["size"] == os.path.getsize(file_of("t.pt"))


def test_dims(cli):
    assert built(cli, SPEC, "--dim", "vocab=50_000")[0][2] == [50_000, 4]
    unbound = SPEC.replace('"vocab": 6, ', "")
    assert built(cli, unbound, "--dim", "vocab=9", "--force")[0][2] == [9, 4]
    error = cli("skeleton", "spec.json", "t.pt", status=2).err
    assert "tensors['embed.weight'].shape[0]" in error and "--dim vocab=N" in error
    assert (
        "did you mean 'vocab'"
        in cli("skeleton", "spec.json", "t.pt", "--dim", "vocb=1", status=2).err
    )
    assert not os.path.exists("t.pt")


@pytest.mark.parametrize(
    "spec",
    [
        SPEC.encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.replace("\n", "\r\n"),
        SPEC.replace("bfloat16", "BF16").replace("float32", "torch.float32"),
        SPEC.replace("bfloat16", " torch.BFloat16").replace("float32", "np.float32"),
        SPEC.replace("float32", "torch.float").replace("[4]", "[4.0]"),
        SPEC.replace("float32", "fp32").replace(": 6", ': "6"').replace("{\n", '{"version": 1,', 1),
    ],
)
def test_specs_as_people_type_them(cli, spec):
    assert built(cli, spec) == SHAPES


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            '"float32"',
            '"flaot32"',
            "tensors['norm'].dtype: 'flaot32' is not a dtype; did you mean 'float32'",
        ),
        ('"float32"', '"float"', "give its width"),
        ('"float32"', '"qint8"', "tensors['norm']"),
        ('"float32"', "32", "tensors['norm'].dtype"),
        ("[4]", "[4, -1]", "tensors['norm'].shape[1]"),
        ("[4]", "[4.5]", "tensors['norm'].shape[0]"),
        ("[4]", "[true]", "not true"),
        ("[4]", '["4,096"]', "not '4,096'"),
        ("[4]", "4", "expected a list"),
        ("[4]", "[4,]", "no comma"),
        ("[4]", "(4,)", "line 5, column 23: this is not valid JSON: a shape is written in square"),
        ("[4]", "[1e15, 1e15]", "too large"),
        ('"shape": [4]', '"shap": [4]', "did you mean 'shape'"),
        ('"shape": [4], ', "", 'has no "shape"'),
        ('"norm"', '"embed.weight"', "given twice"),
        ('"norm"', "'norm'", "double quotes"),
        ('"dims"', '// sizes\n"dims"', "no comments"),
        ('"dims"', '"version": 2, "dims"', "version: only version 1"),
        (": 6", ": [6]", "dims['vocab']"),
        (SPEC, "[]", "expected an object"),
        (SPEC, "{}", "tensors: a spec needs some"),
        (SPEC, "", "it is empty"),
        (SPEC, f"```json\n{SPEC}```", "Markdown fence"),
    ],
)
def test_a_wrong_spec_is_pointed_at(cli, old, new, words):
    Path("spec.json").write_text(SPEC.replace(old, new))
    error = cli("skeleton", "spec.json", "s.pt", status=3).err
    assert error.startswith("ptfmt: spec.json: ") and words in error
    assert os.listdir() == ["spec.json"]


def test_ties_devices_and_parameters(cli):
    entry = {"shape": [2], "dtype": "F16", "device": "cuda:1", "parameter": True}
    built(cli, json.dumps({"tensors": {"head": {"tied_to": "embed"}, "embed": entry}}))
    fill(cli, "embed", arange(2, dtype="float16"))
    cli("finalize", "s.pt")
    with ptfmt.open("s.pt") as sealed:
        head = sealed["head"]
        assert (head.device, head.is_parameter, head.numpy().tolist()) == ("cuda:1", True, [0, 1])


@pytest.mark.parametrize(
    "name", ["dense/training_state", "views/tied", "quantized/qint8_per_channel"]
)
def test_a_filled_likeness_equals_the_original(cli, name):
    layout = cli("skeleton", "--like", case(name), "s.pt", "--layout").json
    cli("finalize", "s.pt", status=1)
    with ptfmt.open(case(name)) as original:
        for part in layout["tensors"]:
            owner, _, label = part.rpartition(".")
            tensor = original[part] if part in original else getattr(original[owner], label)
            fill(cli, part, tensor.numpy())
        cli("finalize", "s.pt")
        assert Path("s.pt").read_bytes() == saved_at("p.pt", original.tree, name="s").read_bytes()


def test_marks_set_no_shape(cli):
    cli("skeleton", "--like", case("marks/dynamic"), "s.pt", "--dim", "batch=2", status=2)


@pytest.mark.parametrize(
    ("name", "array", "flags", "words"),
    [
        ("nrom", arange(4), [], "did you mean 'norm'"),
        ("norm", arange(5), [], "shape is (5,), but (4,)"),
        ("norm", arange(4, dtype="float64"), [], "--round"),
        ("norm", arange(4, dtype="int32"), ["--round"], "astype"),
        ("norm", arange(), ["--at", "4"], "out of range"),
        ("norm", arange(4), ["--at", "::0"], "zero"),
        ("norm", arange(4), ["--at", "a:b"], "not an index"),
        ("norm", np.array(list("abcd")), [], "not float32"),
    ],
)
def test_a_wrong_fill_writes_nothing(cli, name, array, flags, words):
    built(cli, SPEC)
    before = file_of("s.pt").read_bytes()
    assert words in fill(cli, name, array, *flags, status=2).err
    assert file_of("s.pt").read_bytes() == before


def test_fill_needs_a_skeleton_and_a_npy_file(cli):
    built(cli, SPEC)
    assert "not a .npy file" in cli("fill", "s.pt", "norm", "spec.json", status=3).err
    saved_at("whole.pt", {"norm": arange(4)})
    np.save("norm.npy", arange(4))
    assert "unseal" in cli("fill", "whole.pt", "norm", "norm.npy", status=3).err


def test_advice_is_in_the_words_of_the_command_line(cli):
    np.save("x.npy", arange(4))
    saved_at("whole.pt", {"x": arange(4)})
    cli("convert", "whole.pt", "whole.npz")
    ptfmt.create({"x": arange(4), "y": ptfmt.empty(4, "float32")}, "s.pt")
    for words, status in [
        (["fill", "whole.pt", "x", "x.npy"], 3),
        (["fill", "whole.npz", "x", "x.npy"], 3),
        (["fill", "s.pt", "x", "x.npy"], 3),
        (["show", "s.pt", "y"], 1),
        (["finalize", os.devnull], 3),
    ]:
        error = cli(*words, status=status).err
        assert not any(python in error for python in ("ptfmt.", "r+", "()", "=True")), error
    os.rename(file_of("s.pt"), "moved.pt")
    assert ".journal folder" in cli("finalize", "moved.pt", status=1).err


def test_the_float8_that_numpy_saves_under_a_name_of_its_own(cli):
    values = arange(2, 3).astype(ml_type("float8_e5m2"))
    np.save("x.npy", values)
    blank = {name: ptfmt.empty((2, 3), f"float8_{name}") for name in ("e5m2", "e4m3fn")}
    ptfmt.create(blank, "s.pt")
    cli("fill", "s.pt", "e5m2", "x.npy")
    assert "holds float8_e5m2" in cli("fill", "s.pt", "e4m3fn", "x.npy", status=2).err
    with ptfmt.open("s.pt") as ck:
        assert ck["e5m2"].numpy().tobytes() == values.tobytes()


def test_the_layout_cannot_replace_the_skeleton_under_another_spelling(cli):
    Path("spec.json").write_text(SPEC)
    cli("skeleton", "spec.json", "s.pt", "--layout", "./s.pt", status=2)
    assert os.listdir() == ["spec.json"]


def test_fill_asks_which_float8_an_array_holds(cli):
    values = arange(3).astype(ml_type("float8_e4m3fn"))
    np.save("x.npy", values)
    ptfmt.create({name: ptfmt.empty(3, f"float8_{name}") for name in ("e5m2", "e4m3fn")}, "s.pt")
    stated = "--npy-dtype", "float8_e4m3fn"
    for name in "e5m2", "e4m3fn":
        assert "--npy-dtype" in cli("fill", "s.pt", name, "x.npy", status=2).err
    assert "holds float8_e4m3fn" in cli("fill", "s.pt", "e5m2", "x.npy", *stated, status=2).err
    cli("fill", "s.pt", "e4m3fn", "x.npy", *stated)
    cli("fill", "s.pt", "e5m2", "x.npy", *stated, "--force-dtype")
    for array in ptfmt.load("s.pt").values():
        assert array.astype("f4").tolist() == [0, 1, 2]
    np.save("x.npy", arange(3))
    assert "not float8_e4m3fn" in cli("fill", "s.pt", "e5m2", "x.npy", *stated, status=2).err


def test_skip_data_writes_torchs_skeleton_under_its_name(cli):
    assert built(cli, SPEC, "--skip-data") == SHAPES
    blank = {name: ptfmt.empty(shape, dtype) for name, dtype, shape in SHAPES}
    assert (
        Path("s.pt").read_bytes() == saved_at("p.pt", blank, name="s", skip_data=True).read_bytes()
    )
    cli("skeleton", "spec.json", "t.pt", "--skip-data", "--max-shard-size", "1KB", status=2)


def test_a_set_is_made_filled_and_sealed_by_one_name(cli):
    Path("spec.json").write_text(SPEC)
    make = "skeleton", "spec.json", "out/m.safetensors", "--max-shard-size", "50"
    cli(*make)
    assert "--force" in cli(*make, status=3).err
    for name, _, shape in SHAPES:
        np.save("x.npy", arange(*shape))
        cli("fill", "out/m.safetensors", name, "x.npy", "--round")
    assert "100% filled" in cli("info", "out/m.safetensors").out
    cli("finalize", "out/m.safetensors")
    assert len(os.listdir("out")) == 3 and ptfmt.load("out")["norm"].tolist() == [0, 1, 2, 3]
    assert "--force" in cli(*make, status=3).err
    cli(*make, "--force")
    assert len(cli("finalize", "out/m.safetensors", "--json", status=1).json["missing"]) == 2
    cli("verify", "out")
    assert not cli("info", "out/m.safetensors", "--json").json["skeleton"]
