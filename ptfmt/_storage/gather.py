"""Reading the elements of a view, and little else, from a storage."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from .._dtypes import Array, Bytes
from .._io.threads import PIECE, SPAN, Job, ranges, run_jobs
from .._limits import KiB, MiB
from .arrays import bytes_of
from .boxes import Box, blocks, slices_of
from .check import Check, check_whole
from .memory import check_addressable, new_array
from .storage import Storage
from .store import DerivedStore
from .tiles import MIN_RUN, TileFile, Tiles, closest_axis, copy_into, is_reordered, run_length
from .view import View

_BLOCK = 32 * MiB  # A transposed view takes one read per column and block, so blocks are large.
_BUFFER = 4 * MiB  # what is read in the storage's order before it is put in another
_MAX_ROWS = 1 << 14  # in one job, which Ctrl-C cannot interrupt
_MIN_SHARED_ROW = 8 * KiB
_MAX_NESTING = 2  # of tiles that are made from tiles, since each level holds one in memory

_nesting = threading.local()


def gather(storage: Storage, view: View, dtype: np.dtype[Any]) -> Array:
    """The elements of `view`. Repeated ones stay repeated, so this never outgrows the storage."""
    store = storage._store
    store.require(storage, view)
    mapped = store.map(storage)
    if mapped is not None:
        if store.file is not None:  # An edit would show in later reads, but never be saved.
            check_whole(storage, reports=True)
            mapped.flags.writeable = False
        return view.on(mapped, dtype)
    distinct = view.without_repeats()
    nbytes, (low, high) = distinct.nbytes, view.byte_range
    check = Check(storage if nbytes == storage.nbytes else None, reports=True)
    if high - low <= nbytes:
        span = new_array((high - low,))
        if high > low:
            check.read(storage, low, span.data)
        else:
            storage._check_readable()
        check.finish()
        return view.on(span, dtype, -low)
    check_addressable(view.shape, dtype.itemsize)
    out = new_array(distinct.shape, dtype)
    _fill(storage, *in_storage_order(distinct, out.view(view.dtype._raw)), check)
    check.finish()
    if distinct.shape == view.shape:
        return out
    strides = [size if step else 0 for size, step in zip(out.strides, view.stride, strict=True)]
    return np.ndarray(view.shape, dtype, bytes_of(out), 0, tuple(strides))


def gather_into(storage: Storage, view: View, out: Array, check: Check) -> None:
    """Copy the elements of `view` into an array of its shape, in bounded memory."""
    storage._store.require(storage, view)
    if view.size:
        _fill(storage, *in_storage_order(view, out.view(view.dtype._raw)), check)


class Tiling:
    """The tiles of the transposed views that one read meets. Threads may share it."""

    def __init__(self) -> None:
        self._file = TileFile(_BLOCK)
        self._tiles: dict[Hashable, Tiles | None] = {}

    @staticmethod
    def of(check: Check) -> Tiling:
        """It lasts, with any temporary file, until the check is finished."""
        tiling: Tiling = check.kept.get(Tiling) or check.kept.setdefault(Tiling, Tiling())
        return tiling

    def tiles_for(self, storage: Storage, view: View, box: Box) -> Tiles | None:
        """Tiles, if they are quicker. The first box decides, since the last may be small."""
        if getattr(_nesting, "depth", 0) >= _MAX_NESTING or not is_reordered(view):
            return None
        key = storage, view
        if key not in self._tiles:
            pays = _needs_tiles(storage, view.without_repeats(), view.part(slices_of(box)))
            self._tiles.setdefault(key, Tiles(view, _BLOCK // 2, self._file) if pays else None)
        return self._tiles[key]


def tile_reader(storage: Storage, check: Check) -> Callable[[View, Array], None]:
    def read(part: View, tile: Array) -> None:
        depth = getattr(_nesting, "depth", 0)
        _nesting.depth = depth + 1
        try:
            gather_into(storage, part, tile, check)
        finally:
            _nesting.depth = depth

    return read


def _needs_tiles(storage: Storage, view: View, part: View) -> bool:
    hints, part = storage._hints, part.without_repeats()
    if view.nbytes <= PIECE or part.size == view.size or _in_memory(storage) is not None:
        return False
    # Where a read is a request, or starts from the beginning, no run is long enough.
    if run_length(part) >= MIN_RUN and not (hints.remote or hints.sequential):
        return False
    return storage.has_data or storage._is_filled(view)  # A tile may take more than was asked for.


def in_storage_order(view: View, out: Array) -> tuple[View, Array]:
    """Flip and reorder the axes of both alike, so that C order runs forward in the storage."""
    axes = view.storage_order()
    flips: list[Any] = [slice(None, None, -1 if step < 0 else 1) for step in view.stride]
    out = out[(*flips, ...)].transpose(axes).squeeze()
    stride = tuple(abs(view.stride[axis]) for axis in axes if view.shape[axis] != 1)
    return View(view.dtype, out.shape, stride, view.byte_range[0] // view.dtype.itemsize), out


def _fill(storage: Storage, view: View, out: Array, check: Check) -> None:
    """Fill `out` from a view in storage order, reading across narrow gaps but not wide ones."""
    store, hints, itemsize = storage._store, storage._hints, view.dtype.itemsize
    low, high = view.byte_range
    if view.is_contiguous and out.flags.c_contiguous:
        check.read(storage, low, bytes_of(out).data)
        return
    mapped = _in_memory(storage)
    if mapped is not None:
        copy_into(out, view.on(mapped, out.dtype))
        check.include(storage)
        return
    is_crosswise = closest_axis(out) not in (None, out.ndim - 1)
    if isinstance(store, DerivedStore) and not is_crosswise and store.read_view(view, out, check):
        return
    is_dense = widest_gap(view) <= hints.gap
    if is_crosswise or not (is_dense or out.flags.c_contiguous):
        for index in blocks(view.shape, max(_BUFFER, hints.piece) // itemsize):
            part = view.part(index)
            buffer = np.empty(part.shape, out.dtype)
            _fill(storage, *in_storage_order(part, buffer), check)
            copy_into(out[index], buffer)
        return
    if is_dense and high - low <= hints.piece:
        span = np.empty(high - low, np.uint8)
        check.read(storage, low, span.data)
        out[...] = view.on(span, out.dtype, -low)
        return
    count, step = view.shape[0], view.stride[0]
    row = View(view.dtype, view.shape[1:], view.stride[1:], view.offset)
    rows_per_piece = (hints.piece - (row.byte_range[1] - low)) // (step * itemsize) + 1
    if is_dense and rows_per_piece > 1:
        for first, last in ranges(0, count, rows_per_piece):
            part = view._replace(shape=(last - first, *row.shape), offset=row.offset + first * step)
            _fill(storage, part, out[first:last], check)
    elif row.is_contiguous and out.flags.c_contiguous:
        _fill_rows(storage, low, step * itemsize, bytes_of(out).reshape(count, -1), check)
    else:
        for at in range(count):
            _fill(storage, row._replace(offset=row.offset + at * step), out[at, ...], check)


def _fill_rows(storage: Storage, start: int, step: int, rows: Array, check: Check) -> None:
    """Fill each row of a matrix of bytes with one read. The rows lie `step` apart."""
    hints, (count, length) = storage._hints, rows.shape
    # In a whole read, these rows may be all that is needed for the CRC.
    if length > hints.piece or (check.root is not None and storage._checksum is not None):
        for number, row in enumerate(rows):
            check.read(storage, start + number * step, row.data)
        return
    if step >= length and check.sweep(storage, partial(_take_rows, start, step, rows)):
        return

    def read(first: int, last: int) -> None:
        storage._store.read_rows(storage, start + first * step, step, rows[first:last], check)

    per_job = min(max(SPAN // length, 1), _MAX_ROWS)
    jobs: list[Job] = [partial(read, *cut) for cut in ranges(0, count, per_job)]
    # Threads that make short reads spend their time waiting for the interpreter.
    run_jobs(jobs, hints.threads if length >= _MIN_SHARED_ROW and not hints.sequential else 1)


def _take_rows(start: int, step: int, rows: Array, offset: int, piece: memoryview) -> None:
    """Copy into the rows what lies of them in the piece of their storage at `offset`."""
    data, (count, length) = np.frombuffer(piece, np.uint8), rows.shape
    start -= offset
    first = max(-(start // step), 0)
    stop = min((len(data) - length - start) // step + 1, count)
    if first < stop:
        shape = stop - first, length
        rows[first:stop] = np.ndarray(shape, np.uint8, data, start + first * step, (step, 1))
    for cut in (first - 1, stop):  # These may lie across the ends of the piece.
        at = start + cut * step
        low, high = max(at, 0), min(at + length, len(data))
        if 0 <= cut < count and low < high:
            rows[cut, low - at : high - at] = data[low:high]


def _in_memory(storage: Storage) -> Bytes | None:
    """The bytes, if they can be had without a read, and no check needs to see them go by."""
    mapped = storage._store.map(storage)
    return None if mapped is None or storage._has_checksum else mapped


def widest_gap(view: View) -> int:
    widest, extent = 0, 1
    for size, step in zip(reversed(view.shape), reversed(view.stride), strict=True):
        widest = max(widest, step - extent)
        extent += (size - 1) * step
    return widest * view.dtype.itemsize
