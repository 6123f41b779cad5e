"""A name holds the old checkpoint until `finalize`, and then the new one, in any form."""

import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest

import ptfmt
from tests.support.marks import posix, slow_unless
from tests.support.processes import forks, in_child, status_of
from tests.support.skeletons import folder_of, killed_at, write_at

NEW = {f"w{n}": np.arange(n + 1, n + 13, dtype=np.float32).reshape(3, 4) for n in range(3)}
OLD = {name: -array for name, array in NEW.items()}
BLANK = {name: ptfmt.empty(array.shape, array.dtype) for name, array in NEW.items()}
FORMS = {
    "pt": ("model.pt", None),
    "pt shards": ("model.pt", 100),
    "safetensors": ("model.safetensors", None),
    "safetensors shards": ("model.safetensors", 100),
}


@pytest.fixture(params=FORMS)
def form(request, tmp_path):
    """A name that holds the old checkpoint, and the size of its shards."""
    name, size = FORMS[request.param]
    ptfmt.convert(OLD, tmp_path / "out" / name, max_shard_size=size)
    return tmp_path / "out" / name, size


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def assert_holds(path, *versions):
    loaded = ptfmt.load(path)
    assert any(all(np.array_equal(loaded[n], tree[n]) for n in tree) for tree in versions)


def assert_is_converted(path, size):
    expected = path.parents[1] / "expected"
    if not expected.exists():
        ptfmt.convert(NEW, expected / path.name, max_shard_size=size)
    assert files_in(path.parent) == files_in(expected) and not folder_of(path).exists()


def fill_the_rest(path):
    with ptfmt.open(path, "r+") as ck:
        for name in ck.missing():
            for index in ck[name].missing():
                ck[name][index] = NEW[name][index]


def test_the_old_checkpoint_stays_until_the_new_is_sealed(form):
    path, size = form
    before = files_in(path.parent)
    ptfmt.create(BLANK, path, max_shard_size=size)
    fill_the_rest(path)
    assert files_in(path.parent) == before
    for source in path, path.parent:
        assert_holds(source, OLD)
    assert ptfmt.verify(path).ok and not ptfmt.diff(path, OLD)
    ptfmt.convert(path, path.parents[1] / "copy.npz")
    with ptfmt.open(path) as ck, pytest.raises(ptfmt.UnsupportedError, match=r"mode 'r\+'"):
        ck.missing()
    assert ptfmt.finalize(path) is True
    assert_is_converted(path, size)


def test_a_job_that_has_finished_can_be_run_again(form):
    path, size = form
    shutil.rmtree(path.parent)
    for did_seal in True, False:
        ptfmt.create(BLANK, path, max_shard_size=size, resume=True)
        fill_the_rest(path)
        assert ptfmt.finalize(path) is did_seal
    with ptfmt.open(path, "r+") as ck, pytest.raises(ptfmt.UnsupportedError, match="read-only"):
        ck["w0"] = 0
    with pytest.raises(ptfmt.UnsupportedError, match="layout differs"):
        ptfmt.create(BLANK, path, max_shard_size=60, resume=True)
    assert_is_converted(path, size)


def test_with_no_sealed_checkpoint_the_name_opens_the_unfinished_one(form):
    path, size = form
    shutil.rmtree(path.parent)
    place = ptfmt.create(BLANK, path, max_shard_size=size).tensors["w1"]
    assert os.listdir(path.parent) == [folder_of(path).name]
    with ptfmt.open(path, "r+") as ck:
        ck["w0"] = NEW["w0"]
    with ptfmt.open(path) as ck:
        assert ck.missing() == ["w1", "w2"] and np.array_equal(ck["w0"], NEW["w0"])
    for source in path, place.path, folder_of(path):
        with pytest.raises(ptfmt.NoDataError):
            ptfmt.load(source)
    with pytest.raises(ptfmt.UnsupportedError, match="in a skeleton's folder"):
        ptfmt.finalize(place.path)
    shutil.rmtree(folder_of(path) / f"{path.name}.journal")
    with pytest.raises(ptfmt.CorruptError, match="lost its journal"):
        ptfmt.load(path)


def test_another_program_fills_the_paths_in_the_layout(form):
    path, size = form
    layout = json.loads(ptfmt.create(BLANK, path, max_shard_size=size).to_json())
    with pytest.raises(ptfmt.NoDataError, match=r"nothing but zeros.*path"):
        ptfmt.finalize(path, assume_filled=True)
    assert_holds(path, OLD)
    for name, place in layout["tensors"].items():
        write_at(place["path"], place["offset"], NEW[name].tobytes())
    ptfmt.finalize(path, assume_filled=True)
    assert_is_converted(path, size)


@pytest.mark.parametrize("new_size", [None, 50, 100])
def test_whatever_form_had_the_name_gives_way(form, new_size):
    path, _ = form
    ptfmt.create(BLANK, path, max_shard_size=70)
    ptfmt.create(BLANK, path, max_shard_size=new_size)
    fill_the_rest(path)
    ptfmt.finalize(path)
    assert_is_converted(path, new_size)


@posix
@pytest.mark.parametrize("has_links", [True, False])
def test_modes_are_kept(form, monkeypatch, has_links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    path, size = form
    for file in path.parent.iterdir():
        file.chmod(0o600)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    ptfmt.create(BLANK, path, max_shard_size=size)
    fill_the_rest(path)
    ptfmt.finalize(path)
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    assert_is_converted(path, size)


@forks
def test_every_rank_may_finalize(form):
    path, size = form
    ptfmt.create(BLANK, path, max_shard_size=size)
    fill_the_rest(path)

    def rank():
        ptfmt.finalize(path)
        assert_holds(path, NEW)

    assert [*map(status_of, [in_child(rank) for _ in range(4)])] == [0] * 4
    assert_is_converted(path, size)


@forks
@pytest.mark.parametrize("form", slow_unless([], FORMS), indirect=True)
def test_a_job_that_is_killed_at_any_step_is_finished_by_following_the_advice(form, monkeypatch):
    path, size = form
    for name in "fsync", "fdatasync":
        monkeypatch.setattr(os, name, lambda descriptor: None, raising=False)

    def job():
        ptfmt.create(BLANK, path, max_shard_size=size)
        with ptfmt.open(path, "r+") as ck:
            ck["w0"] = NEW["w0"]
            ck.flush()
            ck["w0"][:, 1:] = NEW["w0"][:, 1:]
        fill_the_rest(path)
        ptfmt.finalize(path)

    for step in itertools.count():
        shutil.rmtree(path.parent)
        ptfmt.convert(OLD, path, max_shard_size=size)
        killed = killed_at(step, job)
        assert_holds(path, OLD, NEW)
        try:
            with ptfmt.open(path, "r+") as ck:
                ck["w0"] = NEW["w0"]
            fill_the_rest(path)
        except ptfmt.UnsupportedError as error:
            assert "run ptfmt.finalize again" in str(error) or "read-only" in str(error)
        if not ptfmt.finalize(path) and not ptfmt.diff(path, OLD):  # `create` had not finished.
            job()
        for litter in path.parent.glob(".*.json*"):  # as any killed save leaves
            litter.unlink()
        assert_is_converted(path, size)
        if not killed:
            break
    assert step > 40


@pytest.mark.parametrize("size", [None, "1KB"])
def test_a_folder_with_only_an_unfinished_skeleton_names_it(tmp_path, size):
    path = tmp_path / "model.safetensors"
    ptfmt.create({"w": ptfmt.empty((4,), "float32")}, path, max_shard_size=size)
    with pytest.raises(ptfmt.NotACheckpointError, match=r"unfinished.*model\.safetensors\W"):
        ptfmt.open(tmp_path)
    with ptfmt.open(path, "r+") as checkpoint:
        checkpoint["w"] = 2
    ptfmt.finalize(path)
    assert ptfmt.load(tmp_path)["w"].tolist() == [2, 2, 2, 2]
