"""The tensors that `load_into` is to fill: their names, and where their values go."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._bridge import is_torch_tensor, loaded_torch
from .._bridge.incoming import is_dtensor, is_fake, whole_shape
from .._bridge.local_shards import local_boxes, plain_tensor
from .._bridge.regions import ArrayRegion, LiveRegion, TensorRegion
from .._bridge.translating import Translator, torch_errors
from .._dtypes import Array, DType
from .._errors import NoDataError, UnsupportedError
from .._limits import BYTES_PER_VALUE, Budget
from .._plain.lost_data import is_unread_data
from .._storage.arrays import array_identity, plain_array
from .._storage.view import Shape, View
from .._tensors.base import BaseTensor
from .._tensors.placements import Slices
from .._tensors.tensor_like import is_numeric_array
from .._text import quote, quote_all
from .._tree.children import is_container
from .._tree.names import name_tensors
from .._tree.survey import Survey


class Target(NamedTuple):
    """A tensor or an array of the caller's. `shape` is that of the whole, even for a shard."""

    shape: Shape
    dtype: DType
    parts: list[tuple[Slices, LiveRegion]]  # each box of the whole that this process holds
    tie: Hashable  # equal for tied weights, even on a rank that holds none of their elements


def named_values(target: Any) -> dict[str, Any]:
    """The tensors and arrays in a module or a structure, by the names that a file would give."""
    finder = _Finder()
    root = finder.translate(target)
    if not (is_container(root) or type(root) is _Found):
        raise UnsupportedError(
            f"expected a module, or a structure of tensors and arrays, not {quote(target)}",
            advice="the target comes first and the file second: load_into(model, path)",
        )
    survey = Survey(root)
    budget = Budget(input_bytes=len(survey.tensor_likes) * BYTES_PER_VALUE)
    return {name: found.value for name, found in name_tensors(survey, budget).items()}


class _Found(BaseTensor):
    """Stands for a value while the names are worked out."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Finder(Translator):
    def _convert(self, value: Any) -> Any:
        if is_numeric_array(value):
            return _Found(value)
        if is_torch_tensor(value):
            found = _Found(value)
            if not is_dtensor(value):  # As in a file, tensors among its attributes have names.
                inner = {name: item for name, item in vars(value).items() if is_torch_tensor(item)}
                self._copy_attributes(value, inner, found.attrs)
            return found
        torch = loaded_torch()
        if torch is not None and isinstance(value, torch.nn.Module):
            return {name: _Found(tensor) for name, tensor in _state_of(value).items()}
        if hasattr(value, "state_dict"):
            raise UnsupportedError(f"{quote(value)} is no module; pass its .state_dict()")
        if isinstance(value, BaseTensor) or is_unread_data(value):
            raise UnsupportedError(
                f"{quote(value)} cannot be filled",
                advice="pass torch's tensors or numpy's arrays, in plain dicts, lists and tuples",
            )
        return value


def _state_of(module: Any) -> dict[str, Any]:
    """A hook can put copies in a state_dict, and filling those would change nothing."""
    state: dict[str, Any] = module.state_dict(keep_vars=True)
    own = list(chain(module.parameters(), module.buffers()))
    ids = set(map(id, own))
    others = [name for name, value in state.items() if id(value) not in ids]
    if others:
        raise UnsupportedError(
            "the module's state_dict has more than its parameters and buffers: "
            f"{quote_all(others, 3)}, which only its own code can restore",
            advice="give its load_state_dict() what ptfmt.load(f, framework='torch') returns",
        )
    return state


def target_of(value: Any, lock: threading.Lock) -> Target:
    """It raises for a value that cannot be filled. `lock` is that of `TensorRegion`."""
    if isinstance(value, np.ndarray):
        return _array_target(plain_array(value))
    with torch_errors():
        return _tensor_target(value, lock)


def _array_target(array: Array) -> Target:
    if not array.flags.writeable:
        raise UnsupportedError("the target is a read-only array")
    parts: list[tuple[Slices, LiveRegion]] = [((), ArrayRegion(array))] if array.size else []
    return Target(array.shape, DType(array.dtype), parts, array_identity(array))


def _tensor_target(tensor: Any, lock: threading.Lock) -> Target:
    torch = loaded_torch()
    local, boxes = local_boxes(tensor)
    if is_fake(local) or local.is_meta:
        raise NoDataError(
            "the target is a meta or fake tensor, which has no memory to fill",
            advice="call the module's to_empty(device=...) first; then tie its weights again, and "
            "compute again the buffers that are in no state_dict, since that undoes both",
        )
    local = plain_tensor(local).detach()
    if local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise UnsupportedError(
            "the target is sparse, quantized or nested, and only a dense tensor can be filled",
            advice="take it from ptfmt.load(f, framework='torch')",
        )
    storage = local.untyped_storage()
    view = View(DType(local.dtype), tuple(local.shape), local.stride(), local.storage_offset())
    if view.byte_range[1] > storage.nbytes():
        raise NoDataError(
            "the target's memory was freed, as FSDP does between steps",
            advice="pass the model, or its state_dict()",
        )
    views = ((in_whole, local[in_local] if in_local else local) for in_whole, in_local in boxes)
    parts: list[tuple[Slices, LiveRegion]] = [
        (in_whole, TensorRegion(torch, part, lock)) for in_whole, part in views if part.numel()
    ]
    return Target(whole_shape(tensor), view.dtype, parts, (storage._cdata, view))


def mark_changed(value: Any) -> None:
    """Tell autograd, and whatever caches by a tensor's version, of a write that torch never saw."""
    if is_torch_tensor(value):
        increment_version = loaded_torch().autograd.graph.increment_version
        increment_version(value)
        if is_dtensor(value):
            increment_version(value._local_tensor)
