"""Giving a filled skeleton the CRCs and the serialization id that a plain save would have."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..archive.reader import Archive
from ..archive.records import CENTRAL_FIELDS, DESCRIPTOR_SIGNATURE
from ..archive.serialization_id import lookalike_crc, serialization_id
from ..files.crc import crc_function, join_crcs
from ..files.in_place import SharedFile
from ..files.transfer import PIECE, SPAN, Meter, Progress, ranges, run_jobs
from ..storage.storage import crc_mismatch
from .frame import identity_of, not_fillable

_CRC_IN_ENTRY = 16
_NAMES_HALF = 20  # digits of the id that the data has no part in
_JOBS_AT_ONCE = 4096  # so that memory does not grow with the file


class Seal:
    """The bytes that finish an archive. Working them out changes nothing."""

    def __init__(self, archive: Archive, progress: Progress | None) -> None:
        self._archive = archive
        self._sizes: list[int] = archive.directory.sizes.tolist()
        self._offsets = [archive.locate(index) for index in range(len(self._sizes))]
        for offset, size in zip(self._offsets, self._sizes, strict=True):
            if size and archive.source.read(offset + size, 4) != DESCRIPTOR_SIGNATURE:
                raise not_fillable()
        self._lookalikes: dict[int, int] = {}
        self._crcs = self._hash(Meter(progress, sum(self._sizes[:-1])))

    def confirm(self) -> None:
        """Raise unless what already had a CRC still matches it."""
        recorded = self._archive.directory.crcs.tolist()
        for index, crc in enumerate(self._crcs):
            if recorded[index] not in (0, crc):
                raise crc_mismatch(crc, recorded[index]).at(place=self._archive.place(index))

    def write(self, file: SharedFile) -> None:
        """The directory goes last, since it is what readers take as the sign of a sealed file."""
        entries = self._archive.directory
        position, old = identity_of(self._archive)
        names = [entries.raw_name(index).partition(b"/")[2] for index in range(len(self._crcs))]
        computed = serialization_id(names, self._sizes[:-1], self._crcs, self._lookalikes)
        identity = old[:_NAMES_HALF] + computed[_NAMES_HALF:]  # the first half varies by platform
        crcs = [*self._crcs, crc_function()(identity)]
        directory = bytearray(entries.raw)
        starts = entries.name_starts - CENTRAL_FIELDS.itemsize + _CRC_IN_ENTRY
        for start, offset, size, crc in zip(
            starts.tolist(), self._offsets, self._sizes, crcs, strict=True
        ):
            field = directory[start : start + 4] = crc.to_bytes(4, "little")
            if size:
                file.write_at(offset + size + len(DESCRIPTOR_SIGNATURE), field)
        file.write_at(position, identity)
        file.write_at(entries.offset + int(starts[-1]), crcs[-1].to_bytes(4, "little"))
        file.sync()
        file.write_at(entries.offset, bytes(directory))
        file.sync()

    def _hash(self, meter: Meter) -> list[int]:
        """The CRC of every record but the id."""
        crcs = [0] * (len(self._sizes) - 1)
        found: dict[tuple[int, int], tuple[int, int]] = {}
        spans: list[tuple[int, int, int]] = []

        def hash_span(index: int, start: int, stop: int) -> int:
            found[index, start] = self._crc_of(index, start, stop), stop - start
            return stop - start

        def run() -> None:
            bulk = sum(stop - start for _, start, stop in spans) > PIECE
            run_jobs([partial(hash_span, *span) for span in spans], meter, parallel=bulk)
            for index, start, _ in spans:
                crcs[index] = join_crcs([(crcs[index], start), found.pop((index, start))])
            spans.clear()

        for index, size in enumerate(self._sizes[:-1]):
            for start, stop in ranges(0, size, SPAN):
                spans.append((index, start, stop))
                if len(spans) == _JOBS_AT_ONCE:
                    run()
        run()
        return crcs

    def _crc_of(self, index: int, start: int, stop: int) -> int:
        buffer, crc32, crc = np.empty(min(PIECE, stop - start), np.uint8).data, crc_function(), 0
        for low, high in ranges(start, stop, PIECE):
            piece = buffer[: high - low]
            self._archive.source.read_into(self._offsets[index] + low, piece)
            if low == 0 and (lookalike := lookalike_crc(bytes(piece[:8]))) is not None:
                self._lookalikes[index] = lookalike
            crc = crc32(piece, crc)
        return crc
