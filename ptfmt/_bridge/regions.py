"""The caller's own memory, as somewhere to put values: an array, or a torch tensor on any device.

A region takes its bytes in the order in which they lie in it. So one with no gaps in the host's
memory is read into directly, whatever its strides. Any other is given a piece at a time.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from .._dtypes import UINT8, Array, Bytes, DType
from .._errors import UnsupportedError
from .._storage.arrays import address_of
from .._storage.boxes import boxes, shape_of, slices_of
from .._storage.view import Shape, View
from .stores import bytes_at
from .translating import torch_errors

_HOST = "host"


class LiveRegion:
    """Elements at `address` in some `space`, with `strides` in bytes. There is at least one.

    `axes` lists its axes in the order of memory. `memory` is its bytes, if they can be written as
    they are. Regions with equal `identity` show the very same values.
    """

    memory: Bytes | None = None

    def __init__(
        self, space: Hashable, address: int, dtype: DType, shape: Shape, strides: Shape, form: Any
    ) -> None:
        self.axes, self._shape, self._bytes, (low, high) = _geometry(shape, strides, dtype.itemsize)
        self._itemsize = dtype.itemsize
        self.space = space
        self.low, self.high = address + low, address + high
        self.identity = space, address, self._bytes, form

    def write(self, start: int, piece: Bytes) -> None:
        """Take whole elements, from byte `start` on."""
        if self.memory is not None:
            self.memory[start : start + len(piece)] = piece
            return
        for index, shape, part in self._boxes(start, piece):
            self._write_box(index, shape, part)

    def holds(self, start: int, piece: Bytes) -> bool:
        """Whether it has these bytes from `start` on."""
        own = np.empty_like(piece)
        for index, shape, part in self._boxes(start, own):
            self._read_box(index, shape, part)
        return np.array_equal(own, piece)

    def _boxes(self, start: int, piece: Bytes) -> Iterator[tuple[Any, Shape, Bytes]]:
        first = start // self._itemsize
        for box in boxes(self._shape, first, first + len(piece) // self._itemsize):
            shape = shape_of(box)
            length = math.prod(shape) * self._itemsize
            yield (*slices_of(box), ...), shape, piece[:length]
            piece = piece[length:]

    def _write_box(self, index: Any, shape: Shape, data: Bytes) -> None:
        raise NotImplementedError

    def _read_box(self, index: Any, shape: Shape, out: Bytes) -> None:
        raise NotImplementedError


@functools.lru_cache(maxsize=256)  # A model repeats a few shapes many times.
def _geometry(
    shape: Shape, strides: Shape, itemsize: int
) -> tuple[Shape, Shape, View, tuple[int, int]]:
    """The order of the axes in memory, and in that order the shape, the bytes and their range."""
    view = View(UINT8, shape, strides)
    if view.without_repeats().shape != shape:
        raise UnsupportedError(
            "the target is expanded, so several of its elements are one in memory",
            advice="give it a copy that has memory for each",
        )
    axes = tuple(view.storage_order())
    _, shape, strides, _ = view.permuted(axes)
    in_bytes = View(UINT8, (*shape, itemsize), (*strides, 1))
    return axes, shape, in_bytes, in_bytes.byte_range


class ArrayRegion(LiveRegion):
    def __init__(self, array: Array) -> None:
        dtype, address = DType(array.dtype), address_of(array)
        super().__init__(_HOST, address, dtype, array.shape, array.strides, array.dtype)
        self._array = array.transpose(self.axes)
        self._native = dtype.numpy
        if self._bytes.is_contiguous and array.dtype.isnative:
            self.memory = bytes_at(address, array.nbytes, array)

    def _write_box(self, index: Any, shape: Shape, data: Bytes) -> None:
        self._array[index] = data.view(self._native).reshape(shape)

    def _read_box(self, index: Any, shape: Shape, out: Bytes) -> None:
        out.view(self._native).reshape(shape)[...] = self._array[index]


class TensorRegion(LiveRegion):
    """A plain, detached tensor. What cannot be reached by its address goes through `copy_`.

    Regions that share a `lock` copy in turn: on XLA and its like, a write to a view replaces the
    whole tensor, so two at once would lose one.
    """

    def __init__(self, torch: Any, tensor: Any, lock: threading.Lock) -> None:
        dtype = DType(tensor.dtype)
        strides = tuple(step * dtype.itemsize for step in tensor.stride())
        signs = tensor.is_conj(), tensor.is_neg()
        if tensor.is_cpu:
            space, address = _HOST, tensor.data_ptr()
        else:  # Not every device has addresses.
            space = tensor.untyped_storage()._cdata
            address = tensor.storage_offset() * dtype.itemsize
        super().__init__(space, address, dtype, tuple(tensor.shape), strides, (dtype, signs))
        self._torch = torch
        self._tensor = tensor
        self._lock = lock
        if not tensor.is_cpu:
            _wait_for(tensor)  # The threads that copy are not on the caller's stream.
        elif self._bytes.is_contiguous and not any(signs):
            self.memory = bytes_at(address, self.high - self.low, tensor)

    def _write_box(self, index: Any, shape: Shape, data: Bytes) -> None:
        with self._lock, torch_errors(), self._torch.inference_mode(self._tensor.is_inference()):
            part = self._tensor.permute(self.axes)[index]
            part.copy_(self._on(data, shape))
            _wait_for(part)

    def _read_box(self, index: Any, shape: Shape, out: Bytes) -> None:
        with self._lock, torch_errors():
            self._on(out, shape).copy_(self._tensor.permute(self.axes)[index].cpu())

    def _on(self, data: Bytes, shape: Shape) -> Any:
        return self._torch.frombuffer(data, dtype=self._tensor.dtype).view(shape)


def _wait_for(tensor: Any) -> None:
    """Let this thread's stream finish its work, which fetching one element does on any device."""
    tensor[(slice(1),) * tensor.ndim].cpu()
