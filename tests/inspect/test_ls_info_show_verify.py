"""ls, info, show and verify."""

import math
import shlex
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support import pickles
from tests.support.arrays import arange, ramp, training_state, view
from tests.support.cases import case
from tests.support.damage import flip
from tests.support.saving import saved_at


def test_ls_json_points_at_the_bytes(cli):
    arrays = {"a.w": arange(2, 3), "a.b": arange(5, dtype="int16"), "scalar": arange()}
    data = saved_at("m.pt", arrays).read_bytes()
    entries = cli("ls", "m.pt", "--json").json
    assert [(e["name"], e["dtype"], e["shape"], e["nbytes"]) for e in entries] == [
        ("a.w", "float32", [2, 3], 24),
        ("a.b", "int16", [5], 10),
        ("scalar", "float32", [], 4),
    ]
    for entry in entries:
        assert data[entry["offset"] :][: entry["nbytes"]] == arrays[entry["name"]].tobytes()


def test_ls_takes_a_glob_or_a_name_with_brackets(cli):
    saved_at("m.pt", {"a.w": arange(2), "a.b": arange(2), "x[0]": arange(2)})
    assert cli("ls", "m.pt", "*.w").rows == [["a.w", "float32", "[2]", "8", "B"]]
    assert cli("ls", "m.pt", "x[0]").rows[0][0] == "x[0]"


@pytest.mark.parametrize("command", ["ls", "stats"])
def test_a_name_selects_all_under_it_and_a_pattern_must_fit(cli, command):
    saved_at("m.pt", {"enc": {"w": arange(2)}, "enc.b": arange(2), "encoder": arange(2)})
    assert [row[0] for row in cli(command, "m.pt", "enc").rows] == ["enc.w", "enc.b"]
    assert "nothing is named 'z*'" in cli(command, "m.pt", "z*", "--json", status=2).err


@pytest.mark.parametrize("key", ["a'; echo HI; '", "$(id) `id`", "two words"])
def test_a_suggested_key_is_one_word_for_the_shell(cli, key):
    saved_at("m.pt", {key: saved_at("inner.pt", {"w": arange(1)}).read_bytes()})
    assert shlex.split(cli("ls", "m.pt").err.splitlines()[0].partition("--key ")[2]) == [key]


def test_show_does_not_choose_between_keys_that_read_alike(cli):
    saved_at("m.pt", {"n": {1: "int", "1": "text"}})
    assert "2 values are named 'n.1'" in cli("show", "m.pt", "n.1", status=2).err
    assert cli("show", "m.pt", "n", "--json").json == {"1": "int", "1#2": "text"}


@pytest.mark.parametrize("command", ["ls", "info", "show"])
def test_listing_a_skeleton_needs_no_assumption(cli, command):
    saved_at("s.pt", {"w": arange(2, 3)}, skip_data=True)
    assert "float32" in cli(command, "s.pt").out


def test_ls_shows_ties_and_devices_on_request(cli):
    assert "tied to" not in cli("ls", case("views/tied")).out
    first, second = cli("ls", case("views/tied"), "--ties").out.splitlines()
    assert second.endswith(f"tied to {first.split()[0]}")
    assert "shared with" in cli("ls", case("views/halves"), "--ties").out
    assert "cuda:" in cli("ls", case("dense/device_cuda"), "--devices").out


def test_ls_tree_adds_up_sizes_and_counts_a_tie_once(cli):
    saved_at("m.pt", training_state())
    model, optimizer = cli("ls", "m.pt", "--tree", "--json").json
    assert (model["name"], model["tensors"], model["nbytes"]) == ("model", 3, 48 + 12)
    assert [child["nbytes"] for child in model["children"]] == [48, 12, 48]
    assert optimizer["name"] == "optimizer.state.0.step"
    rows = cli("ls", "m.pt", "--tree", "--depth", "1").rows
    assert rows[0] == ["model", "3", "tensors", "60", "B"] and len(rows) == 2


def test_ls_goes_on_past_a_damaged_header(cli):
    data = saved_at("m.pt", {"a": arange(2), "b": arange(2)}).read_bytes()
    Path("m.pt").write_bytes(data.replace(b"m/data/0", b"m/data/X", 1))
    result = cli("ls", "m.pt", "--json")
    assert [entry["offset"] is None for entry in result.json] == [True, False]
    assert "damaged" in result.err


def test_ls_marks_a_ragged_dimension(cli):
    assert cli("ls", case("nested/jagged"), "--json").json[0]["shape"][1] is None
    assert "(jagged)" in cli("ls", case("nested/jagged")).out


def test_info(cli):
    state = training_state()
    state["model"]["row"] = view(arange(100, 10), (10,), (1,), 50)
    saved_at("m.pt", state, whole_storages=True)
    facts = cli("info", "m.pt", "--json").json
    assert (facts["format"], facts["tensors"], facts["tied"]) == ("zip", 5, 1)
    assert facts["parameters"] == 12 + 3 + 10 + 1
    assert facts["wasted_bytes"] == 4000 - 40
    assert facts["bytes_by_dtype"] == {"float32": 100, "int64": 8}
    assert facts["bytes_by_module"] == {"model": 100, "optimizer": 8}
    assert facts["skeleton"] is None
    bars = {row[0]: row[-1] for row in cli("info", "m.pt").rows if row}
    assert bars["float32"] == "#" * 40 and bars["int64"] == "#" * math.ceil(40 * 8 / 100)


def test_info_looks_below_a_prefix_that_all_names_share(cli):
    saved_at("m.pt", {"module.a.w": arange(2), "module.a.b": arange(1), "module.z.w": arange(8)})
    assert cli("info", "m.pt", "--json").json["bytes_by_module"] == {"module.z": 32, "module.a": 12}


def test_info_names_foreign_globals(cli):
    assert "argparse.Namespace" in cli("info", case("objects/namespace")).out


def test_info_says_how_much_is_filled(cli):
    ptfmt.create({"a": ptfmt.empty(30, "float32"), "b": ptfmt.empty(10, "float32")}, "s.pt")
    with ptfmt.open("s.pt", "r+") as skeleton:
        skeleton["a"] = arange(30)
    assert "75% filled: 120 B of 160 B, 1 tensor missing" in cli("info", "s.pt").out
    assert "no journal" in cli("info", case("skeleton/unfilled")).out


def test_show_gives_the_structure(cli):
    saved_at("m.pt", training_state())
    lines = cli("show", "m.pt").out.splitlines()
    assert {"  epoch: 3", "    lr: 0.5", "    layers: [1, 2]"} <= set(lines)
    assert "    fc.bias: tensor float32 [3] 12 B" in lines
    assert cli("show", "m.pt", "config", "--json").json == {"lr": 0.5, "layers": [1, 2]}
    assert cli("show", "m.pt", "optimizer.groups.0.lr").out == "0.5\n"
    assert list(cli("show", "m.pt", "model.fc", "--json").json) == ["bias"]


def test_show_never_hides_a_plain_value_behind_many_tensors(cli):
    saved_at("m.pt", {**{f"t{n}": arange(1) for n in range(100)}, "epoch": 7})
    short = cli("show", "m.pt").out
    assert "epoch: 7" in short and "76 more" in short and "t99" not in short
    assert "t99" in cli("show", "m.pt", "--all").out


def test_show_is_short_for_cycles_and_sharing(cli):
    doubled = [1]
    for _ in range(20):
        doubled = [doubled, doubled]
    saved_at("m.pt", doubled)
    assert len(cli("show", "m.pt").rows) < 50
    assert len(cli("show", "m.pt", "--json").out) < 2000
    assert "the same as" in cli("show", case("values/cycle_dict")).out
    assert "$same" in cli("show", case("values/cycle_dict"), "--json").out


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_show_statistics_equal_numpy(cli, dtype):
    values = np.random.default_rng(0).normal(100, 3, (700, 900)).astype(dtype)
    values[3, :5], values[4, :2], values[5, :3] = np.nan, -np.inf, 0
    saved_at("m.pt", {"w": values.T})
    found = cli("show", "m.pt", "w", "--json").json
    finite = values[np.isfinite(values)].astype(np.float64)
    assert (found["count"], found["nan"], found["inf"], found["zeros"]) == (630_000, 5, 2, 3)
    assert (found["min"], found["max"]) == (finite.min(), finite.max())
    assert (found["mean"], found["std"]) == pytest.approx((finite.mean(), finite.std()), rel=1e-12)
    assert [b["count"] for b in found["histogram"]] == np.histogram(finite, 16)[0].tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([2**63 - 1, 2**63 - 2]), {"min": 2**63 - 2, "max": 2**63 - 1}),
        (np.array([1e308, 1.5e308]), {"mean": 1.25e308}),
        (np.array([np.nan, np.inf]), {"min": None, "nan": 1, "values": ["nan", "inf"]}),
        (np.array([3 + 4j, 0]), {"max": 5.0, "values": [[3.0, 4.0], [0.0, 0.0]]}),
        (np.array([True, False, True]), {"zeros": 1, "max": 1}),
        (np.array([2.0, 2.0]), {"std": 0.0, "histogram": [{"low": 2, "high": 2, "count": 2}]}),
        (np.zeros((0, 3)), {"count": 0, "mean": None, "values": []}),
        (np.array(1.5), {"values": 1.5}),
    ],
)
def test_show_statistics_at_the_edges(cli, values, expected):
    saved_at("m.pt", {"w": values})
    found = cli("show", "m.pt", "w", "--json").json
    assert {key: found[key] for key in expected} == expected
    assert cli("show", "m.pt", "w").err == ""


@pytest.mark.parametrize("shape", [(5,), (2000,), (40, 50), (3, 30, 30)])
def test_show_prints_values_as_numpy_does(cli, shape):
    values = ramp(*shape, dtype="int32", start=1).T
    saved_at("m.pt", {"w": values})
    assert np.array2string(values, 100) in cli("show", "m.pt", "w").out


def test_show_suggests_a_name(cli):
    saved_at("m.pt", training_state())
    assert "did you mean 'model.fc.bias'?" in cli("show", "m.pt", "model.fc.bais", status=2).err


def test_verify_names_each_bad_tensor(cli):
    arrays = {name: ramp(50, start=100 * n) for n, name in enumerate(("aa", "bb", "cc"))}
    saved_at("m.pt", arrays)
    assert cli("verify", "m.pt").out == "ok: 3 tensors verified\n"
    flip("m.pt", arrays["aa"])
    flip("m.pt", arrays["cc"])
    assert [row[0] for row in cli("verify", "m.pt", status=1).rows[:3]] == ["aa:", "cc:", "failed:"]
    report = cli("verify", "m.pt", "--json", status=1).json
    assert [p["tensor"] for p in report["problems"]] == ["aa", "cc"]
    assert (report["ok"], report["verified"]) == (False, ["bb"])


def test_verify_statuses(cli):
    assert "no checksum" in cli("verify", case("containers/legacy")).out
    cli("verify", case("skeleton/unfilled"), status=1)
    Path("cut.pt").write_bytes(case("dense/matrix").read_bytes()[:-100])
    cli("verify", "cut.pt", status=1)
    Path("page.pt").write_text("<html>")
    cli("verify", "page.pt", status=3)


def test_notebook_table_is_escaped(tmp_path):
    path = saved_at(tmp_path / "a&b.pt", {"<script>alert(1)</script>\x1b": arange(2, 3)})
    with ptfmt.open(path) as checkpoint:
        page = checkpoint._repr_html_()
    assert "&lt;script&gt;" in page and "a&amp;b" in page and "(2, 3)" in page
    assert "<script" not in page and "\x1b" not in page


def test_show_gives_a_field_that_is_also_an_item_once(cli):
    fields = pickles.Code(pickles.new("easydict.EasyDict") + b"X\5\0\0\0depthK\3s")
    Path("m.pkl").write_bytes(pickles.dumps(pickles.built(fields, {"depth": 3})))
    assert cli("show", "m.pkl").out.split("\n")[1:] == ["  depth: 3", ""]
