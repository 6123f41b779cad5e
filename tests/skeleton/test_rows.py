"""The short cut that rows take, against numpy and against the way that other writes go."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptfmt
from ptfmt._filling import session
from ptfmt._filling.scatter import start_of_run
from ptfmt._storage.view import contiguous_view
from tests.support.skeletons import file_of, lines_of

ROWS = np.arange(1, 65, dtype=np.int32).reshape(8, 8)
bounds = st.none() | st.integers(-5, 5)
items = st.integers(-2, 1) | st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1]))


@pytest.fixture
def table(tmp_path):
    ptfmt.create({"w": ptfmt.empty(ROWS.shape, ROWS.dtype)}, tmp_path / "table.pt")
    return tmp_path / "table.pt"


@settings(max_examples=300)
@given(st.permutations(range(3)), st.lists(items | st.just(slice(None)), max_size=3))
def test_a_run_is_where_numpy_puts_the_values(axes, index):
    view = contiguous_view(ptfmt.DType("int32"), (2, 3, 4)).permuted(axes)
    picked = np.arange(24, dtype=np.int32).reshape(2, 3, 4).transpose(axes)[(*index, ...)]
    start = start_of_run(view, tuple(index), picked.copy())
    if start is not None:
        assert picked.ravel().tolist() == list(range(start // 4, start // 4 + picked.size))


@pytest.mark.parametrize("index", [2, np.int64(2), np.s_[2:3], np.s_[2, :], np.s_[2:4, 0:8]])
def test_the_usual_indices_of_rows_take_the_short_cut(index):
    view = contiguous_view(ptfmt.DType("int32"), ROWS.shape)
    assert start_of_run(view, index, ROWS[index]) == 2 * ROWS[0].nbytes
    for unfit in ROWS[index].astype(">i4"), ROWS[index][..., ::-1], ROWS[index][None]:
        assert start_of_run(view, index, unfit) is None


@pytest.mark.parametrize("extra", [0, 1])
def test_rows_on_both_sides_of_the_longest_short_write(tmp_path, extra):
    rows = np.random.default_rng(0).integers(0, 256, (3, session.MAX_SHORT_WRITE + extra), np.uint8)
    path = tmp_path / "long.pt"
    ptfmt.create({"w": ptfmt.empty(rows.shape, rows.dtype)}, path)
    with ptfmt.open(path, "r+") as ck:
        for number, row in enumerate(rows):
            ck["w"][number] = row
    ptfmt.finalize(path)
    assert np.array_equal(ptfmt.load(path)["w"], rows)


@pytest.mark.parametrize("earlier", [np.s_[3], np.s_[3, 4:], np.s_[3:, 2]])
def test_rows_that_run_into_a_filled_part_void_it_first(table, earlier):
    with ptfmt.open(table, "r+") as ck:
        ck["w"][earlier] = -1
        ck.flush()
        for number in range(4):
            ck["w"][number] = ROWS[number]
        with ptfmt.open(table) as other:
            assert not other["w"].is_filled(earlier)
    with ptfmt.open(table) as ck:
        assert np.array_equal(ck["w"][:4], ROWS[:4]) and not ck["w"].is_filled(4)


def test_a_row_in_order_is_not_written_to_a_skeleton_that_was_made_anew(table):
    ck = ptfmt.open(table, "r+")
    ck["w"][0], ck["w"][1] = ROWS[:2]
    ptfmt.create({"w": ptfmt.empty(ROWS.shape, ROWS.dtype)}, table)
    blank = file_of(table).read_bytes()
    with pytest.raises(ptfmt.CorruptError, match="written anew"), ck:
        ck["w"][2] = ROWS[2]
    assert file_of(table).read_bytes() == blank


def test_rows_in_order_make_one_fill_up_to_a_limit(table, monkeypatch):
    monkeypatch.setattr(session, "_MAX_ROWS", 3 * ROWS[0].nbytes)
    with ptfmt.open(table, "r+") as ck:
        for number, row in enumerate(ROWS):
            ck["w"][number] = row
    assert [int(line.split()[6]) // ROWS[0].nbytes for line in lines_of(table, "fill")] == [3, 3, 2]


def test_a_row_that_fails_is_not_claimed(table, monkeypatch):
    with ptfmt.open(table, "r+") as ck:
        ck["w"][0], ck["w"][1] = ROWS[:2]
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(os, "pwrite", lambda *_: 0, raising=False)
            ck["w"][2] = ROWS[2]
    with ptfmt.open(table) as ck:
        assert ck["w"].missing() == [np.s_[2:8, 0:8]]


def test_rows_go_to_the_disk_early_but_count_only_once_flushed(table, monkeypatch):
    advised = []
    monkeypatch.setattr("ptfmt._io.in_place.SPAN", 64)
    monkeypatch.setattr(os, "POSIX_FADV_DONTNEED", 4, raising=False)
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: advised.append(call[1:3]), raising=False)
    with ptfmt.open(table, "r+") as ck:
        start = ck["w"].storage.file_offset
        for number in range(1, 8):
            ck["w"][number] = ROWS[number]
        with ptfmt.open(table) as other:
            assert not other["w"].is_filled(2)
    assert advised == [(start + at, 64) for at in range(0, 256, 64)]
