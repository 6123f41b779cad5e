"""Streams that cannot seek."""

import gzip
import io
import os
import threading

import pytest

import ptfmt
from tests.support.archives import put
from tests.support.arrays import ramp, same_bits
from tests.support.marks import threads
from tests.support.model import ARRAYS, CLEAN, LEGACY
from tests.support.pickles import dense, legacy, storage_id
from tests.support.safetensors_files import as_safetensors


class Trickle:
    """Has nothing but `read`, which gives less than it is asked for."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def read(self, size):
        return self._file.read(min(size, 777))


def check_once(f, mmap):
    loaded = ptfmt.load(f, mmap=mmap)
    assert all(same_bits(loaded[name], array) for name, array in ARRAYS.items())


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "data", [CLEAN, gzip.compress(CLEAN), as_safetensors(ARRAYS)], ids=range(3)
)
def test_a_stream_is_spooled(data, mmap):
    check_once(Trickle(data), mmap)


@pytest.mark.parametrize(
    "by_name", [False, True] if os.name == "posix" and os.path.isdir("/dev/fd") else [False]
)
@threads
def test_a_pipe(by_name):
    reading, writing = os.pipe()

    def feed():
        with open(writing, "wb") as pipe:
            pipe.write(CLEAN)

    threading.Thread(target=feed, daemon=True).start()
    with open(reading, "rb") as pipe:
        check_once(f"/dev/fd/{reading}" if by_name else pipe, mmap=True)


def test_a_stream_that_stops_early():
    with pytest.raises(ptfmt.CorruptError, match="cut short: it has 30,000 bytes"):
        ptfmt.load(Trickle(CLEAN[:30_000]))


def test_a_gzip_file_object():
    check_once(gzip.open(io.BytesIO(gzip.compress(CLEAN))), mmap=True)  # noqa: SIM115


@pytest.mark.parametrize("kind", ["file", "memory"])
def test_legacy_streams_in_a_row_are_loaded_in_turn(kind, tmp_path):
    ramps = [ramp(size) for size in (3, 9000, 5)]
    streams = (legacy(dense(storage_id("0", a.size, None), a.shape, (1,)), {"0": a}) for a in ramps)
    data = b"".join(streams)
    with put(tmp_path, data).open("rb") if kind == "file" else io.BytesIO(data) as file:
        for array, mmap in zip(ramps, (False, True, False), strict=True):
            assert same_bits(ptfmt.load(file, mmap=mmap), array)
        assert file.tell() == len(data)


@pytest.mark.parametrize("data", [CLEAN, gzip.compress(LEGACY.read_bytes())], ids=len)
def test_any_other_file_object_is_left_where_it_stood(data):
    file = io.BytesIO(b"pad" + data)
    file.seek(3)
    assert list(ptfmt.load(file)) == list(ptfmt.load(file))
    assert file.tell() == 3
