"""Measuring dense tensors in one checked pass, on threads."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from .._io.threads import Job, Meter, run_jobs
from .._lazy.derived import copy_of
from .._storage.storage import SMALL
from .._tensors.dense import Tensor
from .._tensors.streaming import chunks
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
    scans: dict[Hashable, _Scan] = {}
    each = [scans.setdefault(tie_of(tensor), _Scan(tensor)) for tensor in tensors]
    in_turn: list[Job] = []
    shared: list[Job] = []
    for one in scans.values():
        # Small local reads spend their time in Python, where threads get in each other's way.
        if one.tensor.nbytes > SMALL and one.tensor.storage._suits_threads:
            shared += one.jobs()
        else:
            in_turn.append(partial(one.read_through, meter))
    unread = sum(t.nbytes for t in tensors) - sum(one.tensor.nbytes for one in scans.values())
    meter.advance(unread)
    run_jobs(in_turn, meter, parallel=False)
    run_jobs(shared, meter)
    return [one.moments for one in each]


class _Scan:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = distinct(tensor)
        self.moments = Moments()
        self._times = tensor.size // (self.tensor.size or 1)
        self._lock = threading.Lock()

    def read_through(self, meter: Meter) -> int:
        """One job for the whole tensor. It may be long, so it reports its own progress."""
        for chunk in chunks(self.tensor):
            self._take(0, chunk.data)
            meter.advance(chunk.nbytes)
        return 0

    def jobs(self) -> Iterator[Job]:
        """Jobs for threads. Between them, they check the checksums."""
        tensor = self.tensor
        storage, view = tensor.storage, tensor._view
        if tensor._neg:  # Conjugating leaves the magnitudes as they are.
            yield self._read_alone
            return
        if not (view.is_contiguous and view.nbytes == storage.nbytes):
            storage = copy_of(storage, view)
        with tensor._named_in_errors():
            jobs = storage._copy(self._take).jobs
        for job in jobs:
            yield partial(self._run, job)

    def _read_alone(self) -> int:
        self.read_through(Meter())
        return self.tensor.nbytes

    def _run(self, job: Job) -> int:
        with self.tensor._named_in_errors():
            return job()

    def _take(self, offset: int, piece: memoryview) -> None:
        dtype = self.tensor._dtype
        found = measure(np.frombuffer(piece, dtype._raw), dtype)
        with self._lock:
            self.moments.add(found, self._times)
