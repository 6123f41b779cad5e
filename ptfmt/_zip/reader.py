"""Reading records from a zip archive.

Listing an archive reads only its directory. A record's local header is read when the record is
first used, and must agree with the directory: an offset is never computed and then trusted.
"""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING

import numpy as np

from .._dtypes import Array, Bytes
from .._errors import CorruptError, Error
from .._io.crc import crc32
from .._io.source import Source, Window
from .._limits import Budget, KiB, MiB
from .._storage.check import compare
from .._text import quote
from . import records
from .directory import Directory, windows, zip64_values
from .records import DESCRIPTOR, DESCRIPTOR64, HAS_DESCRIPTOR, LOCAL, SATURATED, STORED

if TYPE_CHECKING:
    from .compressed import Packed

_BZIP2 = 12
_ONE_READ = 32 * KiB  # Up to this size, copying a payload costs less than a second read does.
_MAX_HEADER_BYTES = LOCAL.size + 2 * records.LONGEST_FIELD
_DESCRIPTOR_SIZES = (DESCRIPTOR.size, DESCRIPTOR64.size, DESCRIPTOR.size - 4, DESCRIPTOR64.size - 4)


class Archive:
    """A zip archive in a source. Records are known by their index in `directory`."""

    def __init__(self, source: Source, budget: Budget) -> None:
        self.source = source
        self.budget = budget
        self.directory = Directory(source, budget.limits)
        self._positions: dict[int, int] = {}

    def place(self, index: int) -> str:
        return f"record {quote(self.directory.names[index])}"

    def read(self, index: int, limit: str, *, verify: bool = True) -> bytes:
        """A whole record, which may be no larger than the `Limits` field called `limit`."""
        entry = self.directory.entry(index)
        method, recorded, _, size, header, end, _, _ = entry
        try:
            self.budget.limits.check(limit, size, "its size")
            if self.source.remote:
                self.source.prefetch(header, min(end, header + size + _MAX_HEADER_BYTES))
            if method != STORED:
                return b"".join(self.packed(index).checked(verify))
            data = self._read_short(index, entry) or self.source.read(self.locate(index), size)
            if verify and recorded:
                compare(crc32(data), recorded)
        except Error as error:
            raise error.at(file=self.source.name, place=self.place(index)) from None
        return data

    def read_short(self, index: int) -> bytes | None:
        """The payload of a short record, unchecked, in the one read that also locates it.

        It is None for a record that is long, remote or located already.
        """
        if index in self._positions:
            return None
        return self._read_short(index, self.directory.entry(index))

    def _read_short(self, index: int, entry: list[int]) -> bytes | None:
        _, _, size, _, header, end, _, _ = entry
        if end - header > _ONE_READ or self.source.remote:
            return None
        try:
            whole = self.source.read(header, end - header)
            position = self._positions[index] = self._check_header(entry, whole)
        except Error as error:
            raise error.at(file=self.source.name, place=self.place(index)) from None
        return whole[position - header : position - header + size]

    def head(self, index: int, size: int) -> bytes:
        """The first `size` bytes of a record that has that many, unchecked."""
        if self.directory.methods[index] == STORED:
            return self.source.read(self.locate(index), size)
        from .._io.temporary import Cursor

        packed = self.packed(index)
        # bzip2 gives nothing until it has a whole block.
        enough = MiB if packed.method == _BZIP2 else 2 * size + 16 * KiB
        packed = packed._replace(
            payload=Window(packed.payload, 0, min(enough, packed.payload.size))
        )
        head = bytearray(size)
        try:
            Cursor(packed.pieces()).read_into(memoryview(head))
        except Error as error:
            raise error.at(file=self.source.name, place=self.place(index)) from None
        return bytes(head)

    def open(self, index: int, *, verify: bool) -> Source:
        """A record as a source of its own. A compressed one is unpacked to a temporary file."""
        name = f"{self.source.name}/{self.directory.names[index]}"
        if self.directory.methods[index] == STORED and self.source.pinned:
            return Window(self.source, self.locate(index), int(self.directory.sizes[index]), name)
        from .._io.temporary import spool

        try:
            return spool(self.packed(index).checked(verify), name, placed=False)
        except Error as error:
            raise error.at(file=self.source.name, place=self.place(index)) from None

    def packed(self, index: int) -> Packed:
        from .compressed import Packed

        entries = self.directory
        payload = Window(self.source, self.locate(index), int(entries.packed_sizes[index]))
        crc = int(entries.crcs[index]) or None
        return Packed(payload, int(entries.methods[index]), int(entries.sizes[index]), crc)

    def check_names(self, usual: Set[str]) -> None:
        """Make sure that no damage to a name in the directory hides a record that is optional.

        Numbered records, and those with a `usual` name, are checked when they are used.
        """
        entries = self.directory
        top = entries.top_folder
        for index in entries.unnumbered():
            if entries.names[index].removeprefix(top) not in usual:
                name = entries.raw_name(index)
                local = self.source.read(int(entries.headers[index]), LOCAL.size + len(name))
                if local[LOCAL.size :] != name:
                    raise _disagreement("name").at(file=self.source.name, place=self.place(index))

    def locate(self, index: int) -> int:
        """Where a record's payload starts."""
        position = self._positions.get(index)
        if position is None:
            entry = self.directory.entry(index)
            _, _, _, _, header, _, _, name_length = entry
            try:
                data = self.source.read(header, LOCAL.size + name_length)
                position = self._check_header(entry, data)
            except Error as error:
                raise error.at(file=self.source.name, place=self.place(index)) from None
            self._positions[index] = position
        return position

    def _check_header(self, entry: list[int], data: bytes) -> int:
        """`data` is the record from its start, as far as the end of its name or else all of it."""
        listed_method, _, packed_size, size, header, end, name_start, listed_length = entry
        listed = [packed_size, size]
        name = self.directory.raw[name_start : name_start + listed_length]
        signature, flags, method, _, *sizes, name_length, extra_length = LOCAL.unpack_from(data)
        if signature != records.LOCAL_SIGNATURE:
            raise CorruptError(f"there is no zip header at byte {header:,}: the file is damaged")
        if name_length != listed_length or not data.startswith(name, LOCAL.size):
            raise _disagreement("name")
        if method != listed_method or flags & records.ENCRYPTED:
            raise _disagreement("method")
        if method != STORED:
            from .compressed import check_method

            check_method(method, packed_size, size)
            self.budget.expand(size, "the decompressed data")
        elif packed_size != size:
            raise CorruptError("it is not compressed, yet its two sizes differ")
        position: int = header + LOCAL.size + name_length + extra_length
        after = position + packed_size
        if after > end:
            raise CorruptError("it overlaps the next record: the file is damaged")
        if flags & HAS_DESCRIPTOR:
            if sizes[0] not in (0, packed_size, SATURATED) or sizes[1] not in (0, size, SATURATED):
                raise _disagreement("size")
            self._check_descriptor(after, end, listed, data[after - header :])
            return position
        if SATURATED in sizes:
            extra = data[LOCAL.size + name_length :][:extra_length]
            wide = zip64_values(extra or self.source.read(position - extra_length, extra_length))
            sizes = wide[1::-1] or sizes  # Info-ZIP has none for exactly 4 GiB - 1.
        if sizes != listed:
            raise _disagreement("size")
        if after < end and packed_size:
            raise CorruptError("stray bytes follow it, so its start cannot be trusted")
        return position

    def _check_descriptor(self, start: int, end: int, listed: list[int], data: bytes) -> None:
        """`data` is what follows the payload, if that has been read."""
        if self.source.reads_ahead and end - start in _DESCRIPTOR_SIZES:
            return  # exactly a descriptor fits, which pins the payload without another request
        data = data or self.source.read(start, min(end - start, DESCRIPTOR64.size))
        for body in (data, records.DESCRIPTOR_SIGNATURE + data):  # the signature is optional
            for form in (DESCRIPTOR, DESCRIPTOR64):
                if len(body) >= form.size:
                    signature, _, *sizes = form.unpack_from(body)
                    if signature == records.DESCRIPTOR_SIGNATURE and sizes == listed:
                        return
        raise _disagreement("size")

    def locate_in_block(self, indices: Array, block: Bytes, base: int) -> Array | None:
        """`locate` for many stored records in a block read from `base`, as offsets in it.

        On None, ask `locate`, which explains the fault.
        """
        offsets = self._locate_usual(indices, block, base)
        if offsets is not None:
            return offsets
        found = []
        for entry in map(self.directory.entry, indices.tolist()):
            _, _, _, _, header, end, _, _ = entry
            try:
                found.append(self._check_header(entry, block[header - base : end - base].tobytes()))
            except Error:
                return None
        return np.array([position - base for position in found])

    def _locate_usual(self, indices: Array, block: Bytes, base: int) -> Array | None:
        entries = self.directory
        headers, ends = entries.headers[indices] - base, entries.ends[indices] - base
        sizes, lengths = entries.sizes[indices], entries.name_lengths[indices]
        local = windows(block, headers, records.LOCAL_FIELDS)
        offsets: Array = headers + LOCAL.size + lengths + local["extra_length"]
        described = (local["flags"] & HAS_DESCRIPTOR) != 0
        left = ends - offsets - sizes
        is_descriptor = (left == DESCRIPTOR.size) | (left == DESCRIPTOR64.size)
        usual = (
            (local["signature"] == records.LOCAL_SIGNATURE)
            & ((local["method"] | entries.methods[indices]) == STORED)
            & ((local["flags"] & records.ENCRYPTED) == 0)
            & (local["name_length"] == lengths)
            & (entries.packed_sizes[indices] == sizes)
            & (local["size"] == np.where(described, 0, sizes))
            & (local["packed_size"] == local["size"])
            & np.where(described, is_descriptor, left == 0)
        )
        if not usual.all():
            return None
        for length in set(lengths.tolist()):
            same, text = lengths == length, np.dtype(f"V{max(length, 1)}")
            central = windows(entries.raw, entries.name_starts[indices[same]], text)
            if windows(block, headers[same] + LOCAL.size, text).tobytes() != central.tobytes():
                return None
        for form, width in ((DESCRIPTOR, "<u4"), (DESCRIPTOR64, "<u8")):
            same = left == form.size
            if not same.any():
                continue
            fields = np.dtype([("signature", "S4"), ("crc", "<u4"), ("sizes", width, 2)])
            found = windows(block, ends[same] - form.size, fields)
            signed = (found["signature"] == records.DESCRIPTOR_SIGNATURE).all()
            if not signed or (found["sizes"].astype(np.int64) != sizes[same, None]).any():
                return None
        return offsets


def _disagreement(field: str) -> CorruptError:
    return CorruptError(
        f"its own header and the zip directory disagree about its {field}: the file is damaged"
    )
