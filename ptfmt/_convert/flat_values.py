"""The bytes of tensors, for the writer of a flat format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from .._errors import Error
from .._formats.flat import Appender
from .._io.sink import Sink
from .._io.threads import PIECE, Job, Meter, run_jobs
from .._storage.arrays import bytes_of
from .._storage.storage import SMALL
from .._storage.transfer import read_all
from .._tensors.dense import Tensor
from .._tensors.streaming import chunks


class TensorValues:
    """A `flat.Values`.

    Most tensors are just what their storages hold. Small ones of those are read together, and
    large ones are copied on threads if the sink allows. Any other is streamed.
    """

    def __init__(self, tensors: Mapping[str, Tensor], meter: Meter) -> None:
        self._tensors = tensors
        self._meter = meter

    def pieces(self, name: str) -> Iterator[memoryview]:
        try:
            for chunk in chunks(self._tensors[name]):
                yield bytes_of(chunk).data
                self._meter.advance(chunk.nbytes)
        except Error as error:
            raise self._named(error, name) from None

    def write_in_a_row(self, sink: Sink, offset: int, names: Iterable[str]) -> None:
        file = Appender(sink, offset)
        batch: list[str] = []
        batch_bytes = 0
        jobs: list[Job] = []
        for name in names:
            tensor = self._tensors[name]
            size = tensor._view.nbytes
            is_whole = _is_its_storage(tensor, size)
            is_small = is_whole and size <= SMALL
            if batch and (not is_small or batch_bytes >= PIECE):
                self._write_small(file, batch)
                batch, batch_bytes = [], 0
            if is_small:
                batch.append(name)
                batch_bytes += size
            elif is_whole and size > PIECE and sink.positional and tensor.storage._suits_threads:
                jobs += self._copy_jobs(sink, offset, name)
                file.skip(size)
            else:
                for piece in self.pieces(name):
                    file.write(piece)
            offset += size
        self._write_small(file, batch)
        file.flush()
        run_jobs(jobs, self._meter)

    def _write_small(self, file: Appender, names: list[str]) -> None:
        storages = [self._tensors[name].storage for name in names]
        try:
            placed = read_all(dict.fromkeys(storages))
        except Error as error:
            faulty = (
                n for n, s in zip(names, storages, strict=True) if s._identity == error._storage
            )
            raise self._named(error, next(faulty, names[0])) from None
        for storage in storages:
            buffer, start = placed[storage]
            file.write(buffer.data[start : start + storage.nbytes])
        self._meter.advance(sum(storage.nbytes for storage in storages))

    def _copy_jobs(self, sink: Sink, offset: int, name: str) -> list[Job]:
        def write(start: int, piece: memoryview) -> None:
            sink.write_at(offset + start, piece)
            self._meter.advance(len(piece))

        def run(job: Job) -> int:
            try:
                job()
            except Error as error:
                raise self._named(error, name) from None
            return 0  # Its pieces were counted one by one.

        try:
            copy = self._tensors[name].storage._copy(write)
        except Error as error:
            raise self._named(error, name) from None
        return [partial(run, job) for job in copy.jobs]

    def _named(self, error: Error, name: str) -> Error:
        """A tensor from a file has its name there. One in a tree has only the new one."""
        tensor = self._tensors[name]
        return error.at(file=tensor._file, tensor=tensor._name).at(tensor=name)


def _is_its_storage(tensor: Tensor, size: int) -> bool:
    if tensor._conj or tensor._neg:
        return False
    return 0 < size == tensor.storage.nbytes and tensor._view.is_contiguous
