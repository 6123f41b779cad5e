"""Fills of any pattern, in any order, cost in step with their number.

The cost is the number of function calls, which does not depend on the machine.
"""

import cProfile
import itertools
import math
import pstats
import random

import numpy as np
import pytest
from numpy import s_

import ptfmt
from ptfmt._filling import gaps
from tests.support.skeletons import logs_of


def columns(n):
    return (4, n), [s_[:, i] for i in range(n)]


def stepped_columns(n):
    return (3, 3 * n + 1), [s_[:, i::n] for i in range(n)]


def stepped_rows(n):
    return (3 * n + 1, 4), [s_[i::n] for i in range(n)]


def stepped_both_ways(n):
    side = math.isqrt(n)
    indices = [s_[i::side, j::side] for i in range(side) for j in range(side)]
    return (2 * side + 1, 3 * side + 1), indices


def a_step_for_each_row(n):
    return (n // 2, n), [s_[i, j :: i + 2] for i in range(n // 2) for j in (0, 1)]


def a_step_for_each_fill(n):
    return (3 * n,), [s_[i : n + 2 * i + 1 : n + i] for i in range(n)]


def overlapping_steps(n):
    return (4 * n,), [s_[i :: n + i] for i in range(n)]


def rows_over_the_whole(n):
    return (n, 4), [..., *range(n)]


def tiles(n):
    side = math.isqrt(n)
    starts = range(0, 3 * side, 3)
    return (3 * side, 3 * side), [s_[i : i + 3, j : j + 3] for i in starts for j in starts]


def uneven_tiles(n):
    side, indices = math.isqrt(n), []
    for j in range(0, 3 * side, 3):
        cuts = [0, *sorted(random.Random(j).sample(range(1, 4 * side), side - 1)), 4 * side]
        indices += [s_[top:bottom, j : j + 3] for top, bottom in itertools.pairwise(cuts)]
    return (4 * side, 3 * side), indices


def boxes(n):
    side = round(n ** (1 / 3))
    spans = [slice(i, i + 2) for i in range(0, 2 * side, 2)]
    return (2 * side,) * 3, list(itertools.product(spans, repeat=3))


def listed_rows(n):
    return (n, 4), list(range(n))


def columns_and_elements(n):
    width = n // 3
    elements = [s_[row, i] for i in range(1, width, 2) for row in range(4)]
    return (4, width), [s_[:, i] for i in range(0, width, 2)] + elements


def columns_and_their_halves(n):
    halves = [s_[row::2, i] for i in range(1, n, 2) for row in range(2)]
    return (6, n), [s_[:, i] for i in range(0, n, 2)] + halves


def overlapping_columns(n):
    return (4, n + 2), [s_[:, i : i + 3] for i in range(n)]


def rows_over_columns(n):
    """Each fill changes the CRC of each that it crosses, so `n` counts the crossings."""
    side = 2 * math.isqrt(n)
    return (side, side), [index for i in range(side) for index in (s_[i], s_[:, i])]


def one_column_again(n):
    return (4, 8), [s_[:, 1]] * n


PATTERNS = [
    *(columns, stepped_columns, stepped_rows, stepped_both_ways, a_step_for_each_row),
    *(tiles, uneven_tiles, boxes, listed_rows, columns_and_elements, columns_and_their_halves),
    *(overlapping_columns, rows_over_columns, one_column_again),
    *(a_step_for_each_fill, overlapping_steps, rows_over_the_whole),
]


def calls_in(action, *args):
    profile = cProfile.Profile()
    profile.runcall(action, *args)
    return pstats.Stats(profile).total_calls


def costs(path, shape, indices):
    """The calls that each stage of a job takes, if it stops halfway and is resumed."""
    random.Random(0).shuffle(indices)
    half, expected = len(indices) // 2, np.zeros(shape, np.int32)
    ptfmt.create({"w": ptfmt.empty(shape, "int32")}, path)

    def fill(ck, part):
        for number, index in enumerate(part, 1):
            ck["w"][index] = expected[index] = np.int32(number)
            if number % 16 == 0:
                ck.missing()

    with ptfmt.open(path, "r+") as ck:
        found = {"fill": calls_in(fill, ck, indices[:half])}
    with ptfmt.open(path, "r+") as ck:
        found["reopen"] = calls_in(ck.missing)
        found["missing"] = calls_in(ck["w"].missing)
        found["resume"] = calls_in(fill, ck, indices[half:])
        if not expected.all():
            ck["w"] = expected
    found["finalize"] = calls_in(ptfmt.finalize, path)
    assert np.array_equal(ptfmt.load(path)["w"], expected)
    return found


@pytest.mark.parametrize(
    ("pattern", "count"),
    [(a_step_for_each_fill, 32), *(pytest.param(p, 125, marks=pytest.mark.slow) for p in PATTERNS)],
)
def test_eight_times_the_fills_cost_far_less_than_their_square(
    tmp_path, monkeypatch, pattern, count
):
    monkeypatch.setattr(gaps, "MAX_GAPS", count // 8)
    few = costs(tmp_path / "few.pt", *pattern(count))
    many = costs(tmp_path / "many.pt", *pattern(8 * count))
    growth = {stage: many[stage] / few[stage] for stage in few}
    assert max(growth.values()) < 20, growth


@pytest.mark.parametrize("pattern", [listed_rows, columns])
def test_the_nth_opening_costs_no_more_than_the_first(tmp_path, pattern):
    path, (shape, indices) = tmp_path / "model.pt", pattern(40)
    random.Random(0).shuffle(indices)
    ptfmt.create({"w": ptfmt.empty(shape, "int32")}, path)

    def fill(index):
        with ptfmt.open(path, "r+") as ck:
            ck["w"][index] = 1

    calls = [calls_in(fill, index) for index in indices]
    assert max(calls[-5:]) < 1.2 * min(calls[2:7])
    assert len(logs_of(path)) == 1
