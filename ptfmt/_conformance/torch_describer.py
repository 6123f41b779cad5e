"""torch's objects as typed JSON. Every case's expected value comes from here, never from ptfmt."""

from __future__ import annotations

from typing import Any

import torch

from .description import Describer, Node, data_field, little_endian_bytes, qualified_name

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_QUANTIZED_BITS = {torch.quint4x2: 4, torch.quint2x4: 2}


class TorchDescriber(Describer):
    def special(self, value: Any) -> Node | None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.TypedStorage):
            return self._storage(value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return self._storage(value, torch.uint8)
        if isinstance(value, torch.Size):
            return {"type": "size", "value": list(value)}
        for kind in ("device", "dtype", "layout", "qscheme"):
            if isinstance(value, getattr(torch, kind)):
                return {"type": kind, "value": _name(value)}
        return None

    def _storage(self, storage: Any, dtype: Any) -> Node:
        node: Node = {"type": "storage", "nbytes": storage.nbytes()}
        if storage.device.type != "meta":
            node |= data_field([bytes(storage.tolist())])
        details = {
            "dtype": _name(dtype),
            **self.storage_label(storage._cdata, storage.nbytes()),
            "device": torch.serialization.location_tag(storage),
        }
        return node | {"details": details}

    def _tensor(self, tensor: Any) -> Node:
        name = qualified_name(type(tensor))
        if tensor.is_nested:
            node = _nested(tensor)
        elif type(tensor).__name__ == "DTensor":
            return _distributed(tensor)
        elif tensor.layout != torch.strided:
            node = _head(tensor) | _sparse(tensor)
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            wrapper = {"type": "wrapper", "class": name, "attrs": self.attributes(vars(tensor))}
            return _head(tensor) | wrapper
        elif tensor.is_quantized:
            node = _head(tensor) | _quantized(tensor)
        else:
            node = self._dense(tensor)
        details = self.tensor_details(tensor.requires_grad, name, vars(tensor))
        return node | {"details": node.get("details", {}) | details}

    def _dense(self, tensor: Any) -> Node:
        details: Node = {"stride": list(tensor.stride())}
        if tensor.is_meta:
            return _head(tensor) | {"type": "meta", "details": details}
        storage = tensor.untyped_storage()
        details["offset"] = tensor.storage_offset()
        details |= self.storage_label(storage._cdata, storage.nbytes())
        details["storage_nbytes"] = storage.nbytes()
        details["device"] = torch.serialization.location_tag(storage)
        if tensor.is_conj():
            details["conj"] = True
        if tensor.is_neg():
            details["neg"] = True
        return _values(tensor) | {"details": details}


def _head(tensor: Any) -> Node:
    return {"type": "tensor", "dtype": _name(tensor.dtype), "shape": list(tensor.shape)}


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _values(tensor: Any) -> Node:
    resolved = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
    if resolved.is_complex():
        resolved = torch.view_as_real(resolved)
    bits = resolved.view(_INTEGER_OF_SIZE[resolved.element_size()]).numpy()
    return _head(tensor) | data_field([little_endian_bytes(bits)])


def _sparse(tensor: Any) -> Node:
    node: Node = {"type": "sparse", "layout": _name(tensor.layout)}
    if tensor.layout == torch.sparse_coo:
        return node | {
            "indices": _values(tensor._indices()),
            "values": _values(tensor._values()),
            "details": {"coalesced": tensor.is_coalesced()},
        }
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return node | {
        "compressed_indices": _values(tensor.crow_indices() if by_row else tensor.ccol_indices()),
        "plain_indices": _values(tensor.col_indices() if by_row else tensor.row_indices()),
        "values": _values(tensor.values()),
    }


def _quantized(tensor: Any) -> Node:
    integers = tensor.int_repr()
    bits = _QUANTIZED_BITS.get(tensor.dtype)
    if bits:
        # int_repr leaves these packed.
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        unpacked = (integers.reshape(-1, 1) >> shifts) & (2**bits - 1)
        integers = unpacked.flatten()[: tensor.numel()].reshape(tensor.shape)
    node: Node = {"type": "quantized", "integers": _values(integers)}
    if tensor.qscheme() == torch.per_tensor_affine:
        node |= {"scale": repr(tensor.q_scale()), "zero_point": tensor.q_zero_point()}
    else:
        node |= {
            "scales": _values(tensor.q_per_channel_scales()),
            "zero_points": _values(tensor.q_per_channel_zero_points()),
            "axis": tensor.q_per_channel_axis(),
        }
    return node | {"details": {"dequantized": _values(tensor.dequantize())}}


def _nested(tensor: Any) -> Node:
    node: Node = {
        "type": "nested",
        "layout": _name(tensor.layout),
        "dtype": _name(tensor.dtype),
        "items": [_values(item) for item in tensor.detach().unbind()],
    }
    if tensor.layout == torch.jagged:
        node["details"] = {
            "values": _values(tensor._values),
            "offsets": _values(tensor._offsets),
            "lengths": {"type": "none"} if tensor._lengths is None else _values(tensor._lengths),
            "ragged_idx": tensor._ragged_idx,
        }
    return node


def _distributed(tensor: Any) -> Node:
    return _head(tensor) | {
        "type": "distributed",
        "local": _values(tensor._local_tensor),
        "placements": [_placement(placement) for placement in tensor.placements],
    }


def _placement(placement: Any) -> str:
    if placement.is_shard():
        return f"shard:{placement.dim}"
    return "replicate" if placement.is_replicate() else f"partial:{placement.reduce_op}"
