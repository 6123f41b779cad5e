"""Regions and their sums, against a flag for every byte."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptfmt import DType
from ptfmt._skeleton import coverage, regions
from ptfmt._skeleton.coverage import Coverage
from ptfmt._skeleton.regions import joined, regions_of
from ptfmt._storage.view import View, contiguous_view, select

SIZE = 2 * 120
INT16 = DType("int16")
slices = st.builds(
    slice, st.none() | st.integers(0, 5), st.none() | st.integers(1, 9), st.sampled_from([1, 1, 2])
)


@st.composite
def views(draw):
    if draw(st.integers(0, 5)) == 0:  # what as_strided can make
        axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 11)), max_size=3))
        return View(INT16, *(tuple(a[n] for a in axes) for n in (0, 1)), draw(st.integers(0, 20)))
    shape = draw(st.sampled_from([(120,), (10, 12), (10, 12), (4, 5, 6)]))
    return select(contiguous_view(INT16, shape), tuple(draw(slices) for _ in shape))


def flags_of(view):
    flags = np.zeros(SIZE // 2, np.int16)
    view.on(flags, flags.dtype)[...] = -1
    return flags.view(np.uint8) != 0


def flags_of_regions(regions):
    flags = np.zeros(SIZE, bool)
    for region in regions:
        for start in region.starts(0, region.nbytes // region.run):
            flags[start : start + region.run] = True
    return flags


@given(views())
def test_regions_are_the_bytes_of_the_view(view):
    assert np.array_equal(flags_of_regions(regions_of(view, 0)), flags_of(view))


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(st.tuples(views(), st.sampled_from([True, True, True, False])), max_size=10),
    views(),
    st.sampled_from([2, 1 << 16]),
)
def test_counts_are_exact(changes, asked, window):
    found, flags = Coverage(), np.zeros(SIZE, bool)
    for view, present in changes:
        flags[flags_of(view)] = present
        for region in regions_of(view, 0):
            found.mark(region, present)
    with mock.patch.object(coverage, "_WINDOW", window):
        for view in (asked, contiguous_view(INT16, (120,)), *(view for view, _ in changes)):
            for region in regions_of(view, 0):
                assert found.count(region) == flags[flags_of_regions([region])].sum()


@settings(max_examples=150)
@given(views(), views())
def test_a_join_is_the_union(a, b):
    for first in regions_of(a, 0):
        for second in regions_of(b, 0):
            union = joined(first, second, (24, 12))
            if union is not None:
                assert np.array_equal(flags_of_regions([union]), flags_of_regions([first, second]))


def test_the_cost_of_column_shards_does_not_depend_on_their_rows():
    matrix, found = contiguous_view(INT16, (1 << 40, 64)), Coverage()
    (whole,) = regions_of(matrix, 0)
    shards = [regions_of(select(matrix, np.s_[:, n : n + 8]), 0)[0] for n in range(0, 64, 8)]
    for done, number in enumerate((5, 0, 7, 2, 1, 6, 4, 3)):
        assert found.count(shards[number]) == 0
        assert found.count(whole) == done * whole.nbytes // 8
        found.mark(shards[number], True)
        assert found.count(shards[number]) == whole.nbytes // 8
    assert found.count(whole) == whole.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_counts_are_exact_among_many_patches(seed):
    random, shape = np.random.default_rng(seed), [(40, 50), (10, 12, 14)][seed % 2]
    whole, found, flags = contiguous_view(INT16, shape), Coverage(), np.zeros(shape, bool)

    def any_part():
        starts = [int(random.integers(size)) for size in shape]
        index = tuple(slice(n, n + random.integers(1, 7), random.integers(1, 3)) for n in starts)
        return index, regions_of(select(whole, index), 70)[0]

    for _ in range(150):
        index, region = any_part()
        assert found.count(region) == 2 * flags[index].sum()
        flags[index] = present = bool(seed < 2 or random.integers(4))
        found.mark(region, present)
    assert found.count(regions_of(whole, 70)[0]) == 2 * flags.sum()


@pytest.mark.parametrize("few", [2, 16])
@pytest.mark.parametrize(
    ("seed", "count"), [(2, 80), *(pytest.param(n, 300, marks=pytest.mark.slow) for n in range(4))]
)
def test_answers_are_exact_among_patches_of_many_strides(monkeypatch, seed, count, few):
    monkeypatch.setattr(coverage, "_FEW", few)
    monkeypatch.setattr("ptfmt._skeleton.index._FEW", few // 2)
    random, found, flags = np.random.default_rng(seed), Coverage(), np.zeros(2520, bool)
    shapes = [(2520,), (40, 63), (4, 630), (360, 7), (10, 12, 21), (3, 4, 5, 42)]

    def any_slice(size):
        start, step = int(random.integers(size)), int(random.choice([1, 1, 2, 5, size // 2]))
        return slice(start, start + step * int(random.choice([1, 2, 3, 30])), step)

    for _ in range(count):
        shape = shapes[random.integers(len(shapes))]
        index = tuple(map(any_slice, shape))
        (region,) = regions_of(select(contiguous_view(INT16, shape), index), 70)
        picked = flags.reshape(shape)[index]
        assert found.is_all(region, True) == picked.all()
        assert found.is_all(region, False) == (not picked.any())
        assert found.count(region) == 2 * picked.sum()
        picked[...] = present = bool(seed < 2 or random.integers(3))
        found.mark(region, present)


def test_columns_in_any_order_are_compared_with_few_others():
    count = 1000
    matrix, found = contiguous_view(INT16, (4, count)), Coverage()
    with (
        mock.patch.object(coverage, "joined", wraps=joined) as joins,
        mock.patch.object(
            regions.Region, "may_overlap", autospec=True, side_effect=regions.Region.may_overlap
        ) as overlaps,
    ):
        for column in np.random.default_rng(0).permutation(count):
            (region,) = regions_of(select(matrix, np.s_[:, column]), 0)
            assert found.count(region) == 0
            found.mark(region, True)
    assert joins.call_count + overlaps.call_count < 20 * count
    assert found.count(regions_of(matrix, 0)[0]) == matrix.nbytes
