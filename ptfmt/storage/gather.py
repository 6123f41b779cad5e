"""Reading the elements of a view, and little else, from a storage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array
from ..files.transfer import ranges
from ..limits import MiB
from .arrays import bytes_of
from .boxes import blocks
from .storage import Check, Storage
from .view import View

_BLOCK = 32 * MiB  # A transposed view takes one read per column and block, so blocks are large.
_PIECE = 1 << 18  # elements that are put into C order at a time, so that they stay in the cache


def gather(storage: Storage, view: View, dtype: np.dtype[Any]) -> Array:
    """The elements of `view`. Repeated ones stay repeated, so this never outgrows the storage."""
    mapped = storage._store.map(storage)
    if mapped is not None:
        storage._check_readable()
        return view.on(mapped, dtype)
    storage = storage._store.for_view(storage, view)
    distinct = view.without_repeats()
    low, high = view.byte_range
    if high - low <= distinct.nbytes:
        return view.on(storage._read(low, high), dtype, -low)
    storage._store.check_readable(storage, distinct.nbytes)
    out = np.empty(distinct.shape, dtype)
    _fill(storage, *in_storage_order(distinct, out.view(view.dtype._raw)), None)
    storage._check_readable()  # Once for all the rows, it finds a file that changed meanwhile.
    if distinct.shape == view.shape:
        return out
    strides = [size if step else 0 for size, step in zip(out.strides, view.stride, strict=True)]
    return np.ndarray(view.shape, dtype, bytes_of(out), 0, tuple(strides))


def gather_into(storage: Storage, view: View, out: Array, check: Check | None = None) -> None:
    """Copy the elements of `view` into an array of its shape, in bounded memory.

    Like a read of a range, it is checked if it takes the whole storage, or else by `check`.
    """
    storage._check_readable()
    if not view.size:
        return
    view, raw = in_storage_order(view, out.view(view.dtype._raw))
    is_whole = view.is_contiguous and view.nbytes == storage.nbytes
    if check is None and is_whole and not raw.flags.c_contiguous:
        check = Check(storage, thorough=False)
        _fill(storage, view, raw, check)
        check.finish(storage)
    else:
        _fill(storage, view, raw, check)
        if check is None:
            storage._check_readable()


def stream_view(storage: Storage, view: View) -> Iterator[memoryview]:
    """The bytes of a view's elements in C order, in pieces that last until the next.

    A CRC covers a whole storage, so all of that is checked before the stream ends.
    """
    storage._check_readable()
    if not view.size:
        return
    if view.is_contiguous and view.nbytes == storage.nbytes:
        yield from storage._stream()
        return
    check = Check()
    if view.is_contiguous:
        yield from storage._store.pieces(storage, *view.byte_range, check)
    else:
        for index in blocks(view.shape, _BLOCK // view.dtype.itemsize):
            yield from _reordered(storage, view.part(index), check)
    check.finish(storage)


def _reordered(storage: Storage, view: View, check: Check) -> Iterator[memoryview]:
    """Read in the storage's order, which takes the fewest calls, and hand out in C order."""
    axes = view.storage_order()
    stored = view.without_repeats().permuted(axes)
    block = np.empty(stored.shape, view.dtype._raw)
    gather_into(storage, stored, block, check)
    values = np.broadcast_to(block.transpose(np.argsort(axes)), view.shape)
    for index in blocks(view.shape, _PIECE):
        yield bytes_of(values[index].copy()).data


def in_storage_order(view: View, out: Array) -> tuple[View, Array]:
    """Flip and reorder the axes of both alike, so that C order runs forward in the storage."""
    axes = view.storage_order()
    flips: list[Any] = [slice(None, None, -1 if step < 0 else 1) for step in view.stride]
    out = out[(*flips, ...)].transpose(axes).squeeze()
    stride = tuple(abs(view.stride[axis]) for axis in axes if view.shape[axis] != 1)
    return View(view.dtype, out.shape, stride, view.byte_range[0] // view.dtype.itemsize), out


def _fill(storage: Storage, view: View, out: Array, check: Check | None) -> None:
    """Fill `out` from a view in storage order, reading across narrow gaps but not wide ones."""
    store, itemsize = storage._store, view.dtype.itemsize
    low, high = view.byte_range
    if view.is_contiguous and out.flags.c_contiguous:
        storage._read_into(low, bytes_of(out).data, check)
        return
    if store.gather_into(storage, view, out, check):
        return
    is_dense = _widest_gap(view) <= store.gap
    if is_dense and high - low <= store.piece:
        span = np.empty(high - low, np.uint8)
        storage._read_into(low, span.data, check)
        out[...] = view.on(span, out.dtype, -low)
        return
    count, step = view.shape[0], view.stride[0]
    row = View(view.dtype, view.shape[1:], view.stride[1:], view.offset)
    rows_per_piece = (store.piece - (row.byte_range[1] - low)) // (step * itemsize) + 1
    if is_dense and rows_per_piece > 1:
        for first, last in ranges(0, count, rows_per_piece):
            part = view._replace(shape=(last - first, *row.shape), offset=row.offset + first * step)
            _fill(storage, part, out[first:last], check)
    elif row.is_contiguous and out.flags.c_contiguous:
        flat, length, read_into = bytes_of(out).data, row.nbytes, storage._read_into
        for at in range(0, len(flat), length):
            read_into(low, flat[at : at + length], check)
            low += step * itemsize
    else:
        for at in range(count):
            _fill(storage, row._replace(offset=row.offset + at * step), out[at, ...], check)


def _widest_gap(view: View) -> int:
    widest, extent = 0, 1
    for size, step in zip(reversed(view.shape), reversed(view.stride), strict=True):
        widest = max(widest, step - extent)
        extent += (size - 1) * step
    return widest * view.dtype.itemsize
