"""A tensor that is assembled from rectangular chunks, each a tensor somewhere else.

To the rest of ptfmt it is an ordinary tensor on a storage in C order. Every read is turned into
a `Box`, one range for each axis, and goes only to the chunks that the box meets.
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import Array
from ..errors import CorruptError, Error
from ..files.transfer import SPAN, Job, ranges
from ..limits import Limits
from ..storage.gather import gather_into
from ..storage.storage import Storage, Store
from ..storage.view import Shape, View, select
from ..text import quote
from .dense import Tensor
from .signs import resolve_signs

Box = tuple[range, ...]
_PRIME = (1 << 127) - 1


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    open: Callable[[], Any]  # gives its tensor, and is called only when that is needed


class ChunkStore(Store):
    """One storage, that of `whole`."""

    piece = SPAN  # each piece visits every chunk that it meets, so large ones pay

    def __init__(self, whole: View, chunks: Sequence[Chunk], limits: Limits) -> None:
        self.limits = limits
        self._whole = whole
        self._chunks = sorted((c for c in chunks if 0 not in c.sizes), key=lambda c: c.offsets)
        self._opened: dict[int, Tensor] = {}
        self.is_covered = _tiles(whole.shape, self._chunks)
        corners = [(chunk.offsets, chunk.sizes) for chunk in self._chunks]
        table = np.array(corners, np.int64).reshape(len(corners), 2, len(whole.shape))
        self._lows, self._highs = table[:, 0], table[:, 0] + table[:, 1]

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        if not self.is_covered:
            cause = (
                f"its chunks do not cover its shape {quote(self._whole.shape)} exactly once; "
                "some rank's part is probably missing from the checkpoint"
            )
            raise self.blame(storage, CorruptError(cause))

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self._read_range(storage, start, out, set())

    def read_jobs(self, storage: Storage, start: int, out: memoryview) -> list[Job]:
        def read() -> int:  # all at once, so that each chunk is read whole and its CRC checked
            self.read_into(storage, start, out)
            return len(out)

        return [read]

    def gather(self, storage: Storage, view: View, dtype: np.dtype[Any]) -> Array | None:
        box = _box_of(view, self._whole)
        if box is None:
            return None
        self.check_readable(storage, view.nbytes)
        out = np.empty([*map(len, box)], self._whole.dtype._raw)
        self._read_box(storage, box, out, set())
        backwards = tuple(axis for axis, step in enumerate(view.stride) if step < 0)
        values = out.view(dtype).reshape(view.shape)
        return np.flip(values, backwards) if backwards else values

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        """A pass over the whole checks every chunk's CRC, if need be in a pass of its own."""
        self.check_readable(storage, 0)
        buffer = np.empty(min(self.piece, stop - start), np.uint8).data
        checked: set[int] = set()
        for low, high in ranges(start, stop, self.piece):
            self._read_range(storage, low, buffer[: high - low], checked)
            yield buffer[: high - low]
        for number in range(len(self._chunks)) if stop - start == storage.nbytes else ():
            stored = self._chunk(storage, number).storage
            if number not in checked and stored._store.is_checked(stored):
                with self._blaming(storage, number):
                    deque(stored._stream(), maxlen=0)

    def is_checked(self, storage: Storage) -> bool:
        self.check_readable(storage, 0)
        stored = (self._chunk(storage, number).storage for number in range(len(self._chunks)))
        return all(part._store.is_checked(part) for part in stored)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        tensors = [self._chunk(storage, number) for number in range(len(self._chunks))]
        chunks = [
            chunk._replace(open=partial(_given, tensor))
            for chunk, tensor in zip(self._chunks, tensors, strict=True)
        ]
        return ChunkStore(self._whole, chunks, self.limits), 0

    def _read_range(self, storage: Storage, start: int, out: memoryview, checked: set[int]) -> None:
        self.check_readable(storage, 0)
        raw = self._whole.dtype._raw
        first, skipped = divmod(start, raw.itemsize)
        if skipped or len(out) % raw.itemsize:
            padded = bytearray(skipped + len(out) + -(skipped + len(out)) % raw.itemsize)
            self._read_range(storage, start - skipped, memoryview(padded), checked)
            out[:] = padded[skipped : skipped + len(out)]
            return
        flat = np.frombuffer(out, np.uint8).view(raw)
        for box in _boxes(self._whole.shape, first, first + len(flat)):
            count = math.prod(map(len, box))
            self._read_box(storage, box, flat[:count].reshape([*map(len, box)]), checked)
            flat = flat[count:]

    def _read_box(self, storage: Storage, box: Box, out: Array, checked: set[int]) -> None:
        """`checked` collects the chunks whose storages were read whole, CRC and all."""
        near = (self._lows <= [axis[-1] for axis in box]) & (self._highs > [a[0] for a in box])
        for number in np.flatnonzero(near.all(axis=1)).tolist():
            chunk = self._chunks[number]
            overlaps = [*map(_overlap, box, chunk.offsets, chunk.sizes)]
            index: Any = (*(in_box for in_box, _ in overlaps), ...)
            target = out[index]
            if not target.size:
                continue
            tensor = self._chunk(storage, number)
            part = select(tensor._view, tuple(in_chunk for _, in_chunk in overlaps))
            assert part is not None  # slices are basic indices
            with self._blaming(storage, number):
                gather_into(tensor.storage, part, target)
            if part.nbytes == tensor.storage.nbytes == part.byte_range[1]:
                checked.add(number)
            if tensor._conj or tensor._neg:
                values = target.view(tensor.dtype)
                values[...] = resolve_signs(values, tensor._conj, tensor._neg)

    def _chunk(self, storage: Storage, number: int) -> Tensor:
        if number not in self._opened:
            chunk, dtype = self._chunks[number], self._whole.dtype
            with self._blaming(storage, number):
                found = chunk.open()
                if type(found) is not Tensor or (found._dtype, found.shape) != (dtype, chunk.sizes):
                    raise CorruptError(f"it should be a tensor of {dtype.name} {chunk.sizes}")
            self._opened[number] = found
        return self._opened[number]

    @contextmanager
    def _blaming(self, storage: Storage, number: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.place = f"the chunk at {quote(self._chunks[number].offsets)}"
            raise self.blame(storage, error) from None


def _given(tensor: Tensor) -> Tensor:
    return tensor


def _overlap(axis: range, offset: int, size: int) -> tuple[slice, slice]:
    """Where the part of `axis` that a chunk holds lies in the axis, and in the chunk."""
    first, last = (max(0, -((axis.start - edge) // axis.step)) for edge in (offset, offset + size))
    part = axis[first:last]
    return slice(first, last), slice(part.start - offset, part.stop - offset, part.step)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop`, in C order, as a few boxes."""
    if not shape:
        yield from [()] * (stop - start)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else (stop - start) // row
        if rows:
            yield range(index, index + rows), *map(range, shape[1:])
            start += rows * row
        else:
            end = min(stop - index * row, row)
            yield from ((range(index, index + 1), *box) for box in _boxes(shape[1:], inside, end))
            start += end - inside


def _box_of(view: View, whole: View) -> Box | None:
    """The elements that `view` shows, if indexing `whole` could have picked them."""
    if not view.size or view.dtype.itemsize != whole.dtype.itemsize:
        return None
    first = view.byte_range[0] // view.dtype.itemsize
    corner = [first // step % size for size, step in zip(whole.shape, whole.stride, strict=True)]
    box = [range(start, start + 1) for start in corner]
    axes = iter(range(len(box)))
    for count, stride in zip(view.shape, view.stride, strict=True):
        if count == 1:
            continue
        axis = next(
            (a for a in axes if whole.shape[a] > 1 and whole.stride[a] <= abs(stride)), None
        )
        if axis is None or stride % whole.stride[axis]:
            return None
        step = abs(stride) // whole.stride[axis]
        box[axis] = range(corner[axis], corner[axis] + count * step, step)
        if box[axis][-1] >= whole.shape[axis]:
            return None
    return tuple(box)


def _tiles(shape: Shape, chunks: Sequence[Chunk]) -> bool:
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
