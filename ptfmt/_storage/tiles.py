"""Going through a view in C order when its storage has another, in linear time.

A few rows of a transposed matrix are a few columns of the stored one. Reading those takes a call
for each stored row, and doing so for every few rows takes quadratic time. So the view is cut into
tiles that can be read in long runs. Each is put in C order once, and kept in a temporary file,
or in memory if the view is small.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable

import numpy as np

from .._dtypes import Array, Bytes
from .._io.source import Source
from .._io.temporary import Scratch
from .._io.threads import ranges
from .._limits import KiB
from .boxes import Box, overlap, shape_of, slices_of
from .view import Shape, View

MIN_RUN = 8 * KiB  # Shorter reads cost more than a trip through a temporary file.
_MIN_TILE_ROW = 128  # elements; the shortest read from a tile, however large the view
_SIDE = 256  # of a square of elements that stays in the processor's cache
_PADDING = 16  # elements; rows that are a power of two apart would evict each other from it

_Corner = tuple[int, ...]


def is_reordered(view: View) -> bool:
    """Whether the axes lie in the storage in another order than the view's."""
    steps = [abs(step) for size, step in zip(view.shape, view.stride, strict=True) if size > 1]
    return any(0 < outer < inner for outer, inner in itertools.combinations(steps, 2))


def run_length(view: View) -> int:
    """The bytes of each stretch of the storage that the view covers along its closest axes."""
    extent = 1
    for axis in reversed(view.storage_order()):
        size, step = view.shape[axis], abs(view.stride[axis])
        if size > 1 and step:
            if extent > 1 and step > extent:
                break
            extent = size * step
    return extent * view.dtype.itemsize


def closest_axis(array: Array) -> int | None:
    """The axis whose elements lie closest together."""
    axes = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
    return min(axes, key=lambda axis: abs(array.strides[axis]), default=None)


def copy_into(out: Array, values: Array) -> None:
    """`out[...] = values`, for arrays of one shape. A transposing copy is done square by square."""
    if out.size <= _SIDE * _SIDE or (out.flags.c_contiguous and values.flags.c_contiguous):
        out[...] = values
        return
    down, across = closest_axis(out), closest_axis(values)
    if down is None or across is None or down == across:
        out[...] = values
        return
    height = min(out.shape[down], _SIDE)
    width = min(out.shape[across], 2 * _SIDE * _SIDE // height)
    if height * width < _SIDE * _SIDE // 4:  # The calls would cost more than they save.
        out[...] = values
        return
    out, values = (np.moveaxis(array, (down, across), (-2, -1)) for array in (out, values))
    buffer = np.empty((height, width + _PADDING), out.dtype)
    for outer in np.ndindex(out.shape[:-2]):
        source, target = values[outer], out[outer]
        for left, right in ranges(0, out.shape[-1], width):
            for top, bottom in ranges(0, out.shape[-2], height):
                square = buffer[: bottom - top, : right - left]
                square[...] = source[top:bottom, left:right]
                target[top:bottom, left:right] = square


class TileFile:
    """The tiles of one pass, which any number of views and threads share."""

    def __init__(self, max_in_memory: int) -> None:
        self._scratch = Scratch()
        self._lock = threading.Lock()
        self._room = max_in_memory

    def reserve(self, nbytes: int) -> bool:
        """Whether a view of this size may keep its tiles in memory."""
        with self._lock:
            fits = nbytes <= self._room
            if fits:
                self._room -= nbytes
            return fits

    def add(self, tile: Bytes) -> Source:
        with self._lock:
            return self._scratch.append([tile.data])


class Tiles:
    """A view of which any box is quick to read. Each tile is made when it is first needed."""

    def __init__(self, view: View, max_bytes: int, file: TileFile) -> None:
        self._view = view.without_repeats()
        self._file = None if file.reserve(self._view.nbytes) else file
        self._shape = _tile_shape(self._view, max_bytes // view.dtype.itemsize)
        self._made: dict[_Corner, tuple[Bytes | Source, Shape]] = {}  # with its strides
        self._locks: dict[_Corner, threading.Lock] = {}

    def read(self, box: Box, out: Array, gather: Callable[[View, Array], None]) -> None:
        steps = self._view.stride
        box = tuple(axis if step else range(1) for axis, step in zip(box, steps, strict=True))
        if shape_of(box) != out.shape:  # An expanded axis is kept only once.
            distinct = np.empty(shape_of(box), out.dtype)
            self.read(box, distinct, gather)
            out[...] = distinct
            return
        starts = self._starts(box)
        corners = list(itertools.product(*starts))
        # Threads that want the same tiles share the work out, and only then wait for each other.
        for wait in False, True:
            for corner in corners:
                if corner not in self._made:
                    self._make(corner, gather, wait=wait)
        # A box of a large matrix meets hundreds of tiles, so each axis is worked out only once.
        cuts = [
            [_cut(axis, start, size) for start in along]
            for axis, along, size in zip(box, starts, self._shape, strict=True)
        ]
        for corner, cut in zip(corners, itertools.product(*cuts), strict=True):
            places, shape, firsts, lasts, leaps = zip(*cut, strict=True)
            tile, strides = self._made[corner]
            low = sum(map(operator.mul, firsts, strides))
            if isinstance(tile, Source):
                high = sum(map(operator.mul, lasts, strides)) + out.itemsize
                span = np.empty(high - low, np.uint8)
                tile.read_into(low, span.data)
            else:
                span = tile[low:]
            strides = tuple(map(operator.mul, leaps, strides))
            out[places] = np.ndarray(shape, out.dtype, span, 0, strides)

    def _starts(self, box: Box) -> list[list[int]]:
        """Along each axis, where the tiles begin that `box` meets."""
        starts = []
        for axis, size in zip(box, self._shape, strict=True):
            if axis.step > size:
                starts.append([at - at % size for at in axis])
            else:
                starts.append([*range(axis[0] - axis[0] % size, axis[-1] + 1, size)])
        return starts

    def _make(self, corner: _Corner, gather: Callable[[View, Array], None], *, wait: bool) -> None:
        lock = self._locks.setdefault(corner, threading.Lock())
        if not wait and lock.locked():
            return
        with lock:
            if corner in self._made:
                return
            box = tuple(range(at, at + size) for at, size in zip(corner, self._shape, strict=True))
            part = self._view.part(slices_of(box))
            tile = np.empty(part.shape, part.dtype._raw)
            gather(part, tile)
            data = tile.reshape(-1).view(np.uint8)
            self._made[corner] = data if self._file is None else self._file.add(data), tile.strides


def _cut(axis: range, start: int, size: int) -> tuple[slice, int, int, int, int]:
    """The part of `axis` in a tile: its place and length, and its first, last and step there."""
    place, inside = overlap(axis, start, size)
    return place, len(inside), inside[0], inside[-1], inside.step


def _tile_shape(view: View, max_size: int) -> Shape:
    """Long enough along the view's last axes, and then as long as can be along the storage's."""
    shape = [1] * len(view.shape)
    size = 1
    for axes, limit in [
        (range(len(shape)), min(_MIN_TILE_ROW, max_size)),
        (view.storage_order(), max_size),
    ]:
        for axis in reversed(axes):
            others = size // shape[axis]
            shape[axis] = max(shape[axis], min(view.shape[axis], limit // others))
            size = others * shape[axis]
    return tuple(shape)
