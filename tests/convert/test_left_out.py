"""What is to be left out is, and no other data."""

import argparse
import collections
import gzip
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._convert import select
from ptfmt._formats import embedded
from tests.support.arrays import arange, ramp
from tests.support.saving import saved, saved_at

SECRET = ramp(8, start=4242)
PT = [["convert", "m.pt", "o.pt"], ["repack", "m.pt", "o.pt", "--drop-foreign"]]
FLAT = [
    ["convert", "m.pt", "o.safetensors"],
    ["convert", "m.pt", "o.npz"],
    ["convert", "m.pt", "o.pt", "--max-shard-size", "1GB"],
    ["convert", "m.pt", "o.pt", "--rename", "^w$", "weight"],
]


def pickled(tree):
    Path("m.pt").write_bytes(pickle.dumps(tree, 3))


def written():
    return b"".join(path.read_bytes() for path in Path().glob("o*"))


def private_trees():
    yield "private", {"private": {"m": SECRET, "token": "hunter2"}}
    yield "private", {"private.m": SECRET, "private.token": "hunter2"}
    yield "private", {"private": argparse.Namespace(m=SECRET, token="hunter2")}
    yield "*.private", {"args": argparse.Namespace(lr=1, private=[SECRET, "hunter2"])}
    yield "args.token", {"args": argparse.Namespace(lr=1, token="hunter2")}
    yield "*.token", {"groups": [{"lr": 1, "token": "hunter2"}]}
    for group in (collections.OrderedDict, argparse.Namespace, lambda **fields: [(fields,)]):
        yield "*.token", {"cfg": {"token": 1}, "groups": [group(lr=1, token="hunter2")]}
    yield "*.login.1", {"a": {"login": {1: 0}}, "b": {"login": ["me", "hunter2"]}}
    shared = argparse.Namespace(m=SECRET)
    yield "private", {"private": shared, "again": shared}


@pytest.mark.parametrize("command", PT + FLAT, ids=" ".join)
@pytest.mark.parametrize(("pattern", "tree"), list(private_trees()))
def test_a_name_excludes_all_that_lies_under_it(cli, command, pattern, tree):
    pickled({"w": arange(2), "privateer": ramp(2), **tree})
    cli(*command, "--exclude", pattern)
    assert SECRET.tobytes() not in written() and b"hunter2" not in written()
    assert b"privateer" in written()


@pytest.mark.parametrize(("pattern", "tree"), list(private_trees()))
def test_exclude_reaches_into_an_object_that_is_kept(cli, pattern, tree):
    pickled({"w": arange(2), **tree})
    cli("repack", "m.pt", "o.pt", "--allow-global", "argparse.*", "--exclude", pattern)
    assert "hunter2" not in repr(ptfmt.load("o.pt")) and b"hunter2" not in written()
    assert b"\x90\x84E" not in written()  # a part of 4242.0, however it is encoded
    assert "private" not in ptfmt.load("o.pt")


@pytest.mark.parametrize("command", PT + FLAT, ids=" ".join)
def test_exclude_reaches_into_a_tensors_attributes(cli, command):
    attrs = {"m": SECRET, "token": "hunter2", "inner": arange(3)}
    saved_at("m.pt", {"w": arange(1), "p": ptfmt.tensor(arange(2), attrs=attrs)})
    flags = ["--dtype", "float64"] if command[0] == "convert" else []
    cli(*command, "--exclude", "p.m", "--exclude", "p.token", *flags)
    assert b"hunter2" not in written()
    with ptfmt.open(min(Path().glob("o.*"))) as checkpoint:
        outer = checkpoint["p"]
        inner = outer.attrs.get("inner", checkpoint.get("p.inner"))
        assert {outer.torch_dtype, inner.torch_dtype} == {"float64" if flags else "float32"}
        assert "m" not in outer.attrs and "p.m" not in checkpoint


def test_a_pt_keeps_its_structure_when_a_part_of_an_object_is_excluded(cli):
    pickled({"epoch": 3, "run": argparse.Namespace(a=arange(1), b=arange(2))})
    cli("convert", "m.pt", "o.pt", "--exclude", "run.a")
    loaded = ptfmt.load("o.pt", weights_only=True)
    assert (loaded["epoch"], list(loaded["run"])) == (3, ["b"])


def test_a_foreign_object_that_is_excluded_needs_no_decision(cli):
    pickled({"w": arange(2), "args": argparse.Namespace(lr=1)})
    assert "foreign" not in cli("repack", "m.pt", "o.pt", "--exclude", "args").err
    assert list(ptfmt.load("o.pt", weights_only=True)) == ["w"]
    assert "fits 'arg'" in cli("repack", "m.pt", "p.pt", "--exclude", "arg", status=2).err


def test_metadata_goes_along_unless_it_is_excluded(cli):
    header = (
        b'{"__metadata__":{"a":"1","b":"2"},"w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'
    )
    Path("m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    cli("convert", "m.safetensors", "o.safetensors", "--include", "w", "--exclude", "*.b")
    with ptfmt.open("o.safetensors") as checkpoint:
        assert checkpoint.details["metadata"] == {"format": "pt", "a": "1"}


ODD_ARRAYS = {
    "masked": np.ma.masked_array([1.0, 2.0], [True, False]),
    "records": np.zeros(2, [("x", "f4"), ("label", "U2")]),
    "nested records": np.zeros(2, [("x", [("y", "f4")])]),
}


@pytest.mark.parametrize("command", PT + FLAT, ids=" ".join)
@pytest.mark.parametrize("kind", ODD_ARRAYS)
@pytest.mark.parametrize("owner", [dict, argparse.Namespace])
def test_numbers_that_no_tensor_can_hold_are_not_dropped_unasked(cli, command, kind, owner):
    pickled({"w": arange(2), "stats": owner(n=1, seen=ODD_ARRAYS[kind])})
    assert "--exclude stats.seen" in cli(*command, status=3).err
    assert os.listdir() == ["m.pt"]
    assert "seen" not in cli(*command, "--exclude", "stats.seen").err


@pytest.mark.parametrize("command", PT + FLAT, ids=" ".join)
def test_arrays_of_text_and_objects_are_plain_values(cli, command):
    pickled({"w": arange(2), "words": np.array(["a"]), "things": np.array([None, "a"], object)})
    notes = cli(*command).err
    if command in PT:
        assert ptfmt.load("o.pt")["words"] == ["a"]
    else:
        assert "'words'" in notes


@pytest.mark.parametrize("command", FLAT, ids=" ".join)
@pytest.mark.parametrize("holder", [bytes, io.BytesIO])
def test_a_checkpoint_in_a_field_is_not_dropped_unasked(cli, command, holder):
    nested = pickle.dumps({"again": saved({"x": arange(3)})}, 3)
    for inner in saved({"x": arange(3)}), nested, gzip.compress(saved({"x": arange(3)})):
        pickled({"w": arange(2), "net": {"n": 1, "module": holder(inner)}})
        refusal = cli(*command, status=3).err
        assert "--key net.module" in refusal and "--exclude net.module" in refusal
        assert os.listdir() == ["m.pt"]
    if "--rename" not in command:
        assert "module" not in cli(*command, "--include", "w").err
    pickled({"w": arange(2), "_extra_state": holder(saved(None))})
    assert "'_extra_state'" in cli(*command, "--force").err


@pytest.mark.parametrize("command", PT, ids=" ".join)
@pytest.mark.parametrize("holder", [bytes, io.BytesIO])
def test_a_pt_keeps_a_checkpoint_in_a_field(cli, command, holder):
    inner = saved({"x": arange(3)})
    pickled({"w": arange(2), "module": holder(inner)})
    assert "--key module" in cli(*command).err
    assert ptfmt.load("o.pt", weights_only=True)["module"] == inner
    assert "or retagged: 'module'" in cli("convert", "m.pt", "p.pt", "--dtype", "f16").err


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("*.1", [5, None, 7]),
        ("*[02]", [None, 6, None]),
        ("l*.2*", [5, 6, None]),
        ("*s.?", None),
        ("*s.*", None),
        ("*w", [5, 6, 7]),
    ],
)
def test_a_wildcard_among_the_items_of_a_list(cli, pattern, left):
    ptfmt.save({"w": arange(2), "b": arange(1), "losses": [5, 6, 7]}, "m.pt")
    cli("convert", "m.pt", "o.pt", "--exclude", pattern)
    assert ptfmt.load("o.pt").get("losses") == left


def test_a_shared_list_is_not_searched_under_each_name(monkeypatch):
    looks = []
    for name in ("matches", "is_container"):
        monkeypatch.setattr(select, name, counting(getattr(select, name), looks))
    ptfmt.save({"w": arange(2), "b": arange(1), "runs": [[0] * 300] * 300}, "m.pt")
    ptfmt.convert("m.pt", "o.pt", exclude="*w")
    assert list(ptfmt.load("o.pt")) == ["b", "runs"]
    assert 0 < len(looks) < 10 * 300


@pytest.mark.parametrize("inner", [[1], arange(1)], ids=["plain", "checkpoint"])
@pytest.mark.parametrize(
    "command",
    [
        "ls m.pt",
        "stats m.pt",
        "convert m.pt o.pt",
        "convert m.pt o.npz --include w",
        "repack m.pt o.pt --drop-foreign",
        "diff m.pt m.pt",
    ],
)
def test_shared_bytes_are_not_searched_under_each_name(cli, monkeypatch, command, inner):
    looks = []
    monkeypatch.setattr(embedded, "_is_checkpoint", counting(embedded._is_checkpoint, looks))
    data = pickle.dumps(inner)
    wrappers = [Reduced(io.BytesIO, (), (data, 0, None)) for _ in range(100)]
    Path("m.pt").write_bytes(pickle.dumps({"w": arange(2), "a": [data] * 100, "b": wrappers}))
    cli(*command.split())
    # `stats` reads each of them, for which it is charged.
    assert 0 < len(looks) < (220 if "stats" in command and type(inner) is not list else 20)


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def counting(function, calls):
    return lambda *args: calls.append(args) or function(*args)


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
@pytest.mark.parametrize(
    "value",
    [
        argparse.Namespace(lr=1, ema={"w": SECRET}),
        collections.deque([SECRET]),
        np.array([SECRET, SECRET[:1]], object),
    ],
    ids=["object", "deque", "ragged"],
)
def test_arrays_in_a_live_object_are_not_dropped_unasked(tmp_path, target, value):
    tree = {"w": arange(2), "run": {"state": value, "args": argparse.Namespace(lr=1)}}
    with pytest.raises(ptfmt.UnsupportedError, match=r"exclude='run\.state'"):
        ptfmt.convert(tree, tmp_path / target)
    with pytest.warns(UserWarning, match=r"cannot hold them: 'run\.args'$"):
        ptfmt.convert(tree, tmp_path / target, exclude="run.state")


def test_a_damaged_tensor_that_is_excluded_is_not_lost(cli):
    data = saved({"w": arange(2), "bad": SECRET})
    Path("m.pt").write_bytes(data.replace(SECRET.tobytes(), bytes(SECRET.nbytes)))
    assert (
        cli("repack", "m.pt", "o.pt", "--salvage", "--exclude", "bad", "--json").json["lost"] == []
    )
    assert list(ptfmt.load("o.pt")) == ["w"]
