"""The bytes of torch's storages, in the host's memory or on an accelerator.

Host memory is reached by its address. torch's `.numpy()` would be several times slower, and would
forbid the storage ever to be resized again, which FSDP does at every step.
"""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from .._dtypes import Bytes
from .._errors import NoDataError
from .._io.source import Maps
from .._io.threads import SPAN
from .._storage.check import Check
from .._storage.storage import Storage
from .._storage.store import SMALL, Placed, ReadHints, Store
from .translating import torch_failure


class _Memory:
    """A run of memory as numpy takes it. An array that is made of this keeps `owner` alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def bytes_at(address: int, nbytes: int, owner: object) -> Bytes:
    """The memory that `owner` has at `address`, with no copy."""
    return np.asarray(_Memory(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


class TorchStore(Store):
    """A slot is a `torch.UntypedStorage`."""

    def identity(self, storage: Storage) -> Hashable:
        address: int = storage._slot._cdata  # of torch's own object, which the slot keeps alive
        return address

    def _address(self, storage: Storage) -> int:
        """It is asked for at each read, since torch can move or free a storage's memory."""
        try:
            address: int = storage._slot.data_ptr()
        except RuntimeError as error:
            raise storage._blame(torch_failure(error)) from None
        if storage.nbytes and (not address or storage._slot.nbytes() < storage.nbytes):
            raise storage._blame(NoDataError("torch has freed its memory, or gave it none"))
        return address


class HostStore(TorchStore):
    """Storages in the host's memory. Their pieces are copies, as training may go on meanwhile."""

    hints = ReadHints(parallel=True)

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes:
        return bytes_at(self._address(storage), storage.nbytes, storage._slot)

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        np.frombuffer(out, np.uint8)[:] = self.map(storage)[start : start + len(out)]

    def read_many(self, storages: Sequence[Storage], check: Check) -> list[Placed]:
        sizes = [storage.nbytes for storage in storages]
        # Each begins at a multiple of the widest dtype.
        *starts, end = accumulate([size + -size % 16 for size in sizes], initial=0)
        block = np.empty(end, np.uint8)
        base = block.ctypes.data
        for storage, start in zip(storages, starts, strict=True):
            ctypes.memmove(base + start, self._address(storage), storage.nbytes)
        return [(block, start) for start in starts]


class DeviceStore(TorchStore):
    """Storages on one accelerator, which are copied to the host a piece at a time."""

    # Each copy waits for the device, so a few long ones beat many short ones.
    hints = ReadHints(piece=SPAN, gap=SMALL)

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def wait_for(self, storage: Storage) -> None:
        """Let the caller's stream finish its work. The threads that copy are on other streams."""
        self.read_into(storage, 0, memoryview(bytearray(1)), Check())

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        if not len(out):
            return
        torch, untyped = self._torch, storage._slot
        self._address(storage)
        try:
            source = torch.empty(0, dtype=torch.uint8, device=untyped.device)
            source.set_(untyped, start, (len(out),), (1,))
            torch.frombuffer(out, dtype=torch.uint8).copy_(source)
        except RuntimeError as error:
            raise storage._blame(torch_failure(error)) from None
