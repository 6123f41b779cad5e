"""The geometry of a tensor: which elements of a storage it shows, and in what shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array, DType
from .._errors import CorruptError, UnsupportedError
from .._limits import DEFAULT_LIMITS, Limits
from .._text import quote
from .memory import check_addressable

Shape = tuple[int, ...]
_TOO_BIG = 1 << 63


class View(NamedTuple):
    """Strides and offset count elements. Only `select` gives negative strides."""

    dtype: DType
    shape: Shape
    stride: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def byte_strides(self) -> Shape:
        itemsize = self.dtype.itemsize
        return tuple([step * itemsize for step in self.stride])

    @property
    def byte_range(self) -> tuple[int, int]:
        """From the lowest byte shown to just past the highest. An empty view needs none."""
        dtype, shape, stride, low = self
        high = low
        for axis, size in enumerate(shape):
            if size == 0:
                return 0, 0
            reach = (size - 1) * stride[axis]
            if reach < 0:
                low += reach
            else:
                high += reach
        return low * dtype.itemsize, (high + 1) * dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in C order with no gaps."""
        _, shape, stride, _ = self
        dense = 1
        for axis in range(len(shape) - 1, -1, -1):
            if stride[axis] != dense and shape[axis] != 1:
                return 0 in shape
            dense *= shape[axis]
        return True

    def permuted(self, axes: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in axes)
        stride = tuple(self.stride[axis] for axis in axes)
        return self._replace(shape=shape, stride=stride)

    def storage_order(self) -> list[int]:
        """The axes from the one with the longest step to the one with the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.stride[axis]))

    def without_repeats(self) -> View:
        """The view with each expanded axis cut down to its one element."""
        sizes = zip(self.shape, self.stride, strict=True)
        return self._replace(shape=tuple(size if step else min(size, 1) for size, step in sizes))

    def part(self, index: Any) -> View:
        """`select`, for an index that is known to be basic."""
        picked = select(self, index)
        assert picked is not None
        return picked

    def on(self, buffer: Any, dtype: np.dtype[Any], start: int = 0) -> Array:
        """This view as an array, given a buffer in which the storage begins at `start`."""
        try:
            if 0 in self.shape:
                return np.ndarray(self.shape, dtype, bytearray(1), 0, self.byte_strides)
            first = start + self.offset * self.dtype.itemsize
            return np.ndarray(self.shape, dtype, buffer, first, self.byte_strides)
        except (OverflowError, ValueError) as error:  # numpy 1 stops at 32 dimensions
            check_addressable(self.shape, self.dtype.itemsize)
            # A step that is never taken may be too long for 32 bits.
            axes = zip(self.shape, self.stride, strict=True)
            stride = tuple(step if size > 1 and self.size else 0 for size, step in axes)
            if stride != self.stride:
                return self._replace(stride=stride).on(buffer, dtype, start)
            raise UnsupportedError(f"numpy cannot hold this tensor: {error}") from None


def length_of(span: range) -> int:
    """`len`, which a 32-bit Python refuses for a long range."""
    try:
        return len(span)
    except OverflowError:
        return (span[-1] - span[0]) // span.step + 1


def c_strides(shape: Sequence[int]) -> Shape:
    """The strides of `torch.empty(shape)`."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def contiguous_view(dtype: DType, shape: Any, limits: Limits = DEFAULT_LIMITS) -> View:
    """A checked C-order view, from a shape that nothing has checked yet."""
    shape = checked_counts(shape, "shape", limits)
    check_size(dtype, shape)
    return View(dtype, shape, c_strides(shape))


def checked_view(
    dtype: DType, shape: Any, stride: Any, offset: Any, limits: Limits = DEFAULT_LIMITS
) -> View:
    """A view whose every number numpy can take, from values that nothing has checked yet."""
    shape = checked_counts(shape, "shape", limits)
    stride = checked_counts(stride, "stride", limits)
    if len(shape) != len(stride):
        raise CorruptError(f"the shape {quote(shape)} and stride {quote(stride)} differ in length")
    if type(offset) is not int or not 0 <= offset * dtype.itemsize < _TOO_BIG:
        raise CorruptError(f"the storage offset is {quote(offset)}, not a count of elements")
    check_size(dtype, shape)
    if stride and max(stride) * dtype.itemsize >= _TOO_BIG:
        raise CorruptError(f"the stride {quote(stride)} is too large to address")
    return View(dtype, shape, stride, offset)


def check_fits(view: View, nbytes: int) -> None:
    """Raise unless `view` stays inside a storage of `nbytes`."""
    needed = view.byte_range[1]
    if needed > nbytes:
        raise CorruptError(
            f"a {view.dtype.name} view of shape {quote(view.shape)}, stride {quote(view.stride)} "
            f"and offset {view.offset} needs {needed:,} bytes, but its storage has {nbytes:,}"
        )


def checked_counts(values: Any, what: str, limits: Limits = DEFAULT_LIMITS) -> Shape:
    if not isinstance(values, (tuple, list)):
        raise CorruptError(f"the {what} is {quote(values)}, not a sequence of integers")
    if len(values) > limits.dimensions:
        limits.check("dimensions", len(values), "the number of dimensions")
    for value in values:
        if type(value) is not int or not 0 <= value < _TOO_BIG:
            raise CorruptError(f"the {what} holds {quote(value)}, not an integer of 0 or more")
    return tuple(values)


def as_shape(shape: Any, what: str = "shape") -> Shape:
    """A shape as callers write it: one integer or several, numpy's included."""
    try:
        sizes = tuple(shape) if np.iterable(shape) else (shape,)
        return tuple(size if type(size) is bool else operator.index(size) for size in sizes)
    except TypeError:
        raise UnsupportedError(f"the {what} must be made of integers") from None


def check_size(dtype: DType, shape: Shape) -> None:
    # Zeros are left out because numpy multiplies the other sizes even of an empty array.
    if math.prod(filter(None, shape)) * dtype.itemsize >= _TOO_BIG:
        raise CorruptError(f"the shape {quote(shape)} is too large to address")


def select(view: View, index: Any) -> View | None:
    """The part of `view` that a basic index picks, as numpy would. None for other indices."""
    items = index if isinstance(index, tuple) else (index,)
    dtype, sizes, steps, offset = view
    taken = ellipses = 0
    for item in items:
        if isinstance(item, (slice, int, np.integer)) and type(item) is not bool:
            taken += 1
        elif item is Ellipsis:
            ellipses += 1
        elif item is not None:
            return None
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if taken > len(sizes):
        raise IndexError(f"{taken} indices were given for {len(sizes)} dimensions")
    shape: Shape = ()
    stride: Shape = ()
    axis = 0
    for item in items:
        if item is None:
            shape, stride = (*shape, 1), (*stride, 0)
        elif item is Ellipsis:
            end = axis + len(sizes) - taken
            shape, stride, axis = shape + sizes[axis:end], stride + steps[axis:end], end
        else:
            size, step = sizes[axis], steps[axis]
            if isinstance(item, slice):
                picked = range(size)[item]
                count = length_of(picked)
                shape += (count,)
                stride += (step * picked.step if count > 1 else step,)
                offset += step * picked.start if count else 0
            elif -size <= int(item) < size:
                offset += step * (int(item) % size)
            else:
                raise IndexError(f"index {item} is out of range for axis {axis} of size {size}")
            axis += 1
    return View(dtype, shape + sizes[axis:], stride + steps[axis:], offset)
