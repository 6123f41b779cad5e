"""Sound zips that 7-Zip and Info-ZIP write in ways of their own."""

import json
import struct

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, unzipped, zipped_by_hand
from tests.support.arrays import same
from tests.support.cases import ROOT
from tests.support.marks import sparse_files, wide_addresses
from tests.support.model import CLEAN, check

from .samples import FILES

ONE_PART = (FILES / "one_part.zip").read_bytes()  # the sample model.pt, after `zip -s 64k -r`
LARGEST = 0xFFFFFFFF


def test_lzma_with_no_end_marker():
    """`7zz -mm=LZMA:eos=off` wrote it. Each stream would decode to more than its record."""
    path = FILES / "lzma_no_end.zip"
    assert ptfmt.verify(path).verified == ["a1", "a2", "a3"]
    assert [array.tolist() for array in ptfmt.load(path).values()] == [
        list(range(count)) for count in (51, 101, 151)
    ]


def test_lzma_that_python_cannot_read_is_not_called_damaged():
    records = [("m.pt", 14, b"\0\0\5\0\x62\0\0\1\0" + bytes(99), 99, 1)]  # lc=8
    with pytest.raises(ptfmt.UnsupportedError, match="7-Zip"):
        ptfmt.open(zipped_by_hand(records))


@pytest.mark.parametrize("mark", [b"PK\7\x08", b"PK00"])
def test_a_split_archive_of_one_part(mark):
    expected = ptfmt.load(ROOT / "tests" / "support" / "fixtures" / "model.pt")
    assert len(unzipped(ONE_PART)) > 1
    loaded = ptfmt.load(mark + ONE_PART[4:])
    assert list(loaded) == list(expected)
    assert all(np.array_equal(loaded[key], expected[key]) for key in expected)


def test_the_first_part_of_several_is_not_called_cut_short():
    with pytest.raises(ptfmt.NotACheckpointError, match=r"split over several files.*7z x"):
        ptfmt.open(ONE_PART[:900])


def write_as_info_zip(file, members):
    """A number goes into a zip64 field only if it is above, and not at, the largest narrow one."""
    directory = b""
    for name, size, head, tail in members:
        at = file.tell()
        shared = struct.pack("<HHHIIIIH", 10, 0, 0, 0, 0, size, size, len(name))
        file.write(b"PK\3\4" + shared + bytes(2) + name + head)
        file.seek(size - len(head) - len(tail), 1)
        file.write(tail)
        extra = struct.pack("<HHQ", 1, 8, at) if at > LARGEST else b""
        rest = struct.pack("<H10xI", len(extra), min(at, LARGEST))
        directory += b"PK\1\2\x1e\3" + shared + rest + name + extra
    at, count, size = file.tell(), len(members), len(directory)
    file.write(directory + b"PK\6\6" + struct.pack("<QHH8x4Q", 44, 45, 45, count, count, size, at))
    file.write(b"PK\6\7" + struct.pack("<IQI", 0, at + size, 1))
    file.write(b"PK\5\6" + struct.pack("<4xHHIIH", count, count, size, LARGEST, 0))


@sparse_files
@wide_addresses
@pytest.mark.parametrize("size", [LARGEST - 1, LARGEST])
def test_a_member_of_4_gib_less_a_byte(size, tmp_path):
    count = size - 8 - 120
    header = {"w": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}}
    head = struct.pack("<Q", 120) + json.dumps(header).encode().ljust(120)
    path = put(tmp_path, b"", "big.zip")
    with path.open("wb") as file:
        large = [(name, size, head, b"\1\2") for name in (b"first", b"second")]
        write_as_info_zip(file, [*large, (b"model.pt", len(CLEAN), CLEAN, b"")])
    check(path / "model.pt")
    for name in ("first", "second"):
        with ptfmt.open(path / name) as checkpoint:
            assert same(checkpoint["w"][-3:], np.uint8([0, 1, 2]))
