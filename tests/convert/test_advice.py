"""What the messages of convert and repack advise, works."""

import argparse
import pickle
from pathlib import Path

import pytest

import ptfmt
from tests.support.arrays import arange
from tests.support.cases import VALID_CASES, case
from tests.support.processes import run_python
from tests.support.saving import saved_at


def names(cli, path):
    return [row[0] for row in cli("ls", path).rows]


@pytest.mark.parametrize(
    ("source", "target", "flags"),
    [
        ("sparse/coo", "o.safetensors", None),
        ("nested/jagged", "o.safetensors", None),
        ("dtypes/complex128", "o.safetensors", None),
        ("quantized/qint8", "o.npz", ["--dequantize"]),
        ("dtypes/bfloat16", "o.npz", ["--dtype", "float32"]),
    ],
)
def test_a_tensor_that_the_format_cannot_hold(cli, source, target, flags):
    with ptfmt.open(case(source)) as original:
        tensor = next(iter(original.values()))
        saved_at("alone.pt", {"x[0]": tensor})
        saved_at("m.pt", {"x[0]": tensor, "w": arange(2)})
    assert "--exclude" not in cli("convert", "alone.pt", target, status=3).err
    advice = cli("convert", "m.pt", target, status=3).err
    assert "--exclude" in advice and "write a .pt" in advice
    cli("convert", "m.pt", "o.pt")
    cli("diff", "m.pt", "o.pt")
    cli("convert", "m.pt", target, "--exclude", "x[0]")
    assert names(cli, target) == ["w"]
    if flags:
        assert flags[0] in advice
        cli("convert", "m.pt", target, "--force", *flags)
        assert names(cli, target) == ["x[0]", "w"]


def test_a_dtensor_that_cannot_be_rounded(cli):
    saved_at("m.pt", {"x": ptfmt.DTensor(arange(2), (2,), ["replicate"], (1,), 0)})
    command = ["convert", "m.pt", "o.pt", "--dtype", "float16"]
    assert "--keep" in cli(*command, status=3).err
    cli(*command, "--keep", "x")
    cli("diff", "m.pt", "o.pt")
    cli(*command, "--include", "x._local_tensor", "--force")
    assert ptfmt.load("o.pt")["x._local_tensor"].dtype == "float16"


def test_a_wrapper_with_no_tensor_inside(cli):
    tree = {"x": ptfmt.WrapperTensor("m.Zeros", 2, "float32", attrs={"n": 1}), "w": arange(2)}
    saved_at("m.pt", tree, allow_globals="m.Zeros")
    for target in "o.pt", "o.safetensors":
        advice = cli("convert", "m.pt", target, status=3).err
        assert "--exclude" in advice and "write a .pt" not in advice
        cli("convert", "m.pt", target, "--exclude", "x")
        assert names(cli, target) == ["w"]


def test_two_names_that_collide(cli):
    saved_at("m.pt", {"model.w": arange(1), "w": arange(2)})
    command = ["convert", "m.pt", "o.pt", "--strip-prefix", "model."]
    assert "--exclude" in cli(*command, status=2).err
    cli(*command, "--exclude", "w")
    assert ptfmt.load("o.pt")["w"].tolist() == [0]


def test_a_header_that_is_too_long(cli, monkeypatch):
    monkeypatch.setattr("ptfmt._formats.safetensors._MAX_HEADER_BYTES", 200)
    saved_at("m.pt", {name: arange(1) for name in "abcdef"})
    assert "--max-shard-size" in cli("convert", "m.pt", "o.safetensors", status=3).err
    cli("convert", "m.pt", "o.safetensors", "--max-shard-size", "8")
    cli("diff", "m.pt", "o.safetensors.index.json")


def test_an_unfinished_skeleton(cli):
    ptfmt.save({"w": arange(2)}, "s.pt", skip_data=True)
    assert "'ptfmt finalize', with --assume-filled" in cli("convert", "s.pt", "o.pt", status=1).err
    cli("finalize", "s.pt", "--assume-filled")
    cli("convert", "s.pt", "o.pt")
    assert ptfmt.load("o.pt")["w"].tolist() == [0, 0]


@pytest.mark.parametrize("command", [["convert"], ["repack", "--drop-foreign"]])
def test_a_tensor_that_cannot_leave_its_object(cli, command):
    key = ptfmt.Opaque("m.Key")._called("call", (ptfmt.tensor(arange(2)),))
    saved_at("m.pt", {key: 1, "w": arange(1)}, allow_globals="m.Key")
    assert "'ptfmt convert' with a .safetensors" in cli(*command, "m.pt", "o.pt", status=3).err
    cli("convert", "m.pt", "o.safetensors")
    assert sorted(a.tolist() for a in ptfmt.load("o.safetensors").values()) == [[0], [0, 1]]


def test_repack_with_another_extension(cli):
    saved_at("m.pt", {"w": arange(2)})
    assert "'ptfmt convert'" in cli("repack", "m.pt", "o.npz", status=2).err
    cli("convert", "m.pt", "o.npz")
    cli("diff", "m.pt", "o.npz")


@pytest.mark.parametrize(
    "value", [argparse.Namespace(a=1), range(3), frozenset([1]), pytest.param(1 << 4000, id="long")]
)
def test_what_repack_refuses(cli, value):
    Path("m.pkl").write_bytes(pickle.dumps({"v": value, "n": 1}, 2))
    advice = cli("repack", "m.pkl", "o.pt", status=3).err
    assert "--drop-foreign" in advice and "allow_globals" not in advice
    said = cli("repack", "m.pkl", "o.pt", "--drop-foreign").err
    plain = ptfmt.load("o.pt", weights_only=True)
    assert plain["n"] == 1
    assert ("'v'" in said) == ("v" not in plain)  # Only what is left out is named.
    if "--allow-global" in advice:
        name = f"{type(value).__module__}.{type(value).__name__}"
        assert name in advice
        cli("repack", "m.pkl", "kept.pt", "--allow-global", name)


def marked_cases():
    return sorted([*VALID_CASES.glob("marks/*.pt"), *VALID_CASES.glob("nested/*jagged*.pt")])


def test_drop_foreign_removes_only_the_marks_that_need_an_import(cli):
    for path in marked_cases():
        notes = cli("repack", path, "o.pt", "--drop-foreign", "--force").err
        assert b"torch._dynamo" not in Path("o.pt").read_bytes(), path
        assert ("marks removed" in notes) == (b"torch._dynamo" in path.read_bytes()), path
    flags = ["--drop-foreign", "--allow-global", "torch._dynamo.*"]
    cli("repack", case("marks/dynamic"), "kept.pt", *flags)
    assert b"torch._dynamo" in Path("kept.pt").read_bytes()
    notes = cli("repack", case("objects/dtensor_shard"), "d.pt", "--drop-foreign").err
    assert "import torch.distributed.tensor" in notes


LOAD = """
import pathlib, sys, torch
for path in sorted(pathlib.Path().glob("*.pt")):
    assert "torch._dynamo" not in sys.modules or path.name > "b", path
    torch.load(path, weights_only=True)
    print(path)
"""


@pytest.mark.torch
def test_a_fresh_torch_takes_marked_and_jagged_tensors(cli, tmp_path):
    """Making a jagged tensor may import torch._dynamo, so the list of globals is checked too."""
    paths = marked_cases()
    for number, path in enumerate(paths):
        is_jagged = b"nested_tensor" in path.read_bytes()
        cli("repack", path, f"{'b' if is_jagged else 'a'}{number}.pt", "--drop-foreign")
    assert len(run_python("-c", LOAD, cwd=tmp_path).split()) == len(paths) > 5
