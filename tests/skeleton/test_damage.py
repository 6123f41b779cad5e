"""Bytes that changed after their fill are neither read nor sealed, and can be filled again."""

import os

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import random_array
from tests.support.marks import posix
from tests.support.skeletons import fill, missing, write_at

X = random_array((6, 1500), "int32") | 1
DATA = {"x": X, "other": np.arange(1, 5)}
BLANK = {name: ptfmt.empty(array.shape, array.dtype) for name, array in DATA.items()}
FORMS = {
    "pt": lambda at: ptfmt.create(BLANK, at / "m.pt"),
    "in place": lambda at: ptfmt.save(BLANK, at / "m.pt", skip_data=True),
    "shards": lambda at: ptfmt.create(BLANK, at / "m.safetensors", max_shard_size=100),
}


@pytest.fixture(params=FORMS)
def made(request, tmp_path):
    """A skeleton's name, and a function that overwrites its `x` from some byte on."""
    place = FORMS[request.param](tmp_path).tensors["x"]
    path = tmp_path / ("m.safetensors" if request.param == "shards" else "m.pt")
    fill(path, "other", data=DATA)
    return path, lambda at, data=b"\0\0\0\0": write_at(place.path, place.offset + at, data)


def refill_and_seal(path):
    """Gives the elements that were missing."""
    refilled = np.zeros(X.shape, bool)
    with ptfmt.open(path, "r+") as ck:
        assert ck.missing() == ["x"]
        for index in ck["x"].missing():
            ck["x"][index], refilled[index] = X[index], True
    ptfmt.finalize(path)
    assert np.array_equal(ptfmt.load(path)["x"], X)
    return refilled


def flags(index, but=np.s_[:0]):
    picked = np.zeros(X.shape, bool)
    picked[index] = True
    picked[but] = False
    return picked


def test_a_page_that_is_lost_between_two_workers_rows(made):
    path, spoil = made
    fill(path, "x", np.s_[:3], DATA)
    fill(path, "x", np.s_[3:], DATA)
    spoil(3 * X[0].nbytes, bytes(2000))  # The first machine writes back its whole last page.
    with pytest.raises(ptfmt.NoDataError, match="bytes of 'x' have changed"):
        ptfmt.finalize(path)
    assert np.array_equal(refill_and_seal(path), flags(np.s_[3:]))


@pytest.mark.parametrize(
    ("fills", "element", "lost"),
    [
        ([np.s_[:, :700], np.s_[:, 700:]], (4, 701), flags(np.s_[:, 700:])),
        ([np.s_[:, ::2], np.s_[:, 1::2]], (0, 2), flags(np.s_[:, ::2])),
        ([..., ...], (1, 1), flags(...)),
        ([np.s_[:4], np.s_[2:]], (1, 0), flags(np.s_[:2])),
        ([np.s_[:4], np.s_[2:]], (3, 0), flags(np.s_[2:])),
        ([..., np.s_[1:5, 9:20]], (2, 8), flags(..., but=np.s_[1:5, 9:20])),
        ([..., np.s_[1:5, 9:20]], (2, 9), flags(np.s_[1:5, 9:20])),
    ],
)
def test_strided_overwritten_and_overlapping_fills(made, fills, element, lost):
    path, spoil = made
    for index in fills:
        fill(path, "x", index, DATA)
    spoil(4 * int(np.ravel_multi_index(element, X.shape)))
    with pytest.raises(ptfmt.NoDataError, match="'x'"):
        ptfmt.finalize(path)
    assert np.array_equal(refill_and_seal(path), lost)


@pytest.mark.parametrize("at", [0, X[0].nbytes], ids=["under it", "beside it"])
def test_a_fill_that_is_partly_covered_is_checked_first(made, at):
    path, spoil = made
    fill(path, "x", data=DATA)
    spoil(at)
    fill(path, "x", 0, DATA)
    assert np.array_equal(refill_and_seal(path), flags(np.s_[1:]))


def test_rows_that_have_changed_places(made):
    path, spoil = made
    for row in range(6):
        fill(path, "x", row, DATA)
    spoil(0, X[1::-1].tobytes())
    with pytest.raises(ptfmt.NoDataError):
        ptfmt.finalize(path)
    assert np.array_equal(refill_and_seal(path), flags(np.s_[:2]))


@pytest.mark.parametrize("mmap", [False, True])
def test_no_read_or_copy_passes_the_damage_on(made, mmap):
    path, spoil = made
    fill(path, "x", np.s_[:3], DATA)
    fill(path, "x", np.s_[3:], DATA)
    spoil(8)
    for use in (lambda: ptfmt.load(path, mmap=mmap), lambda: ptfmt.convert(path, f"{path}.npz")):
        with pytest.raises(ptfmt.NoDataError, match="changed since they were filled"):
            use()
    with ptfmt.open(path, mmap=mmap) as ck, pytest.raises(ptfmt.NoDataError):
        ck["x"][2]
    with ptfmt.open(path) as ck:
        assert np.array_equal(ck["x"][3:], X[3:])
    assert ptfmt.load(path, verify=False)["x"][0, 2] == 0


def test_no_assumption_covers_damage_however_often_it_is_made(made):
    path, spoil = made
    fill(path, "x", data=DATA)
    spoil(8)
    for _ in range(2):
        with pytest.raises(ptfmt.NoDataError, match="bytes of 'x' have changed"):
            ptfmt.finalize(path, assume_filled=True)
    assert missing(path) == ["x"]


@posix
@pytest.mark.parametrize("indices", [[np.s_[:2], np.s_[2:]], [np.s_[:, :9], np.s_[:, 9:]]])
@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_finalize_reads_sound_fills_once(tmp_path, monkeypatch, indices, name):
    data = {"x": random_array((4, 1 << 20), "uint8")}
    ptfmt.create({"x": ptfmt.empty((4, 1 << 20), "uint8")}, path := tmp_path / name)
    for index in indices:
        fill(path, "x", index, data)
    sizes, pread, preadv = [], os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    monkeypatch.setattr(os, "preadv", lambda *call: sizes.append(len(call[1][0])) or preadv(*call))
    ptfmt.finalize(path)
    assert 1 <= sum(sizes) / data["x"].nbytes < 1.05
