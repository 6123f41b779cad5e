"""Several saves in one file."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.archives import zipped
from tests.support.arrays import ramp
from tests.support.pickles import dense, legacy, storage_id
from tests.support.saving import saved

from .samples import FILES


def one_save(form, number):
    if form == "zip":
        # An archive in the data has an end record too, which is not this one's.
        return saved({"n": number, "w": np.frombuffer(saved({}), np.uint8).copy()})
    if form == "legacy":
        return legacy(
            {"n": number, "w": dense(storage_id("0", 3, None), (3,), (1,))}, {"0": ramp(3)}
        )
    padding = bytes(200_000 if form == "long pickle" else 0)
    return pickle.dumps({"n": number, "padding": padding})


@pytest.mark.parametrize("name", ["twice_zip.pt", "twice_legacy.pt", "several_pickles.pkl"])
def test_the_user_is_told_and_can_open_each(cli, name):
    Path(name).write_bytes((FILES / name).read_bytes())
    message = cli("ls", name, status=None).err
    count = int(re.search(r"holds (\d) saves", message)[1])
    assert f"'{name}/{count - 1}'" in message
    trees = [ptfmt.load(f"{name}/{number}") for number in range(count)]
    if name.startswith("twice"):
        assert [list(tree) for tree in trees] == [["first"], ["second"]]
    else:
        assert trees[0] == {"lr": 0.1}


@pytest.mark.parametrize("first", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("later", ["zip", "legacy", "pickle", "long pickle"])
def test_any_formats_in_a_row(cli, first, later):
    Path("a.pt").write_bytes(one_save(first, 0) + one_save(later, 1) + one_save(later, 2))
    assert "holds 3 saves" in cli("info", "a.pt", status=None).err
    assert [ptfmt.load(f"a.pt/{number}")["n"] for number in range(3)] == [0, 1, 2]
    with pytest.raises(ptfmt.NotACheckpointError, match="from 0 to 2"):
        ptfmt.load("a.pt/3")


@pytest.mark.parametrize("read", [ptfmt.load, lambda path: ptfmt.open(path).close()])
def test_a_program_is_told_too(read):
    with pytest.warns(UserWarning, match=r"holds 2 saves.*twice_legacy\.pt/1") as caught:
        read(FILES / "twice_legacy.pt")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_file_object_gives_its_saves_in_turn():
    with (FILES / "twice_legacy.pt").open("rb") as file:
        assert [list(ptfmt.load(file)) for _ in range(2)] == [["first"], ["second"]]


def test_a_member_may_still_be_called_by_a_number(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"0": saved(5), "1": saved(6)}))
    assert ptfmt.load(tmp_path / "a.zip" / "1") == 6
