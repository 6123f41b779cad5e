"""Streams that cannot seek."""

import gzip
import io
import os
import threading

import pytest

import ptfmt
from tests.core.support import same_bits

from .support import ARRAYS, CLEAN, as_safetensors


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
@pytest.mark.parametrize("data", [CLEAN, gzip.compress(CLEAN), as_safetensors()], ids=range(3))
def test_a_stream_is_spooled(data, mmap):
    check_once(Trickle(data), mmap)


@pytest.mark.parametrize("by_name", [False, True] if os.path.isdir("/dev/fd") else [False])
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
