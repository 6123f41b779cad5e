"""Converting a tree, or a checkpoint that is open."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.support.arrays import arange, ramp, training_state
from tests.support.cases import case
from tests.support.damage import flip
from tests.support.safetensors_files import read_safetensors
from tests.support.saving import saved, saved_at

pytestmark = pytest.mark.usefixtures("cli")
TARGETS = ["o.pt", "o.safetensors", "o.npz"]


def values(path):
    with ptfmt.open(path) as checkpoint:
        return {name: tensor.numpy().tolist() for name, tensor in checkpoint.items()}


@pytest.mark.parametrize("target", TARGETS)
def test_a_tree_of_arrays_and_lazy_tensors(target):
    source = saved_at("m.pt", {"a": arange(2, 3), "b": ramp(2, 3)})
    with ptfmt.open(source) as ck:
        tree = {"sum": lazy.elementwise(np.add, ck["a"], ck["b"]), "more": [arange(2, 2).T]}
        result = ptfmt.convert(tree, target, dtype="float16")
        assert ck["a"].numpy().tolist() == arange(2, 3).tolist()
    assert result.notes == []
    assert values(target) == {"sum": [[1, 3, 5], [7, 9, 11]], "more.0": [[0, 2], [1, 3]]}


def test_a_tree_becomes_the_file_that_save_writes():
    state = training_state()
    ptfmt.convert(state, "o.pt")
    assert Path("o.pt").read_bytes() == saved(state, name="o")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("part", ["checkpoint", "tree"])
def test_the_source_is_neither_closed_nor_changed(target, part):
    state = training_state()
    state["p"] = ptfmt.tensor(arange(2), attrs={"inner": arange(3), "tag": 1})
    with ptfmt.open(saved_at("m.pt", state)) as ck:
        before = saved(ck.tree), [repr(vars(tensor)) for tensor in ck.values()]
        source = ck if part == "checkpoint" else ck.tree
        ptfmt.convert(source, target, dtype="float16", exclude="*.step")
        ptfmt.convert(source, target, key="model", rename=[("^", "x.")])
        assert (saved(ck.tree), [repr(vars(tensor)) for tensor in ck.values()]) == before


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_in_attributes_are_rounded_too():
    tree = {"n": ptfmt.tensor(arange(2, dtype="int64"), attrs={"inner": arange(3)}), "x": arange(1)}
    for options in {}, {"exclude": "x"}, {"rename": [("x", "y")]}:
        ptfmt.convert(tree, "o.pt", dtype="float16", **options)
        assert ptfmt.open("o.pt")["n.inner"].torch_dtype == "float16"
    assert tree["n"].attrs["inner"].dtype == np.float32


def test_a_change_to_an_open_checkpoints_tree_is_converted():
    with ptfmt.open(saved_at("m.pt", {"a": arange(2), "b": arange(3)})) as ck:
        ck.tree["a"] = ramp(2, start=7)
        ptfmt.convert(ck, "o.safetensors")
    assert values("o.safetensors") == {"a": [7, 8], "b": [0, 1, 2]}


def test_arrays_on_the_same_memory_are_tied():
    tree = ptfmt.load(saved(training_state()["model"]))
    assert ptfmt.convert(tree, "o.safetensors", drop_tied=True, dtype="float16").notes == []
    assert read_safetensors("o.safetensors")[0]["head.weight"] == "embed.weight"
    ptfmt.convert(tree, "o.pt", dtype="float16")
    loaded = ptfmt.load("o.pt")
    assert np.shares_memory(loaded["head.weight"], loaded["embed.weight"])


def test_the_values_of_a_loaded_sparse_tensor_are_rounded():
    ptfmt.convert(ptfmt.load(case("sparse/csr")), "o.pt", dtype="float16")
    assert ptfmt.open("o.pt")["x"].torch_dtype == "float16"


class Sliceable:
    shape, dtype = (2,), np.dtype("float32")

    def __getitem__(self, index):
        return arange(2)[index]


@pytest.mark.parametrize(
    ("value", "words", "cure"),
    [
        (collections.defaultdict(list, w=arange(2)), r"dict\(\)", dict),
        (collections.namedtuple("Pair", "w")(arange(2)), r"list\(\)", list),
        (Sliceable(), "from_array", lazy.from_array),
    ],
)
def test_weights_that_no_name_leads_to_are_refused(value, words, cure):
    with pytest.raises(ptfmt.UnsupportedError, match=rf"obj\['m'\].*{words}"):
        ptfmt.convert({"m": value, "b": arange(1)}, "o.safetensors")
    assert os.listdir() == []
    ptfmt.convert({"m": cure(value)}, "o.safetensors")
    assert list(values("o.safetensors").values()) == [[0, 1]]


@pytest.mark.parametrize("source", [None, 3])
def test_what_is_no_source(source):
    with pytest.raises(ptfmt.UnsupportedError, match="expected a path"):
        ptfmt.convert(source, "o.pt")


@pytest.mark.parametrize("target", TARGETS)
def test_a_tree_brings_neither_damage_nor_unfilled_zeros(target):
    flip(saved_at("m.pt", {"w": ramp(50)}), ramp(50))
    with ptfmt.open("m.pt") as ck, pytest.raises(ptfmt.CorruptError):
        ptfmt.convert({"x": lazy.index(ck["w"], np.s_[40:])}, target)
    ptfmt.save({"w": ramp(50)}, "s.pt", skip_data=True)
    with ptfmt.open("s.pt") as skeleton:
        for source in skeleton, skeleton.tree, {"x": lazy.astype(skeleton["w"], "float16")}:
            with pytest.raises(ptfmt.NoDataError):
                ptfmt.convert(source, target)
    assert not os.path.exists(target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_failing_function_is_named_and_the_old_file_stays(target):
    Path(target).write_bytes(b"old")
    tree = {"ok": arange(2), "bad": lazy.from_function(lambda index: 1 / 0, 3, "float32")}
    with pytest.raises(ZeroDivisionError, match="tensor 'bad'"):
        ptfmt.convert(tree, target, dtype="float16")
    assert os.listdir() == [target] and Path(target).read_bytes() == b"old"


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8}])
def test_the_folder_is_made_unless_the_request_is_refused(options):
    with pytest.raises(ptfmt.UnsupportedError):
        ptfmt.convert({"w": arange(2)}, "a/b/o.npz", dtype="bfloat16", **options)
    assert os.listdir() == []
    files = ptfmt.convert({"w": arange(2)}, "a/b/o.npz", **options).files
    assert values(files[-1]) == {"w": [0, 1]}


@pytest.mark.torch
@pytest.mark.needs("safetensors")
def test_torchs_own_tensors(torch):
    from safetensors.torch import load_file

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    state = model.state_dict()
    result = ptfmt.convert(state, "o.safetensors", dtype=torch.bfloat16, drop_tied=True)
    assert (result.notes, result.dropped) == ([], ["_metadata"])
    expected = {name: t.bfloat16() for name, t in state.items() if name != "1.weight"}
    torch.testing.assert_close(load_file("o.safetensors"), expected, rtol=0, atol=0)
    with pytest.raises(ptfmt.UnsupportedError, match="state_dict"):
        ptfmt.convert({"model": model}, "o.pt")
