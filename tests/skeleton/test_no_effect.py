"""What does nothing says so: a changed tree, a second `finalize`, a likeness with no space."""

import argparse
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.cases import case
from tests.support.saving import saved
from tests.support.skeletons import (
    BLANK,
    DATA,
    B,
    W,
    assert_sealed,
    fill,
    missing,
    resume,
)

EDITS = {
    "value": lambda ck: ck.tree.update(step=4),
    "type": lambda ck: ck.tree.update(step=3.0),
    "array": lambda ck: ck.tree.update(w=W),
    "key": lambda ck: ck.tree.update(steps=ck.tree.pop("log")),
    "removal": lambda ck: ck.tree.pop("b"),
    "nested": lambda ck: ck.tree["log"]["losses"].append(0.5),
    "attribute": lambda ck: ck.tree["w"].attrs.update(note=1),
    "flag": lambda ck: setattr(ck.tree["w"], "requires_grad", True),
    "whole": lambda ck: setattr(ck, "tree", {}),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("flushes", [False, True])
def test_a_change_to_the_tree_raises_once(path, edit, flushes):
    ptfmt.create({**BLANK, "log": {"losses": [1.0]}}, path)
    refusal = pytest.raises(ptfmt.UnsupportedError, match=r"model\.pt: the change to \.tree")
    with refusal, ptfmt.open(path, "r+") as ck:
        ck["b"] = B
        EDITS[edit](ck)
        if flushes:
            ck.flush()
    ck.close()
    assert missing(path) == ["w"]


def test_filling_through_the_tree_or_editing_in_mode_r_is_no_error(path):
    options = argparse.Namespace(rate=0.1, ids=[1])
    options = ptfmt.load(pickle.dumps({"options": options}, protocol=2))["options"]
    tree = {**BLANK, "options": options, "odd": [float("nan"), {1, 2}, (), bytearray(b"a")]}
    ptfmt.create(tree, path, allow_globals=["argparse.Namespace"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ptfmt.open(path, "r+") as ck:
            ck.tree["w"][...] = W
            ck.tree["step"] = 3
            assert repr(ck.tree) and ck.tree["w"].attrs == {}
        with ptfmt.open(path) as ck:
            ck.tree["step"] = 4


def test_finalize_says_whether_it_sealed_the_file(cli):
    ptfmt.create(BLANK, "model.pt")
    fill("model.pt", "w")
    fill("model.pt", "b")
    assert cli("finalize", "model.pt", "--json").json["already_sealed"] is False
    assert cli("finalize", "model.pt", "--json").json["already_sealed"] is True
    assert "was already sealed" in cli("finalize", "model.pt").out
    assert ptfmt.finalize("model.pt") is False
    assert_sealed(Path("model.pt"))


def test_finalize_says_what_it_takes_instead_of_a_folder(cli, tmp_path):
    with pytest.raises(IsADirectoryError, match="give the name that the skeleton was made with"):
        ptfmt.finalize(tmp_path)
    assert "this is a folder" in cli("finalize", ".", status=3).err


def test_the_unseal_command(cli):
    ptfmt.save(DATA, "model.pt")
    assert "no tensor is named 'bias'" in cli("unseal", "model.pt", "bias", status=2).err
    assert "1 tensor to fill" in cli("unseal", "model.pt", "b").out
    assert cli("unseal", "model.pt", "b", "--json").json["missing"] == ["b"]
    resume("model.pt", {"b": -B})
    assert_sealed(Path("model.pt"), {**DATA, "b": -B})


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_meta_checkpoint_gives_something_to_fill(cli, device):
    def model(make):
        weight = make(W, parameter=True)
        return {"w": weight, "tied": weight, "b": make(B)}

    ptfmt.save(model(lambda array, **more: ptfmt.tensor(array, device="meta", **more)), "meta.pt")
    assert "pass --device" in cli("skeleton", "--like", "meta.pt", "none.pt").err
    assert not cli("skeleton", "--like", "meta.pt", "s.pt", "--device", device).err
    assert missing("s.pt") == ["w", "tied", "b"]
    fill("s.pt", "w")
    resume("s.pt")
    wanted = model(lambda array, **more: ptfmt.tensor(array, device=device, **more))
    assert Path("s.pt").read_bytes() == saved(wanted, name="s")


def test_torch_loads_what_was_made_like_its_meta_model(cli, torch):
    torch.save(torch.nn.Linear(8, 6, device="meta").state_dict(), "meta.pt")
    cli("skeleton", "--like", "meta.pt", "s.pt", "--device", "cpu")
    resume("s.pt", {"weight": W, "bias": W[:, 0]})
    layer = torch.nn.Linear(8, 6)
    layer.load_state_dict(torch.load("s.pt", weights_only=True))
    assert np.array_equal(layer.weight.detach().numpy(), W)


def test_the_parts_of_a_tensor_move_with_it(cli):
    cli("skeleton", "--like", case("quantized/qint8_per_channel"), "s.pt", "--device", "cuda:0")
    with ptfmt.open("s.pt") as ck:
        assert {tensor.device for tensor in ck.values()} == {"cuda:0"}


@pytest.mark.parametrize("device", ["meta", "xla:0", "no such"])
def test_a_device_that_gives_no_space_is_refused(cli, device):
    ptfmt.save(DATA, "model.pt")
    cli("skeleton", "--like", "model.pt", "s.pt", "--device", device, status=2)
    assert not Path("s.pt").exists()


def test_like_reserves_the_arrays_of_a_pickle_too(cli):
    secret = np.full(2, 4242, np.float32)
    Path("a.pkl").write_bytes(pickle.dumps({"mean": secret, "again": secret, "step": 1}))
    cli("skeleton", "--like", "a.pkl", "s.pt")
    assert secret.tobytes() not in Path("s.pt.partial/s.pt").read_bytes()
    with ptfmt.open("s.pt", "r+") as checkpoint:
        assert checkpoint.missing() == ["mean", "again"]
        checkpoint["mean"] = 1.0
    ptfmt.finalize("s.pt")
    np.testing.assert_equal(ptfmt.load("s.pt"), {"mean": [1, 1], "again": [1, 1], "step": 1})


@pytest.mark.parametrize("flags", [["--drop-foreign"], ["--allow-global", "x"]])
def test_a_spec_takes_no_flags_for_foreign_objects(cli, flags):
    assert "only --like" in cli("skeleton", "spec.json", "s.pt", *flags, status=2).err
