"""torch's tensors and small values as ptfmt's, described exactly as `torch.save` describes them.

Only their properties are asked for. No `__reduce__` is called, and no data is read.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, TypeVar

from .._dtypes import UINT8, DType
from .._errors import NoDataError, UnsupportedError
from .._opaque import Opaque
from .._storage.storage import Storage, device_tag
from .._storage.view import Shape, View, checked_view, contiguous_view
from .._tensors.base import BaseTensor
from .._tensors.dense import DEVICES_WITHOUT_STORAGE, Tensor
from .._tensors.nested import NESTED_PARTS, NestedTensor
from .._tensors.placements import CHECKPOINTABLE_FIELDS
from .._tensors.quantized import INTEGERS, PACKED_BITS, QuantizedTensor, packed_bytes
from .._tensors.sparse import COO, INDEX_NAMES, SparseTensor
from .._text import escape
from .._values import Device, QScheme, Size, TensorLayout
from .stores import DeviceStore, HostStore
from .translating import Translator

_T = TypeVar("_T", bound=BaseTensor)
_HOST = HostStore()


def torch_types(torch: Any) -> tuple[type, ...]:
    """The types that `Importer` translates."""
    small = torch.Size, torch.dtype, torch.device, torch.layout, torch.qscheme
    return torch.Tensor, torch.UntypedStorage, torch.TypedStorage, *small


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_checkpointable(tensor: object) -> bool:
    """Whether it is a `CheckpointableTensor`: a local buffer that says which shards it holds."""
    return all(hasattr(tensor, name) for name in CHECKPOINTABLE_FIELDS)


def whole_shape(tensor: Any) -> Shape:
    """A DTensor has the shape of the whole, but a `CheckpointableTensor` that of its buffer."""
    return tuple(tensor.global_shape if is_checkpointable(tensor) else tensor.shape)


def is_fake(tensor: object) -> bool:
    """From torch 2.16 there are also C++ fake tensors, whose type is plain `Tensor`."""
    is_cpp_fake = getattr(sys.modules["torch"]._C, "_is_fake_tensor", None)
    if is_cpp_fake is not None and is_cpp_fake(tensor):
        return True
    return _is_instance(tensor, "torch._subclasses.fake_tensor", "FakeTensor")


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that computes its values, so that its storage is not them."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _is_instance(value: object, module: str, name: str) -> bool:
    """A class can have no instance until its module is imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def subclass_refusal(tensor: object) -> UnsupportedError:
    if _is_instance(tensor, "torch.nn.parameter", "UninitializedTensorMixin"):
        # Its plain tensor is empty, so the usual advice would save that without a word.
        return UnsupportedError(
            "it belongs to a lazy module, and has no shape or values yet",
            advice="run the module once first",
        )
    name = escape(f"{type(tensor).__module__}.{type(tensor).__qualname__}")
    way = (
        "the plain tensors that it wraps"
        if is_wrapper(tensor)
        else "its .as_subclass(torch.Tensor)"
    )
    return UnsupportedError(
        f"it is a {name}, and ptfmt runs none of a tensor subclass's code", advice=f"pass {way}"
    )


class Importer(Translator):
    """The keywords are those of `from_torch`."""

    def __init__(
        self, torch: Any, *, allow_reserved: bool = False, reserve_meta: bool = False
    ) -> None:
        super().__init__()
        self._torch = torch
        self._allow_reserved = allow_reserved
        self._reserve_meta = reserve_meta
        self._storages: dict[Hashable, Storage] = {}
        self._devices: dict[str, DeviceStore] = {}
        self._views: dict[tuple[Any, ...], tuple[View, int]] = {}  # with the bytes each needs

    def _convert(self, value: Any) -> Any:
        torch, kind = self._torch, type(value)
        if not isinstance(value, torch.Tensor):
            return self._other(value)
        if is_fake(value) or (value.__dict__ and is_checkpointable(value)):
            return self._reserved(value)
        if kind is torch.Tensor:
            made = self._values(value)
        elif kind is torch.nn.Parameter:
            made = self._values(value.data)._describe(value.requires_grad, True, None)
        else:
            return self._reserved(value)
        if value.__dict__:
            self._copy_attributes(value, value.__dict__, made.attrs)
        return made

    def _other(self, value: Any) -> Any:
        torch, kind = self._torch, type(value)
        if kind is torch.Size:
            return Size(value)
        if kind is torch.dtype:
            return DType(value)
        if kind is torch.device:
            return Device(value.type, value.index)
        if kind is torch.layout:
            return TensorLayout(str(value))
        if kind is torch.qscheme:
            return QScheme(str(value))
        if kind is torch.UntypedStorage:
            storage = self._storage(value, UINT8)
            return storage._retyped(None, storage.device)
        if isinstance(value, torch.TypedStorage):
            storage = self._storage(value._untyped_storage, DType(value.dtype))
            return storage._retyped(DType(value.dtype), storage.device)
        if kind is Opaque or (isinstance(value, BaseTensor) and value._attrs):
            return self._copy(value)
        return value

    def _values(self, tensor: Any) -> BaseTensor:
        """A tensor of any kind, without its class and its attributes."""
        if tensor.is_nested:
            return self._nested(tensor)
        if tensor.layout is not self._torch.strided:
            return self._sparse(tensor)
        if tensor.is_quantized:
            return self._quantized(tensor)
        if tensor.is_cpu:
            return self._dense(tensor, "cpu")
        if tensor.is_meta and self._reserve_meta:
            return self._dense(tensor, "cpu", reserve=True)
        if tensor.device.type in DEVICES_WITHOUT_STORAGE:
            made = self._dense(tensor.cpu())
            made._host_copy_of = str(tensor.device)
            return made
        return self._dense(tensor)

    def _dense(self, tensor: Any, tag: str | None = None, reserve: bool = False) -> Tensor:
        view, needed = self._view(tensor)
        storage = self._storage(tensor.untyped_storage(), view.dtype, tag, reserve)
        if needed > storage.nbytes:
            raise _freed(needed, storage)
        made = Tensor(storage, view)
        if tensor.requires_grad:
            made.requires_grad = True
        if tensor.is_conj():
            made._conj = True
        if tensor.is_neg():
            made._neg = True
        return made

    def _view(self, tensor: Any) -> tuple[View, int]:
        form = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        known = self._views.get(form)
        if known is None:
            view = checked_view(DType(form[0]), *form[1:])
            if view.dtype.kind == "placeholder":
                raise UnsupportedError(f"torch cannot save {view.dtype.name}; view it as uint8")
            known = self._views[form] = view, view.byte_range[1]
        return known

    def _storage(
        self, untyped: Any, dtype: DType, tag: str | None = None, reserve: bool = False
    ) -> Storage:
        """One for each of torch's storages, so that views and ties are kept.

        Asking torch for the tag is slow, so a caller who knows it passes it.
        """
        key = untyped._cdata
        storage = self._storages.get(key)
        if storage is not None:
            return storage
        nbytes = untyped.nbytes()
        element = dtype if dtype._storage_class else None
        tag = tag or self._torch.serialization.location_tag(untyped)
        if reserve or tag == "meta":
            storage = Storage._without_data(nbytes, element, tag)
            self._originals.append(untyped)
        elif tag == "cpu":
            storage = Storage(_HOST, untyped, nbytes, element)
        else:
            store = self._devices.get(tag) or DeviceStore(self._torch)
            storage = Storage(store, untyped, nbytes, element, tag)
            if nbytes and tag not in self._devices:
                store.wait_for(storage)
                self._devices[tag] = store
        self._storages[key] = storage
        return storage

    def _sparse(self, tensor: Any) -> SparseTensor:
        layout = TensorLayout(str(tensor.layout)).name
        if layout not in INDEX_NAMES:
            raise UnsupportedError(f"torch cannot save the {layout} layout; pass its .to_dense()")
        if tensor.is_meta:
            raise NoDataError("a sparse tensor on the meta device has no entries to save")
        fields: dict[str, Any] = {"layout": layout, "_shape": tuple(tensor.shape)}
        if layout == COO:
            parts = {"indices": tensor._indices(), "values": tensor._values()}
            fields["is_coalesced"] = tensor.is_coalesced()
        else:
            parts = {name: getattr(tensor, name)() for name in (*INDEX_NAMES[layout], "values")}
        made = self._assemble(SparseTensor, fields, parts)
        return made._describe(made.values.requires_grad, False, None)  # type: ignore[union-attr]

    def _nested(self, tensor: Any) -> NestedTensor:
        parts = (
            tensor.values(),
            tensor._nested_tensor_size(),
            tensor._nested_tensor_strides(),
            tensor._nested_tensor_storage_offsets(),
        )
        made = self._assemble(NestedTensor, {}, dict(zip(NESTED_PARTS, parts, strict=True)))
        return made._describe(parts[0].requires_grad, False, None)

    def _quantized(self, tensor: Any) -> QuantizedTensor:
        view, needed = self._view(tensor)
        storage = self._storage(tensor.untyped_storage(), view.dtype)
        fields: dict[str, Any] = {"_quantized": view.dtype, "axis": None}
        if view.dtype.name not in PACKED_BITS:
            if needed > storage.nbytes:
                raise _freed(needed, storage)
            fields["stored"] = Tensor(storage, view._replace(dtype=INTEGERS[view.dtype.name]))
        elif view.size and (view.offset or not view.is_contiguous):
            raise UnsupportedError(
                f"it is a slice or transpose of a {view.dtype.name} tensor, whose values torch "
                "itself cannot read back; save the whole tensor"
            )
        else:
            fields["stored"] = packed_bytes(storage, view)
            fields["_packed"] = view
        if tensor.qscheme() == self._torch.per_tensor_affine:
            fields.update(scale=tensor.q_scale(), zero_point=tensor.q_zero_point())
            return self._assemble(QuantizedTensor, fields, {})
        fields["axis"] = tensor.q_per_channel_axis()
        parts = {
            "scale": tensor.q_per_channel_scales(),
            "zero_point": tensor.q_per_channel_zero_points(),
        }
        return self._assemble(QuantizedTensor, fields, parts)

    def _assemble(self, kind: type[_T], fields: dict[str, Any], parts: dict[str, Any]) -> _T:
        """The public constructors would read the indices, and refuse some that torch saves."""
        made = object.__new__(kind)
        vars(made).update(fields)
        vars(made).update({name: self._twin(part) for name, part in parts.items()})
        return made

    def _reserved(self, tensor: Any) -> Tensor:
        """Space for a fake tensor, or for the whole of a shard. Other subclasses are refused.

        Their attributes are torch's own machinery.
        """
        if is_dtensor(tensor):
            self._refuse_shard("DTensor", "pass its .full_tensor()")
            made = self._reserve_whole(
                tensor, tensor._local_tensor, (tensor.device_mesh, tensor.placements)
            )
        elif is_checkpointable(tensor):
            self._refuse_shard("CheckpointableTensor", "pass its .detach() for that shard alone")
            made = self._reserve_whole(tensor, tensor, ())
        elif is_fake(tensor) and tensor.layout is self._torch.strided:
            if not self._allow_reserved:
                advice = "write a skeleton of it with ptfmt.create, and fill that"
                raise NoDataError("it is a fake tensor, which has no data", advice=advice)
            made = self._dense(tensor, _reserved_tag(tensor), reserve=True)
        else:
            raise subclass_refusal(tensor)
        is_parameter = isinstance(tensor, self._torch.nn.Parameter)
        return made._describe(tensor.requires_grad, is_parameter, None)

    def _refuse_shard(self, kind: str, way: str) -> None:
        if not self._allow_reserved:
            raise UnsupportedError(
                f"it is a {kind}, of which this process has only a shard",
                advice=f"{way}, or make a skeleton with ptfmt.create and assign it on every rank",
            )

    def _reserve_whole(self, tensor: Any, local: Any, sharding: Hashable) -> Tensor:
        view = contiguous_view(DType(tensor.dtype), whole_shape(tensor))
        key: Hashable = ("whole", id(tensor))
        # Weights are tied if their shards are. An empty shard has no elements to tell by.
        is_plain = type(local) in (self._torch.Tensor, self._torch.nn.Parameter) or is_fake(local)
        if is_plain and local.numel():
            place = local.untyped_storage()._cdata, self._view(local)[0]
            key = place, view, sharding
        if key not in self._storages:
            self._storages[key] = Storage.empty(
                view.nbytes, view.dtype, device=_reserved_tag(tensor)
            )
        return Tensor(self._storages[key], view)


def _reserved_tag(tensor: Any) -> str:
    """Reserved space gets data, so it cannot be tagged as meta."""
    tag = device_tag(tensor.device)
    return "cpu" if tag == "meta" else tag


def _freed(needed: int, storage: Storage) -> NoDataError:
    return NoDataError(
        f"it needs {needed:,} bytes, but its storage was cut down to {storage.nbytes:,}, as FSDP "
        "does between steps; take it from the model's state_dict()"
    )
