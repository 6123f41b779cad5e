"""Tar archives that `tarfile` alone would take too lightly."""

import io
import tarfile

import pytest

import ptfmt
from tests.support.archives import tarred
from tests.support.model import CLEAN, check


def with_fields(fields, count=1, data=CLEAN):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.pt")
            member.size, member.pax_headers = len(data), fields
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def test_a_damaged_header_does_not_hide_the_later_members():
    data = tarred({"a.pt": CLEAN, "b.pt": CLEAN})
    with pytest.raises(ptfmt.CorruptError, match=r"tar header at byte .* is damaged"):
        ptfmt.load(data.replace(b"b.pt\0", b"c.pt\0"))


def test_a_sparse_member_is_not_read_as_it_lies():
    fields = {"GNU.sparse.map": f"512,{len(CLEAN)}", "GNU.sparse.size": str(len(CLEAN) + 512)}
    with pytest.raises(ptfmt.UnsupportedError, match="unpack the archive"):
        ptfmt.load(with_fields(fields))


def test_a_size_that_leads_backward():
    with pytest.raises(ptfmt.CorruptError, match="damaged"):
        ptfmt.load(with_fields({"size": "-1536"}))


def test_long_extended_headers_are_paid_for():
    fields = {"comment": "x" * 15_000}
    check(with_fields(fields))
    with pytest.raises(ptfmt.LimitError, match="listing a tar archive"):
        ptfmt.load(with_fields(fields, 20, b""))


@pytest.mark.parametrize("blocks", range(20))
def test_two_archives_joined(blocks):
    first = tarred({"a.pt": CLEAN, "notes": bytes(512 * blocks)})
    with pytest.raises(ptfmt.CorruptError, match="two tar archives"):
        ptfmt.load(first + tarred({"b.pt": CLEAN}))
