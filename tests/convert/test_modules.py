"""--state-dict, and what is said of a file that holds more than its tensors show."""

import pickle
from pathlib import Path

import pytest

import ptfmt
from tests.support.arrays import arange
from tests.support.saving import saved

REPORTED = Path(__file__).with_name("reported")


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
def test_a_modules_extras_are_left_out(cli, target):
    source = REPORTED / "module_with_extras.pt"
    cli("convert", source, "all.safetensors", "--key", "ema")
    cli("convert", source, target, "--key", "ema", "--state-dict")
    everything, state = ptfmt.load("all.safetensors"), ptfmt.load(target)
    statistics = ["bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]
    assert list(state) == ["fc.weight", "fc.bias", "bn.weight", "bn.bias", *statistics]
    assert len(everything) == len(state) + 2
    assert all(array.tolist() == everything[name].tolist() for name, array in state.items())


@pytest.mark.torch
def test_a_strict_load_takes_the_state_dict(cli, torch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model[0].mask = torch.zeros(3)
    torch.save({"epoch": 1, "model": model}, "m.pt")
    assert cli("convert", "m.pt", "o.pt", "--state-dict").err == ""
    loaded = torch.load("o.pt", weights_only=True)
    torch.testing.assert_close(loaded["model"], model.state_dict(), rtol=0, atol=0)
    model.load_state_dict(loaded["model"], strict=True)
    assert loaded["epoch"] == 1


@pytest.mark.parametrize("command", ["convert", "repack"])
def test_a_checkpoint_inside_a_field_is_pointed_out(cli, command):
    state = {"inner": saved({"w": arange(2)}), "other": {"b": arange(1)}}
    Path("m.pkl").write_bytes(pickle.dumps(state, 3))
    assert "--key inner" in cli(command, "m.pkl", "o.pt").err
    assert cli("convert", "m.pkl", "other.npz", "--key", "other").err == ""
    cli("convert", "m.pkl", "inner.safetensors", "--key", "inner")
    assert ptfmt.load("inner.safetensors")["w"].tolist() == [0, 1]
