"""numpy arrays as storages, laid out as `torch.from_numpy` would have them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array, Bytes, DType
from ..errors import UnsupportedError
from ..files.transfer import ranges
from ..text import quote
from .storage import Storage, Store
from .view import View, c_strides


def plain_array(array: Any) -> Array:
    """`array` as a base-class ndarray, refusing what would lose something on the way."""
    if type(array) is np.ndarray:
        return array
    if not isinstance(array, (np.ndarray, np.generic)):
        raise UnsupportedError(f"expected a numpy array, not {quote(array)}")
    if hasattr(array, "mask"):
        raise UnsupportedError("a masked array would lose its mask; save .filled() and .mask")
    return np.asarray(array)


def lay_out(array: Array) -> tuple[View, Array]:
    """How `array` is saved: its view, and an array whose C order is the storage's order.

    Strides are kept if the elements fill their memory in some order. Anything else, with gaps,
    repeats, negative strides or a foreign byte order, is laid out afresh in C order.
    """
    dtype, itemsize, strides = DType(array.dtype), array.itemsize, array.strides
    if array.dtype.isnative and not math.gcd(*strides) % itemsize and min((0, *strides)) == 0:
        in_order = array
        if not array.flags.c_contiguous:
            in_order = array.transpose(sorted(range(array.ndim), key=lambda a: -strides[a]))
        if in_order.flags.c_contiguous:
            return View(dtype, array.shape, tuple([s // itemsize for s in strides])), in_order
    return View(dtype, array.shape, c_strides(array.shape)), array


def is_flat(array: Array) -> bool:
    """Whether the array's memory is already its storage's bytes."""
    return array.flags.c_contiguous and array.dtype.isnative


def bytes_of(array: Array) -> Bytes:
    """The memory of a C-contiguous array. `memoryview` would refuse the ml_dtypes."""
    return array.reshape(-1).view(np.uint8)


class ArrayStore(Store):
    """One storage: the elements of an array, in C order. They are compacted as they are read."""

    parallel = True

    def __init__(self, array: Array, wrapped: Array | None = None) -> None:
        self.array = array
        self.wrapped = wrapped  # the caller's own array, by which tied weights are recognised

    def map(self, storage: Storage) -> Bytes | None:
        return bytes_of(self.array) if is_flat(self.array) else None

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        itemsize = self.array.itemsize
        first, skipped = divmod(start, itemsize)
        native = self.array.dtype if self.array.dtype.isnative else self.array.dtype.newbyteorder()
        if skipped or len(out) % itemsize:
            whole = np.empty(-(-(skipped + len(out)) // itemsize), native)
            _copy_elements(self.array, first, whole)
            out[:] = bytes_of(whole).data[skipped : skipped + len(out)]
        elif out:
            _copy_elements(self.array, first, np.frombuffer(out, np.uint8).view(native))

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        flat = self.map(storage)
        if flat is None:
            return super().pieces(storage, start, stop)
        return (flat.data[low:high] for low, high in ranges(start, stop, self.piece))


def _copy_elements(array: Array, first: int, out: Array) -> None:
    """Copy elements `first` onward, counted in C order, in as few strided blocks as can be."""
    if array.ndim <= 1:
        out[:] = array.reshape(-1)[first : first + len(out)]
        return
    per_row = array.size // len(array)
    while len(out):
        row, inside = divmod(first, per_row)
        rows = 0 if inside else len(out) // per_row
        count = rows * per_row or min(per_row - inside, len(out))
        if rows:
            out[:count].reshape(rows, *array.shape[1:])[...] = array[row : row + rows]
        else:
            _copy_elements(array[row], inside, out[:count])
        first, out = first + count, out[count:]
