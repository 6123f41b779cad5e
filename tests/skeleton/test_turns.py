"""Making, sealing and unsealing one checkpoint from several places at once."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import ptfmt
from tests.support.marks import symlinks, threads

NAMES = "abcd"


def model(**values):
    return {name: np.full(1000, values.get(name, 1), np.float32) for name in NAMES}


def at_once(*jobs):
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def fill_and_seal(path, value):
    with ptfmt.open(path, "r+") as checkpoint:
        missing = checkpoint.missing()
        for name in missing:
            checkpoint[name] = value
    ptfmt.finalize(path)
    return missing


def assert_holds(path, expected):
    np.testing.assert_equal(ptfmt.load(path), expected)
    assert os.listdir(path.parent) == [path.name]


@threads
def test_each_rank_may_unseal_its_own_tensors(tmp_path):
    path = tmp_path / "m.pt"
    for _ in range(10):
        ptfmt.save(model(), path)
        at_once(*(lambda name=name: ptfmt.unseal(path, name) for name in "abc"))
        assert fill_and_seal(path, 2.0) == list("abc")
        assert_holds(path, model(a=2, b=2, c=2))


@threads
def test_a_late_finalize_takes_nothing_from_an_unseal(tmp_path):
    path = tmp_path / "m.pt"

    def finalize():
        with suppress(ptfmt.NoDataError):  # if it comes second
            assert ptfmt.finalize(path) is False

    for _ in range(10):
        ptfmt.save(model(), path)
        at_once(finalize, lambda: ptfmt.unseal(path, "a"), finalize)
        assert fill_and_seal(path, 2.0) == ["a"]
        assert_holds(path, model(a=2))


@threads
def test_each_rank_may_create_with_resume(tmp_path):
    path = tmp_path / "m.pt"
    skeleton = {name: ptfmt.empty(1000, "float32") for name in NAMES}

    def rank(name):
        ptfmt.create(skeleton, path, resume=True)
        with ptfmt.open(path, "r+") as checkpoint:
            checkpoint[name] = 1.0

    at_once(*(lambda name=name: rank(name) for name in NAMES))
    assert ptfmt.finalize(path)
    assert_holds(path, model())


def test_create_keeps_the_only_copy_of_an_unsealed_checkpoint(tmp_path):
    path = tmp_path / "m.pt"
    ptfmt.save(model(), path)
    ptfmt.unseal(path, "a")
    with pytest.raises(ptfmt.UnsupportedError, match=r"only copy.*finalize"):
        ptfmt.create({"other": ptfmt.empty(3, "int8")}, path)
    fill_and_seal(path, 2.0)
    assert_holds(path, model(a=2))


@pytest.mark.parametrize("name", ["lock", ".lock"])
def test_the_lock_never_has_the_name_of_the_checkpoint(tmp_path, name):
    ptfmt.save(model(), tmp_path / name)
    ptfmt.unseal(tmp_path / name, "a")
    fill_and_seal(tmp_path / name, 2.0)
    assert_holds(tmp_path / name, model(a=2))


def test_a_download_called_partial_is_left_alone(tmp_path):
    ptfmt.save(model(), tmp_path / "m.pt")
    (tmp_path / "m.pt.partial").write_bytes(b"half")
    assert ptfmt.finalize(tmp_path / "m.pt") is False
    assert (tmp_path / "m.pt.partial").read_bytes() == b"half"


@symlinks
def test_a_broken_link_called_partial_is_not_waited_for(tmp_path):
    ptfmt.save(model(), tmp_path / "m.pt")
    (tmp_path / "m.pt.partial").symlink_to("gone")
    assert ptfmt.finalize(tmp_path / "m.pt") is False
    assert os.readlink(tmp_path / "m.pt.partial") == "gone"
