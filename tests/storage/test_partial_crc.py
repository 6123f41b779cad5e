"""The CRC of a storage, joined from what several readers saw of it."""

import itertools
import zlib

from ptfmt._storage.check import PartialCrc

DATA = bytes(range(100))


def runs_between(*bounds):
    return [(a, b, zlib.crc32(DATA[a:b])) for a, b in itertools.pairwise(bounds)]


def test_replicas_that_cut_their_rows_differently_leave_no_gap():
    replicas = [runs_between(40, 60, 100), runs_between(40, 80, 100), runs_between(40, 70, 90, 100)]
    for order in itertools.permutations(replicas):
        crc = PartialCrc()
        crc.add(0, DATA[:40])
        crc.fill_gaps(list(itertools.chain(*order)), len(DATA))
        assert crc.gaps(len(DATA)) == []
        assert crc.value() == zlib.crc32(DATA)
