"""The bytes of tensors, for the writer of a flat format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

from .._errors import Error
from .._io.sink import Sink
from .._io.threads import Job, Meter
from .._storage.arrays import bytes_of
from .._storage.transfer import Receiver, transfer
from .._tensors.dense import Tensor
from .._tensors.streaming import chunks, values_of


class TensorValues:
    """A `flat.Values`."""

    def __init__(self, tensors: Mapping[str, Tensor], meter: Meter) -> None:
        self._tensors = tensors
        self._meter = meter

    def pieces(self, name: str) -> Iterator[memoryview]:
        try:
            for chunk in chunks(self._tensors[name]):
                yield bytes_of(chunk).data
                self._meter.advance(chunk.nbytes)
        except Error as error:
            raise _named(error, self._tensors[name], name) from None

    def write_in_a_row(self, sink: Sink, offset: int, names: Iterable[str]) -> None:
        row = _Row(sink, offset, {name: self._tensors[name] for name in names})
        transfer(row.storages, row, self._meter)


class _Row(Receiver):
    """Writes tensors end to end."""

    writes = True

    def __init__(self, sink: Sink, offset: int, tensors: dict[str, Tensor]) -> None:
        self.in_order = not sink.positional
        self.storages = list(map(values_of, tensors.values()))
        self._sink = sink
        self._tensors = tensors
        self._offsets = list(accumulate((s.nbytes for s in self.storages), initial=offset))

    def take_batch(self, first: int, placed: list[Any]) -> Job:
        pairs = zip(self.storages[first : first + len(placed)], placed, strict=True)
        data = b"".join([block.data[start : start + s.nbytes] for s, (block, start) in pairs])
        return partial(self._sink.write_at, self._offsets[first], data)

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        self._sink.write_at(self._offsets[index] + start, piece)

    def accepts_fault(self, index: int, error: Error) -> bool:
        name = list(self._tensors)[index]
        _named(error, self._tensors[name], name)
        return False


def _named(error: Error, tensor: Tensor, name: str) -> Error:
    """A tensor from a file has its name there. One in a tree has only the new one."""
    return error.at(file=tensor._file, tensor=tensor._name).at(tensor=name)
