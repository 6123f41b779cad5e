"""Writing the records of a plan to a sink.

The work is cut into jobs, listed in file order. A run of small records is one job and one write.
A large record is several jobs, each of which computes the CRC of a piece just before writing it.
A file takes the jobs from several threads in any order; a stream takes them one by one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any

from ..dtypes import Array
from ..files.crc import crc_function, join_crcs
from ..files.sink import Sink
from ..files.transfer import PIECE, SPAN, Job, Meter, ranges, run_jobs
from ..limits import KiB
from ..storage.arrays import bytes_of
from ..storage.storage import Storage, Store
from . import records
from .planner import ID_LENGTH, SERIALIZATION_ID, VERSION, Plan
from .records import DESCRIPTOR_SIGNATURE
from .serialization_id import lookalike_crc, serialization_id

Payload = bytes | Array | Storage | None
"""An array's memory is written as it is. None reserves the space, and gets a CRC of 0."""

_SMALL = 128 * KiB  # below this, copying into a batch costs less than another system call
_LEAST_HOLE = 4 * KiB  # a shorter one frees no disk block


def close_plan(plan: Plan) -> None:
    """Add the two records that end every archive, and that `ArchiveWriter.finish` writes."""
    plan.add((VERSION[0], SERIALIZATION_ID), (len(VERSION[1]), ID_LENGTH))


class ArchiveWriter:
    """Writes the records of `plan` in order. The plan may still grow between calls."""

    def __init__(self, sink: Sink, plan: Plan, meter: Meter | None = None) -> None:
        self._sink = sink
        self._plan = plan
        self._meter = meter or Meter()
        self._crcs: list[int] = []
        self._lookalikes: dict[int, int] = {}

    def write(self, payloads: Sequence[Payload]) -> None:
        """Write the plan's next records."""
        first = len(self._crcs)
        self._crcs += [0] * len(payloads)
        jobs: list[Job] = []
        closers: list[Job] = []  # descriptors, which must wait for their record's CRC
        bulk = 0
        for start, stop, large in self._groups(first, payloads):
            group = payloads[start - first : stop - first]
            if large:
                *spans, closer = self._large_jobs(start, group[0])
                jobs += spans
                (closers if self._sink.positional else jobs).append(closer)
                bulk += self._plan.sizes[start]
            else:
                jobs.append(partial(self._write_batch, start, group))
        # Batches spend their time in Python, where threads only get in each other's way.
        run_jobs(jobs, self._meter, parallel=self._sink.positional and bulk > PIECE)
        run_jobs(closers, parallel=False)

    def finish(self) -> None:
        """Write the records that `close_plan` added, and the directory."""
        plan = self._plan
        self._crcs.append(0)
        self._write_batch(len(self._crcs) - 1, [VERSION[1]])
        names = [name[len(plan.prefix) :] for name in plan.names[:-1]]
        identity = serialization_id(names, plan.sizes[:-1], self._crcs, self._lookalikes)
        self._crcs.append(0)
        self._write_batch(len(self._crcs) - 1, [identity])
        self._sink.write_at(plan.end, plan.directory(self._crcs))

    def _groups(self, first: int, payloads: Sequence[Payload]) -> Iterator[tuple[int, int, bool]]:
        """(start, stop, large): one large record, or a batch of about a piece."""
        plan, start, room = self._plan, first, PIECE
        for index, payload in enumerate(payloads, first):
            size = plan.sizes[index]
            if size > _SMALL and payload is not None:
                if start < index:
                    yield start, index, False
                yield index, index + 1, True
                start, room = index + 1, PIECE
                continue
            room -= plan.offsets[index] - plan.headers[index] + (size if size <= _SMALL else 0)
            if room <= 0:
                yield start, index + 1, False
                start, room = index + 1, PIECE
        if start < first + len(payloads):
            yield start, first + len(payloads), False

    def _write_batch(self, first: int, payloads: Sequence[Payload]) -> int:
        plan, crc32, stop = self._plan, crc_function(), first + len(payloads)
        headers, offsets, sizes = (c[first:stop] for c in (plan.headers, plan.offsets, plan.sizes))
        buffers = _in_memory(payloads)
        crcs = [0 if buffer is None else crc32(buffer) for buffer in buffers]
        self._crcs[first:stop] = crcs
        parts: list[Any] = [b""] * (3 * len(buffers))
        parts[0::3] = records.local_headers(plan.names[first:stop], headers, offsets, sizes)
        parts[1::3] = buffers
        parts[2::3] = records.descriptors(headers, sizes, crcs)
        holes = [at for at, buffer in enumerate(buffers) if buffer is None]
        for at in holes:
            parts[3 * at + 1] = bytes(sizes[at]) if sizes[at] < _LEAST_HOLE else b""
        position, done = headers[0], 0
        for last in [*(at for at in holes if sizes[at] >= _LEAST_HOLE), len(buffers)]:
            data = b"".join(parts[done : 3 * last + 1])
            self._sink.write_at(position, data)
            written = range((done + 1) // 3, last)
            starts = map((-position).__add__, offsets[written.start : last])
            for at in compress(written, map(data.startswith, repeat(DESCRIPTOR_SIGNATURE), starts)):
                start = offsets[at] - position
                self._note_lookalike(first + at, data[start : start + min(8, sizes[at])])
            if last < len(buffers):
                position, done = offsets[last] + sizes[last], 3 * last + 2
        return sum(sizes) - sum(sizes[at] for at in holes)

    def _large_jobs(self, index: int, payload: Payload) -> list[Job]:
        """The header, then spans of the payload, and last the descriptor."""
        plan, sink, crc32 = self._plan, self._sink, crc_function()
        header, offset, size = plan.headers[index], plan.offsets[index], plan.sizes[index]
        storage = payload if isinstance(payload, Storage) else None
        if storage is not None and storage._store.is_sequential(storage):
            spans = [(0, size)]
        else:
            spans = list(ranges(0, size, SPAN))
        crcs: dict[int, tuple[int, int]] = {}

        def write_header() -> int:
            name = plan.names[index]
            sink.write_at(header, *records.local_headers([name], [header], [offset], [size]))
            return 0

        def write_span(start: int, stop: int) -> int:
            crc, at = 0, start
            for piece in _pieces(payload, start, stop):
                if at == 0:
                    self._note_lookalike(index, bytes(piece[:8]))
                crc = crc32(piece, crc)
                sink.write_at(offset + at, piece)
                at += len(piece)
            crcs[start] = crc, stop - start
            return stop - start

        def write_descriptor() -> int:
            crc = self._crcs[index] = join_crcs(crcs[start] for start, _ in spans)
            if storage is not None:
                storage._store.confirm(storage, crc)  # or damage would get a fresh, valid CRC
            sink.write_at(offset + size, *records.descriptors([header], [size], [crc]))
            return 0

        return [write_header, *(partial(write_span, *span) for span in spans), write_descriptor]

    def _note_lookalike(self, index: int, head: bytes) -> None:
        crc = lookalike_crc(head)
        if crc is not None:
            self._lookalikes[index] = crc


def _pieces(payload: Any, start: int, stop: int) -> Iterator[memoryview]:
    if isinstance(payload, Storage):
        return payload._store.pieces(payload, start, stop)
    flat = memoryview(payload) if isinstance(payload, bytes) else bytes_of(payload).data
    return (flat[low:high] for low, high in ranges(start, stop, PIECE))


def _in_memory(payloads: Sequence[Payload]) -> list[Any]:
    """The payloads with each storage read, neighbours in one file together."""
    buffers: list[Any] = list(payloads)
    by_store: dict[Store, list[int]] = {}
    for at, payload in enumerate(payloads):
        if type(payload) is Storage:
            by_store.setdefault(payload._store, []).append(at)
    for store, places in by_store.items():
        found = store.read_many([buffers[at] for at in places], Meter())
        for at, (block, start) in zip(places, found, strict=True):
            buffers[at] = block[start : start + buffers[at].nbytes]
    return buffers
