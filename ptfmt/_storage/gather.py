"""Reading the elements of a view, and little else, from a storage."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._dtypes import Array, Bytes
from .._io.threads import PIECE, SPAN, Job, ranges, run_jobs
from .._limits import KiB, MiB
from .arrays import bytes_of
from .boxes import Box, blocks, shape_of, slices_of, sub_boxes
from .memory import check_addressable, new_array
from .storage import Check, Storage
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
    check_addressable(view.shape, dtype.itemsize)
    out = new_array(distinct.shape, dtype)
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
        yield from _strided_pieces(storage, view, check)
    check.finish(storage)


def _strided_pieces(storage: Storage, view: View, check: Check) -> Iterator[memoryview]:
    whole, itemsize = tuple(map(range, view.shape)), view.dtype.itemsize
    walk, limit = Walk(), _BLOCK // itemsize
    _, first = next(sub_boxes(whole, limit))
    tiles = walk.tiles_for(storage, view, first)
    if tiles is not None:
        parallel = storage._store.parallel and not storage._store.sequential
        run_jobs(tiles.jobs(tile_reader(storage, check)), parallel=parallel)
        limit = min(limit, SPAN // itemsize)
    buffer = np.empty(min(limit, view.size), view.dtype._raw)
    for _, box in sub_boxes(whole, limit):
        block = buffer[: math.prod(shape_of(box))]
        walk.gather_box(storage, view, box, block.reshape(shape_of(box)), check)
        yield bytes_of(block).data


class Walk:
    """Reads views box by box in C order, in linear time even if they are transposed.

    Any temporary file goes when the walk does. Threads may share a walk.
    """

    def __init__(self) -> None:
        self._file = TileFile(_BLOCK)
        self._tiles: dict[Hashable, Tiles | None] = {}

    @staticmethod
    def of(check: Check | None) -> Walk:
        """The walk that all the reads of a pass share, until `end` is called for it."""
        if check is None:
            return Walk()
        return _walks.get(check) or _walks.setdefault(check, Walk())

    @staticmethod
    def end(check: Check) -> None:
        _walks.pop(check, None)

    def gather_box(self, storage: Storage, view: View, box: Box, out: Array, check: Check) -> None:
        """Copy a box of `view` into an array of its shape."""
        tiles = self.tiles_for(storage, view, box)
        if tiles is None:
            gather_into(storage, view.part(slices_of(box)), out, check)
        else:
            tiles.read(box, out, tile_reader(storage, check))

    def tiles_for(self, storage: Storage, view: View, box: Box) -> Tiles | None:
        """Tiles, if they are quicker. The first box decides, since the last may be small."""
        if getattr(_nesting, "depth", 0) >= _MAX_NESTING or not is_reordered(view):
            return None
        key = storage, view
        if key not in self._tiles:
            pays = _needs_tiles(storage, view.without_repeats(), view.part(slices_of(box)))
            self._tiles.setdefault(key, Tiles(view, _BLOCK // 2, self._file) if pays else None)
        return self._tiles[key]


_walks: WeakKeyDictionary[Check, Walk] = WeakKeyDictionary()


def tile_reader(storage: Storage, check: Check | None) -> Callable[[View, Array], None]:
    def read(part: View, tile: Array) -> None:
        depth = getattr(_nesting, "depth", 0)
        _nesting.depth = depth + 1
        try:
            gather_into(storage, part, tile, check)
        finally:
            _nesting.depth = depth

    return read


def _needs_tiles(storage: Storage, view: View, part: View) -> bool:
    store, part = storage._store, part.without_repeats()
    if view.nbytes <= PIECE or part.size == view.size or _in_memory(storage) is not None:
        return False
    # Where a read is a request, or starts from the beginning, no run is long enough.
    if run_length(part) >= MIN_RUN and not (store.remote or store.sequential):
        return False
    return storage.has_data or storage._is_filled(view)  # A tile may take more than was asked for.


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
    mapped = _in_memory(storage)
    if mapped is not None:
        copy_into(out, view.on(mapped, out.dtype))
        return
    is_crosswise = closest_axis(out) not in (None, out.ndim - 1)
    if not (is_crosswise and store.computed) and store.gather_into(storage, view, out, check):
        return
    is_dense = _widest_gap(view) <= store.gap
    if is_crosswise or not (is_dense or out.flags.c_contiguous):
        for index in blocks(view.shape, max(_BUFFER, store.piece) // itemsize):
            part = view.part(index)
            buffer = np.empty(part.shape, out.dtype)
            _fill(storage, *in_storage_order(part, buffer), check)
            copy_into(out[index], buffer)
        return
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
        _fill_rows(storage, low, step * itemsize, bytes_of(out).reshape(count, -1), check)
    else:
        for at in range(count):
            _fill(storage, row._replace(offset=row.offset + at * step), out[at, ...], check)


def _fill_rows(storage: Storage, start: int, step: int, rows: Array, check: Check | None) -> None:
    """Fill each row of a matrix of bytes with one read. The rows lie `step` apart."""
    store, (count, length) = storage._store, rows.shape
    if check is not None or length > store.piece:
        for number, row in enumerate(rows):
            storage._read_into(start + number * step, row.data, check)
        return

    def read(first: int, last: int) -> int:
        store.read_rows(storage, start + first * step, step, rows[first:last])
        return 0

    per_job = min(max(SPAN // length, 1), _MAX_ROWS)
    jobs: list[Job] = [partial(read, *cut) for cut in ranges(0, count, per_job)]
    # Threads that make short reads spend their time waiting for the interpreter.
    run_jobs(jobs, parallel=storage._suits_threads and length >= _MIN_SHARED_ROW)


def _in_memory(storage: Storage) -> Bytes | None:
    """The bytes, if they can be had without a read, and no check needs to see them go by."""
    mapped = storage._store.map(storage)
    return None if mapped is None or storage._has_checksum else mapped


def _widest_gap(view: View) -> int:
    widest, extent = 0, 1
    for size, step in zip(reversed(view.shape), reversed(view.stride), strict=True):
        widest = max(widest, step - extent)
        extent += (size - 1) * step
    return widest * view.dtype.itemsize
