"""numpy arrays as runs of bytes, laid out as `torch.from_numpy` would have them."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from .._dtypes import Array, Bytes, dtype_of_numpy
from .._errors import UnsupportedError
from .._text import quote
from .boxes import Box, fill_range, slices_of
from .view import View, c_strides

try:
    import ctypes

    _first_byte: Any = ctypes.c_char.from_buffer
except ImportError:  # Python can be built without it.
    _first_byte = None


def plain_array(array: Any) -> Array:
    """`array` as a base-class ndarray, refusing what would lose something on the way."""
    if type(array) is np.ndarray:
        return array
    if not isinstance(array, (np.ndarray, np.generic)):
        raise UnsupportedError(f"expected a numpy array, not {quote(array)}")
    if hasattr(array, "mask"):
        raise UnsupportedError("a masked array would lose its mask; pass its .filled() and .mask")
    return np.asarray(array)


def array_of(value: Any) -> Array:
    """`np.asarray`, but of a copy if the value is torch's.

    A storage that numpy has seen can never be resized again, as FSDP does at every step.
    """
    is_torchs = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    return np.asarray(value.clone() if is_torchs else value)


def lay_out(array: Array) -> tuple[View, Array]:
    """How `array` is saved: its view, and an array whose C order is the storage's order.

    Strides are kept if the elements fill their memory in some order. Anything else, with gaps,
    repeats, negative strides or a foreign byte order, is laid out afresh in C order.
    """
    dtype, itemsize, strides = dtype_of_numpy(array.dtype), array.itemsize, array.strides
    if array.dtype.isnative and not math.gcd(*strides) % itemsize and min((0, *strides)) == 0:
        in_order = array
        if not array.flags.c_contiguous:
            in_order = array.transpose(sorted(range(array.ndim), key=lambda a: -strides[a]))
        if in_order is array or in_order.flags.c_contiguous:
            return View(dtype, array.shape, tuple([s // itemsize for s in strides])), in_order
    return View(dtype, array.shape, c_strides(array.shape)), array


def is_flat(array: Array) -> bool:
    """Whether the array's memory is already its storage's bytes."""
    return array.flags.c_contiguous and array.dtype.isnative


def address_of(array: Array) -> int:
    """Where the array's first element lies in memory."""
    if _first_byte is not None and array.dtype.isbuiltin == 1:  # The ml_dtypes have no buffer.
        try:
            return ctypes.addressof(_first_byte(array))  # numpy's own ways take four times as long.
        except (TypeError, ValueError):  # It is read-only, empty, or not in C order.
            pass
    address: int = array.__array_interface__["data"][0]
    return address


def array_identity(array: Array) -> Hashable:
    """Equal for arrays that are tied: those of one form at one address."""
    return address_of(array), array.dtype, array.shape, array.strides


def bytes_of(array: Array) -> Bytes:
    """The memory of a C-contiguous array. `memoryview` would refuse the ml_dtypes."""
    return array.reshape(-1).view(np.uint8)


def read_bytes(array: Array, start: int, out: memoryview) -> None:
    """Fill `out` from byte `start` of the array's little-endian elements in C order."""

    def fill(box: Box, block: Array) -> None:
        block[...] = array[slices_of(box)]

    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    fill_range(array.shape, native, start, out, fill)
