"""`create(resume=True)` keeps what was done, and `missing()` says what is left."""

import itertools

import numpy as np
import pytest

import ptfmt
from ptfmt._filling.gaps import MAX_GAPS
from tests.support.processes import forks
from tests.support.skeletons import (
    BLANK,
    B,
    W,
    assert_sealed,
    file_of,
    fill,
    folder_of,
    killed_at,
    missing,
    resume,
)


def test_progress_is_kept(path):
    fill(path, "w", np.s_[:2])
    layout = ptfmt.create(BLANK, path, resume=True, preallocate=True)
    assert layout.tensors["w"].offset == ptfmt.plan(BLANK, name="model").tensors["w"].offset
    assert file_of(path).samefile(layout.tensors["w"].path)
    with ptfmt.open(path, "r+") as ck:
        assert ck["w"].missing() == [np.s_[2:6, 0:8]]
        ck["w"][2:], ck["b"] = W[2:], B
        assert ck["w"].missing() == []
    ptfmt.finalize(path)
    assert_sealed(path)


def test_a_sealed_file_is_left_alone(path):
    resume(path)
    before = path.stat()
    ptfmt.create(BLANK, path, resume=True)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert_sealed(path)


@pytest.mark.parametrize("exists", [False, True])
def test_with_nothing_to_resume_it_creates(tmp_path, exists):
    if exists:
        (tmp_path / "model.pt").touch()
    ptfmt.create(BLANK, tmp_path / "model.pt", resume=True)
    assert missing(tmp_path / "model.pt") == ["w", "b"]


def test_a_skeleton_that_lies_under_its_name_is_resumed_there(path):
    ptfmt.save(BLANK, path, skip_data=True)
    fill(path, "w")
    assert path.samefile(ptfmt.create(BLANK, path, resume=True).tensors["w"].path)
    assert missing(path) == ["b"] and not folder_of(path).exists()


@pytest.mark.slow
@forks
def test_a_create_killed_at_any_step_is_resumed(tmp_path):
    for step in itertools.count():
        path = tmp_path / str(step) / "model.pt"
        path.parent.mkdir()
        killed = killed_at(step, lambda path=path: ptfmt.create(BLANK, path, resume=True))
        ptfmt.create(BLANK, path, resume=True)
        assert missing(path) == ["w", "b"]
        if not killed:
            break


def model(**changes):
    usual = {"w": ptfmt.empty((6, 8), "float32"), "n": np.arange(3), "step": 7}
    return {name: value for name, value in (usual | changes).items() if value is not None}


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize(
    ("changes", "keywords", "cause"),
    [
        ({"w": ptfmt.empty((8, 6), "float32")}, {}, r"'w' is float32 \(6, 8\), not float32 \(8, 6"),
        ({"w": ptfmt.empty((6, 8), "int32")}, {}, "not int32"),
        ({"x": ptfmt.empty(1, "int32")}, {}, "no tensor 'x'"),
        ({"n": None}, {}, "also has a tensor 'n'"),
        ({"step": 8}, {}, "value that is not a tensor"),
        ({}, {"alignment": 32}, "alignment"),
        ({}, {"name": "other"}, "name='model'"),
        ({"n": np.arange(1, 4)}, {}, "tensor 'n'.*does not hold the values"),
        ({"n": ptfmt.tensor(np.arange(1, 4))}, {}, "tensor 'n'.*does not hold the values"),
    ],
)
def test_another_object_is_refused_and_nothing_is_lost(path, sealed, changes, keywords, cause):
    ptfmt.create(model(), path)
    fill(path, "w")
    if sealed:
        ptfmt.finalize(path)
    before = file_of(path).read_bytes()
    with pytest.raises(ptfmt.UnsupportedError, match=cause):
        ptfmt.create(model(**changes), path, resume=True, **keywords)
    ptfmt.create(model(), path, resume=True)
    assert file_of(path).read_bytes() == before and missing(path) == []


def test_values_of_an_earlier_call_do_not_pass_for_a_fill(path):
    space = {name: ptfmt.empty(2, "float64") for name in ("w", "b")}
    ptfmt.create(space | {"b": np.ones(2)}, path)
    with pytest.raises(ptfmt.Error, match=r"'b'.*now reserved"):
        ptfmt.create(space, path, resume=True)
    ptfmt.unseal(path, "b")
    ptfmt.create(space, path, resume=True)
    with ptfmt.open(path) as ck:
        assert ck.missing() == ["w", "b"]


def test_a_patch_of_a_sealed_file_is_resumed(tmp_path):
    path = tmp_path / "model.pt"
    ptfmt.save({"w": np.ones(2), "b": np.ones(2)}, path)
    ptfmt.unseal(path, "b")
    ptfmt.create({name: ptfmt.empty(2, "float64") for name in ("w", "b")}, path, resume=True)
    with ptfmt.open(path) as ck:
        assert ck.missing() == ["b"]


def test_a_file_of_another_kind_is_kept(tmp_path):
    path = tmp_path / "model.pt"
    path.write_text("some notes")
    with pytest.raises(ptfmt.Error):
        ptfmt.create(BLANK, path, resume=True)
    assert path.read_text() == "some notes"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_missing_picks_each_unfilled_element_once(path, seed):
    random = np.random.default_rng(seed)
    shape = [(), (30,), (9, 11), (4, 5, 6)][seed % 4]
    base = ptfmt.empty(shape, "int16")
    turned = ptfmt.Tensor.from_storage(base.storage, "int16", shape[::-1], base.stride[::-1])
    ptfmt.create({"t": base, "turned": turned}, path)
    unfilled = np.ones(shape, int)
    with ptfmt.open(path, "r+") as ck:
        for _ in range(6):
            for name, expected in (("t", unfilled), ("turned", unfilled.T)):
                picked = np.zeros_like(expected)
                for index in ck[name].missing():
                    picked[index] += 1
                assert np.array_equal(picked, expected)
            bounds = [sorted(random.integers(size + 1, size=2)) for size in shape]
            index = tuple(slice(*pair, random.integers(1, 3)) for pair in bounds)
            ck["t"][index], unfilled[index] = 1, 0


@pytest.mark.parametrize(
    "lost", [np.s_[0:40, 20:30], np.s_[10:20, 0:40], np.s_[10:20, 30:40], np.s_[10:30, 10:30]]
)
def test_a_lost_shard_is_one_index(path, lost):
    ptfmt.create({"t": ptfmt.empty((40, 40), "int8")}, path)
    wanted = np.ones((40, 40), bool)
    wanted[lost] = False
    with ptfmt.open(path, "r+") as ck:
        for row, column in itertools.product(range(0, 40, 10), repeat=2):
            if wanted[row, column]:
                ck["t"][row : row + 10, column : column + 10] = 1
        assert ck["t"].missing() == [lost]


@pytest.mark.slow
def test_countless_gaps_are_covered_by_a_short_list(path):
    ptfmt.create({"t": ptfmt.empty(2 * MAX_GAPS + 100, "int8")}, path)
    with ptfmt.open(path, "r+") as ck:
        ck["t"][::2] = 1
        gaps = ck["t"].missing()
        assert len(gaps) <= MAX_GAPS + 1
        for index in gaps:
            ck["t"][index] = 2
        assert ck["t"].is_filled()
