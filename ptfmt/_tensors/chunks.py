"""A tensor that is assembled from rectangular chunks, each a tensor somewhere else.

To the rest of ptfmt it is an ordinary tensor on a storage in C order. Each read goes only to the
chunks that it meets.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array
from .._errors import CorruptError, Error
from .._lazy.derived import ComputedStore
from .._lazy.signs import resolve_signs
from .._limits import Limits
from .._storage.boxes import Box
from .._storage.gather import gather_into
from .._storage.storage import Check, Storage, Store
from .._storage.view import Shape, View
from .._text import quote
from .dense import Tensor

_PRIME = (1 << 127) - 1


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    open: Callable[[], Any]  # gives its tensor, and is called only when that is needed


def join_chunks(
    whole: View, chunks: Sequence[Chunk], file: str | None, limits: Limits, *, remote: bool
) -> Storage:
    """A storage of `whole` in C order. Reading it raises unless the chunks cover it just once."""
    store = ChunkStore(whole, chunks, file, limits, remote=remote)
    return Storage(store, 0, whole.nbytes, whole.dtype)


def join_tensors(
    whole: View, pieces: Sequence[tuple[Shape, Tensor]], file: str | None, limits: Limits
) -> Storage:
    """`join_chunks`, for tensors that are at hand, each after its offsets."""
    chunks = [Chunk(offsets, tensor.shape, partial(given, tensor)) for offsets, tensor in pieces]
    parts = [tensor.storage for _, tensor in pieces]
    store = ChunkStore(whole, chunks, file, limits, remote=False, parts=parts)
    return Storage(store, 0, whole.nbytes, whole.dtype)


class ChunkStore(ComputedStore):
    """Its parts are the storages of the chunks, each of which is opened only when it is needed."""

    reads_at_once = True  # A chunk is then read in its own order, and checked if it is read whole.

    def __init__(
        self,
        whole: View,
        chunks: Sequence[Chunk],
        file: str | None,
        limits: Limits,
        *,
        remote: bool,
        parts: Sequence[Storage] = (),
    ) -> None:
        """`parts` has the storages of chunks that are open already, which say how to read them."""
        super().__init__(whole.dtype, whole.shape, parts)
        self.file, self.limits = file, limits
        self.remote |= remote
        self._chunks = sorted((c for c in chunks if 0 not in c.sizes), key=lambda c: c.offsets)
        self._opened: dict[int, Tensor] = {}
        self.is_covered = covers_exactly_once(whole.shape, self._chunks)
        corners = [(chunk.offsets, chunk.sizes) for chunk in self._chunks]
        table = np.array(corners, np.int64).reshape(len(corners), 2, len(whole.shape))
        self._lows, self._highs = table[:, 0], table[:, 0] + table[:, 1]

    def compute(self, box: Box, out: Array, check: Check | None) -> None:
        self._check_covered()
        near = (self._lows <= [axis[-1] for axis in box]) & (self._highs > [a[0] for a in box])
        for number in np.flatnonzero(near.all(axis=1)).tolist():
            chunk = self._chunks[number]
            overlaps = [*map(_overlap, box, chunk.offsets, chunk.sizes)]
            index: Any = (*(in_box for in_box, _ in overlaps), ...)
            target = out[index]
            if not target.size:
                continue
            with self._in_chunk(number) as tensor:
                part = tensor._view.part(tuple(in_chunk for _, in_chunk in overlaps))
                gather_into(tensor.storage, part, target, check)
            if tensor._conj or tensor._neg:
                values = target.view(tensor.dtype)
                values[...] = resolve_signs(values, tensor._conj, tensor._neg)

    def finish_parts(self, check: Check) -> None:
        self._check_covered()
        for number in range(len(self._chunks)):
            with self._in_chunk(number) as tensor:
                check.finish(tensor.storage)

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        with self.errors_at(storage):
            self._check_covered()

    def has_checksum(self, storage: Storage) -> bool:
        self.check_readable(storage, 0)
        return all(tensor.storage._has_checksum for tensor in self._tensors(storage))

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        chunks = [
            chunk._replace(open=partial(given, tensor))
            for chunk, tensor in zip(self._chunks, self._tensors(storage), strict=True)
        ]
        return ChunkStore(self.whole, chunks, self.file, self.limits, remote=self.remote), 0

    def _check_covered(self) -> None:
        if not self.is_covered:
            raise CorruptError(
                f"its chunks do not cover its shape {quote(self.whole.shape)} exactly once; "
                "some rank's part is probably missing from the checkpoint"
            )

    def _tensors(self, storage: Storage) -> Iterator[Tensor]:
        for number in range(len(self._chunks)):
            with self.errors_at(storage), self._in_chunk(number) as tensor:
                pass
            yield tensor

    @contextmanager
    def _in_chunk(self, number: int) -> Iterator[Tensor]:
        """Gives a chunk's tensor, and names the chunk in any error."""
        chunk, dtype = self._chunks[number], self.whole.dtype
        try:
            if number not in self._opened:
                found = chunk.open()
                if type(found) is not Tensor or (found._dtype, found.shape) != (dtype, chunk.sizes):
                    raise CorruptError(f"it should be a tensor of {dtype.name} {chunk.sizes}")
                self._opened.setdefault(number, found)
            yield self._opened[number]
        except Error as error:
            error.place = f"the chunk at {quote(chunk.offsets)}"
            raise


def given(tensor: Tensor) -> Tensor:
    """Opens a chunk that is at hand. Unlike a lambda, this can be pickled."""
    return tensor


def _overlap(axis: range, offset: int, size: int) -> tuple[slice, slice]:
    """Where the part of `axis` that a chunk holds lies in the axis, and in the chunk."""
    first, last = (max(0, -((axis.start - edge) // axis.step)) for edge in (offset, offset + size))
    part = axis[first:last]
    return slice(first, last), slice(part.start - offset, part.stop - offset, part.step)


def covers_exactly_once(shape: Shape, chunks: Sequence[Chunk]) -> bool:
    """Whether the chunks cover `shape` exactly once, in linear time.

    Give each coordinate of each axis a random number, and each box the product of the differences
    along its sides. These products add up as areas do, and they add up to the whole's for a
    wrong set of chunks less than once in 2^120 tries.
    """
    if len(chunks) == 1:
        return chunks[0].sizes == shape and not any(chunks[0].offsets)
    generator = random.Random()
    numbers: list[dict[int, int]] = [{} for _ in shape]

    def area(offsets: Shape, sizes: Shape) -> int:
        product = 1
        for axis, low, size in zip(numbers, offsets, sizes, strict=True):
            ends = [axis.setdefault(at, generator.getrandbits(127)) for at in (low, low + size)]
            product = product * (ends[1] - ends[0]) % _PRIME
        return product

    total = sum(area(chunk.offsets, chunk.sizes) for chunk in chunks)
    return total % _PRIME == area((0,) * len(shape), shape)
