"""Patches with a journal of version 1. tests/released/test_files.py has the skeletons."""

import json
import pickle
import shutil

import numpy as np
import pytest

import ptfmt
from tests.released.journals import FOLDER, B, W, model
from tests.support.skeletons import assert_sealed, journal_of, missing, write_at

NEW = np.hstack([-W[:, :4], W[:, 4:]])
VALUES = {"left": NEW[:, :4], "bias": 0 * B}
START = ptfmt.plan(model(), name="model").tensors["left"].offset


def copy_of(stage, folder):
    path = shutil.copyfile(FOLDER / f"{stage}.pt", folder / "model.pt")
    shutil.copytree(
        FOLDER / f"{stage}.pt.journal", f"{path}.journal", copy_function=shutil.copyfile
    )
    return path


def version_of(path):
    (header,) = journal_of(path).glob("*/header.json")
    return json.loads(header.read_text())["version"]


@pytest.mark.parametrize(
    ("stage", "left", "bias"),
    [
        ("unsealing", [np.s_[0:6, 0:4]], [(slice(0, 5),)]),
        ("patching", [np.s_[4:6, 0:4]], [(slice(2, 5),)]),
        ("sealing", [], []),
    ],
)
def test_a_patch_is_finished_from_any_stage(tmp_path, stage, left, bias):
    path = copy_of(stage, tmp_path)
    for mode, version in ("r", 1), ("r+", 2), ("r", 2):
        with ptfmt.open(path, mode, shared=True) as ck:
            assert (ck["left"].missing(), ck["bias"].missing()) == (left, bias)
            assert np.array_equal(pickle.loads(pickle.dumps(ck["right"])), W[:, 4:])
        assert version_of(path) == version
    with ptfmt.open(path, "r+") as ck:
        for name in ck.missing():
            for index in ck[name].missing():
                ck[name][index] = VALUES[name][index]
    assert ptfmt.finalize(path) is True
    assert_sealed(path, model(NEW, 0 * B))


def test_finalize_alone_finishes_one_that_was_cut_short(tmp_path):
    ptfmt.finalize(path := copy_of("sealing", tmp_path))
    assert_sealed(path, model(NEW, 0 * B))


def test_the_old_fills_have_crcs_from_then_on(tmp_path):
    with ptfmt.open(path := copy_of("patching", tmp_path), "r+") as ck:
        ck["left"][4:], ck["bias"][2:] = NEW[4:, :4], 0
    write_at(path, START + 20, b"\1")
    with pytest.raises(ptfmt.NoDataError, match="bytes of 'right' have changed"):
        ptfmt.finalize(path)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_fill_whose_witness_is_gone_does_not_count(tmp_path, mode):
    path = copy_of("patching", tmp_path)
    for row in range(4):
        write_at(path, START + 32 * row, bytes(16))
    with ptfmt.open(path, mode) as ck:
        assert ck["left"].missing() == [np.s_[0:6, 0:4]] and ck["right"].is_filled()


def test_the_journal_of_a_file_that_was_written_anew_is_void(tmp_path):
    path = copy_of("patching", tmp_path)
    with open(path, "r+b") as file:
        ptfmt.save(model(), file, name="model", skip_data=True)
    assert missing(path) == ["left", "right", "bias", "kept"]


@pytest.mark.parametrize("text", ["", "[" * 900, "7", '{"version": 1, "records": [4]}'])
def test_a_damaged_patch(tmp_path, text):
    (file,) = journal_of(path := copy_of("patching", tmp_path)).glob("*/patch.json")
    file.write_text(text)
    with pytest.raises(ptfmt.CorruptError, match=r"patch\.json is damaged"):
        ptfmt.finalize(path)
