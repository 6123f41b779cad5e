"""Measuring dense tensors in one checked pass, on threads."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._errors import Error
from .._io.threads import Meter
from .._storage.transfer import Receiver, transfer
from .._tensors.dense import Tensor
from .._tensors.streaming import values_of
from .._tensors.ties import tie_of
from .moments import Moments, measure


def in_storage_order(tensor: Tensor) -> Tensor:
    """The same elements, in the order that reads fastest."""
    if tensor._view.is_contiguous:
        return tensor
    return tensor._with_view(tensor._view.permuted(tensor._view.storage_order()))


def distinct(tensor: Tensor) -> Tensor:
    """The elements to read: an expanded axis has only one."""
    if 0 in tensor.stride:
        tensor = tensor._with_view(tensor._view.without_repeats())
    return in_storage_order(tensor)


def scan(tensors: Sequence[Tensor], meter: Meter) -> list[Moments]:
    """The moments of each tensor. Tied tensors are read once, but `meter` counts them all."""
    firsts: dict[Hashable, Tensor] = {}
    ties = [tie_of(tensor) for tensor in tensors]
    for tie, tensor in zip(ties, tensors, strict=True):
        firsts.setdefault(tie, tensor)
    measurer = _Measurer(list(firsts.values()))
    meter.advance(sum(t.nbytes for t in tensors) - sum(s.nbytes for s in measurer.storages))
    transfer(measurer.storages, measurer, meter)
    moments = dict(zip(firsts, measurer.moments, strict=True))
    return [moments[tie] for tie in ties]


class _Measurer(Receiver):
    def __init__(self, tensors: list[Tensor]) -> None:
        self.storages = [values_of(distinct(tensor)) for tensor in tensors]
        self.moments = [Moments() for _ in tensors]
        self._tensors = tensors
        self._lock = threading.Lock()

    def take_batch(self, first: int, placed: list[Any]) -> None:
        for index, (block, start) in enumerate(placed, first):
            if nbytes := self.storages[index].nbytes:
                self.take_piece(index, 0, block.data[start : start + nbytes])

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        tensor = self._tensors[index]
        found = measure(np.frombuffer(piece, tensor._dtype._raw), tensor._dtype)
        with self._lock:
            self.moments[index].add(found, tensor.nbytes // self.storages[index].nbytes)

    def accepts_fault(self, index: int, error: Error) -> bool:
        tensor = self._tensors[index]
        error.at(file=tensor._file, tensor=tensor._name)
        return False
