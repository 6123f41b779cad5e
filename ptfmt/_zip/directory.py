"""Reading a zip's central directory, and refusing any that can be read two ways.

It is parsed in bulk, with numpy. That has a fixed cost which is more than all else in loading a
tiny file, so a short directory of the usual form is gone through entry by entry instead.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from struct import Struct
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import FETCH_AGAIN, CorruptError, NotACheckpointError, UnsupportedError
from .._io.source import Source
from .._io.threads import SPAN, ranges
from .._limits import KiB, Limits
from .._text import quote, shell_word
from . import records
from .records import CENTRAL_FIELDS, END, END64, EXTRA, LOCAL, LOCATOR, SATURATED, STORED

_ENTRY = CENTRAL_FIELDS.itemsize
_LIKELY_TAIL = 32 * KiB  # the whole directory of a model with a few hundred tensors
_END_SEARCH = 128 * KiB  # more than a zip comment, or than the trailing bytes that torch allows
_FEW = 64  # entries; more are quicker in bulk
# The signature, flags, method, CRC, two sizes, three lengths, and the offset of the header.
_CENTRAL = Struct("<4s4xHH4xIIIHHH8xI")
_SIGNATURE_BYTES = 4
_DIGITS = "0123456789"
_BEFORE_DIGITS = _DIGITS + "/\\_"
_NUMBER_ENDINGS = frozenset(before + digit for before in _BEFORE_DIGITS for digit in _DIGITS)
_DIGIT, _BEFORE_DIGIT = np.zeros((2, 256), bool)
_DIGIT[list(_DIGITS.encode())] = _BEFORE_DIGIT[list(_BEFORE_DIGITS.encode())] = True


class MissingDirectory(CorruptError):
    """A zip with no end record, which is what a download that stopped early leaves."""


class MisplacedDirectory(CorruptError):
    """A zip whose end record does not fit it, which is what joining two of them gives."""


def _column(number: int) -> functools.cached_property[Array]:
    return functools.cached_property(lambda directory: directory._table[number])


class Directory:
    """The entries of an archive, as parallel columns in directory order."""

    names: list[str]
    is_stored: bool  # whether no record is compressed
    has_every_crc: bool  # whether each record that is not empty has a CRC
    methods = _column(0)
    crcs = _column(1)
    packed_sizes = _column(2)
    sizes = _column(3)
    headers = _column(4)
    ends = _column(5)  # where the next record, or the directory, starts
    name_starts = _column(6)
    name_lengths = _column(7)
    _rows: list[list[int]] | None = None  # of a short directory, whose columns are seldom needed
    _joined: str  # all the names in one string, which can be searched in bulk

    def __init__(self, source: Source, limits: Limits) -> None:
        source.prefetch(source.size - _LIKELY_TAIL, source.size)
        count, self.offset, size, self.end = _read_end(source)
        limits.check("zip_entries", count, "the number of zip entries")
        limits.check("directory_bytes", size, "the zip directory")
        source.prefetch(self.offset - _LIKELY_TAIL // 4, self.offset + size)  # the last records too
        self.raw = source.read(self.offset, size)
        if not (0 < count <= _FEW and self._parse_usual(count, limits)):
            self._parse_in_bulk(count, limits)
            _check_start(source, int(self.headers.min()) if count else 0)
        top = self.names[0][: self.names[0].find("/") + 1] if count else ""
        # This is the folder, with its slash, that holds every entry, or "" if there is none.
        self.top_folder = top if self._joined.count("\0" + top) == count - 1 else ""

    def entry(self, index: int) -> list[int]:
        """A record's value in each column, from `methods` to `name_lengths`."""
        values: list[int] = self._rows[index] if self._rows else self._table[:, index].tolist()
        return values

    def size(self, index: int) -> int:
        return self._rows[index][3] if self._rows else self.sizes.item(index)

    def crc_list(self) -> Sequence[int]:
        """`crcs`, in a form that is quick to ask for one at a time."""
        return [row[1] for row in self._rows] if self._rows else self.crcs.data

    def raw_name(self, index: int) -> bytes:
        start = int(self.name_starts[index])
        return self.raw[start : start + int(self.name_lengths[index])]

    @functools.cached_property
    def index(self) -> dict[str, int]:
        """Entries by their exact names."""
        return self._index_by(self.names)

    @functools.cached_property
    def folded_index(self) -> dict[str, int]:
        """Entries by `fold` of their names, since torch's lookup ignores case."""
        folded = fold(self._joined)
        return self._index_by(self.names if folded == self._joined else folded.split("\0"))

    def unnumbered(self) -> list[int]:
        """The entries whose names do not end in a number, as those of storages do."""
        if len(self.names) <= _FEW:
            endings = [name[-2:] for name in self.names]
            return [index for index, ending in enumerate(endings) if ending not in _NUMBER_ENDINGS]
        octets = np.frombuffer(self.raw, np.uint8)
        ends = self.name_starts + self.name_lengths
        numbered = _DIGIT[octets[ends - 1]] & _BEFORE_DIGIT[octets[ends - 2]]
        indices: list[int] = np.flatnonzero(~numbered).tolist()
        return indices

    def _index_by(self, names: list[str]) -> dict[str, int]:
        index = dict(zip(names, itertools.count()))
        if len(index) < len(names):
            name = quote(Counter(names).most_common(1)[0][0])
            raise CorruptError(f"two records are named {name}, so readers would disagree on it")
        return index

    @functools.cached_property
    def _table(self) -> Array:
        return np.array(self._rows, np.int64).T

    def _parse_usual(self, count: int, limits: Limits) -> bool:
        """Take a directory of stored records in file order, each with a CRC and an ASCII name.

        This refuses nothing. On False, `_parse_in_bulk` decides, and explains any fault.
        """
        raw, text = self.raw, self.raw.decode("latin-1")
        rows: list[list[int]] = []
        names = []
        at = reached = 0
        for _ in range(count):
            start = at + _ENTRY
            if start > len(raw):
                return False
            signature, flags, method, crc, packed_size, size, length, extra, comment, header = (
                _CENTRAL.unpack_from(raw, at)
            )
            if signature != records.CENTRAL_SIGNATURE or flags & records.ENCRYPTED:
                return False
            if method != STORED or size != packed_size or (size and not crc):
                return False
            if length > limits.name_bytes or header < reached:
                return False
            if rows:
                rows[-1][5] = header  # The record before this one ends here.
            rows.append([method, crc, size, size, header, self.offset, start, length])
            names.append(text[start : start + length])
            at = start + length + extra + comment
            reached = header + LOCAL.size + length + size
        joined = "\0".join(names)
        if at != len(raw) or rows[0][4] or not reached <= self.offset < SATURATED:
            return False
        if not joined.isascii() or joined.count("\0") >= count:
            return False
        self.names, self._joined, self._rows = names, joined, rows
        self.is_stored = self.has_every_crc = True
        return True

    def _parse_in_bulk(self, count: int, limits: Limits) -> None:
        starts = _entry_starts(self.raw, count)
        fields = windows(self.raw, starts, CENTRAL_FIELDS)
        self._table = np.empty((8, count), np.int64)
        self.methods[:] = fields["method"]
        self.crcs[:] = fields["crc"]
        self.packed_sizes[:] = fields["packed_size"]
        self.sizes[:] = fields["size"]
        self.headers[:] = fields["header"]
        self.name_starts[:] = starts + _ENTRY
        self.name_lengths[:] = fields["name_length"]
        limits.check("name_bytes", int(self.name_lengths.max(initial=0)), "a record's name")
        self.names, self._joined = self._decode_names()
        self._read_zip64(fields["extra_length"])
        self.ends[:] = self._find_ends()
        encrypted = np.flatnonzero(fields["flags"] & records.ENCRYPTED)
        if len(encrypted):
            name = quote(self.names[encrypted[0]])
            raise UnsupportedError(f"the record {name} is encrypted", advice="unzip the file first")
        self.is_stored = not self.methods.any()
        self.has_every_crc = not self.sizes[self.crcs == 0].any()

    def _decode_names(self) -> tuple[list[str], str]:
        text = self.raw.decode("latin-1")
        ends = self.name_starts + self.name_lengths
        names = [text[a:b] for a, b in zip(self.name_starts.tolist(), ends.tolist(), strict=True)]
        joined = "\0".join(names)
        if joined.count("\0") >= max(len(names), 1):  # where other readers would end the name
            raise CorruptError("a record's name has a NUL in it: the zip directory is damaged")
        if joined.isascii():
            return names, joined
        joined = joined.encode("latin-1").decode("utf-8", "surrogateescape")
        return joined.split("\0"), joined

    def _read_zip64(self, extra_lengths: Array) -> None:
        columns = (self.sizes, self.packed_sizes, self.headers)
        if not any(SATURATED in column for column in columns):
            return
        saturated = np.stack(columns, axis=1) == SATURATED
        wide = np.flatnonzero(saturated.any(axis=1))
        starts = (self.name_starts + self.name_lengths)[wide]
        extents = zip(starts.tolist(), (starts + extra_lengths[wide]).tolist(), strict=True)
        for index, needed, (start, end) in zip(
            wide.tolist(), saturated[wide].tolist(), extents, strict=True
        ):
            values = zip64_values(self.raw[start:end])
            if max(values, default=0) >= 1 << 62:
                raise CorruptError(f"the record {quote(self.names[index])} has a bad zip64 field")
            # Info-ZIP gives no wide value for a size of exactly 4 GiB - 1.
            values = [SATURATED] * (sum(needed) - len(values)) + values
            for column, wanted in zip(columns, needed, strict=True):
                if wanted:
                    column[index] = values.pop(0)

    def _find_ends(self) -> Array:
        order = np.argsort(self.headers, kind="stable")
        ends: Array = np.empty_like(self.headers)
        ends[order] = np.append(self.headers[order], self.offset)[1:]
        room = ends - self.headers - LOCAL.size - self.name_lengths
        overlapping = np.flatnonzero(room < self.packed_sizes)
        if len(overlapping):
            name = quote(self.names[overlapping[0]])
            raise CorruptError(f"the record {name} overlaps another, or the zip directory")
        return ends


def fold(name: str) -> str:
    """A name without the differences that torch, or a Windows zip tool, does not keep."""
    return name.lower().replace("\\", "/")


def windows(buffer: Any, starts: Array, dtype: np.dtype[Any]) -> Array:
    """One value of `dtype` from each of the byte offsets `starts`, which must be in range."""
    count = max(len(buffer) - dtype.itemsize + 1, 0)
    every = np.ndarray((count,), f"V{dtype.itemsize}", buffer if count else None, 0, (1,))
    return every[starts].view(dtype)


def zip64_values(extra: bytes) -> list[int]:
    """The numbers in the zip64 field among a record's extra fields."""
    at = 0
    while at + EXTRA.size <= len(extra):
        kind, length = EXTRA.unpack_from(extra, at)
        at += EXTRA.size
        if kind == records.ZIP64_EXTRA:
            body = extra[at : at + min(length, 24)]
            return [int.from_bytes(body[i : i + 8], "little") for i in range(0, len(body) - 7, 8)]
        at += length
    return []


def archive_end(source: Source) -> int:
    """Where the archive ends, if its end record fits it. The directory itself is not read."""
    return _read_end(source)[3]


def _read_end(source: Source) -> tuple[int, int, int, int]:
    """The directory's entry count, offset and size, and where the archive ends.

    The end records must agree on them.
    """
    for reach in (KiB, _END_SEARCH):
        base = max(source.size - reach, 0)
        tail = source.read(base, source.size - base)
        at = tail.rfind(records.END_SIGNATURE, 0, max(len(tail) - END.size + 4, 0))
        if at >= LOCATOR.size + END64.size or base == 0:
            break
    if at < 0 and source.read(0, min(4, source.size)) == records.SPLIT_MARKS[0]:
        raise split_zip()
    if at < 0:
        raise MissingDirectory(
            f"this zip archive has no directory at its end, so it was cut short after "
            f"{source.size:,} bytes",
            advice=FETCH_AGAIN,
        )
    _, disk, first_disk, here, count, size, offset, comment_length = END.unpack_from(tail, at)
    short = (here, count, size, offset)
    found = [here, count, size, offset]
    end = base + at
    if at >= LOCATOR.size and tail.startswith(records.LOCATOR_SIGNATURE, at - LOCATOR.size):
        _, _, end64, _ = LOCATOR.unpack_from(tail, at - LOCATOR.size)
        if end64 + END64.size > end - LOCATOR.size:
            raise _misplaced()
        record = tail[end64 - base :] if end64 >= base else source.read(end64, END64.size)
        signature, length, _, _, disk, first_disk, *found = END64.unpack_from(record)
        if signature != records.END64_SIGNATURE or end64 + 12 + length != end - LOCATOR.size:
            raise _misplaced()
        end = end64
    if tuple(found) != short:
        maxima = (0xFFFF, 0xFFFF, SATURATED, SATURATED)
        for narrow, wide, maximum in zip(short, found, maxima, strict=True):
            if narrow not in (wide, maximum):
                raise CorruptError("the zip's two end records disagree about its directory")
    here, count, size, offset = found
    if disk or first_disk or here != count:
        raise split_zip()
    if offset + size != end:
        raise _misplaced()
    return count, offset, size, base + at + END.size + comment_length


def _check_start(source: Source, first_header: int) -> None:
    if first_header and (first_header != 4 or source.read(0, 4) not in records.SPLIT_MARKS):
        raise CorruptError("bytes that the zip directory does not list come before its records")


def split_zip(name: str = "NAME.zip") -> NotACheckpointError:
    """Each file has offsets of its own, so `cat` cannot join them. `zip -s 0` may lose data."""
    return NotACheckpointError(
        "this is one part of a zip that is split over several files",
        advice=f"with all the parts in one folder, unpack them with `7z x {shell_word(name)}`",
    )


def _misplaced() -> MisplacedDirectory:
    return MisplacedDirectory(
        "the zip directory is not where the end record says: bytes were added or lost before it, "
        "or two archives were joined"
    )


def _entry_starts(raw: bytes, count: int) -> Array:
    """Find the entries by their signature, and prove that each ends where the next starts."""
    octets = np.frombuffer(raw, np.uint8)[: max(len(raw) - _ENTRY + 1, 0)]
    starts = np.flatnonzero(octets == records.CENTRAL_SIGNATURE[0])
    starts = starts[windows(raw, starts, np.dtype("S4")) == records.CENTRAL_SIGNATURE]
    fields = windows(raw, starts, CENTRAL_FIELDS)
    ends = starts + _ENTRY + fields["name_length"] + fields["extra_length"]
    ends += fields["comment_length"]
    if not np.array_equal(np.append(0, ends), np.append(starts, len(raw))):
        # Some CRC or name happens to contain the signature: follow the chain instead.
        following = dict(zip(starts.tolist(), ends.tolist(), strict=True))
        chain = [0]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        if chain.pop() != len(raw):
            raise CorruptError(f"the zip directory is damaged at entry {len(chain):,}")
        starts = np.array(chain, np.int64)
    if len(starts) != count:
        raise CorruptError(f"the zip directory has {len(starts):,} entries, but claims {count:,}")
    return starts


def find_signatures(source: Source, *signatures: bytes) -> Iterator[tuple[bytes, int]]:
    """Each place where one of these lies, for an archive that has no directory to go by."""
    for start, stop in ranges(0, source.size, SPAN):
        block = source.read(start, min(stop + _SIGNATURE_BYTES - 1, source.size) - start)
        for signature in signatures:
            at = block.find(signature)
            while at >= 0:
                yield signature, start + at
                at = block.find(signature, at + 1)
