"""Checkpoints that were written on a big-endian machine."""

from __future__ import annotations

from typing import Any

from .._lazy.derived import swap_width, swapped
from .._limits import Limits
from .._storage.storage import Storage
from .._tensors.dense import dense_parts
from .._tree.survey import Survey


def settle_widths(tree: Any, limits: Limits) -> None:
    """Swap each untyped storage by the dtype of the tensors on it, which torch fails to do.

    Tensors of different widths can no longer share their bytes, so each width gets a storage.
    """
    settled: dict[Storage, dict[int, Storage]] = {}
    values = {id(value): value for value in Survey(tree, limits).tensor_likes}
    for tensor in (part for value in values.values() for part in dense_parts(value)):
        storage, width = tensor.storage, tensor._dtype._swap_width
        if swap_width(storage) is None:
            continue
        by_width = settled.setdefault(storage, {})
        if not by_width:  # The first keeps the storage itself, which the tree may also hold bare.
            if width != swap_width(storage):
                storage._redirect(swapped(storage, width))
            by_width[width] = storage
        elif width not in by_width:
            by_width[width] = swapped(storage, width)
        tensor.storage = by_width[width]
