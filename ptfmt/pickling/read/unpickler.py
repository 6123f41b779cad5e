"""The way in to the restricted unpickler."""

from __future__ import annotations

from typing import Any

from ...files.source import Source
from .context import Context
from .instructions import INSTRUCTIONS
from .machine import Machine
from .persistent import StorageTable
from .tensor_runs import TensorRuns


def unpickle(
    data: bytes | Source,
    context: Context,
    storages: StorageTable | None = None,
    *,
    start: int = 0,
    fast: bool = True,
) -> tuple[Any, int]:
    """The value of the pickle at `start`, and the position after it.

    `fast=False` leaves everything to the instructions, which is how tests check the fast path.
    """
    machine = Machine(data, start, context, storages)
    if fast and storages is not None and isinstance(data, bytes):
        machine.skip_ahead = TensorRuns(machine)
    return machine.run(INSTRUCTIONS)
