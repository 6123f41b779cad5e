"""A half-filled file never passes as complete, whatever happens to its journal or its path."""

import contextlib
import io
import json
import os
import pickle
import shutil
import time
import warnings
import zlib

import numpy as np
import pytest

import ptfmt
from tests.support.archives import zipped
from tests.support.cases import VALID_CASES
from tests.support.marks import posix
from tests.support.saving import to_torch
from tests.support.skeletons import (
    BLANK,
    DATA,
    B,
    W,
    assert_sealed,
    file_of,
    fill,
    folder_of,
    journal_of,
    missing,
    plain,
    resume,
    write_at,
)

where_it_lies = pytest.mark.parametrize("path", ["skip_data"], indirect=True)
ZEROS = {"w": np.zeros_like(W), "b": np.zeros_like(B), "step": 3}


def write_entries(tree, target):
    with ptfmt.Writer(target) as writer:
        writer["all"] = tree


def lose_journal(path):
    file_of(path).rename(path)
    shutil.rmtree(folder_of(path) if folder_of(path).exists() else journal_of(path))


@pytest.fixture(params=["create", "skip_data"])
def path(request, tmp_path):
    """A skeleton in its folder, or one that is filled where it lies."""
    REWRITERS[request.param](tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.fixture
def nearly(path):
    """Everything but the last element is filled."""
    with ptfmt.open(path, "r+") as ck:
        ck["b"], ck["w"][:5], ck["w"][5, :7] = B, W[:5], W[5, :7]
    return path


@pytest.mark.parametrize("mmap", [False, True])
def test_no_read_gives_what_is_unfilled(nearly, mmap):
    with pytest.raises(ptfmt.NoDataError, match=r"model\.pt: tensor 'w'.*not wholly filled"):
        ptfmt.load(nearly, mmap=mmap, verify=False)
    with ptfmt.open(nearly, mmap=mmap, shared=True) as ck:
        for w in (ck["w"], pickle.loads(pickle.dumps(ck["w"]))):
            reads = [w.numpy, w.raw, w.storage.read, lambda w=w: w.read_into(np.empty_like(W))]
            reads += [lambda w=w: np.asarray(w), lambda w=w: w[:, 7], lambda w=w: w[[0, 5]]]
            for read in reads:
                with pytest.raises(ptfmt.NoDataError):
                    read()
            assert np.array_equal(w[:, :7], W[:, :7])
        assert np.array_equal(ck["b"], B)
    assert not ptfmt.verify(nearly).ok


@pytest.mark.parametrize("journalled", [True, False])
def test_nothing_turns_it_into_a_sealed_file(nearly, tmp_path, journalled):
    if not journalled:
        lose_journal(nearly)
    for suffix in (".pt", ".safetensors", ".npz"):
        with pytest.raises(ptfmt.NoDataError):
            ptfmt.convert(nearly, tmp_path / f"out{suffix}")
    with pytest.raises(ptfmt.NoDataError, match="assume_filled"):
        ptfmt.finalize(nearly)
    ptfmt.create(BLANK, tmp_path / "other.pt")
    for mmap in (False, True):
        with (
            ptfmt.open(nearly, mmap=mmap, shared=True) as ck,
            ptfmt.open(tmp_path / "other.pt", "r+") as other,
        ):
            for w in (ck["w"], pickle.loads(pickle.dumps(ck["w"]))):
                for write in (ptfmt.save, write_entries):
                    with pytest.raises(ptfmt.NoDataError):
                        write({"w": w}, tmp_path / "out.pt")
                with pytest.raises(ptfmt.NoDataError):
                    other["w"] = w
            ptfmt.create(ck.tree, tmp_path / "again.pt")
            assert "w" in missing(tmp_path / "again.pt")
    assert not list(tmp_path.glob("*out*"))


@where_it_lies
def test_a_half_filled_shard_is_guarded_too(nearly, tmp_path):
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "model.pt", "b": "model.pt"}}))
    with ptfmt.open(index) as ck:
        assert ck.missing() == ["w"]
    for read in (ptfmt.load, lambda f: ptfmt.convert(f, tmp_path / "out.pt")):
        with pytest.raises(ptfmt.NoDataError):
            read(index)


@where_it_lies
def test_a_folder_with_one_skeleton_opens_as_that_skeleton(nearly):
    with pytest.raises(ptfmt.NoDataError):
        ptfmt.load(nearly.parent)


def test_a_full_skeleton_loads_before_it_is_sealed(nearly):
    fill(nearly, "w", (5, 7))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.array_equal(ptfmt.load(nearly, mmap=True)["w"], W)
        with ptfmt.open(nearly) as ck:
            assert plain(ck.tree) == plain()


def test_true_zeros_count_as_filled(path):
    resume(path, ZEROS)
    assert_sealed(path, ZEROS)


def test_without_a_journal_it_is_read_only_if_assumed_complete(nearly):
    lose_journal(nearly)
    data = nearly.read_bytes()
    for source in nearly, data, zipped({"inner.pt": data}):
        for mmap in False, True:
            with pytest.raises(ptfmt.NoDataError, match=r"'w'.*assume_complete=True"):
                ptfmt.load(source, mmap=mmap, verify=False)
        assert ptfmt.load(source, assume_complete=True)["w"][5].tolist() == [*W[5, :7], 0]
    with ptfmt.open(nearly, shared=True) as ck:
        assert ck["w"].shape == W.shape
        assert ck.missing() == ["w", "b"] and not ck["b"].is_filled()
        for w in ck["w"], pickle.loads(pickle.dumps(ck["w"])), ptfmt.lazy.transpose(ck["w"]):
            with pytest.raises(ptfmt.NoDataError, match="assume_complete"):
                w[0]
    assert not journal_of(nearly).exists()


@pytest.mark.torch
@where_it_lies
def test_a_file_saved_without_crcs_is_no_skeleton(torch, path):
    from torch.utils.serialization import config

    fill(path, "w")  # this journal stays behind
    with config.patch({"save.compute_crc32": False}):
        torch.save(to_torch(torch, DATA), path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ptfmt.open(path) as ck:
            assert ck.missing() == [] and plain(ck.tree) == plain()
    with ptfmt.open(path, "r+") as ck:
        assert ck.missing() == []
    ptfmt.finalize(path, assume_filled=True)
    assert_sealed(path)


@pytest.mark.filterwarnings("error")
def test_data_whose_crc_is_zero_is_still_data(tmp_path):
    data = {"x": np.frombuffer(b"\x9d\x0a\xd9\x6d", np.uint8), "b": B}
    assert zlib.crc32(data["x"]) == 0
    ptfmt.save(data, path := tmp_path / "model.pt", skip_data=True)
    resume(path, data)
    ptfmt.finalize(path)
    assert_sealed(path, data)
    with ptfmt.open(path) as ck:
        assert ck.missing() == []


def test_finalize_does_not_bless_damage(tmp_path):
    ptfmt.create({**BLANK, "b": B}, path := tmp_path / "model.pt")
    fill(path, "w")
    write_at(file_of(path), file_of(path).read_bytes().index(B.tobytes()), b"\xff")
    with pytest.raises(ptfmt.CorruptError, match=r"data/1.*CRC"):
        ptfmt.finalize(path)


def test_finalize_refuses_other_formats(tmp_path):
    shutil.copy(min(VALID_CASES.glob("*/*legacy*.pt")), tmp_path / "old.pt")
    with pytest.raises(ptfmt.UnsupportedError, match=r"old\.pt.*only a skeleton"):
        ptfmt.finalize(tmp_path / "old.pt")
    with pytest.raises(ptfmt.UnsupportedError, match="local file"):
        ptfmt.finalize(io.BytesIO())


REWRITERS = {
    "create": lambda path: ptfmt.create(BLANK, path),
    "skip_data": lambda path: ptfmt.save(BLANK, path, skip_data=True),
}
rewriters = pytest.mark.parametrize("rewrite", REWRITERS.values(), ids=REWRITERS)
replacements = pytest.mark.parametrize(  # `create` leaves alone a skeleton that has the name.
    ("path", "rewrite"),
    [("create", REWRITERS["create"]), *((old, REWRITERS["skip_data"]) for old in REWRITERS)],
    indirect=["path"],
)


@rewriters
@pytest.mark.parametrize("data", [DATA, ZEROS], ids=["values", "zeros"])
def test_writing_the_same_skeleton_anew_voids_the_journal(path, rewrite, data):
    fill(path, "w", data=data)
    fill(path, "b", data=data)
    rewrite(path)
    assert missing(path) == ["w", "b"]
    with pytest.raises(ptfmt.NoDataError):
        ptfmt.finalize(path)
    resume(path)
    assert_sealed(path)


@pytest.mark.torch
@where_it_lies
def test_a_journal_that_outlives_its_bytes_lets_none_of_them_pass(torch, path):
    fill(path, "w")
    fill(path, "b")
    with torch.serialization.skip_data():
        torch.save(to_torch(torch, DATA), path)
    for use in ptfmt.load, ptfmt.finalize:
        with pytest.raises(ptfmt.NoDataError, match="changed since they were filled"):
            use(path)
    resume(path)
    assert_sealed(path)


@pytest.mark.filterwarnings("error")
@where_it_lies
def test_a_journal_beside_a_sealed_file_is_ignored(path):
    fill(path, "w", 0)
    path.write_bytes(plain())
    assert np.array_equal(ptfmt.load(path)["w"], W)
    ptfmt.finalize(path)
    assert_sealed(path)


@replacements
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("pickled", [False, True])
def test_a_handle_on_the_old_skeleton_cannot_fill_the_new(path, rewrite, used, pickled):
    with ptfmt.open(path, "r+") as ck:
        stale = pickle.dumps(ck["w"])
        handle = (lambda: pickle.loads(stale)) if pickled else (lambda: ck["w"])
        if used:
            handle()[0] = W[0]
            ck.flush()
        rewrite(path)
        fresh = file_of(path).read_bytes()
        with pytest.raises(ptfmt.CorruptError, match="written anew"):
            handle()[1] = W[1]
    assert file_of(path).read_bytes() == fresh and missing(path) == ["w", "b"]


@replacements
def test_unflushed_work_is_not_claimed_for_the_new_file(path, rewrite):
    ck = ptfmt.open(path, "r+")
    ck["w"][0] = W[0]
    rewrite(path)
    fresh = file_of(path).read_bytes()
    with pytest.raises(ptfmt.CorruptError, match="written anew"), ck:
        ck["w"][1:] = W[1:]
    assert file_of(path).read_bytes() == fresh


@where_it_lies
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("save", [lambda p: p.write_bytes(plain()), lambda p: ptfmt.save(DATA, p)])
def test_a_handle_on_a_skeleton_cannot_write_to_a_file_saved_over_it(path, save, used):
    with contextlib.suppress(ptfmt.CorruptError), ptfmt.open(path, "r+") as ck:
        if used:
            ck["w"][0] = -W[0]
        save(path)
        ck["w"][1] = -W[1]
    assert path.read_bytes() == plain() and np.array_equal(ptfmt.load(path)["w"], W)


def test_a_skeleton_copied_with_its_journal_keeps_its_progress(nearly, tmp_path_factory):
    copy = shutil.copytree(nearly.parent, tmp_path_factory.mktemp("copy") / "run") / "model.pt"
    assert missing(copy) == ["w"]
    with ptfmt.open(copy, "r+") as ck:
        ck["b"], ck["w"] = ZEROS["b"], ZEROS["w"]
    ptfmt.finalize(copy)
    assert_sealed(copy, ZEROS)


def test_an_older_copy_of_the_file_loses_only_the_later_fills(path):
    fill(path, "b")
    backup = file_of(path).read_bytes()
    fill(path, "w")
    file_of(path).write_bytes(backup)
    with pytest.raises(ptfmt.NoDataError, match="bytes of 'w' have changed"):
        ptfmt.finalize(path)
    assert missing(path) == ["w"]
    resume(path)
    assert_sealed(path)


def test_touching_the_file_loses_nothing(nearly):
    os.utime(file_of(nearly), (2e9, 2e9))
    assert missing(nearly) == ["w"]


def test_another_program_can_fill_through_the_offsets(path):
    layout = ptfmt.plan(BLANK, name="model")
    write_at(file_of(path), layout.tensors["w"].offset, W.tobytes())
    with pytest.raises(ptfmt.NoDataError, match="assume_filled=True"):
        ptfmt.load(path)
    fill(path, "b")
    ptfmt.finalize(path, assume_filled=True)
    assert_sealed(path)


@posix
def test_nothing_can_be_assigned_after_finalize(path):
    with ptfmt.open(path, "r+") as ck:
        ck["w"], ck["b"] = W, B
        stale = pickle.dumps(ck["w"])
        ptfmt.finalize(path)
        for w in (ck["w"], pickle.loads(stale)):
            with pytest.raises(ptfmt.CorruptError, match="finalized"):
                w[0] = 0
        assert ck.missing() == [] and np.array_equal(ck["w"], W)
    assert_sealed(path)


@posix
def test_nothing_can_be_assigned_during_finalize(path):
    refusals = []

    def meddle(done, total):
        with pytest.raises(ptfmt.UnsupportedError, match="being finalized") as caught:
            ck["w"][0] = 0
        refusals.append(caught)

    with ptfmt.open(path, "r+") as ck:
        ck["w"], ck["b"] = W, B
        ck.flush()
        ptfmt.finalize(path, progress=meddle)
    assert refusals
    assert_sealed(path)


def test_finalize_waits_for_an_overwrite_to_be_flushed(path):
    with ptfmt.open(path, "r+") as ck:
        ck["w"], ck["b"] = ZEROS["w"], B
        ck.flush()
        ck["w"] = W
        with pytest.raises(ptfmt.NoDataError, match="'w' is wholly filled and flushed"):
            ptfmt.finalize(path)
    ptfmt.finalize(path)
    assert_sealed(path)


def test_finalize_notices_another_program_still_writing(path):
    offset = ptfmt.plan(BLANK, name="model").tensors["w"].offset

    def meddle(done, total):
        if done == total:
            write_at(file := file_of(path), offset, os.urandom(4))
            os.utime(file, ns=(0, file.stat().st_mtime_ns + time.perf_counter_ns()))

    with pytest.raises(ptfmt.NoDataError, match="still being written"):
        ptfmt.finalize(path, assume_filled=True, progress=meddle)
    assert missing(path) == ["w", "b"]
