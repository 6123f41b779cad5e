"""A short directory is parsed entry by entry, with the results and refusals of a long one."""

import io
import zipfile
from unittest import mock

import numpy as np
import pytest

import ptfmt
from ptfmt._io.source import BytesSource
from ptfmt._zip.directory import Directory
from tests.support.archives import unzipped, zipped
from tests.support.damage import flipped
from tests.support.saving import saved


def outcome(data):
    try:
        entries = Directory(BytesSource(data), ptfmt.Limits(name_bytes=64))
    except ptfmt.Error as error:
        return type(error), str(error)
    columns = [entries.entry(index) for index in range(len(entries.names))]
    facts = entries.is_stored, entries.has_every_crc, entries.top_folder, entries.unnumbered()
    return entries.names, columns, facts


@pytest.mark.parametrize(
    "masks", [(1, 0xFF), pytest.param((2, 8, 64, 128), marks=pytest.mark.slow)]
)
def test_any_damage_has_the_same_outcome_in_bulk(masks):
    data = zipped({"m/data.pkl": b"pickle", "m/data/0": b"", "m/data/10": bytes(9)})
    for at in range(data.index(b"PK\1\2"), len(data)):
        for byte in (0, *(data[at] ^ mask for mask in masks)):
            damaged = data[:at] + bytes([byte]) + data[at + 1 :]
            with mock.patch("ptfmt._zip.directory._FEW", 0):
                in_bulk = outcome(damaged)
            assert outcome(damaged) == in_bulk, (at, byte)


@pytest.mark.parametrize("count", [1, 7, 8, 58, 59])
def test_entries_are_those_that_zipfile_finds(count):
    arrays = [np.full(3, 1000 + number) for number in range(count)]
    data = saved(arrays)
    entries = Directory(BytesSource(data), ptfmt.Limits())
    found = zip(entries.names, entries.headers, entries.sizes, entries.crcs, strict=True)
    listed = zipfile.ZipFile(io.BytesIO(data)).infolist()
    assert list(found) == [(e.filename, e.header_offset, e.file_size, e.CRC) for e in listed]
    assert np.array_equal(ptfmt.load(data), arrays)
    with pytest.raises(ptfmt.CorruptError, match=f"tensor '{count - 1}'.*CRC-32"):
        ptfmt.load(flipped(data, arrays[-1].tobytes()))


@pytest.mark.parametrize("size", [1, 32_000, 33_000, 131_072, 131_073])
def test_a_header_that_disagrees_is_found_at_any_size(size):
    data = zipped(unzipped(saved([np.ones(size, np.uint8)])))
    damaged = data.replace(b"/data/0", b"/data/1", 1)
    for read in ptfmt.load, lambda file: ptfmt.open(file)["0"][:1]:
        with pytest.raises(ptfmt.CorruptError, match="disagree about its name"):
            read(damaged)
