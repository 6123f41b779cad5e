"""Compressed data is unpacked in bounded steps, in linear time, and never on trust."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ptfmt
from tests.support.archives import unzipped, zipped, zipped_by_hand
from tests.support.arrays import random_array, same_bits
from tests.support.marks import slow_unless
from tests.support.memory import traced
from tests.support.model import ARRAYS, CLEAN, stored_entries
from tests.support.saving import saved
from tests.support.streams import CountingFile

MiB = 1 << 20
METHODS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


class Drain:
    def write(self, data):
        return len(data)


@pytest.fixture(scope="module")
def large():
    array = random_array((96, 65536), "uint8")
    return array, zipped(unzipped(saved({"w": array})), zipfile.ZIP_DEFLATED)


def test_opening_unpacks_no_tensor(large):
    with ptfmt.open(file := CountingFile(large[1])):
        assert file.bytes_read < 16384


@pytest.mark.parametrize(
    ("rows", "passes"),
    [(range(96), 2.01), (range(95, -1, -1), 1.01), ([n * 37 % 96 for n in range(96)], 2.01)],
    ids=["forward", "backward", "scattered"],
)
def test_rows_in_any_order_take_a_few_passes(large, rows, passes):
    array, data = large
    with ptfmt.open(file := CountingFile(data)) as ck:
        assert all(same_bits(ck["w"][row], array[row]) for row in rows)
    assert file.bytes_read < passes * len(data)


def test_saving_takes_one_pass(large):
    array, data = large
    with ptfmt.open(file := CountingFile(data)) as ck:
        assert saved(ck.tree) == saved({"w": array})
    assert file.bytes_read < 1.01 * len(data)


def test_threads_share_a_record(large):
    array, data = large
    with ptfmt.open(data) as ck, ThreadPoolExecutor(4) as pool:
        assert same_bits(np.stack(list(pool.map(ck["w"].__getitem__, range(96)))), array)


@pytest.mark.parametrize("method", slow_unless([zipfile.ZIP_DEFLATED], [*METHODS, "gzip"]))
def test_memory_stays_bounded(method):
    clean = saved({"w": np.zeros(40 * MiB, np.uint8)})
    data = gzip.compress(clean, 1) if method == "gzip" else zipped(unzipped(clean), method)
    del clean
    with traced() as memory, ptfmt.open(data) as ck:
        assert ck["w"][-1] == 0
        ptfmt.save(ck.tree, Drain())
    assert memory.peak < 28 * MiB  # lzma's window is 8 of them


def with_first_storage(payload, method=8, claimed=None):
    entries = stored_entries()
    name, _, _, size, crc = entries[4]
    assert name == "model/data/0"
    entries[4] = name, method, payload, claimed or size, crc
    return zipped_by_hand(entries)


def deflated(data):
    return zlib.compress(data)[2:-4]


TRUE = ARRAYS["embed.weight"].tobytes()
FAULTS = {
    "holds more than": lambda: with_first_storage(deflated(TRUE + bytes(20 * MiB))),
    "holds 47,999 bytes, not": lambda: with_first_storage(deflated(TRUE[:-1])),
    "cut short": lambda: with_first_storage(deflated(TRUE)[:-1]),
    "is damaged": lambda: with_first_storage(b"\xff" * 999),
    "cannot hold": lambda: with_first_storage(deflated(b"")),
    "CRC-32": lambda: with_first_storage(deflated(TRUE[::-1])),
    "no LZMA header": lambda: with_first_storage(bytes(999), 14),
    "LZMA settings": lambda: with_first_storage(b"\0\0\5\0" + b"\xff" * 999, 14),
    "Invalid data stream": lambda: with_first_storage(bytes(999), 12),
    r"method 93 \(Zstandard\)": lambda: with_first_storage(TRUE, 93),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_record_is_named_and_spares_the_rest(fault):
    data = FAULTS[fault]()
    with pytest.raises(ptfmt.Error, match=f"tensor 'embed.weight'.*'model/data/0'.*{fault}"):
        ptfmt.load(data)
    with ptfmt.open(data) as ck:
        for _ in range(2):
            with pytest.raises(ptfmt.Error, match=fault):
                ck["embed.weight"][-1]
        with pytest.raises(ptfmt.Error, match=f"tensor 'embed.weight'.*{fault}"):
            saved(ck.tree)
        assert same_bits(ck["codes"].numpy(), ARRAYS["codes"])


def test_verify_false_takes_a_wrong_crc():
    loaded = ptfmt.load(FAULTS["CRC-32"](), verify=False)
    assert loaded["embed.weight"].tobytes() == TRUE[::-1]


@pytest.mark.parametrize("method", METHODS)
def test_verify_unpacks_every_record(method):
    report = ptfmt.verify(zipped(unzipped(CLEAN), method))
    assert (report.problems, report.verified) == ([], list(ARRAYS))


WRAPPERS = {
    "records": lambda data: zipped(unzipped(data), zipfile.ZIP_DEFLATED),
    "outer zip": lambda data: zipped({"m.pt": data}, zipfile.ZIP_BZIP2),
    "gzip": gzip.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_expansion_is_charged(wrapper):
    data = WRAPPERS[wrapper](saved({"w": np.zeros(2 * MiB, np.uint8)}))
    with pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
        ptfmt.load(data, limits=ptfmt.Limits(expansion_bytes=MiB))
    assert ptfmt.load(data, limits=ptfmt.Limits(expansion_bytes=3 * MiB))["w"].size == 2 * MiB


@pytest.mark.parametrize("wrap", [gzip.compress, lambda data: zipped({"m.pt": data})])
def test_depth_of_wrapping_is_limited(wrap):
    data = wrap(wrap(wrap(wrap(CLEAN))))
    assert list(ptfmt.load(data)) == list(ARRAYS)
    with pytest.raises(ptfmt.LimitError, match="nested_files"):
        ptfmt.load(wrap(data))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_file_that_is_cut_or_damaged(compress):
    data = compress(CLEAN)
    with pytest.raises(ptfmt.CorruptError, match="cut short"):
        ptfmt.load(data[:-1])
    with pytest.raises(ptfmt.CorruptError, match="damaged"):
        ptfmt.load(data[:9000] + b"?" * 9 + data[9009:])
