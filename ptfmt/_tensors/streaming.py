"""Going through all the elements of a tensor, checked, in memory that does not grow with it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import Error
from .._io.temporary import spool
from .._lazy.casting import CHUNK
from .._lazy.derived import copy_of
from .._limits import Budget, Limits
from .._storage.arrays import bytes_of
from .._storage.boxes import shape_of, sub_boxes
from .._storage.check import Check
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .base import BaseTensor
from .dense import Tensor, storages_of


def values_of(tensor: Tensor) -> Storage:
    """A storage of just the tensor's values, in C order. Nearly always that is its own."""
    storage, view = tensor.storage, tensor._view
    if view.nbytes == storage.nbytes and view.is_contiguous and not (tensor._conj or tensor._neg):
        return storage
    with tensor._named_in_errors():
        storage._check_readable()
    return copy_of(storage, view, conj=tensor._conj, neg=tensor._neg)


def chunks(tensor: Tensor) -> Iterator[Array]:
    """The bits of the values in C order, `CHUNK` at a time. Each lasts until the next.

    Damage raises before the iterator ends, so a caller must run it to its end.
    """
    dtype = tensor._dtype
    try:
        for chunk in _regroup(values_of(tensor)._stream(), CHUNK * dtype.itemsize):
            yield chunk.view(dtype._raw)
    except Error as error:
        raise error.at(file=tensor._file, tensor=tensor._name) from None


def read_blocks(tensor: Tensor, max_bytes: int) -> Iterator[tuple[Any, Array]]:
    """The same in blocks of the tensor's shape, each after its index."""
    storage, raw = values_of(tensor), tensor._dtype._raw
    check, limit, start = Check(storage), max_bytes // raw.itemsize, 0
    buffer = np.empty(min(limit, tensor.size), raw)
    with tensor._named_in_errors():
        storage._require()
    for index, box in sub_boxes(tuple(map(range, tensor.shape)), limit):
        bits = buffer[: math.prod(shape_of(box))]
        with tensor._named_in_errors():
            check.read(storage, start, bytes_of(bits).data)
        yield index, bits.reshape(shape_of(box))
        start += bits.nbytes
    with tensor._named_in_errors():
        check.finish()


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
        has_data = False
        for storage in storages_of(tensor):
            if storage.has_data:
                stored[storage._identity], has_data = storage.nbytes, True
        shown += tensor.nbytes if has_data else 0
    Budget(limits, sum(stored.values())).expand(shown, what)
