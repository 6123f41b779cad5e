"""Regions, their owners and their CRCs, against a value for every byte."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptfmt import DType
from ptfmt._filling import owners
from ptfmt._filling.ledger import Entry, Ledger
from ptfmt._filling.owners import Owners
from ptfmt._filling.regions import Region, regions_of
from ptfmt._filling.sparse_crc import SparseCrc
from ptfmt._storage.view import View, contiguous_view, select

INT16 = DType("int16")
SIZE = 2 * 2600
SHAPES = [(2520,), (40, 63), (4, 630), (360, 7), (10, 12, 21), (3, 4, 5, 42)]


def flags_of(regions):
    flags = np.zeros(SIZE, bool)
    for region in regions:
        for start in region.starts(0, region.nbytes // region.run):
            flags[start : start + region.run] = True
    return flags


def any_region(random, shapes=SHAPES):
    def any_slice(size):
        start = int(random.integers(size) * random.integers(2))
        step = int(random.choice([1, 1, 2, 3, 5, size // 2]))
        return slice(start, start + step * int(random.choice([1, 2, 3, 30, 3000])), step)

    shape = shapes[random.integers(len(shapes))]
    view = contiguous_view(INT16, shape)._replace(offset=int(random.choice([0, 0, 35])))
    (region,) = regions_of(select(view, tuple(map(any_slice, shape))))
    return region


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 11)), max_size=3), st.integers(0, 20))
def test_regions_are_the_bytes_of_the_view(axes, offset):
    view = View(INT16, tuple(a[0] for a in axes), tuple(a[1] for a in axes), offset)
    shown = np.zeros(SIZE // 2, np.int16)
    view.on(shown, shown.dtype)[...] = -1
    assert np.array_equal(flags_of(regions_of(view)), shown.view(np.uint8) != 0)


SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_byte_has_the_greatest_value_that_was_painted_on_it(monkeypatch, seed):
    monkeypatch.setattr(owners, "_CHUNK", 8)
    random = np.random.default_rng(seed)
    shapes = SHAPES if seed % 2 else [SHAPES[seed // 2 % len(SHAPES)]]
    for _ in range(6):
        found, expected = Owners(), np.zeros(SIZE, int)
        for value in (random.permutation(12) + 1).tolist():
            region, asked = any_region(random, shapes), any_region(random)
            taken = flags_of([region]) & (expected < value)
            assert sum(count for _, count in found.paint(region, value)) == taken.sum()
            expected[taken] = value
            shares = np.zeros(13, int)
            for owner, count in found.shares(asked):
                shares[owner or 0] += count
            assert np.array_equal(shares, np.bincount(expected[flags_of([asked])], minlength=13))
        for start, stop, owner in found.cells(0, SIZE):
            assert (expected[start:stop] == (owner or 0)).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_crcs_of_fills_that_cut_each_other_add_up_to_zlibs(seed):
    random, data = np.random.default_rng(seed), np.zeros(SIZE, np.uint8)
    ledger, entries = Ledger(SIZE), []

    def read(offset, size):
        return data[offset : offset + size].tobytes()

    for _ in range(10):
        region = any_region(random)
        entries.append(ledger.void_of(region, read))
        ledger.add(entries[-1])
        data[flags_of([region])] = values = random.integers(256, size=region.nbytes, dtype=np.uint8)
        crc = SparseCrc(region.offset)
        crc.add(region.starts(0, len(values) // region.run).tolist(), values.data, region.run)
        entries.append(Entry(ledger.clock + 1, False, region, crc.up_to(region.end)))
        ledger.add(entries[-1])
        assert ledger.whole_crc() == zlib.crc32(data)
    late = Ledger(SIZE)
    for number in random.permutation(2 * len(entries)):  # in any order, and each of them twice
        late.add(entries[number // 2])
    assert late.whole_crc() == zlib.crc32(data)
    assert late.filled == flags_of(entry.region for entry in entries).sum()
    assert all(next(late.crcs_found(fill, read)) == late.crc_of(fill) for fill in late.fills)


def test_the_cost_of_column_shards_does_not_depend_on_their_rows():
    matrix = contiguous_view(INT16, (1 << 40, 64))
    ledger = Ledger(matrix.nbytes)
    for done, number in enumerate((5, 0, 7, 2, 1, 6, 4, 3)):
        (shard,) = regions_of(select(matrix, np.s_[:, 8 * number : 8 * number + 8]))
        assert ledger.is_all(shard, filled=False)
        assert ledger.filled == done * matrix.nbytes // 8
        ledger.add(Entry(1, False, shard))
        assert ledger.is_all(shard, filled=True)
    assert ledger.is_all(Region(0, matrix.nbytes), filled=True)
