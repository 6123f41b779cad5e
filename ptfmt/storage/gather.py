"""Reading the elements of a view, and little else, from a storage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array
from ..files.transfer import ranges
from .arrays import bytes_of
from .storage import Storage
from .view import View


def gather(storage: Storage, view: View, dtype: np.dtype[Any]) -> Array:
    """The elements of `view`. Repeated ones stay repeated, so this never outgrows the storage."""
    store = storage._store
    mapped = store.map(storage)
    if mapped is not None:
        return view.on(mapped, dtype)
    special = store.gather(storage, view, dtype)
    if special is not None:
        return special
    distinct = _without_repeats(view)
    low, high = view.byte_range
    if high - low <= distinct.nbytes:
        return view.on(storage._read(low, high), dtype, -low)
    store.check_readable(storage, distinct.nbytes)
    out = np.empty(distinct.shape, dtype)
    _fill(storage, *_in_storage_order(distinct, out.view(view.dtype._raw)))
    if distinct.shape == view.shape:
        return out
    strides = [size if step else 0 for size, step in zip(out.strides, view.stride, strict=True)]
    return np.ndarray(view.shape, dtype, bytes_of(out), 0, tuple(strides))


def gather_into(storage: Storage, view: View, out: Array) -> None:
    """Copy the elements of `view` into an array of its shape, in bounded memory."""
    storage._store.check_readable(storage, 0)
    if not view.size:
        return
    view, raw = _in_storage_order(view, out.view(view.dtype._raw))
    low, high = view.byte_range
    if view.is_contiguous and raw.flags.c_contiguous:
        storage._read_into(low, bytes_of(raw).data)
    elif view.is_contiguous and high - low == storage.nbytes:
        _scatter(storage, raw)
    else:
        _fill(storage, view, raw)


def blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover `shape` in C order, each picking at most `most` elements."""
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= most:
        axis -= 1
        inner *= shape[axis]
    if axis == 0 or 0 in shape:
        yield (...,)
        return
    for outer in np.ndindex(shape[: axis - 1]):
        for low, high in ranges(0, shape[axis - 1], most // inner):
            yield (*outer, slice(low, high))


def _without_repeats(view: View) -> View:
    sizes = zip(view.shape, view.stride, strict=True)
    return view._replace(shape=tuple(size if step else min(size, 1) for size, step in sizes))


def _in_storage_order(view: View, out: Array) -> tuple[View, Array]:
    """Flip and reorder the axes of both alike, so that C order runs forward in the storage."""
    axes = sorted(range(out.ndim), key=lambda axis: -abs(view.stride[axis]))
    flips: list[Any] = [slice(None, None, -1 if step < 0 else 1) for step in view.stride]
    out = out[(*flips, ...)].transpose(axes).squeeze()
    stride = tuple(abs(view.stride[axis]) for axis in axes if view.shape[axis] != 1)
    return View(view.dtype, out.shape, stride, view.byte_range[0] // view.dtype.itemsize), out


def _scatter(storage: Storage, out: Array) -> None:
    """Spread a whole storage over a strided array. Going by its stream checks the CRC."""
    stream = storage._stream()
    held = bytearray()
    for index in blocks(out.shape, storage._store.piece // out.itemsize):
        target = out[index]
        while len(held) < target.nbytes:
            held += next(stream)
        target[...] = np.frombuffer(held[: target.nbytes], out.dtype).reshape(target.shape)
        del held[: target.nbytes]
    next(stream, None)


def _fill(storage: Storage, view: View, out: Array) -> None:
    """Fill `out` from a view in storage order, reading across narrow gaps but not wide ones."""
    store, itemsize = storage._store, view.dtype.itemsize
    low, high = view.byte_range
    if view.is_contiguous and out.flags.c_contiguous:
        store.read_into(storage, low, bytes_of(out).data)
        return
    if high - low <= store.piece and _widest_gap(view) <= store.gap:
        span = np.empty(high - low, np.uint8)
        store.read_into(storage, low, span.data)
        out[...] = view.on(span, out.dtype, -low)
        return
    count, step = view.shape[0], view.stride[0]
    row = View(view.dtype, view.shape[1:], view.stride[1:], view.offset)
    rows_per_piece = (store.piece - (row.byte_range[1] - low)) // (step * itemsize) + 1
    if rows_per_piece > 1 and _widest_gap(view) <= store.gap:
        for first, last in ranges(0, count, rows_per_piece):
            part = view._replace(shape=(last - first, *row.shape), offset=row.offset + first * step)
            _fill(storage, part, out[first:last])
    elif row.is_contiguous and out.flags.c_contiguous:
        flat, length = bytes_of(out).data, row.nbytes
        for at in range(count):
            store.read_into(storage, low + at * step * itemsize, flat[at * length :][:length])
    else:
        for at in range(count):
            _fill(storage, row._replace(offset=row.offset + at * step), out[at, ...])


def _widest_gap(view: View) -> int:
    widest, extent = 0, 1
    for size, step in zip(reversed(view.shape), reversed(view.stride), strict=True):
        widest = max(widest, step - extent)
        extent += (size - 1) * step
    return widest * view.dtype.itemsize
