"""Going through all the elements of a tensor, checked, in memory that does not grow with it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ..dtypes import Array
from ..files.temporary import Scratch
from ..limits import Budget, Limits, MiB
from ..storage.arrays import bytes_of
from ..storage.gather import blocks, gather
from ..storage.sources import SourceStore
from ..storage.storage import Storage
from ..storage.view import View, select
from .base import BaseTensor
from .dense import Tensor, storages_of
from .signs import resolve_signs

CHUNK = 1 << 18  # elements: a few temporary arrays of this length stay in the processor's cache
_BLOCK = 32 * MiB  # a transposed tensor takes one read per column and block, so these are large


class Streamer:
    """Streams the tensors of one job, on one thread.

    A CRC covers a whole storage, so one that a tensor shows only in part or out of order is first
    read through, once. Otherwise damage would be copied into a file with a valid checksum.
    """

    def __init__(self) -> None:
        self._checked: dict[Hashable, tuple[Storage, Storage]] = {}
        self._scratch: Scratch | None = None

    def chunks(self, tensor: Tensor) -> Iterator[Array]:
        """The bits of the values in C order, `CHUNK` at a time. Each lasts until the next."""
        dtype = tensor._dtype
        with tensor._named_in_errors():
            for chunk in _regroup(self._pieces(tensor), CHUNK * dtype.itemsize):
                if tensor._conj or tensor._neg:
                    chunk = resolve_signs(chunk.view(dtype.numpy), tensor._conj, tensor._neg)
                yield chunk.view(dtype._raw)

    def _pieces(self, tensor: Tensor) -> Iterator[Any]:
        storage, view = tensor.storage, tensor._view
        storage._store.check_readable(storage, 0)
        if not view.size:
            return
        if view.is_contiguous and view.nbytes == storage.nbytes:
            yield from storage._stream()
            return
        storage = self.checked(storage)
        if view.is_contiguous:
            yield from storage._store.pieces(storage, *view.byte_range)
            return
        for index in blocks(view.shape, _BLOCK // view.dtype.itemsize):
            yield from _reordered(storage, select(view, index) or view)

    def checked(self, storage: Storage) -> Storage:
        """The same bytes, known to match their CRC and quick to read in any order."""
        if storage._identity not in self._checked:
            store, ready = storage._store, storage
            if store.is_sequential(storage):
                self._scratch = self._scratch or Scratch()
                start = self._scratch.append(storage._stream())
                ready = Storage(SourceStore(self._scratch, store.limits), start, storage.nbytes)
            elif store.is_checked(storage):
                for _ in storage._stream():
                    pass
            self._checked[storage._identity] = storage, ready  # an identity needs its owner alive
        return self._checked[storage._identity][1]


def _reordered(storage: Storage, view: View) -> Iterator[Array]:
    """Read in the storage's order, which takes the fewest calls, and hand out in C order."""
    axes = storage_order(view)
    block = gather(storage, permuted(view, axes), view.dtype._raw).transpose(np.argsort(axes))
    for index in blocks(block.shape, CHUNK):
        yield bytes_of(block[index].copy())


def _regroup(pieces: Iterable[Any], length: int) -> Iterator[Array]:
    """The same bytes in runs of `length`, but for the last. It copies only across seams."""
    held = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            wanted = length - len(held)
            part, rest = rest[:wanted], rest[wanted:]
            if len(part) == length:
                yield np.frombuffer(part, np.uint8)
                continue
            held += part
            if len(held) == length:
                yield np.frombuffer(held, np.uint8)
                held = bytearray()
    if held:
        yield np.frombuffer(held, np.uint8)


def storage_order(view: View) -> list[int]:
    """The axes from the one with the longest step to the one with the shortest."""
    return sorted(range(len(view.shape)), key=lambda axis: -view.stride[axis])


def permuted(view: View, axes: list[int]) -> View:
    shape, stride = (tuple(values[axis] for axis in axes) for values in (view.shape, view.stride))
    return view._replace(shape=shape, stride=stride)


def with_view(tensor: Tensor, view: View) -> Tensor:
    """Another view of the same storage, under the same name and flags."""
    twin = tensor._copy()
    twin._view = view
    return twin


def check_expansion(tensors: Iterable[BaseTensor], limits: Limits | None, what: str) -> None:
    """Refuse to go through far more bytes than are stored: four can be viewed as terabytes."""
    stored: dict[Hashable, int] = {}
    shown = 0
    for tensor in tensors:
        storages = [storage for storage in storages_of(tensor) if storage.has_data]
        stored.update((storage._identity, storage.nbytes) for storage in storages)
        shown += tensor.nbytes if storages else 0
    Budget(limits, sum(stored.values())).expand(shown, what)
