"""Several saves in one file."""

import gzip
import io
import pickle
import re
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, zipped
from tests.support.arrays import ramp
from tests.support.costs import calls_in
from tests.support.pickles import call, dense, dumps, legacy, storage_id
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


READERS = {
    "load": ptfmt.load,
    "assuming": partial(ptfmt.load, assume_complete=True),
    "open": ptfmt.open,
    "verify": ptfmt.verify,
    "convert": lambda f: ptfmt.convert(f, "out.safetensors"),
    "diff": lambda f: ptfmt.diff(f, f),
}


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("first", ["zip", "legacy", "pickle"])
def test_the_first_never_passes_for_the_file(read, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = one_save(first, 0) + one_save("pickle", 1)
    Path("a.pt").write_bytes(data)
    Path("a.pt.gz").write_bytes(gzip.compress(data))
    for f in ("a.pt", "a.pt.gz", data, io.BytesIO(zipped({"a.pt": data}))):
        with pytest.raises(ptfmt.UnsupportedError, match=r"holds 2 saves.*adding its number"):
            READERS[read](f)


@pytest.mark.parametrize("first", ["zip", "legacy", "pickle"])
@pytest.mark.parametrize("later", ["zip", "legacy", "long pickle"])
def test_a_last_save_that_is_cut_short(first, later, tmp_path):
    last = one_save(later, 1)
    path = put(tmp_path, one_save(first, 0) + last[: min(len(last) // 4, 150) + 30])
    with pytest.raises(ptfmt.Error, match="bytes that begin as another"):
        ptfmt.load(path)
    assert ptfmt.load(path / "0")["n"] == 0


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_padding_is_no_further_save(form):
    assert ptfmt.load(one_save(form, 7) + bytes(512))["n"] == 7


@pytest.mark.parametrize("flags", [["--force"], ["--force", "--salvage"]])
@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_repacking_in_place_loses_none(cli, form, flags):
    data = b"".join(one_save(form, number) for number in range(3))
    Path("a.pt").write_bytes(data)
    assert "holds 3 saves" in cli("repack", "a.pt", "a.pt", *flags, status=3).err
    assert Path("a.pt").read_bytes() == data


@pytest.mark.needs("fsspec")
@pytest.mark.parametrize("first", ["zip", "legacy", "pickle"])
def test_at_a_url(first):
    import fsspec

    url = f"memory://saves/{first}.pt"
    with fsspec.open(url, "wb") as file:
        file.write(one_save(first, 0) + one_save("pickle", 1))
    with pytest.raises(ptfmt.UnsupportedError, match="adding its number"):
        ptfmt.load(url)


def test_a_refused_file_object_is_put_back():
    file = io.BytesIO(one_save("legacy", 0) + one_save("legacy", 1))
    with pytest.raises(ptfmt.UnsupportedError, match="holds 2 saves"):
        ptfmt.open(file)
    assert file.tell() == 0


@pytest.mark.filterwarnings("error")
def test_a_file_object_gives_its_saves_in_turn():
    with (FILES / "twice_legacy.pt").open("rb") as file:
        assert [list(ptfmt.load(file)) for _ in range(2)] == [["first"], ["second"]]


def test_a_member_may_still_be_called_by_a_number(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"0": saved(5), "1": saved(6)}))
    assert ptfmt.load(tmp_path / "a.zip" / "1") == 6


def test_looking_for_further_saves_is_charged_to_the_one_budget():
    """Each nested storage is followed by a long run of opcodes that proves to be no pickle."""
    inner = legacy(storage_id("0", 3, None), {"0": ramp(3)}) + b"N0" * 5000
    storage = call("torch.storage._load_from_bytes", inner)
    limits = ptfmt.Limits(steps=100_000)
    assert len(ptfmt.load(dumps([storage]), limits=limits)) == 1
    with pytest.raises(ptfmt.LimitError):
        ptfmt.load(dumps([storage] * 8), limits=limits)


def test_an_early_save_opens_however_many_follow(tmp_path):
    path = put(tmp_path, b"".join(map(pickle.dumps, range(1000))))
    assert ptfmt.load(path / "7", limits=ptfmt.Limits(steps=100_000)) == 7


def test_weights_that_look_like_an_end_record(tmp_path):
    """In some gigabytes of them, its four bytes are to be expected."""
    weights = np.frombuffer(b"PK\5\6" + bytes(range(1, 61)), np.uint8)
    path = put(tmp_path, saved({"w": weights}) + saved(1))
    assert ptfmt.load(path / "0")["w"].tobytes() == weights.tobytes()


def test_false_end_records_do_not_each_have_a_directory_parsed():
    def refuse(count):
        data = b"PK\3\4" + bytes(26) + b"PK\1\2" * count
        for _ in range(count):
            data += b"PK\5\6" + struct.pack("<4xHHII2x", 1, 1, len(data), 0)
        with pytest.raises(ptfmt.Error):
            ptfmt.load(data + b"PK\5\6" + bytes(18))

    refuse(1)
    assert calls_in(partial(refuse, 1000)) < 10_000
