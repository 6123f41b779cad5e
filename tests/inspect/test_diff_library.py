"""`ptfmt.diff`: pairing by real paths, arrays of every kind, plain values, and names."""

import argparse
import enum
import io
import pickle
from collections import OrderedDict, deque
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from tests.support.arrays import arange
from tests.support.cases import case
from tests.support.saving import saved_at

X, Y = np.zeros(2), np.ones(2)
Namespace = argparse.Namespace


class Color(enum.Enum):
    RED = 1
    BLUE = (0, 0, 1)
    GREEN = (0, 1, 0)


def diff(a, b, **options):
    return ptfmt.diff(pickle.dumps(a), pickle.dumps(b), **options)


def test_the_result_names_each_change():
    found = diff({"same": X, "gone": X, "moved": X}, {"new": X, "moved": Y, "same": X})
    names = [list(found.added), list(found.removed), list(found.changed), found.unchanged]
    assert names == [["new"], ["gone"], ["moved"], ["same"]]
    assert (found.changed["moved"].count, found.changed["moved"].largest) == (2, 1)
    assert found and not found.same and not found.skipped


def test_a_side_is_a_path_an_open_checkpoint_or_a_tree(tmp_path):
    path, seen = saved_at(tmp_path / "m.pt", {"a": {"w": Y}}), []
    with ptfmt.open(path) as checkpoint:
        assert ptfmt.diff(checkpoint, path, progress=lambda *pair: seen.append(pair)).same
        assert ptfmt.diff({"a.w": Y}, checkpoint).same
        assert checkpoint["a.w"].numpy().tolist() == [1, 1]
    assert seen[-1] == (16, 16)


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf"), "1"])
def test_a_wrong_tolerance(tolerance):
    with pytest.raises(ptfmt.Error, match="atol must be"):
        diff({}, {}, atol=tolerance)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("layer", 0), ("layer", 1)),
        (1, "1"),
        (None, "None"),
        (("a", 1), "('a', 1)"),
        (frozenset("a"), frozenset("b")),
        (b"x" * 50 + b"a", b"x" * 50 + b"b"),
        (("x" * 300 + "a" + "x" * 300,), ("x" * 300 + "b" + "x" * 300,)),
        (2**200, 2**200 + 1),
        (Color.BLUE, Color.GREEN),
        (Color.RED, 1),
        (PurePosixPath("a"), "a"),
    ],
    ids=lambda key: type(key).__name__,
)
def test_keys_that_read_alike(first, second):
    assert len(diff({first: X, second: Y}, {second: X, first: Y}).changed) == 2
    assert diff({first: X, second: Y}, {second: Y, first: X}).same
    assert not diff({"m": {first: X}}, {"m": {second: X}}).same


def test_a_dot_inside_a_key():
    a = {"a.b": X, "a": {"b": Y}}
    assert list(diff(a, {"a": {"b": X}, "a.b": Y}).changed) == ["obj['a.b']", "obj['a']['b']"]
    assert diff(a, {"a": {"b": Y}, "a.b": X}).same


KEYS = st.sampled_from([1, "1", "a", "a.1", "1#2", ("a", 1), ("a", 2), "<tuple>", "key"])


TABLES = st.dictionaries(st.tuples(KEYS, KEYS), st.integers(0, 1), min_size=1, max_size=8)


@given(TABLES, st.randoms())
def test_order_never_matters_and_a_swap_always_does(table, random):
    def nested(items):
        tree = {}
        for (outer, inner), value in items:
            tree.setdefault(outer, {})[inner] = np.array([value])
        return tree

    paths, values = list(table), list(table.values())
    random.shuffle(paths)
    assert diff(nested(table.items()), nested((path, table[path]) for path in paths)).same
    moved = dict(zip(paths, values, strict=True))
    assert diff(nested(table.items()), nested(moved.items())).same == (moved == table)


def test_a_shared_object_that_is_swapped_for_another():
    x, y = Namespace(w=X), Namespace(w=Y)
    assert list(diff({"a": x, "b": y, "c": x}, {"a": x, "b": y, "c": y}).changed) == ["c"]


def test_an_export_of_keys_that_its_names_cannot_say(cli):
    saved_at("a.pt", {"w": X, ("layer", 0): X, ("layer", 1): Y, "n": {1: X, "1": Y}})
    warning = cli("convert", "a.pt", "o.npz", "--rename", "^n", "m").err
    assert "'<tuple>#2' was obj[('layer', 1)], 'm.1' was obj['n'][1], 'm.1#2' was" in warning
    assert "'w'" not in warning and cli("convert", "a.pt", "kept.pt").err == ""
    result = cli("diff", "a.pt", "o.npz", "--rename", "^n", "m", "--json", status=1)
    assert list(result.json["skipped"]) == ["<tuple>", "<tuple>#2", "m.1", "m.1#2"]
    assert result.json["same"] == 1


def test_repeated_names_are_not_called_the_same_as_an_export(cli):
    saved_at("a.pt", {"a.b": X, "a": {"b": Y}})
    saved_at("swapped.pt", {"a": {"b": X}, "a.b": Y})
    cli("convert", "a.pt", "o.npz")
    assert list(ptfmt.diff("swapped.pt", "o.npz").skipped) == ["a.b", "a.b#2"]
    assert not ptfmt.diff("swapped.pt", "o.npz").changes


def test_a_second_name_for_an_object_counts_unless_an_export_lacks_it(cli):
    shared = Namespace(w=X)
    assert list(diff({"a": shared, "b": shared}, {"a": shared}).removed) == ["b"]
    Path("a.pkl").write_bytes(pickle.dumps({"a": shared, "b": shared}))
    cli("convert", "a.pkl", "o.npz")
    cli("diff", "a.pkl", "o.npz")
    shared.owner = shared
    assert diff({"a": shared}, {"a": {"w": X}}).same


class TwoTables:
    def __init__(self, *tables):
        self.tables = tables

    def __getstate__(self):
        return self.tables


def test_a_state_of_two_dicts_with_one_key():
    a, b = TwoTables({"w": X}, {"w": X + 2}), TwoTables({"w": Y}, {"w": X + 2})
    assert len(diff(a, b).changed) == 1 and len(diff(a, a).unchanged) == 2


@pytest.mark.parametrize("values", [False, True])
@pytest.mark.parametrize("wrap", [Namespace, lambda w: [Namespace(w=w)], lambda w: deque([w])])
def test_a_live_object_is_not_taken_on_trust(wrap, values):
    a, b = np.zeros(2000), np.zeros(2000)
    b[1000] = 1  # The repr of so long an array leaves this out.
    found = ptfmt.diff({"x": wrap(w=a)}, {"x": wrap(w=b)}, values=values)
    assert list(found.skipped) in (["x"], ["x.0"])


def test_the_usual_values_of_a_tree_are_compared():
    tree = {"a": [PurePosixPath("a"), Color.RED, np.float32(1)], "b": OrderedDict(), "w": X}
    assert ptfmt.diff(tree, tree, values=True).same


def test_a_nan_hides_no_other_field_of_a_nested_record():
    a, b = (np.array([((np.nan, n),)], [("inner", "f4,f4")]) for n in (1, 2))
    assert ptfmt.diff([a], [b]).changed["0"].count == 1
    assert ptfmt.diff([a], [a]).same


@pytest.mark.parametrize(
    ("a", "b", "rtol"),
    [(-1.7e308, 1.7e308, 1.5), (0j, 1.7e308 + 1.7e308j, 1e-5), (1.7e308j, 1e308 + 1.7e308j, 1e-5)],
)
def test_a_tolerance_does_not_overflow(a, b, rtol):
    assert not ptfmt.diff(np.array([a]), np.array([b]), rtol=rtol).same


@pytest.mark.parametrize("levels", [3, 18, 40])
def test_plain_values_that_double_at_each_level_take_no_more_work(levels):
    def doubling(leaf):
        for _ in range(levels):
            leaf = (leaf, leaf)
        return [X, leaf]

    options = {"values": True, "limits": ptfmt.Limits(repeated_bytes=1 << 16)}
    assert diff(doubling(1), doubling(1), **options).same
    assert diff(doubling(1), doubling(2), **options).changed


def test_values_agree_however_they_are_shared():
    shared, apart = [{"n": [0] * 200}] * 200, [{"n": [0] * 200} for _ in range(200)]
    assert diff({"w": X, "v": shared}, {"w": X, "v": apart}, values=True).same
    apart[-1]["n"][-1] = 1
    assert list(diff({"w": X, "v": shared}, {"w": X, "v": apart}, values=True).changed) == ["v"]


def test_tensors_as_keys_pair_in_order_but_not_with_an_export(cli):
    def optimizer(*entries):
        return {"state": {ptfmt.tensor(X): entry for entry in entries}}

    assert ptfmt.diff(optimizer({"m": X}, {"m": Y}), optimizer({"m": X}, {"m": Y})).same
    assert not ptfmt.diff(optimizer({}, {"m": Y}), optimizer({"m": Y}, {})).same
    saved_at("a.pt", optimizer({"m": X}, {"m": Y}))
    cli("convert", "a.pt", "o.npz")
    report = cli("diff", "a.pt", "o.npz", "--json", status=1).json
    assert (len(report["skipped"]), report["differences"]) == (4, [])


def test_integer_keys_meet_their_export(cli):
    saved_at("a.pt", {"state": {0: {"step": X}, 1: {"step": Y}}, 2: Y + 1})
    assert cli("convert", "a.pt", "o.safetensors").err == ""
    cli("diff", "a.pt", "o.safetensors")


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.array(["cat", "dog"]), np.array(["cat", "cow"])),
        (np.array(b"a"), np.array(b"b")),
        (np.array(["NaT", 1], "M8[s]"), np.array(["NaT", 2], "M8[s]")),
        (np.array([1], "M8[s]"), np.array([1], "M8[ms]")),
        (np.array([(1, np.nan), (2, 0)], "i4,f4"), np.array([(1, np.nan), (2, 1)], "i4,f4")),
        (np.array([([1, 2], 3)], "2i4,f4"), np.array([([1, 5], 3)], "2i4,f4")),
        (np.array([b"ab"], "V2"), np.array([b"ac"], "V2")),
        (np.ma.array([1.0, 2]), np.ma.array([1.0, 3])),
        (np.ma.array([1.0, 2], mask=[0, 1]), np.ma.array([1.0, 2], mask=[1, 0])),
        (np.array([{"k": 1}, None]), np.array([{"k": 2}, None])),
        (np.array([{"k": X}, None]), np.array([{"k": Y}, None])),
        (np.array([1], np.longdouble), np.array([2], np.longdouble)),
        (np.array(["a"]), X),
    ],
)
def test_arrays_that_are_no_tensors(a, b):
    found = diff({"inner": [Namespace(x=a)]}, {"inner": [Namespace(x=b)]})
    assert [name[:9] for name in found.changed] == ["inner.0.x"]
    assert found.changes[0].count in (None, 1, 2)
    assert diff({"x": a}, {"x": a}, values=True).same
    assert "x" in diff({"x": a}, {}).removed


def test_no_tolerance_applies_to_indices_of_the_values_dtype():
    a, b = (ptfmt.SparseTensor([[index]], np.array([7]), (4,)) for index in (1, 2))
    assert ptfmt.diff([a], [b], atol=5).changed["0"].count == 1


def test_a_checkpoint_in_a_field():
    def holding(array):
        buffer = io.BytesIO()
        ptfmt.save({"w": array}, buffer)
        return {"epoch": int(array[0]), "raw": buffer.getvalue(), "file": buffer}

    assert list(diff(holding(X), holding(Y)).changed) == ["raw", "file"]
    assert diff(holding(X), holding(X)).same
    a, b = holding(X)["raw"], holding(Y)["raw"]
    assert list(diff({"raw": a}, {}).removed) == ["raw"]
    assert list(diff({"raw": None}, {"raw": a}).changed) == ["raw"]
    assert list(diff({"raw": [0, a]}, {"raw": [0, b]}).changed) == ["raw.1"]


def test_further_saves_are_not_passed_over():
    first = case("containers/legacy").read_bytes()
    with pytest.raises(ptfmt.UnsupportedError, match="2 saves"):
        ptfmt.diff(first, first + first)


def test_unfilled_tensors_are_skipped(tmp_path):
    path = tmp_path / "s.pt"
    ptfmt.create({name: ptfmt.empty(2, "float64") for name in "ab"}, path)
    with ptfmt.open(path, "r+") as checkpoint:
        checkpoint["a"] = Y
    found = ptfmt.diff(path, {"a": Y, "b": X})
    assert (found.unchanged, list(found.skipped), found.same) == (["a"], ["b"], False)


@pytest.mark.parametrize(
    ("a", "b", "name"),
    [
        (3, 4, "x"),
        (1, 1.0, "x"),
        (None, {}, "x"),
        ("a" * 999 + "b", "a" * 999 + "c", "x"),
        ([0.9] * 99 + [1], [0.9] * 99 + [2], "x"),
        ({1, 2}, {1, 3}, "x"),
        (Color.RED, Color.BLUE, "x"),
        (np.datetime64(1, "ns"), np.datetime64(1, "ps"), "x"),
        ([{"lr": 0.1}], [{"lr": 0.2}], "x.0.lr"),
        (Namespace(model=Namespace(depth=2)), Namespace(model=Namespace(depth=3)), "x.model.depth"),
        (Namespace(w=X, lr=1), Namespace(w=X, lr=2), "x.lr"),
        (Namespace(prog=1), argparse.FileType(), "x"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_values(a, b, name):
    assert diff({"x": a}, {"x": b}).same
    assert name in diff({"x": a}, {"x": b}, values=True, atol=9).changed
    assert diff({"x": a}, {"x": a}, values=True).same


def test_an_empty_private_field_counts():
    a, b = Namespace(_cache=None), Namespace(_cache={})
    assert list(diff([a], [b], values=True).changed) == ["0._cache"]
    assert not diff(a, b, values=True).same


def test_plain_values_that_agree():
    config = Namespace(lr=float("nan"), seen={1, 9})
    a = {"one": config, "two": config, "loss": np.float64(0.5)}
    b = OrderedDict(loss=0.5, two=Namespace(seen={9, 1}, lr=float("nan")), one=config)
    assert diff(a, b, values=True).same


def test_objects_that_all_point_at_each_other():
    def tangle(last):
        nodes = [Namespace(number=number) for number in [*range(19), last]]
        for node in nodes:
            node.others = list(nodes)
        return nodes[0]

    assert diff(tangle(1), tangle(1), values=True).same
    assert len(diff(tangle(1), tangle(2), values=True).changed) == 1


def test_the_summary_says_whether_values_were_compared(cli):
    saved_at("a.pt", {"w": X, "epoch": 3})
    saved_at("b.pt", {"w": X, "epoch": 4})
    assert "plain values were not compared" in cli("diff", "a.pt", "b.pt").out
    result = cli("diff", "a.pt", "b.pt", "--values", status=1)
    assert result.rows[0] == ["epoch", "changed", "3", "->", "4"]
    assert "not compared" not in result.out


@pytest.mark.parametrize(
    "flags",
    [
        ["--key", "model"],
        ["--key", "model.head"],
        ["--key", "model", "--strip-prefix", "model."],
        ["--key", "model", "--rename", "^", "net."],
        ["--key", "model", "--strip-prefix", "model", "--rename", "w$", "w_new"],
    ],
)
def test_a_checkpoint_meets_its_export_though_the_flags_fit_that_too(cli, flags):
    def state(last):
        weights = {"model.model.w": arange(2), "model.w": arange(3), "head": arange(4) + last}
        return {"model": weights, "optimizer": {"m": arange(1) + last}}

    saved_at("a.pt", state(0))
    saved_at("b.pt", state(1))
    cli("convert", "a.pt", "o.safetensors", *flags)
    cli("diff", "a.pt", "o.safetensors", "--no-both", *flags)
    for other, choice in (("a.pt", "--both"), ("o.safetensors", "--no-both")):
        report = cli("diff", "b.pt", other, "--json", choice, *flags, status=1).json
        assert [d["change"] for d in report["differences"]] == ["changed"]


def test_a_rename_tells_the_right_export_from_the_wrong_one():
    source, swapped = {"w2": X, "w3": Y}, {"w3": X, "w2": Y}
    swap = [("w2", "t"), ("w3", "w2"), ("t", "w3")]
    assert diff(source, swapped, rename=swap).same
    assert list(diff(source, source, rename=swap).changed) == ["w3", "w2"]
    assert diff(source, source, rename=swap, both=True).same


@pytest.mark.parametrize("option", [{"key": "model"}, {"strip_prefix": "model."}])
@pytest.mark.parametrize("second", [{"model": {"w": X}}, {"model.w": X}])
def test_an_option_that_fits_the_second_side_needs_both(cli, option, second):
    first = {"model": {"w": X}}
    with pytest.raises(ptfmt.Error, match=r"both=True .* both=False"):
        diff(first, second, **option)
    assert diff(first, second, both=True, **option).same
    found = diff(first, second, both=False, **option)
    assert (list(found.removed), list(found.added)) == (["w"], ["model.w"])
    assert diff(first, {"w": X}, **option).same


@pytest.mark.parametrize("flags", [["--key", "a"], ["--strip-prefix", "a"], ["--rename", "a", "b"]])
def test_an_option_must_fit_each_side_that_it_applies_to(cli, flags):
    saved_at("with.pt", {"a": {"w": X}})
    saved_at("without.pt", {"w": X})
    assert "without.pt" in cli("diff", "without.pt", "with.pt", *flags, status=2).err
    assert "without.pt" in cli("diff", "with.pt", "without.pt", "--both", *flags, status=2).err


def test_the_command_names_what_is_wrong_with_an_option(cli):
    saved_at("a.pt", {"model": {"a": X, "b": Y}})
    words = "diff", "a.pt", "a.pt"
    assert "did you mean 'model'" in cli(*words, "--key", "modle", status=2).err
    assert "--no-both" in cli(*words, "--key", "model", status=2).err
    assert "would have one name" in cli(*words, "--rename", "[ab]", "c", status=2).err


def test_plain_values_do_not_sway_how_a_prefix_is_stripped():
    found = diff(
        {"model": Namespace(w=X), "model_name": "a"}, {"w": X}, strip_prefix="model", values=True
    )
    assert found.unchanged == ["w"] and list(found.removed) == ["model", "model_name"]


@pytest.mark.parametrize(
    "array", [np.ma.array([1.0]), np.ma.array(["a"]), np.array([X, None], object)]
)
def test_a_tree_with_an_array_that_hides_its_contents(array):
    with pytest.raises(ptfmt.UnsupportedError, match="mask"):
        ptfmt.diff({"x": array}, {"x": array})


@pytest.mark.parametrize("gone", [None, {}, [], {"decay": 0.9}])
def test_a_part_that_has_lost_its_tensors_is_not_replaced_by_the_whole(gone):
    found = diff({"ema": {"w": X}, "w": Y}, {"ema": gone, "w": X}, key="ema", both=True)
    assert list(found.removed) == ["w"]


def test_an_index_that_became_a_key_says_so():
    assert diff([X], {0: X}).changed["0"].detail == "an index -> a dict key"
    assert diff({0: X}, [X]).changed["0"].detail == "a dict key -> an index"


@pytest.mark.parametrize("values", [False, True])
def test_samples_that_share_a_table_are_compared_past_the_limit_on_paths(values):
    def samples(last, tables=1):
        shared = [{**{f"k{n}": X for n in range(49)}, "last": last} for _ in range(tables)]
        return [{"id": n, "stats": shared[n % tables]} for n in range(200)]

    options = {"values": values, "limits": ptfmt.Limits(repeated_bytes=0)}
    assert diff(samples(X), samples(X), **options).same
    assert list(diff(samples(X), samples(Y), **options).changed) == ["0.stats.last"]
    assert "3.stats" in diff(samples(X), samples(X, tables=2), **options).changed


@pytest.mark.slow
def test_ten_thousand_such_samples_need_no_higher_limit():
    table = {f"k{n}": np.zeros(1) for n in range(50)}
    samples = [{"id": n, "stats": table} for n in range(10_000)]
    assert diff(samples, samples).same


def test_an_array_of_text_is_charged_under_each_of_its_names():
    labels = np.array(["label"] * 1000)
    few, many = (pickle.dumps([labels] * count) for count in (10, 100))
    limits = ptfmt.Limits(expansion_bytes=0)
    assert ptfmt.diff(few, few, limits=limits).same
    with pytest.raises(ptfmt.LimitError, match="comparing"):
        ptfmt.diff(many, many, limits=limits)
