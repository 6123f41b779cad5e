"""A checkpoint inside a bytes field of another."""

import pickle
import re

import pytest

import ptfmt
from tests.support.arrays import ramp, same
from tests.support.pickles import dense, legacy, storage_id
from tests.support.saving import saved

from .samples import FILES, MODEL, names


@pytest.mark.parametrize("name", ["embedded_bytes.pkl", "extra_state.pt"])
@pytest.mark.parametrize("command", ["ls", "info"])
def test_the_field_is_named_and_can_be_read(cli, name, command):
    (field,) = re.findall(r"--key (\S+)", cli(command, FILES / name).err)
    advice = f"--key {field}"
    assert advice in cli("convert", FILES / name, "outer.safetensors", status=3).err
    assert advice not in cli("convert", FILES / name, "out.safetensors", "--key", field).err
    if name == "extra_state.pt":
        assert field == "fc._extra_state"
        data = ptfmt.load(FILES / name)[field].state[0]
        assert names("out.safetensors") == names(data) != []
    else:
        assert names("out.safetensors") == MODEL


@pytest.mark.parametrize(
    "data",
    [
        saved({"w": ramp(3)}),
        bytearray(saved({"w": ramp(3)})),
        legacy({"w": dense(storage_id("0", 3, None), (3,), (1,))}, {"0": ramp(3)}),
        pickle.dumps({"w": ramp(3)}),
    ],
    ids=["zip", "bytearray", "legacy", "pickle"],
)
def test_each_format(cli, data):
    ptfmt.save({"runs": [{"best": data}], "other": pickle.dumps([1])}, "a.pt")
    assert "--key runs.0.best" in cli("ls", "a.pt").err
    assert "other" not in cli("ls", "a.pt").err
    assert ptfmt.load("a.pt")["runs"][0]["best"] == data
    cli("convert", "a.pt", "b.pt", "--key", "runs.0.best")
    assert same(ptfmt.load("b.pt")["w"], ramp(3))
    assert cli("show", "a.pt", "runs.0.best.w", "--json").json["values"] == [1, 2, 3]
