"""Writing an array into the regions of a storage that a view covers, and into no other byte."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import UnsupportedError
from .._io.in_place import SharedFile
from .._io.threads import PIECE, ranges
from .._storage.arrays import bytes_of, is_flat
from .._storage.boxes import blocks
from .._storage.gather import in_storage_order
from .._storage.view import Shape, View
from .regions import Region, make_region
from .sparse_crc import SparseCrc

_MAX_RUNS = 1 << 15  # whose offsets are listed at once
_ALL = slice(None)


def start_of_run(view: View, index: Any, values: Array) -> int | None:
    """The storage's byte at which `values` go, if `index` picks one run that they fit as they are.

    This is a short cut for rows. It refuses nothing, and gives None for whatever is unusual.
    """
    dtype, sizes, steps, offset = view
    items = index if type(index) is tuple else (index,)
    if len(items) > len(sizes) or not dtype._has_numpy or values.dtype != dtype.numpy:
        return None
    shape: Shape = ()
    dense = 1  # the step that the next axis must have
    for axis in range(len(sizes) - 1, -1, -1):
        item = items[axis] if axis < len(items) else _ALL
        size, step = sizes[axis], steps[axis]
        if type(item) is slice:
            start, stop, skip = item.indices(size)
            count = stop - start
            if skip != 1 or count < 1 or (count > 1 and step != dense):
                return None
            shape = (count, *shape)
            dense *= count
        elif (type(item) is int or isinstance(item, np.integer)) and 0 <= item < size:
            start = int(item)
        else:
            return None
        offset += start * step
    if values.shape != shape or not values.flags.c_contiguous:
        return None
    return offset * dtype.itemsize


def in_file_order(view: View, values: Array) -> Iterator[tuple[Region, Array]]:
    """Regions, each with an array whose C order runs through its bytes one element at a time."""
    if not values.size:
        return
    itemsize = view.dtype.itemsize
    if view.is_contiguous:
        yield Region(view.offset * itemsize, values.nbytes), values
        return
    view, values = in_storage_order(view, values)
    while view.stride and not view.stride[-1]:  # an expanded axis has room for one value
        _check_repeats(values)
        view = View(view.dtype, view.shape[:-1], view.stride[:-1], view.offset)
        values = values[..., 0]
    axes = zip(view.shape, view.byte_strides, strict=True)
    region = make_region(view.offset * itemsize, itemsize, axes)
    if region is not None and region.nbytes == view.nbytes:
        yield region, values
        return
    for row in range(view.shape[0]):  # elements that share bytes: the last wins, as in numpy
        yield from in_file_order(view.part(row), values[row, ...])


def _check_repeats(values: Array) -> None:
    if not values.strides[-1]:
        return
    first = np.broadcast_to(values[..., :1], values.shape)
    for index in blocks(values.shape, PIECE):
        if values[index].tobytes() != first[index].tobytes():
            raise UnsupportedError(
                "it is expanded, so its repeats share their bytes and cannot take different values"
            )


def scatter(file: SharedFile, base: int, region: Region, values: Array) -> int:
    """Write `values` in C order into a region of the storage at `base`, and give their CRC."""
    crc, run, done = SparseCrc(base + region.offset), region.run, 0
    # Each piece or block is still in the processor's cache when it is written.
    if is_flat(values) and not region.axes:
        flat = bytes_of(values).data
        for start, stop in ranges(0, run, PIECE):
            crc.append(flat[start:stop])
            file.write_ahead(base + region.offset + start, flat[start:stop])
        return crc.up_to(base + region.end)
    block_bytes = min(_MAX_RUNS * run, PIECE)
    # A run is whole axes of the array, so a block is either some runs or a part of one.
    for index in blocks(values.shape, block_bytes // values.itemsize):
        block = values[index]
        native = block.dtype if block.dtype.isnative else block.dtype.newbyteorder()
        data = bytes_of(np.ascontiguousarray(block, native)).data
        first, into_run = divmod(done, run)
        length = min(run, len(data))
        starts = region.starts(first, first + len(data) // length) + (base + into_run)
        offsets = starts.tolist()
        crc.add(offsets, data, length)
        file.write_runs(offsets, data, length)
        done += len(data)
    return crc.up_to(base + region.end)
