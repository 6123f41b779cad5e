"""The walk gives each value its path, and a table of paths changes just those values."""

import argparse
import io
import pickle

import numpy as np
import pytest

import ptfmt
from ptfmt._limits import Budget
from ptfmt._tree.names import name_tensors
from ptfmt._tree.rebuild import DROP, rebuild
from ptfmt._tree.survey import Survey
from ptfmt._tree.walk import is_spelt, name_of, place_text, walk

W, B = np.ones(2, "f4"), np.zeros(3, "f4")


def paths_in(tree):
    survey = Survey(tree)
    return survey, [path for path, _ in walk(survey, Budget(), lambda _: True)]


def changed(tree, changes):
    survey, paths = paths_in(tree)
    by_name = {name_of(path): path for path in paths}
    return rebuild(survey, {by_name[name]: new for name, new in changes.items()}, Budget())


def inert(value):
    return ptfmt.load(pickle.dumps(value, 2))


def test_paths_tell_apart_what_names_do_not():
    _, paths = paths_in({"a": {1: W, "1": B}, ("x", 1): [W]})
    assert [(name_of(p), place_text(p), is_spelt(p)) for p in paths[1:]] == [
        ("a", "obj['a']", True),
        ("a.1", "obj['a'][1]", True),
        ("a.1", "obj['a']['1']", True),
        ("<tuple>", "obj[('x', 1)]", False),
        ("<tuple>.0", "obj[('x', 1)][0]", False),
    ]


@pytest.mark.parametrize("count", [3, 40])
def test_a_repeated_name_is_numbered(count):
    tree = {"a": {f"w{n}": W for n in range(count)}, "a.w0": B, "a.w0#2": W}
    names = list(name_tensors(Survey(tree), Budget(), np.ndarray))
    assert names[count:] == ["a.w0#2", "a.w0#2#2"]


def test_a_shared_container_changes_under_one_name_alone():
    shared = {"w": W, "b": B}
    new = changed({"model": shared, "ema": shared}, {"ema.w": DROP})
    assert (list(new["model"]), list(new["ema"]), list(shared)) == (["w", "b"], ["b"], ["w", "b"])


def test_a_container_that_changes_alike_stays_shared():
    shared = {"w": W, "b": B}
    new = changed({"model": [shared], "ema": shared}, {"model.0.w": B, "ema.w": B})
    assert new["model"][0] is new["ema"]
    assert new["ema"]["w"] is B


def test_a_cycle_does_not_lead_back_to_what_was_dropped():
    tree = {"secret": W, "b": B, "hooks": {}}
    tree["hooks"]["owner"] = tree
    new = changed(tree, {"secret": DROP})
    assert list(new) == ["b", "hooks"]
    assert new["hooks"]["owner"] is new


def test_a_list_keeps_its_indices_and_an_emptied_dict_goes():
    new = changed({"l": [W, B], "d": {"w": W}}, {"l.0": DROP, "d.w": DROP})
    assert list(new) == ["l"]
    assert new["l"][0] is None
    assert new["l"][1] is B


def test_a_field_changes_in_every_reference_to_its_object():
    args = argparse.Namespace(w=W, seed=1, epochs=1)
    tree = inert({"a": args, "b": args})
    new = changed(tree, {"a.w": DROP, "a.seed": 7})
    assert new["a"] is new["b"]
    assert dict(new["a"]) == {"w": None, "seed": 7, "epochs": 1}
    assert tree["a"]["seed"] == 1


def test_a_weight_that_a_module_lists_twice_is_dropped_from_both():
    torch = pytest.importorskip("torch")
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(torch.nn.GRU(2, 2)), file)
    with ptfmt.open(file.getvalue()) as checkpoint:
        new = changed(checkpoint.tree, {"0.weight_hh_l0": DROP})
    names = list(name_tensors(Survey(new), Budget()))
    assert names == ["0.weight_ih_l0", "0.bias_ih_l0", "0.bias_hh_l0"]


def test_plain_values_that_double_at_each_level_are_walked_once():
    doubling = 1
    for _ in range(40):
        doubling = (doubling, doubling)
    _, paths = paths_in([W, doubling])
    assert len(paths) == 3 + 2 * 40
