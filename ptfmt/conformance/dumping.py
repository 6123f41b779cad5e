"""ptfmt's own reading of a file, as the typed JSON of spec/cases.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint
from ..files.opening import Input
from ..files.transfer import SPAN
from ..limits import Budget, Limits
from ..loading import open as open_checkpoint
from ..model.base import BaseTensor
from ..model.dtypes import UINT8, DType
from ..model.gather import blocks
from ..model.opaque import Opaque
from ..model.storage import Storage
from ..model.tensor import Tensor
from ..model.values import Device, QScheme, Size, TensorLayout, set_order
from .description import Describer, Node, array_node, data_field

_CONSTANTS = {DType: "dtype", TensorLayout: "layout", QScheme: "qscheme"}


def describe_file(f: Input) -> Node:
    with open_checkpoint(f) as checkpoint:
        return describe_checkpoint(checkpoint)


def describe_checkpoint(checkpoint: Checkpoint, limits: Limits | None = None) -> Node:
    """Every value is read and checked, one piece at a time."""
    return PtfmtDescriber(limits).describe(checkpoint.tree)


class PtfmtDescriber(Describer):
    def __init__(self, limits: Limits | None = None) -> None:
        super().__init__()
        self._budget = Budget(limits)
        self._verified: set[object] = set()

    def special(self, value: Any) -> Node | None:
        if isinstance(value, BaseTensor):
            with value._named_in_errors():
                value._validate(self._budget)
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
            return {"type": "global", "name": value.name}
        entries = (value.dict_items or {}).items()
        node = self.object_node(value.name, value.args, value.state, value.list_items, entries)
        return node | {"kwargs": self.attributes(value.kwargs)} if value.kwargs else node

    def _storage(self, storage: Storage) -> Node:
        node: Node = {"type": "storage", "nbytes": storage.nbytes}
        if storage.device != "meta":
            self._admit(storage)
            self._budget.expand(storage.nbytes, "the values to describe")
            node |= data_field(storage._stream())
        details = {
            "dtype": (storage.dtype or UINT8).name,
            **self.storage_label(storage._identity, storage.nbytes),
            "device": storage.device,
        }
        return node | {"details": details}

    def _tensor(self, tensor: BaseTensor) -> Node:
        if not isinstance(tensor, Tensor):
            raise NotImplementedError
        details: Node = {"stride": list(tensor.stride)}
        if tensor.device == "meta":
            node = {"type": "meta", "dtype": tensor.torch_dtype, "shape": list(tensor.shape)}
        else:
            node, storage = self._values(tensor), tensor.storage
            details["offset"] = tensor.storage_offset
            details |= self.storage_label(storage._identity, storage.nbytes)
            details |= {"storage_nbytes": storage.nbytes, "device": tensor.device}
        plain = "torch.nn.parameter.Parameter" if tensor.is_parameter else "torch.Tensor"
        details["requires_grad"] = bool(tensor.requires_grad)
        details["class"] = tensor.subclass or plain
        details["attrs"] = self.attributes(tensor.attrs)
        return node | {"details": details}

    def _values(self, part: Any) -> Node:
        if not isinstance(part, Tensor):
            return array_node(part)
        node = {"type": "tensor", "dtype": part.torch_dtype, "shape": list(part.shape)}
        return node | data_field(self._pieces(part))

    def _pieces(self, tensor: Tensor) -> Iterator[bytes | memoryview]:
        storage, signed = tensor.storage, tensor._conj or tensor._neg
        is_new = self._admit(storage)
        self._budget.expand(tensor.nbytes, "the values to describe")
        if tensor.nbytes == storage.nbytes and tensor._view.is_contiguous and not signed:
            yield from storage._stream()
            return
        if is_new:
            for _ in storage._stream():  # Only a pass over the whole checks its CRC.
                pass
        bits = Tensor(storage, tensor._view._replace(dtype=_same_size(tensor._dtype)))
        for index in blocks(tensor.shape, SPAN // tensor._dtype.itemsize):
            yield np.asarray((tensor if signed else bits)[index]).tobytes()

    def _admit(self, storage: Storage) -> bool:
        """Count a storage as input, once. Returns whether it was new."""
        if storage._identity in self._verified:
            return False
        self._verified.add(storage._identity)
        self._budget.input_bytes += storage.nbytes
        return True


def _same_size(dtype: DType) -> DType:
    """A dtype that plain numpy has, to carry the bits."""
    return dtype if dtype.itemsize > 8 else DType(f"uint{8 * dtype.itemsize}")
