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

_SHORT_AXIS = 16


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def sub_boxes(box: Box, limit: int) -> Iterator[tuple[tuple[slice, ...], Box]]:
    """`box` cut in C order into boxes of at most `limit` elements, each after its place in it."""
    for index in blocks(shape_of(box), limit):
        cuts = [slice(at, at + 1) if type(at) is int else at for at in index if at is not ...]
        inner = [axis[cut] for axis, cut in zip(box, cuts, strict=False)]
        yield tuple(cuts), (*inner, *box[len(cuts) :])


def overlap(axis: range, offset: int, size: int) -> tuple[slice, range]:
    """Where the part of `axis` that a stretch holds lies in the axis, and in the stretch."""
    first, last = (max(0, -((axis.start - edge) // axis.step)) for edge in (offset, offset + size))
    part = axis[first:last]
    return slice(first, last), range(part.start - offset, part.stop - offset, part.step)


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


def boxes_of(view: View, whole: View, out: Array) -> Iterator[tuple[Box, Array]]:
    """Boxes of `whole` that make up a view in storage order, each with its part of `out`.

    A part has the elements of its box in C order, but may have another shape.
    """
    box = box_of(view, whole)
    if box is not None:
        yield box, out
    elif view.is_contiguous and (view.shape[1:] == () or out.flags.c_contiguous):
        flat = out.reshape(-1)
        for box in boxes(whole.shape, view.offset, view.offset + view.size):
            count = math.prod(shape_of(box))
            yield box, flat[:count]
            flat = flat[count:]
    elif view.is_contiguous:
        flat = np.empty(view.size, out.dtype)
        yield from boxes_of(view, whole, flat)
        out[...] = flat.reshape(out.shape)
    elif len(view.shape) == 1:  # A step that is not a whole number of rows drifts across them.
        yield from _drifting_boxes(view, whole, out)
    else:
        # The last axis is kept whole unless it is short, since its elements lie closest together.
        sizes = view.shape if view.shape[-1] < _SHORT_AXIS else view.shape[:-1]
        before = (slice(None),) * sizes.index(min(sizes))
        for at in range(min(sizes)):
            index: Any = (*before, at)
            yield from boxes_of(view.part(index), whole, out[index])


def _drifting_boxes(view: View, whole: View, out: Array) -> Iterator[tuple[Box, Array]]:
    """Cut a view of one axis each time that it runs off the end of an axis of `whole`."""
    (count,), (stride,) = view.shape, view.stride
    axis = max(axis for axis, size in enumerate(whole.shape) if size > 1)
    length, done = whole.shape[axis], 0
    while done < count:
        offset = view.offset + done * stride
        run = min(count - done, (length - 1 - offset % length) // stride + 1)
        part = View(view.dtype, (run,), (stride,), offset)
        yield from boxes_of(part, whole, out[done : done + run])
        done += run
