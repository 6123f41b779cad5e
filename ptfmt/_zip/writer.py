"""Writing the records of a plan to a sink.

`transfer` brings the bytes. A run of small records is one write, and a large one is a write for
each piece. A file takes them from several threads in any order; a stream takes them in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from .._dtypes import Array
from .._io.crc import crc_function
from .._io.sink import Sink
from .._io.threads import Job, Meter
from .._limits import KiB
from .._storage.arrays import bytes_of
from .._storage.storage import Storage
from .._storage.store import SMALL, Placed
from .._storage.transfer import Receiver, transfer
from . import records
from .planner import VERSION, Plan
from .records import DESCRIPTOR_SIGNATURE
from .serialization_id import lookalike_crc, serialization_id

Payload = bytes | Array | Storage | None
"""An array's memory is written as it is. None reserves the space, and gets a CRC of 0."""

_MIN_HOLE = 4 * KiB  # a shorter one frees no disk block
_MIN_UNJOINED = 8 * KiB  # records that are shorter on average are cheaper to join than to list


class ArchiveWriter(Receiver):
    """Writes the records of `plan` in order. The plan may still grow between calls."""

    writes = True
    wants_crcs = True

    def __init__(self, sink: Sink, plan: Plan, meter: Meter | None = None) -> None:
        self.in_order = not sink.positional
        self._sink = sink
        self._plan = plan
        self._meter = meter or Meter()
        self._crcs: list[int] = []
        self._lookalikes: dict[int, int] = {}
        self._first = 0  # the record of the first of `_payloads`
        self._payloads: Sequence[Payload] = ()

    def write(self, payloads: Sequence[Payload]) -> None:
        """Write the plan's next records."""
        self._first, self._payloads = len(self._crcs), payloads
        self._crcs += [0] * len(payloads)
        pairs = zip(payloads, self._plan.sizes[self._first :], strict=False)
        sizes = [0 if payload is None else size for payload, size in pairs]
        storages = [
            _as_storage(payload) if size > SMALL or type(payload) is Storage else None
            for payload, size in zip(payloads, sizes, strict=True)
        ]
        try:
            transfer(storages, self, self._meter, sizes)
        finally:
            self._payloads = ()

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

    def take_batch(self, first: int, placed: list[Placed | None]) -> Job:
        payloads = self._payloads[first : first + len(placed)]
        first += self._first
        sizes = self._plan.sizes[first : first + len(placed)]
        # Arrays are copied, so that they cannot change between their CRC and their write.
        buffers: list[Any] = [p.tobytes() if isinstance(p, np.ndarray) else p for p in payloads]
        if any(placed):
            last = memory = None
            for at, place in enumerate(placed):
                if place is not None:
                    block, start = place
                    if memory is None or block is not last:
                        last, memory = block, block.data
                    buffers[at] = memory[start : start + sizes[at]]
        crc32 = crc_function()
        crcs = [0 if buffer is None else crc32(buffer) for buffer in buffers]
        self._crcs[first : first + len(crcs)] = crcs
        return partial(self._write_batch, first, buffers, self._framed(first, buffers))

    def _write_batch(self, first: int, buffers: list[Any], parts: list[Any]) -> None:
        plan = self._plan
        sizes = plan.sizes[first : first + len(buffers)]
        position, done, written = plan.headers[first], 0, sum(sizes)
        for at, buffer in enumerate(buffers):
            if buffer is not None:
                if buffer[:4] == DESCRIPTOR_SIGNATURE:
                    self._note_lookalike(first + at, bytes(buffer[:8]))
                continue
            size = sizes[at]
            written -= size
            if size < _MIN_HOLE:
                parts[3 * at + 1] = bytes(size)
            else:
                self._sink.write_at(position, b"".join(parts[done : 3 * at + 1]))
                position, done = plan.offsets[first + at] + size, 3 * at + 2
        if written >= _MIN_UNJOINED * len(sizes):
            self._sink.write_parts(position, parts[done:])
        else:
            self._sink.write_at(position, b"".join(parts[done:]))

    def buffer_for(self, index: int, start: int, size: int) -> memoryview | None:
        return self._sink.buffer_at(self._plan.offsets[self._first + index] + start, size)

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        index += self._first
        if start == 0:
            self._note_lookalike(index, bytes(piece[:8]))
            self._sink.write_at(self._plan.headers[index], self._framed(index, [None])[0])
        self._sink.write_at(self._plan.offsets[index] + start, piece)

    def end(self, index: int, crc: int | None) -> None:
        index += self._first
        self._crcs[index] = crc or 0
        end = self._plan.offsets[index] + self._plan.sizes[index]
        self._sink.write_at(end, self._framed(index, [None])[2])

    def _note_lookalike(self, index: int, head: bytes) -> None:
        crc = lookalike_crc(head)
        if crc is not None:
            self._lookalikes[index] = crc


def _as_storage(payload: Any) -> Storage:
    if isinstance(payload, Storage):
        return payload
    array = np.frombuffer(payload, np.uint8) if isinstance(payload, bytes) else bytes_of(payload)
    return Storage.from_array(array)
