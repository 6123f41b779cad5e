"""Writing the records of a plan to a sink.

The work is cut into jobs, listed in file order. A run of small records is one job and one write.
A large record is as many jobs as its storage cuts it into, and the storage checks its own bytes.
A file takes the jobs from several threads in any order; a stream takes them one by one.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from .._dtypes import Array
from .._io.crc import crc_function
from .._io.sink import Sink
from .._io.threads import PIECE, Job, Meter, run_jobs
from .._limits import KiB
from .._storage.arrays import bytes_of
from .._storage.storage import SMALL, Storage
from .._storage.transfer import read_all
from . import records
from .planner import VERSION, Plan
from .records import DESCRIPTOR_SIGNATURE
from .serialization_id import lookalike_crc, serialization_id

Payload = bytes | Array | Storage | None
"""An array's memory is written as it is. None reserves the space, and gets a CRC of 0."""

_FRAMING = 64  # about the bytes around a payload, besides its padding
_MIN_HOLE = 4 * KiB  # a shorter one frees no disk block
_MIN_UNJOINED = 8 * KiB  # records that are shorter on average are cheaper to join than to list
_MIN_OVERLAPPED = 4 * PIECE  # batches of fewer bytes in all do not repay starting threads


class ArchiveWriter:
    """Writes the records of `plan` in order. The plan may still grow between calls."""

    def __init__(self, sink: Sink, plan: Plan, meter: Meter | None = None) -> None:
        self._sink = sink
        self._plan = plan
        self._meter = meter
        self._crcs: list[int] = []
        self._lookalikes: dict[int, int] = {}
        self._preparing: AbstractContextManager[Any] = nullcontext()

    def write(self, payloads: Sequence[Payload]) -> None:
        """Write the plan's next records."""
        first = len(self._crcs)
        self._crcs += [0] * len(payloads)
        if not payloads:
            return
        if self._plan.end - self._plan.headers[first] <= SMALL:  # too little to share out
            moved = self._write_batch(first, payloads)
            if self._meter is not None:
                self._meter.advance(moved)
            return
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
        # A batch is prepared in Python, where threads only get in each other's way. So if batches
        # are the bulk of the work, one is prepared at a time, while the others are being written.
        overlap = bulk <= PIECE and _repays_overlap(self._plan.sizes[first:], payloads)
        self._preparing = threading.Lock() if overlap else nullcontext()
        run_jobs(jobs, self._meter, parallel=self._sink.positional and (overlap or bulk > PIECE))
        run_jobs(closers, parallel=False)

    def finish(self) -> None:
        """Write the `CLOSING` records, with which the plan must end, and the directory."""
        plan, crcs, crc32 = self._plan, self._crcs, crc_function()
        first = len(crcs)
        crcs.append(crc32(VERSION[1]))
        names = map(bytes.removeprefix, plan.names[:-1], repeat(plan.prefix))
        identity = serialization_id(tuple(names), plan.sizes[:-1], crcs, self._lookalikes)
        crcs.append(crc32(identity))
        parts = self._framed(first, [VERSION[1], identity])
        self._sink.write_at(plan.headers[first], b"".join([*parts, plan.directory(crcs)]))

    def _framed(self, first: int, buffers: list[Any]) -> list[Any]:
        """The header, the payload and the descriptor of each of some records, in one list."""
        plan, run = self._plan, slice(first, first + len(buffers))
        columns = plan.names[run], plan.headers[run], plan.offsets[run], plan.sizes[run]
        return records.framed(*columns, self._crcs[run], buffers)

    def _groups(self, first: int, payloads: Sequence[Payload]) -> Iterator[tuple[int, int, bool]]:
        """(start, stop, large): one large record, or a batch of about a piece."""
        plan, start, end, room = self._plan, first, first + len(payloads), PIECE
        framing = plan.alignment + _FRAMING
        for index, size in enumerate(plan.sizes[first:end], first):
            if size <= SMALL:
                room -= framing + size
            elif payloads[index - first] is None:
                room -= framing
            else:
                if start < index:
                    yield start, index, False
                yield index, index + 1, True
                start, room = index + 1, PIECE
            if room <= 0:
                yield start, index + 1, False
                start, room = index + 1, PIECE
        if start < end:
            yield start, end, False

    def _write_batch(self, first: int, payloads: Sequence[Payload]) -> int:
        plan, crc32, stop = self._plan, crc_function(), first + len(payloads)
        sizes = plan.sizes[first:stop]
        with self._preparing:
            buffers = _in_memory(payloads)
            self._crcs[first:stop] = [0 if buffer is None else crc32(buffer) for buffer in buffers]
            parts = self._framed(first, buffers)
        position, done, moved = plan.headers[first], 0, sum(sizes)
        for at, buffer in enumerate(buffers):
            if buffer is not None:
                if buffer[:4] == DESCRIPTOR_SIGNATURE:
                    self._note_lookalike(first + at, bytes(buffer[:8]))
                continue
            size = sizes[at]
            moved -= size
            if size < _MIN_HOLE:
                parts[3 * at + 1] = bytes(size)
            else:
                self._sink.write_at(position, b"".join(parts[done : 3 * at + 1]))
                position, done = plan.offsets[first + at] + size, 3 * at + 2
        if moved >= _MIN_UNJOINED * len(sizes):
            self._sink.write_parts(position, parts[done:])
        else:
            self._sink.write_at(position, b"".join(parts[done:]))
        return moved

    def _large_jobs(self, index: int, payload: Payload) -> list[Job]:
        """The header, then spans of the payload, and last the descriptor."""
        plan, sink = self._plan, self._sink
        offset, size = plan.offsets[index], plan.sizes[index]

        def write_header() -> int:
            sink.write_at(plan.headers[index], self._framed(index, [None])[0])
            return 0

        def write_piece(start: int, piece: memoryview) -> None:
            if start == 0:
                self._note_lookalike(index, bytes(piece[:8]))
            sink.write_at(offset + start, piece)
            if self._meter is not None:
                self._meter.advance(len(piece))

        copy = _as_storage(payload)._copy(write_piece)

        def write_descriptor() -> int:
            self._crcs[index] = copy.crc()
            sink.write_at(offset + size, self._framed(index, [None])[2])
            return 0

        def copy_span(job: Job) -> int:
            job()
            return 0  # Its pieces were counted one by one, so that progress shows in a long span.

        return [write_header, *(partial(copy_span, job) for job in copy.jobs), write_descriptor]

    def _note_lookalike(self, index: int, head: bytes) -> None:
        crc = lookalike_crc(head)
        if crc is not None:
            self._lookalikes[index] = crc


def _repays_overlap(sizes: Sequence[int], payloads: Sequence[Payload]) -> bool:
    """Whether writing takes long enough to be worth threads, and any order of reading will do."""
    least = max(_MIN_OVERLAPPED, _MIN_UNJOINED * len(payloads))
    if sum(sizes) < least:
        return False
    if sum(size for size, p in zip(sizes, payloads, strict=False) if p is not None) < least:
        return False
    return all(payload._suits_threads for payload in payloads if type(payload) is Storage)


def _as_storage(payload: Any) -> Storage:
    if isinstance(payload, Storage):
        return payload
    array = np.frombuffer(payload, np.uint8) if isinstance(payload, bytes) else bytes_of(payload)
    return Storage.from_array(array)


def _in_memory(payloads: Sequence[Payload]) -> list[Any]:
    """The payloads with each storage read, neighbours in one file together.

    Arrays are copied, so that they cannot change between their CRC and their write.
    """
    buffers: list[Any] = [p.tobytes() if isinstance(p, np.ndarray) else p for p in payloads]
    storages = {at: payload for at, payload in enumerate(payloads) if type(payload) is Storage}
    if storages:
        placed = read_all(storages.values())
        last = memory = None
        for at, storage in storages.items():
            block, start = placed[storage]
            if memory is None or block is not last:
                last, memory = block, block.data
            buffers[at] = memory[start : start + storage.nbytes]
    return buffers
