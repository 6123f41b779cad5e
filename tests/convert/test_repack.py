import argparse
import collections
import enum
import os
import pathlib
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from tests.support.arrays import arange, ramp, view
from tests.support.cases import VALID_CASES, case
from tests.support.damage import flip
from tests.support.saving import saved_at

ARRAYS = {name: ramp(40, start=100 * n) for n, name in enumerate("abcd")}


def stored_bytes(path):
    return sum(i.file_size for i in zipfile.ZipFile(path).infolist() if "/data/" in i.filename)


def test_a_clean_file_comes_out_as_torch_wrote_it(cli):
    source = case("dense/training_state")
    target = zipfile.ZipFile(source).namelist()[0].partition("/")[0] + ".pt"
    cli("repack", source, target)
    assert Path(target).read_bytes() == source.read_bytes()


@pytest.mark.parametrize("name", ["legacy", "tar", "deflated", "big_endian_float32", "alignment_1"])
def test_any_container_becomes_a_current_one(cli, name):
    cli("repack", case(f"containers/{name}"), "o.pt", "--alignment", "256")
    assert all(entry["offset"] % 256 == 0 for entry in cli("ls", "o.pt", "--json").json)
    assert "no checksum" not in cli("verify", "o.pt").out
    cli("diff", case(f"containers/{name}"), "o.pt")


def test_views_are_compacted_and_still_share(cli):
    base = arange(100, 10)
    storage = ptfmt.Storage.from_array(base)
    rows = view(base, (2, 10), (10, 1), 50, storage)
    tree = {"rows": rows, "tied": rows, "row": view(base, (10,), (1,), 60, storage)}
    saved_at("m.pt", {**tree, "column": view(base, (100,), (10,), 3)}, whole_storages=True)
    assert cli("repack", "m.pt", "o.pt", "--json").json["freed_bytes"] == 8000 - 480
    assert stored_bytes("o.pt") == 80 + 400
    loaded = ptfmt.load("o.pt")
    assert loaded["column"].tolist() == base[:, 3].tolist()
    assert loaded["rows"].tolist() == base[5:7].tolist()
    loaded["tied"][1, 0] = -1
    assert loaded["row"][0] == loaded["rows"][1, 0] == -1


axes = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=3)


@given(st.lists(st.tuples(axes, st.integers(0, 80)), min_size=1, max_size=4), st.booleans())
def test_any_views_keep_their_values(tmp_path_factory, layouts, rounded):
    base, path = arange(200), tmp_path_factory.getbasetemp() / "views.pt"
    storage = ptfmt.Storage.from_array(base)
    views, expected = [], []
    for pairs, offset in layouts:
        shape, stride = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        views.append(view(base, shape, stride, offset, storage))
        expected.append(
            np.lib.stride_tricks.as_strided(base[offset:], shape, [4 * s for s in stride])
        )
    saved_at(path, views, fsync=False, whole_storages=True)
    target = path.with_name("compact.pt")
    target.unlink(missing_ok=True)
    dtype = "float16" if rounded else None
    try:
        ptfmt.convert(path, target, dtype=dtype)
        assert stored_bytes(target) <= min(800, sum(e.size * 4 for e in expected))
    except ptfmt.UnsupportedError as error:
        assert "share elements" in str(error) and "whole_storages=True" in str(error)
        ptfmt.convert(path, target, dtype=dtype, whole_storages=True)
    assert [array.tolist() for array in ptfmt.load(target)] == [e.tolist() for e in expected]


def test_strip_marks(cli):
    cli("repack", case("marks/dynamic"), "kept.pt")
    cli("repack", case("marks/dynamic"), "clean.pt", "--strip-marks")
    assert b"_dynamo" in Path("kept.pt").read_bytes()
    assert b"_dynamo" not in Path("clean.pt").read_bytes()


def test_foreign_objects_need_a_decision(cli):
    source = case("objects/namespace")
    refusal = cli("repack", source, "o.pt", status=3).err
    assert "argparse.Namespace" in refusal and "--drop-foreign" in refusal
    cli("repack", source, "kept.pt", "--allow-global", "argparse.*")
    assert b"argparse\nNamespace" in Path("kept.pt").read_bytes()
    assert "foreign" not in cli("repack", source, "plain.pt", "--drop-foreign").err
    assert b"argparse" not in Path("plain.pt").read_bytes()


class Color(enum.Enum):
    RED = "red"


class Callback:
    def __init__(self, owner, weight):
        self.owner, self.weight = owner, weight


def test_drop_foreign_keeps_the_data(cli):
    trainer = argparse.Namespace(lr=0.5, out=pathlib.PurePosixPath("/runs/a"))
    trainer.callbacks = [Callback(trainer, arange(3))]
    state = {
        "trainer": trainer,
        "counts": collections.defaultdict(int, {Color.RED: 2}),
        "frozen": frozenset({1}),
        "twice": [argparse.Namespace(depth=2)] * 2,
        "words": np.array(["a"]),
        "span": range(3),
    }
    Path("m.pkl").write_bytes(pickle.dumps(state, 2))
    notes = cli("repack", "m.pkl", "o.pt", "--drop-foreign").err
    assert "'span'" in notes and "written as tensors: 'trainer.callbacks.0.weight'" in notes
    loaded = ptfmt.load("o.pt", weights_only=True)
    assert loaded["trainer"].pop("callbacks")[0]["weight"].tolist() == [0, 1, 2]
    plain = {"trainer": {"lr": 0.5, "out": "/runs/a"}, "counts": {"red": 2}, "frozen": {1}}
    assert loaded == {**plain, "twice": [{"depth": 2}] * 2, "words": ["a"]}


@pytest.mark.torch
def test_torch_takes_what_drop_foreign_writes(cli, torch):
    paths = [p for p in sorted((VALID_CASES / "objects").glob("*.pt")) if "dtensor" not in p.name]
    for path in paths:
        cli("repack", path, "o.pt", "--drop-foreign", "--force")
        torch.load("o.pt", weights_only=True)
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    torch.save(module, "module.pt")
    cli("repack", "module.pt", "o.pt", "--drop-foreign", "--force")
    torch.testing.assert_close(
        dict(torch.load("o.pt", weights_only=True)), dict(module.state_dict())
    )


def salvaged(cli, data):
    """The tensors that come out of these bytes, each checked against what went in."""
    Path("cut").write_bytes(data)
    Path("o.pt").unlink(missing_ok=True)
    result = cli("repack", "cut", "o.pt", "--salvage", "--json", status=None)
    if result.status == 3:
        assert not os.path.exists("o.pt")
        return None
    loaded = {name: v for name, v in ptfmt.load("o.pt").items() if name in ARRAYS}
    assert all(array.tolist() == ARRAYS[name].tolist() for name, array in loaded.items())
    assert {problem["tensor"] for problem in result.json["lost"]} == ARRAYS.keys() - loaded.keys()
    assert result.status == (len(loaded) < len(ARRAYS))
    return "".join(loaded)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trailer"), [("m.pt", 16), ("m.safetensors", 0)])
def test_salvage_of_a_file_cut_anywhere(cli, name, trailer):
    ptfmt.convert(saved_at("source.pt", ARRAYS), name)
    data = Path(name).read_bytes()
    ends = {key: data.index(a.tobytes()) + a.nbytes + trailer for key, a in ARRAYS.items()}
    for size in {*range(1, len(data), 41), *(end + n for end in ends.values() for n in (-1, 0))}:
        whole = "".join(key for key, end in ends.items() if end <= size)
        assert salvaged(cli, data[:size]) == (whole or None), size


def test_salvage_of_a_legacy_file(cli):
    source = case("containers/legacy_state_dict")
    Path("cut.pt").write_bytes(source.read_bytes()[:-1])
    assert "no checksum" in cli("repack", "cut.pt", "o.pt", "--salvage", status=1).err
    report = cli("diff", source, "o.pt", "--json", status=1).json
    assert [d["change"] for d in report["differences"]] == ["removed"] and report["same"]


def test_salvage_of_damage(cli):
    data = saved_at("m.pt", {"epoch": 3, **ARRAYS}).read_bytes()
    start = data.index(ARRAYS["b"].tobytes())
    flip("m.pt", ARRAYS["c"])
    assert salvaged(cli, Path("m.pt").read_bytes()) == "abd"
    assert ptfmt.load("o.pt")["epoch"] == 3
    assert salvaged(cli, Path("m.pt").read_bytes()[:-50]) == "abd"
    assert salvaged(cli, data[: start + 9] + data[start + 10 :]) == "acd"  # a byte is lost
    assert salvaged(cli, data[: start - 60] + bytes(100) + data[start + 40 : -50]) == "acd"
    assert salvaged(cli, data[:start].ljust(len(data), b"\0")) == "a"  # a download that made room


def test_salvage_is_not_fooled_by_a_checkpoint_inside_a_tensor(cli):
    inner = saved_at("m.pt", {"x": ramp(40, start=7), "y": ramp(40, start=8), "z": arange(40)})
    payload = np.frombuffer(inner.read_bytes(), np.uint8)
    data = saved_at("m.pt", {"a": ARRAYS["a"], "file": payload, "c": ARRAYS["c"]}).read_bytes()
    Path("cut.pt").write_bytes(data[: data.index(payload.tobytes()) + len(payload) - 10])
    cli("repack", "cut.pt", "o.pt", "--salvage", status=1)
    assert list(ptfmt.load("o.pt")) == ["a"]


def test_salvage_takes_no_unfilled_zeros(cli):
    ptfmt.create({"a": ARRAYS["a"], **{n: ptfmt.empty(40, "float32") for n in "bcd"}}, "s.pt")
    assert salvaged(cli, Path("s.pt.partial/s.pt").read_bytes()[:-50]) == "a"
    with ptfmt.open("s.pt", "r+") as skeleton:
        skeleton["c"] = ARRAYS["c"]
    cli("repack", "s.pt", "o.pt", "--salvage", "--force", status=1)
    assert list(ptfmt.load("o.pt")) == ["a", "c"]


def test_salvage_keeps_the_places_in_a_list(cli):
    saved_at("m.pt", list(ARRAYS.values()))
    flip("m.pt", ARRAYS["b"])
    cli("repack", "m.pt", "o.pt", "--salvage", status=1)
    assert [item is None for item in ptfmt.load("o.pt")] == [False, True, False, False]


def test_repack_in_place(cli):
    saved_at("m.pt", {"w": view(arange(1000), (3,), (1,), 5)}, whole_storages=True)
    cli("repack", "m.pt", "m.pt", "--force")
    assert ptfmt.load("m.pt")["w"].tolist() == [5, 6, 7] and stored_bytes("m.pt") == 12
