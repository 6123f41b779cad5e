"""Cutting the elements of a shape into boxes, each of which is one range along every axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._dtypes import Array
from .._io.threads import ranges
from .view import Shape, View, length_of

Box = tuple[range, ...]

_SHORT_AXIS = 16


def shape_of(box: Box) -> Shape:
    return tuple(map(length_of, box))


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


def boxes_along(shape: Shape, start: int, flat: Array) -> Iterator[tuple[Box, Array]]:
    """The boxes that fill a vector from element `start` on, each with its part of the vector."""
    for box in boxes(shape, start, start + len(flat)):
        sizes = shape_of(box)
        count = math.prod(sizes)
        yield box, flat[:count].reshape(sizes)
        flat = flat[count:]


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
    for box, part in boxes_along(shape, first, flat):
        fill(box, part)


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
    """Boxes of `whole` that make up a view, each with the array to fill for `out` to be filled.

    The view is in storage order, and repeats no axis. An array has as many elements as its box.
    """
    box = box_of(view, whole)
    if box is not None:
        yield box, out
    elif view.is_contiguous:
        flat = out.reshape(-1)
        yield from boxes_along(whole.shape, view.offset, flat)
        if not np.may_share_memory(flat, out):  # Its strides made `reshape` copy it.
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
    """Cut a view of one axis where it leaves a row, or into the steps that stay in a column."""
    (count,), (stride,) = view.shape, view.stride
    rows = (size * step for size, step in zip(whole.shape, whole.stride, strict=True))
    row = min(length for length in rows if stride % length)
    period = row // math.gcd(stride, row)
    if period < min(count, count * stride // row):
        for first in range(period):
            cut = slice(first, None, period)
            yield from boxes_of(view.part(cut), whole, out[cut])
        return
    done = 0
    while done < count:
        left_in_row = row - 1 - (view.offset + done * stride) % row
        cut = slice(done, done + left_in_row // stride + 1)
        yield from boxes_of(view.part(cut), whole, out[cut])
        done = cut.stop
