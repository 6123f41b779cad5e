"""Cutting the elements of a shape into boxes, each of which is one range along every axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..dtypes import Array
from ..files.transfer import ranges
from .view import Shape, View

Box = tuple[range, ...]


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop`, in C order, as a few boxes."""
    if not shape:
        if start < stop:
            yield ()
        return
    per_row = math.prod(shape[1:])
    while start < stop:
        row, inside = divmod(start, per_row)
        rows = 0 if inside else (stop - start) // per_row
        if rows:
            yield range(row, row + rows), *map(range, shape[1:])
            start += rows * per_row
        else:
            end = min(stop - row * per_row, per_row)
            for box in boxes(shape[1:], inside, end):
                yield range(row, row + 1), *box
            start += end - inside


def fill_range(
    shape: Shape,
    dtype: np.dtype[Any],
    start: int,
    out: memoryview,
    fill: Callable[[Box, Array], None],
) -> None:
    """Fill `out` from byte `start` of an array in C order, of which `fill` can make any box."""
    if not out:
        return
    first, skipped = divmod(start, dtype.itemsize)
    if skipped or len(out) % dtype.itemsize:  # The range begins or ends inside an element.
        length = skipped + len(out)
        padded = memoryview(bytearray(length + -length % dtype.itemsize))
        fill_range(shape, dtype, start - skipped, padded, fill)
        out[:] = padded[skipped:length]
        return
    flat = np.frombuffer(out, np.uint8).view(dtype)
    for box in boxes(shape, first, first + len(flat)):
        count = math.prod(shape_of(box))
        fill(box, flat[:count].reshape(shape_of(box)))
        flat = flat[count:]


def blocks(shape: Shape, limit: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover `shape` in C order, each picking at most `limit` elements."""
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= limit:
        axis -= 1
        inner *= shape[axis]
    if axis == 0 or 0 in shape:
        yield (...,)
        return
    for outer in np.ndindex(shape[: axis - 1]):
        for low, high in ranges(0, shape[axis - 1], limit // inner):
            yield (*outer, slice(low, high))


def box_of(view: View, whole: View) -> Box | None:
    """The elements that a view in storage order shows, if slicing `whole` could pick them."""
    if view.dtype.itemsize != whole.dtype.itemsize:
        return None
    sizes, steps = whole.shape, whole.stride
    corner = [view.offset // step % size for size, step in zip(sizes, steps, strict=True)]
    box = [range(start, start + 1) for start in corner]
    axes = iter(range(len(box)))
    for count, stride in zip(view.shape, view.stride, strict=True):
        if count == 1:
            continue
        axis = next((axis for axis in axes if sizes[axis] > 1 and steps[axis] <= stride), None)
        if axis is None or stride % steps[axis]:
            return None
        step = stride // steps[axis]
        box[axis] = range(corner[axis], corner[axis] + count * step, step)
        if box[axis][-1] >= sizes[axis]:
            return None
    return tuple(box)
