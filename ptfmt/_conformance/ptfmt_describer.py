"""ptfmt's own reading of a file, as the typed JSON of spec/cases.md."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from .._checkpoint import Checkpoint
from .._dtypes import UINT8, DType
from .._limits import Budget, Limits
from .._opaque import Opaque
from .._storage.check import check_whole
from .._storage.storage import Storage
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor, storages_of
from .._tensors.dtensor import DTensor
from .._tensors.jagged import JaggedTensor
from .._tensors.nested import NestedTensor
from .._tensors.quantized import QuantizedTensor
from .._tensors.sparse import COO, SparseTensor
from .._tensors.streaming import chunks
from .._tensors.wrapper import WrapperTensor
from .._values import Device, QScheme, Size, TensorLayout, set_order
from .description import JAGGED_CLASS, Describer, Node, array_node, data_field, little_endian_bytes

_CONSTANTS = {DType: "dtype", TensorLayout: "layout", QScheme: "qscheme"}
_JAGGED_PARTS = ("values", "offsets", "lengths")
_WORK = "the values to describe"
_NODE_BYTES = 1024  # about what the description of one item takes in memory


def describe_checkpoint(checkpoint: Checkpoint, limits: Limits | None = None) -> Node:
    """Every value is read and checked; those of dense tensors, a piece at a time."""
    return _PtfmtDescriber(limits).describe(checkpoint.tree)


class _PtfmtDescriber(Describer):
    def __init__(self, limits: Limits | None) -> None:
        super().__init__()
        self._budget = Budget(limits)
        self._counted: set[Hashable] = set()

    def special(self, value: Any) -> Node | None:
        if isinstance(value, BaseTensor):
            with value._named_in_errors():
                return self._tensor(value)
        if isinstance(value, Storage):
            return self._storage(value)
        if isinstance(value, Opaque):
            return self._opaque(value)
        if isinstance(value, Size):
            return {"type": "size", "value": list(value)}
        if isinstance(value, Device):
            return {"type": "device", "value": str(value)}
        if type(value) in _CONSTANTS:
            return {"type": _CONSTANTS[type(value)], "value": value.name}
        if isinstance(value, set):
            return {"type": "set", "items": [self.describe(item) for item in set_order(value)]}
        return None

    def _opaque(self, value: Opaque) -> Node:
        if value._making == "reference":
            return {"type": "global", "name": Opaque.name(value)}
        entries = (Opaque.dict_items(value) or {}).items()
        node = self.object_node(
            Opaque.name(value),
            Opaque.args(value),
            Opaque.state(value),
            Opaque.list_items(value),
            entries,
        )
        kwargs = Opaque.kwargs(value)
        return node | {"kwargs": self.attributes(kwargs)} if kwargs else node

    def _storage(self, storage: Storage) -> Node:
        node: Node = {"type": "storage", "nbytes": storage.nbytes}
        if storage.device != "meta":
            self._count_as_input(storage)
            self._budget.expand(storage.nbytes, _WORK)
            node |= data_field(storage._stream())
        details = {
            "dtype": (storage.dtype or UINT8).name,
            **self.storage_label(storage._identity, storage.nbytes),
            "device": storage.device,
        }
        return node | {"details": details}

    def _tensor(self, tensor: BaseTensor) -> Node:
        for storage in storages_of(tensor):
            self._count_as_input(storage)
        tensor._validate(self._budget)
        head = {"dtype": tensor.torch_dtype, "shape": list(tensor.shape)}
        node: Node
        match tensor:
            case Tensor():
                node = self._values(tensor) | {"details": self._dense_details(tensor)}
            case DTensor():
                node = {"type": "distributed", **head, "local": self._values(tensor.local)}
                node["placements"] = [str(placement) for placement in tensor.placements]
            case WrapperTensor():
                node = {"type": "wrapper", **head, "class": tensor.subclass}
                node["attrs"] = self.attributes(tensor.attrs)
            case SparseTensor():
                node = {"type": "sparse", **head, **self._sparse(tensor)}
            case QuantizedTensor():
                node = {"type": "quantized", **head, **self._quantized(tensor)}
            case _:
                assert isinstance(tensor, NestedTensor | JaggedTensor)
                node = self._nested(tensor)
        if not isinstance(tensor, WrapperTensor):
            details = self.tensor_details(bool(tensor.requires_grad), _class(tensor), tensor.attrs)
            node["details"] = node.get("details", {}) | details
        if tensor._custom_state is not None:
            node["state"] = self.describe(tensor._custom_state)
        return node

    def _dense_details(self, tensor: Tensor) -> Node:
        details: Node = {"stride": list(tensor.stride)}
        if tensor.device != "meta":
            storage = tensor.storage
            details["offset"] = tensor.storage_offset
            details |= self.storage_label(storage._identity, storage.nbytes)
            details |= {"storage_nbytes": storage.nbytes, "device": tensor.device}
            if tensor._conj:
                details["conj"] = True
            if tensor._neg:
                details["neg"] = True
        return details

    def _sparse(self, tensor: SparseTensor) -> Node:
        indices = ["indices"] if tensor.layout == COO else ["compressed_indices", "plain_indices"]
        node: Node = {"layout": tensor.layout}
        node |= {name: self._values(getattr(tensor, name)) for name in [*indices, "values"]}
        if tensor.layout == COO:
            node["details"] = {"coalesced": tensor.is_coalesced}
        return node

    def _quantized(self, tensor: QuantizedTensor) -> Node:
        self._budget.expand(4 * tensor.size, _WORK)
        self._verify(tensor)
        node: Node = {"integers": self._values(tensor.int_repr())}
        if tensor.axis is None:
            node |= {"scale": repr(tensor.scale), "zero_point": tensor.zero_point}
        else:
            node["scales"] = self._values(tensor.scale)
            node |= {"zero_points": self._values(tensor.zero_point), "axis": tensor.axis}
        return node | {"details": {"dequantized": self._values(tensor.dequantize())}}

    def _nested(self, tensor: NestedTensor | JaggedTensor) -> Node:
        node: Node = {"type": "nested", "layout": tensor.layout, "dtype": tensor.torch_dtype}
        if tensor.device != "meta":
            self._budget.expand(tensor.nbytes + _NODE_BYTES * len(tensor), _WORK)
            self._verify(tensor)
            node["items"] = [self._values(item) for item in tensor.unbind()]
        if isinstance(tensor, JaggedTensor):
            node["details"] = {
                **{name: self._values(getattr(tensor, name)) for name in _JAGGED_PARTS},
                "ragged_idx": tensor.ragged_idx,
            }
        return node

    def _values(self, part: object) -> Node:
        """A dense tensor with no details. Anything else in its place is described as usual."""
        if not isinstance(part, Tensor | np.ndarray):
            return self.describe(part)
        if isinstance(part, np.ndarray):
            self._budget.expand(part.nbytes, _WORK)
            return array_node(part)
        node = {"type": "tensor", "dtype": part.torch_dtype, "shape": list(part.shape)}
        if part.device == "meta":
            return node | {"type": "meta"}
        self._count_as_input(part.storage)
        self._budget.expand(part.nbytes, _WORK)
        return node | data_field(map(little_endian_bytes, chunks(part)))

    def _verify(self, tensor: BaseTensor) -> None:
        """Even a storage that no element is read from must be sound."""
        for storage in storages_of(tensor):
            check_whole(storage)

    def _count_as_input(self, storage: Storage) -> None:
        if storage.has_data and storage._identity not in self._counted:
            self._counted.add(storage._identity)
            self._budget.input_bytes += storage.nbytes


def _class(tensor: BaseTensor) -> str:
    if isinstance(tensor, JaggedTensor):
        return JAGGED_CLASS
    plain = "torch.nn.parameter.Parameter" if tensor.is_parameter else "torch.Tensor"
    return tensor.subclass or plain
