"""A tensor that is assembled from rectangular chunks, each a tensor somewhere else.

To the rest of ptfmt it is an ordinary tensor on a storage in C order. Each read goes only to the
chunks that it meets.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._errors import CorruptError, Error
from .._lazy.rules import Join, Operand
from .._lazy.store import LazyStore, Schedule, Tie, hints_for
from .._limits import Limits
from .._storage.storage import Storage
from .._storage.store import ReadHints, Store
from .._storage.view import Shape, View
from .._text import quote
from .dense import Tensor

_LOCAL = ReadHints(parallel=True)
_PRIME = (1 << 127) - 1


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    open: Callable[[], Any]  # gives its tensor, and is called only when that is needed


def join_tensors(
    whole: View, pieces: Sequence[tuple[Shape, Tensor]], file: str | None, limits: Limits
) -> Storage:
    """A storage of `whole` in C order, from tensors that cover it, each after its offsets."""
    chunks = [Chunk(offsets, tensor.shape, partial(_given, tensor)) for offsets, tensor in pieces]
    hints = functools.reduce(ReadHints.joined, (t.storage._hints for _, t in pieces), _LOCAL)
    return _join(whole, chunks, file, limits, hints)


def join_chunks(
    whole: View, chunks: Sequence[Chunk], file: str | None, limits: Limits, *, remote: bool
) -> Storage:
    """The same from chunks that are yet to be opened. If they do not cover it, reading raises."""
    return _join(whole, chunks, file, limits, _LOCAL._replace(remote=remote))


def _join(
    whole: View, chunks: Sequence[Chunk], file: str | None, limits: Limits, hints: ReadHints
) -> Storage:
    chunks = sorted((c for c in chunks if 0 not in c.sizes), key=lambda chunk: chunk.offsets)
    store: Store = _Uncovered(whole.shape)
    if covers_exactly_once(whole.shape, chunks):
        store = _ChunkStore(whole, chunks, hints)
    store.file, store.limits = file, limits
    return Storage(store, 0, whole.nbytes, whole.dtype if whole.dtype._storage_class else None)


def _given(tensor: Tensor) -> Tensor:
    return tensor


class _ChunkStore(LazyStore):
    """A join that knows nothing of its operands until it reads them."""

    def __init__(self, whole: View, chunks: Sequence[Chunk], hints: ReadHints) -> None:
        rule = Join([chunk.offsets for chunk in chunks], [chunk.sizes for chunk in chunks])
        super().__init__(rule, whole.dtype, whole.shape, [])
        self.operands = _Operands(whole, chunks)
        self.hints = hints_for(whole, hints, False)
        self._tie = Tie(None)
        self._schedule = Schedule((), whole.dtype.itemsize, None, reorders=True, is_generated=False)


class _Operands(Sequence[Operand]):
    """Each chunk is opened when it is first asked for."""

    def __init__(self, whole: View, chunks: Sequence[Chunk]) -> None:
        self._dtype = whole.dtype
        self._chunks = chunks
        self._opened: dict[int, Operand] = {}

    def __len__(self) -> int:
        return len(self._chunks)

    def __getitem__(self, number: Any) -> Any:
        if number not in self._opened:
            self._opened.setdefault(number, self._open(self._chunks[number]))
        return self._opened[number]

    def _open(self, chunk: Chunk) -> Operand:
        try:
            found = chunk.open()
            if type(found) is not Tensor or (found._dtype, found.shape) != (
                self._dtype,
                chunk.sizes,
            ):
                raise CorruptError(f"it should be a tensor of {self._dtype.name} {chunk.sizes}")
        except Error as error:
            error.place = f"the chunk at {quote(chunk.offsets)}"
            raise
        return Operand(found.storage, found._view, found._conj, found._neg)


class _Uncovered(Store):
    hints = ReadHints(may_lack_data=True)

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def require(self, storage: Storage, view: View | None) -> None:
        cause = f"its chunks do not cover its shape {quote(self._shape)} exactly once"
        advice = "some rank's part is probably missing from the checkpoint"
        raise storage._blame(CorruptError(cause, advice=advice))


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
