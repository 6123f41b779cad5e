"""`to_torch`: arrays and ptfmt's tensors as torch's, on the same memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checkpoint import Checkpoint
from .._dtypes import Array, Bytes, DType
from .._errors import Error, UnsupportedError
from .._storage.arrays import plain_array
from .._storage.storage import Storage
from .._storage.transfer import read_all
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.quantized import QuantizedTensor
from .._tensors.sparse import COO, SparseTensor
from .._tensors.tensor_like import is_numeric_array
from .._values import Device, QScheme, Size, TensorLayout
from .stores import bytes_at
from .translating import Translator

_KINDS = (Tensor, SparseTensor, QuantizedTensor)


def to_torch(obj: Any) -> Any:
    """The same structure with torch's tensors, on the CPU, in place of arrays and ptfmt's.

    An array's memory is shared, and views and ties are kept. Lazy tensors are read, and sparse
    and quantized ones become torch's, as do dtypes, sizes, devices, layouts and qschemes. Anything
    else is left as it is. An open checkpoint gives a dict of its tensors by name.
    """
    try:
        import torch
    except ImportError:
        raise UnsupportedError("to_torch needs torch: pip install torch") from None
    if isinstance(obj, Checkpoint):
        obj = dict(obj)
    finder = _Finder()
    finder.translate(obj)
    return _Exporter(torch, _place(finder.found)).translate(obj)


class _Finder(Translator):
    """Lists the arrays and dense tensors. Which of them share memory shows only once all are in."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor | Array] = []

    def _convert(self, value: Any) -> Any:
        if is_numeric_array(value):
            plain_array(value)  # This refuses a masked array.
            self.found.append(value)
        if not isinstance(value, _KINDS):
            return value
        if isinstance(value, Tensor) and value.storage.device != "meta":
            with value._named_in_errors():
                value.storage._check_readable()
            self.found.append(value)
        for part in value._parts().values():
            self._twin(part)
        self._copy_attributes(value, value._attrs or {}, {})
        return value


class _Extent(NamedTuple):
    """The addresses that an array or a tensor's storage takes up. `view` counts from `low`."""

    low: int
    high: int
    view: View
    memory: Array
    key: int  # the id of the array or tensor


def _place(values: list[Tensor | Array]) -> dict[int, tuple[Bytes, View]]:
    """For the id of each value, the bytes of its torch storage and its view of them.

    Arrays do not say which storage they came from, and small ones share one block. So each run of
    overlapping extents becomes a storage, which is as small as it can be while keeping the ties.
    """
    placed: dict[int, tuple[Bytes, View]] = {}
    groups: dict[Hashable, list[_Extent]] = {}
    for extent in _extents(values):
        dtype = extent.view.dtype
        if extent.low == extent.high:
            placed[extent.key] = np.empty(0, np.uint8), extent.view
            continue
        # torch cannot save one storage under two dtypes.
        kind = dtype, extent.low % dtype.itemsize, extent.memory.flags.writeable
        groups.setdefault(kind, []).append(extent)
    for extents in groups.values():
        for run, high in _overlapping(extents):
            low, itemsize = run[0].low, run[0].view.dtype.itemsize
            memory = bytes_at(low, high - low, [extent.memory for extent in run])
            # torch has no read-only tensors, and its kernels take alignment for granted.
            if not run[0].memory.flags.writeable or low % itemsize:
                memory = memory.copy()
            for extent in run:
                offset = extent.view.offset + (extent.low - low) // itemsize
                placed[extent.key] = memory, extent.view._replace(offset=offset)
    return placed


def _overlapping(extents: list[_Extent]) -> Iterator[tuple[list[_Extent], int]]:
    """Runs of extents that overlap, each with its highest address."""
    run: list[_Extent] = []
    high = 0
    for extent in sorted(extents, key=lambda extent: extent.low):
        if run and extent.low >= high:
            yield run, high
            run = []
        run.append(extent)
        high = max(high, extent.high)
    yield run, high


def _extents(values: list[Tensor | Array]) -> Iterator[_Extent]:
    read = _read_storages([value for value in values if isinstance(value, Tensor)])
    for value in values:
        if isinstance(value, Tensor):
            memory, view = read[value.storage._identity], value._view
            nbytes = memory.nbytes
        else:
            memory = _as_torch_takes_it(plain_array(value))
            stride = tuple(max(step, 0) // memory.itemsize for step in memory.strides)
            view = View(DType(memory.dtype), memory.shape, stride)
            nbytes = view.byte_range[1]
        low = memory.__array_interface__["data"][0]
        yield _Extent(low, low + nbytes, view, memory, id(value))


def _as_torch_takes_it(array: Array) -> Array:
    """The array itself, unless it has a foreign byte order or steps that torch cannot take."""
    steps = [step for size, step in zip(array.shape, array.strides, strict=True) if size > 1]
    if array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in steps):
        return array
    return np.array(array, DType(array.dtype).numpy, order="C")


def _read_storages(tensors: list[Tensor]) -> dict[Hashable, Bytes]:
    """Each storage once, by identity. One that is in memory or mapped is taken as it is."""
    storages: dict[Hashable, Storage] = {t.storage._identity: t.storage for t in tensors}
    try:
        placed = read_all(storages.values(), mmap=True)
    except Error as error:
        names = (t._name for t in tensors if t.storage._is_blamed(error))
        raise error.at(tensor=next(names, None)) from None
    read = {}
    for identity, storage in storages.items():
        block, start = placed[storage]
        read[identity] = block[start : start + storage.nbytes]
    return read


class _Exporter(Translator):
    def __init__(self, torch: Any, placed: dict[int, tuple[Bytes, View]]) -> None:
        super().__init__()
        self._torch = torch
        self._placed = placed
        self._storages: dict[int, Any] = {}  # by the id of their bytes

    def _convert(self, value: Any) -> Any:
        if is_numeric_array(value):
            return self._on_memory(value)
        if not isinstance(value, _KINDS):
            return self._other(value)
        with value._named_in_errors():
            if isinstance(value, SparseTensor):
                made = self._sparse(value)
            elif isinstance(value, QuantizedTensor):
                made = self._quantized(value)
            else:
                made = self._dense(value)
        return self._described(made, value)

    def _other(self, value: Any) -> Any:
        kind = type(value)
        if kind is Size:
            return self._torch.Size(value)
        if kind is Device:
            return self._device(value)
        if kind in (DType, TensorLayout, QScheme):
            return self._constant(value)
        return value

    def _device(self, device: Device) -> Any:
        made = self._torch.device(device.type, device.index)
        if made.index != device.index:  # torch keeps only the low byte.
            raise UnsupportedError(f"torch has no device {device}")
        return made

    def _described(self, made: Any, source: BaseTensor) -> Any:
        if source.is_parameter:
            made = self._torch.nn.Parameter(made, bool(source.requires_grad))
        elif source.requires_grad:
            made.requires_grad_()
        if source._attrs:
            self._copy_attributes(source, source._attrs, vars(made))
        return made

    def _dense(self, source: Tensor) -> Any:
        if source.storage.device == "meta":
            dtype = self._constant(source._dtype)
            return self._torch.empty_strided(
                source.shape, source.stride, dtype=dtype, device="meta"
            )
        made = self._on_memory(source)
        if source._conj:
            made = made.conj().detach()
        if source._neg:
            made = made._neg_view().detach()
        return made

    def _on_memory(self, source: Tensor | Array) -> Any:
        storage, view = self._storage_of(source)
        made = self._torch.empty(0, dtype=self._constant(view.dtype), device="cpu")
        return made.set_(storage, view.offset, view.shape, view.stride)

    def _storage_of(self, source: Tensor | Array) -> tuple[Any, View]:
        memory, view = self._placed[id(source)]
        if id(memory) not in self._storages:
            self._storages[id(memory)] = self._torch.from_numpy(memory).untyped_storage()
        return self._storages[id(memory)], view

    def _constant(self, value: DType | TensorLayout | QScheme) -> Any:
        if not hasattr(self._torch, value.name):
            raise UnsupportedError(f"torch {self._torch.__version__} has no {value.name}")
        return getattr(self._torch, value.name)

    def _sparse(self, source: SparseTensor) -> Any:
        torch = self._torch
        parts = [self._twin(part).detach() for part in source._parts().values()]
        # An index that is out of range would let torch's kernels reach outside their memory.
        source._validate(source._budget())
        options = {"size": source.shape, "device": parts[-1].device, "check_invariants": False}
        if source.layout == COO:
            return torch.sparse_coo_tensor(*parts, is_coalesced=source.is_coalesced, **options)
        layout = getattr(torch, source.layout)
        return torch.sparse_compressed_tensor(*parts, layout=layout, **options)

    def _quantized(self, source: QuantizedTensor) -> Any:
        torch = self._torch
        source._validate(source._budget())
        if id(source.stored) not in self._placed:
            raise UnsupportedError("torch has no quantized tensors on the meta device")
        storage, view = self._storage_of(source.stored)
        options = {"dtype": self._constant(source._dtype), "device": "cpu"}
        if source.axis is None:
            options.update(scale=source.scale, zero_point=source.zero_point)
            made = torch._empty_affine_quantized((0,), **options)
        else:
            scales, zero_points = self._twin(source.scale), self._twin(source.zero_point)
            options.update(scales=scales, zero_points=zero_points, axis=source.axis)
            made = torch._empty_per_channel_affine_quantized((0,) * source.ndim, **options)
        if source._packed is not None:
            if view.offset or not view.is_contiguous:
                raise UnsupportedError("packed bytes must fill their storage; use a copy of them")
            view = source._packed
        return made.set_(storage, view.offset, view.shape, view.stride)
