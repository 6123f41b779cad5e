"""Which tensors are the same elements, and which only share a storage."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from .base import BaseTensor
from .dense import Tensor


def tie_of(tensor: BaseTensor) -> Hashable:
    """Equal for tensors that are the same elements of the same storage."""
    if isinstance(tensor, Tensor) and tensor.size:
        return tensor.storage._identity, tensor._view, tensor._conj, tensor._neg
    return id(tensor)


def ties(tensors: Mapping[str, BaseTensor]) -> dict[str, str]:
    """For each name of a tensor that was listed before, the first name that it had."""
    first: dict[Hashable, str] = {}
    found = {name: first.setdefault(tie_of(tensor), name) for name, tensor in tensors.items()}
    return {name: earlier for name, earlier in found.items() if earlier != name}


def sharing(tensors: Mapping[str, BaseTensor]) -> dict[str, str]:
    """For each dense tensor on a storage that was listed before, the first name on it."""
    first: dict[Hashable, str] = {}
    dense = {name: t.storage._identity for name, t in tensors.items() if isinstance(t, Tensor)}
    found = {name: first.setdefault(identity, name) for name, identity in dense.items()}
    return {name: earlier for name, earlier in found.items() if earlier != name}
