"""Storages that were written on a big-endian machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import Error
from ..files.transfer import Job
from ..limits import Limits
from ..storage.storage import Storage, Store
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..tree.survey import Survey


class SwappedStore(Store):
    """Reverses the bytes of each number that `inner` supplies. Slots are those of `inner`.

    The size of a number is `width`, or else that of the storage's dtype.
    """

    def __init__(self, inner: Store, width: int | None = None) -> None:
        self.inner = inner
        self.width = width
        self.file, self.limits = inner.file, inner.limits
        self.parallel, self.piece, self.gap = inner.parallel, inner.piece, inner.gap

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        width, stop = self._width(storage), start + len(out)
        low, high = start - start % width, min(stop + -stop % width, storage.nbytes)
        numbers = out if (low, high) == (start, stop) else memoryview(bytearray(high - low))
        with self._unswapped(storage) as stored:
            stored._read_into(low, numbers)
        _swap(numbers, width)
        if numbers is not out:
            out[:] = numbers[start - low : stop - low]

    def read_jobs(self, storage: Storage, start: int, out: memoryview) -> list[Job]:
        def read() -> int:  # in one piece, since the CRC is that of the bytes as they are stored
            self.read_into(storage, start, out)
            return len(out)

        return [read]

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        if stop - start < storage.nbytes:
            yield from super().pieces(storage, start, stop)
            return
        with self._unswapped(storage) as stored:
            for piece in stored._stream():
                _swap(piece, self._width(storage))
                yield piece

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        self.inner.check_readable(storage, nbytes)

    def is_sequential(self, storage: Storage) -> bool:
        return self.inner.is_sequential(storage)

    def is_checked(self, storage: Storage) -> bool:
        return self.inner.is_checked(storage)

    def place(self, storage: Storage) -> str | None:
        return self.inner.place(storage)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        inner, slot = self.inner.portable(storage)
        return SwappedStore(inner, self.width), slot

    def _width(self, storage: Storage) -> int:
        return self.width or (storage.dtype._swap_width if storage.dtype else 1)

    @contextmanager
    def _unswapped(self, storage: Storage) -> Iterator[Storage]:
        try:
            yield Storage(self.inner, storage._slot, storage.nbytes, storage.dtype, storage.device)
        except Error as error:
            raise self.blame(storage, error) from None


def _swap(data: memoryview, width: int) -> None:
    if width > 1:
        np.frombuffer(data, f"u{width}", len(data) // width).byteswap(inplace=True)


def settle_widths(tree: Any, limits: Limits) -> None:
    """Swap each untyped storage by the dtype of the tensors on it, which torch fails to do.

    Tensors of different widths can no longer share their bytes, so each width gets a storage.
    """
    settled: dict[Storage, dict[int, Storage]] = {}
    stores: dict[tuple[Store, int], Store] = {}
    for tensor in _dense_tensors(Survey(tree, limits).tensor_likes):
        storage, store, width = tensor.storage, tensor.storage._store, tensor._dtype._swap_width
        if not isinstance(store, SwappedStore):
            continue
        by_width = settled.setdefault(storage, {})
        if width not in by_width:
            own = storage
            if by_width:
                own = Storage(store, storage._slot, storage.nbytes, storage.dtype, storage.device)
            if width != store._width(own):
                own._store = stores.setdefault((store, width), SwappedStore(store.inner, width))
                own._store.tag = store.tag
            by_width[width] = own
        tensor.storage = by_width[width]


def _dense_tensors(holders: list[Any]) -> Iterator[Tensor]:
    for holder in {id(holder): holder for holder in holders}.values():
        if isinstance(holder, BaseTensor):
            yield from (p for p in (holder, *holder._parts().values()) if isinstance(p, Tensor))
