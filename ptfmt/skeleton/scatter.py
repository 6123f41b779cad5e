"""Writing an array into a region of a file, and into no other byte."""

from __future__ import annotations

import numpy as np

from ..dtypes import Array
from ..files.in_place import SharedFile
from ..files.transfer import PIECE
from ..storage.arrays import bytes_of, is_flat
from ..storage.boxes import blocks
from .entries import Witness
from .regions import Region

_MOST_RUNS = 1 << 15  # whose offsets are listed at once


def scatter(file: SharedFile, region: Region, values: Array) -> Witness | None:
    """Write `values` in C order, and give an element that is not zero if there is one."""
    itemsize, run = values.itemsize, region.run
    if is_flat(values) and not region.axes:
        flat = bytes_of(values)
        file.write_at(region.offset, flat.data)
        return _witness(region, flat, 0, itemsize)
    witness, done = None, 0
    most = _MOST_RUNS * run if is_flat(values) else min(_MOST_RUNS * run, PIECE)
    # A run is whole axes of the array, so a block is either some runs or a part of one.
    for index in blocks(values.shape, most // itemsize):
        block = values[index]
        native = block.dtype if block.dtype.isnative else block.dtype.newbyteorder()
        flat = bytes_of(np.ascontiguousarray(block, native))
        if len(flat) < run:
            file.write_at(_offset_of(region, done), flat.data)
        else:
            starts = region.starts(done // run, (done + len(flat)) // run)
            file.write_runs(starts.tolist(), flat.data, run)
        witness = witness or _witness(region, flat, done, itemsize)
        done += len(flat)
    return witness


def _witness(region: Region, flat: Array, done: int, itemsize: int) -> Witness | None:
    """`flat` holds the region's bytes from number `done` on."""
    at = len(flat) - itemsize
    element = flat[at:].tobytes()
    if not any(element):
        pieces = range(0, len(flat), PIECE)
        start = next((start for start in pieces if flat[start : start + PIECE].max()), None)
        if start is None:
            return None
        at = start + int((flat[start : start + PIECE] != 0).argmax()) // itemsize * itemsize
        element = flat[at : at + itemsize].tobytes()
    return Witness(_offset_of(region, done + at), element)


def _offset_of(region: Region, byte: int) -> int:
    number, offset = divmod(byte, region.run)
    for count, stride in reversed(region.axes):
        number, step = divmod(number, count)
        offset += step * stride
    return region.offset + offset
