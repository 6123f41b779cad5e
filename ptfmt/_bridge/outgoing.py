"""`to_torch` and `load(framework="torch")`: ptfmt's values as torch's, on the same memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checkpoint import Checkpoint
from .._dtypes import Array, Bytes, DType
from .._errors import Error, UnsupportedError
from .._io.threads import Progress
from .._opaque import Opaque
from .._storage.arrays import plain_array
from .._storage.storage import Storage
from .._storage.transfer import read_all
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.composite import Part
from .._tensors.dense import Tensor
from .._tensors.jagged import JaggedTensor
from .._tensors.nested import RaggedTensor
from .._tensors.quantized import QuantizedTensor
from .._tensors.sparse import COO, SparseTensor
from .._tensors.tensor_like import as_tensor, is_numeric_array
from .._tensors.wrapper import WrapperTensor
from .._tree.survey import Survey
from .._values import Device, QScheme, Size, TensorLayout
from .stores import bytes_at
from .translating import Translator

_KINDS = (Tensor, SparseTensor, QuantizedTensor)
_KINDS_IN_FILES = (*_KINDS, RaggedTensor, Storage)

_Dense = Tensor | Array | Storage


def to_torch(obj: Any) -> Any:
    """The same structure with torch's tensors, on the CPU, in place of arrays and ptfmt's.

    An array's memory is shared, and views and ties are kept. Lazy tensors are read, and sparse
    and quantized ones become torch's, as do dtypes, sizes, devices, layouts and qschemes. Anything
    else is left as it is. An open checkpoint gives a dict of its tensors by name.
    """
    torch = _imported_torch("to_torch")
    if isinstance(obj, Checkpoint):
        obj = dict(obj)
    finder = _Finder(is_file=False)
    finder.translate(obj)
    return _Exporter(torch, _place(finder.found, None), is_file=False).translate(obj)


def as_torch_loads(survey: Survey, progress: Progress | None) -> Any:
    """A file's structure as `torch.load` gives it, with nothing left that needs the file."""
    torch = _imported_torch("framework='torch'")
    finder = _Finder(is_file=True)
    finder.translate(survey.root, keep=survey.flat)
    exporter = _Exporter(torch, _place(finder.found, progress), is_file=True)
    return exporter.translate(survey.root, keep=survey.flat)


def _imported_torch(user: str) -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedError(f"{user} needs torch: pip install torch") from None
    return torch


class _Pass(Translator):
    """In the caller's own structure an array stands for a tensor, but in a file it is an array.

    A file's objects are gone into, since its lazy tensors will not outlast it.
    """

    def __init__(self, *, is_file: bool) -> None:
        super().__init__()
        self._is_file = is_file
        self._kinds = _KINDS_IN_FILES if is_file else _KINDS

    def _convert(self, value: Any) -> Any:
        if isinstance(value, self._kinds) or (not self._is_file and is_numeric_array(value)):
            return self._data(value)
        if not (self._is_file and isinstance(value, (Opaque, WrapperTensor))):
            return self._other(value)
        twin = self._copy(value)
        if isinstance(value, WrapperTensor):
            twin._custom_state = self._twin(value._custom_state)
        return twin

    def _data(self, value: Any) -> Any:
        raise NotImplementedError

    def _other(self, value: Any) -> Any:
        return value

    def _part(self, part: Part) -> Any:
        return self._twin(part) if isinstance(part, Tensor) else self._data(part)

    def _take_attributes(self, source: BaseTensor, target: dict[str, Any]) -> None:
        """With no class to restore it, a subclass's own state is one more attribute."""
        if source._attrs:
            self._copy_attributes(source, source._attrs, target)
        if source._custom_state is not None:
            self._copy_attributes(source, {"state": source._custom_state}, target)


class _Finder(_Pass):
    """Lists the arrays and dense tensors. Which of them share memory shows only once all are in."""

    def __init__(self, *, is_file: bool) -> None:
        super().__init__(is_file=is_file)
        self.found: list[_Dense] = []

    def _data(self, value: Any) -> Any:
        if not isinstance(value, BaseTensor):
            if isinstance(value, Storage):
                value._check_readable()
            else:
                plain_array(value)  # This refuses a masked array.
            self.found.append(value)
            return value
        if isinstance(value, Tensor) and value.storage.device != "meta":
            with value._named_in_errors():
                value.storage._check_readable()
            self.found.append(value)
        for part in value._parts().values():
            self._part(part)
        self._take_attributes(value, {})
        return value


class _Extent(NamedTuple):
    """The addresses that an array or a tensor's storage takes up. `view` counts from `low`."""

    low: int
    high: int
    view: View
    memory: Array
    key: int  # the id of the array or tensor


def _place(values: list[_Dense], progress: Progress | None) -> dict[int, tuple[Bytes, View]]:
    """For the id of each value, the bytes of its torch storage and its view of them.

    Arrays do not say which storage they came from, and small ones share one block. So each run of
    overlapping extents becomes a storage, which is as small as it can be while keeping the ties.
    """
    placed: dict[int, tuple[Bytes, View]] = {}
    groups: dict[Hashable, list[_Extent]] = {}
    for extent in _extents(values, progress):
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


def _extents(values: list[_Dense], progress: Progress | None) -> Iterator[_Extent]:
    lazy: dict[int, Any] = {id(v): as_tensor(v) for v in values if not isinstance(v, np.ndarray)}
    read = _read_storages(list(lazy.values()), progress)
    for value in values:
        if id(value) in lazy:
            memory, view = read[lazy[id(value)].storage._identity], lazy[id(value)]._view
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


def _read_storages(tensors: list[Tensor], progress: Progress | None) -> dict[Hashable, Bytes]:
    """Each storage once, by identity. One that is in memory or mapped is taken as it is."""
    storages: dict[Hashable, Storage] = {t.storage._identity: t.storage for t in tensors}
    try:
        placed = read_all(storages.values(), progress, mmap=True)
    except Error as error:
        names = (t._name for t in tensors if t.storage._is_blamed(error))
        raise error.at(tensor=next(names, None)) from None
    read = {}
    for identity, storage in storages.items():
        block, start = placed[storage]
        read[identity] = block[start : start + storage.nbytes]
    return read


class _Exporter(_Pass):
    def __init__(self, torch: Any, placed: dict[int, tuple[Bytes, View]], *, is_file: bool) -> None:
        super().__init__(is_file=is_file)
        self._torch = torch
        self._placed = placed
        self._storages: dict[int, Any] = {}  # by the id of their bytes

    def _data(self, value: Any) -> Any:
        if isinstance(value, Storage):
            untyped, view = self._storage_of(value)
            dtype = self._constant(value.dtype or view.dtype)
            return self._torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
        if not isinstance(value, BaseTensor):
            return self._on_memory(value)
        with value._named_in_errors():
            if isinstance(value, SparseTensor):
                made = self._sparse(value)
            elif isinstance(value, QuantizedTensor):
                made = self._quantized(value)
            elif isinstance(value, Tensor):
                made = self._dense(value)
            else:
                made = self._nested(value)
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
        self._take_attributes(source, vars(made))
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

    def _storage_of(self, source: _Dense) -> tuple[Any, View]:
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
        parts = [self._part(part).detach() for part in source._parts().values()]
        # An index that is out of range would let torch's kernels reach outside their memory.
        source._validate(source._budget())
        options = {"size": source.shape, "device": parts[-1].device, "check_invariants": False}
        if source.layout == COO:
            return torch.sparse_coo_tensor(*parts, is_coalesced=source.is_coalesced, **options)
        layout = getattr(torch, source.layout)
        return torch.sparse_compressed_tensor(*parts, layout=layout, **options)

    def _nested(self, source: Any) -> Any:
        parts = [self._part(part).detach() for part in source._parts().values()]
        source._validate(source._budget())
        if not isinstance(source, JaggedTensor):
            return self._torch._nested_view_from_buffer(*parts).detach()
        bounds = {"min_seqlen": source.min_seqlen, "max_seqlen": source.max_seqlen}
        make = self._torch.nested.nested_tensor_from_jagged
        return make(*parts, jagged_dim=source.ragged_idx, **bounds).detach()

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
            scales, zero_points = self._part(source.scale), self._part(source.zero_point)
            options.update(scales=scales, zero_points=zero_points, axis=source.axis)
            made = torch._empty_per_channel_affine_quantized((0,) * source.ndim, **options)
        if source._packed is not None:
            if view.offset or not view.is_contiguous:
                raise UnsupportedError("packed bytes must fill their storage; use a copy of them")
            view = source._packed
        return made.set_(storage, view.offset, view.shape, view.stride)
