"""Going through all the elements of a tensor, checked, in memory that does not grow with it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import Error
from .._io.temporary import spool
from .._lazy.signs import apply_signs, resolve_signs
from .._limits import Budget, Limits
from .._storage.arrays import bytes_of
from .._storage.boxes import shape_of, sub_boxes
from .._storage.file_stores import SourceStore
from .._storage.gather import Walk, stream_view
from .._storage.storage import Check, Storage
from .base import BaseTensor
from .dense import Tensor, storages_of

CHUNK = 1 << 18  # elements: a few temporary arrays of this length stay in the processor's cache


def chunks(tensor: Tensor) -> Iterator[Array]:
    """The bits of the values in C order, `CHUNK` at a time. Each lasts until the next.

    Damage raises before the iterator ends, so a caller must run it to its end.
    """
    dtype = tensor._dtype
    try:
        for chunk in _regroup(stream_view(tensor.storage, tensor._view), CHUNK * dtype.itemsize):
            if tensor._conj or tensor._neg:
                chunk = resolve_signs(chunk.view(dtype.numpy), tensor._conj, tensor._neg)
            yield chunk.view(dtype._raw)
    except Error as error:
        raise error.at(file=tensor._file, tensor=tensor._name) from None


def read_blocks(tensor: Tensor, max_bytes: int) -> Iterator[tuple[Any, Array]]:
    """Indices that cover a tensor in C order, each with its bits, which last until the next.

    No checksum is compared, so the caller checks the storage first.
    """
    view, check = tensor._view, Check()
    walk, limit = Walk.of(check), max_bytes // view.dtype.itemsize
    buffer = np.empty(min(limit, view.size), view.dtype._raw)
    for index, box in sub_boxes(tuple(map(range, view.shape)), limit):
        bits = buffer[: math.prod(shape_of(box))].reshape(shape_of(box))
        with tensor._named_in_errors():
            walk.gather_box(tensor.storage, view, box, bits, check)
        yield index, apply_signs(bits, view.dtype, tensor._conj, tensor._neg)


def spooled(tensor: Tensor) -> Tensor:
    """The values as they are now, in a temporary file."""
    source = spool((bytes_of(chunk).data for chunk in chunks(tensor)), "a temporary file")
    storage = Storage(SourceStore(source, tensor.storage._limits), 0, tensor.nbytes)
    return Tensor.from_storage(storage, tensor._dtype, tensor.shape)


def _regroup(pieces: Iterable[Any], length: int) -> Iterator[Array]:
    """The same bytes in runs of `length`, but for the last. It copies only across seams."""
    held = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            wanted = length - len(held)
            part, rest = rest[:wanted], rest[wanted:]
            if len(part) == length:
                yield np.frombuffer(part, np.uint8)
                continue
            held += part
            if len(held) == length:
                yield np.frombuffer(held, np.uint8)
                held = bytearray()
    if held:
        yield np.frombuffer(held, np.uint8)


def check_expansion(tensors: Iterable[BaseTensor], limits: Limits | None, what: str) -> None:
    """Refuse to go through far more bytes than are stored: four can be viewed as terabytes."""
    stored: dict[Hashable, int] = {}
    shown = 0
    for tensor in tensors:
        storages = [storage for storage in storages_of(tensor) if storage.has_data]
        stored.update((storage._identity, storage.nbytes) for storage in storages)
        shown += tensor.nbytes if storages else 0
    Budget(limits, sum(stored.values())).expand(shown, what)
