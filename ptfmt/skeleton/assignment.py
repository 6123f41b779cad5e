"""What is assigned to a tensor: checking it, putting it in file order, and writing it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array, DType
from ..errors import NoDataError, UnsupportedError
from ..files.in_place import SharedFile
from ..files.transfer import PIECE, SPAN
from ..storage.arrays import bytes_of, is_flat, plain_array
from ..storage.boxes import blocks
from ..storage.gather import in_storage_order
from ..storage.view import View
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..text import quote
from .journal import Witness
from .regions import Region, make_region

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)  # each kind can hold those before it
_RANKS = {"bool": _BOOL, "integer": _INTEGER, "float": _FLOAT, "complex": _COMPLEX}
_PYTHON_RANKS = {bool: _BOOL, int: _INTEGER, float: _FLOAT, complex: _COMPLEX}
_MAX_READ = 8 * SPAN
_MAX_RUNS = 1 << 15  # whose offsets are listed at once


def checked_parts(view: View, value: Any) -> Iterator[tuple[View, Array]]:
    """Parts of `view`, each with its values. Whatever is wrong raises before the first."""
    if not isinstance(value, BaseTensor):
        yield view, _checked_array(view, value)
        return
    if not isinstance(value, Tensor):
        raise UnsupportedError(f"assign the parts of a {type(value).__name__} one by one")
    _check_dtype(view.dtype, value._dtype.name)
    _check_shape(view, value.shape)
    storage = value.storage
    if not (storage.has_data or value.is_filled()):
        with value._named_in_errors():
            storage._check_readable()
            raise NoDataError("it is not known to be filled, so it cannot fill another tensor")
    # The whole storage is checked, or damage would be sealed under a new, valid CRC. A read that
    # takes all of it does that on the way.
    whole = _read(value, ...) if view.nbytes <= _MAX_READ else None
    with value._named_in_errors():
        storage._check()
    if whole is not None:
        yield view, whole
        return
    for index in blocks(view.shape, _MAX_READ // view.dtype.itemsize):
        yield view.part(index), _read(value, index)


def _read(tensor: Tensor, index: Any) -> Array:
    part = tensor._with_view(tensor._view.part(index))
    return part.numpy() if tensor._dtype._has_numpy else part.raw()


def _checked_array(view: View, value: Any) -> Array:
    if isinstance(value, (np.ndarray, np.generic)):
        array = plain_array(value)
    elif isinstance(value, (list, tuple, *_PYTHON_RANKS)):
        array = _from_python(value, view.dtype)
    elif hasattr(value, "__array__"):
        array = _from_foreign(value)
    else:
        raise UnsupportedError(f"expected an array or a number, not {quote(value)}")
    if not view.dtype._has_numpy or array.dtype != view.dtype.numpy:  # a dtype's name is slow
        _check_dtype(view.dtype, array.dtype.name, raw=True)
    if array.shape:
        _check_shape(view, array.shape)
        return array
    return np.broadcast_to(array, view.shape)


def _from_foreign(value: Any) -> Array:
    try:
        return np.asarray(value)
    except TypeError as error:
        raise UnsupportedError(
            f"numpy cannot take these values ({error}); pass an array, which for torch's bfloat16 "
            "is t.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)"
        ) from None


def _check_dtype(dtype: DType, given: str, *, raw: bool = False) -> None:
    wanted = dtype._raw.name if raw and not dtype._has_numpy else dtype.name
    if given != wanted:
        raise UnsupportedError(
            f"it takes {wanted} values, not {quote(given)}; nothing is cast, so convert them "
            "with .astype() first"
        )


def _check_shape(view: View, shape: tuple[int, ...]) -> None:
    if tuple(shape) != view.shape:
        raise UnsupportedError(
            f"the index picks a shape of {quote(view.shape)}, but the values have "
            f"{quote(tuple(shape))}; only a single number is broadcast"
        )


def _from_python(value: Any, dtype: DType) -> Array:
    """Python's numbers have no width, so they take the tensor's, if they fit it."""
    try:
        numbers = np.array(value, object)
    except ValueError:  # arrays of different shapes
        numbers = np.array(None)
    kinds = set(map(type, numbers.flat))
    if not kinds <= _PYTHON_RANKS.keys():
        raise UnsupportedError("a list must be regular and hold Python numbers; pass an array")
    target = dtype.numpy if dtype._has_numpy else dtype._raw
    rank = _RANKS.get(dtype.kind, _INTEGER)
    fits = all(_PYTHON_RANKS[kind] <= rank for kind in kinds)
    if fits and rank <= _INTEGER:
        bounds = (0, 1) if rank == _BOOL else (np.iinfo(target).min, np.iinfo(target).max)
        if all(bounds[0] <= number <= bounds[1] for number in numbers.flat):
            return numbers.astype(target)
    elif fits and all(type(n) is not int or n.bit_length() < 1024 for n in numbers.flat):
        wide = numbers.astype(np.complex128 if rank == _COMPLEX else np.float64)
        with np.errstate(all="ignore"):
            narrow = wide.astype(target)
        if (np.isfinite(narrow.astype(wide.dtype)) == np.isfinite(wide)).all():
            return narrow
    raise UnsupportedError(f"{dtype.name} cannot hold {quote(value)}")


def in_file_order(view: View, values: Array, base: int) -> Iterator[tuple[Region, Array]]:
    """Regions, each with an array whose C order runs through its bytes one element at a time."""
    if not values.size:
        return
    itemsize = view.dtype.itemsize
    if view.is_contiguous:
        yield Region(base + view.offset * itemsize, values.nbytes), values
        return
    view, values = in_storage_order(view, values)
    while view.stride and not view.stride[-1]:  # an expanded axis has room for one value
        _check_repeats(values)
        view = View(view.dtype, view.shape[:-1], view.stride[:-1], view.offset)
        values = values[..., 0]
    axes = zip(view.shape, view.byte_strides, strict=True)
    region = make_region(base + view.offset * itemsize, itemsize, axes)
    if region is not None and region.nbytes == view.nbytes:
        yield region, values
        return
    for row in range(view.shape[0]):  # elements that share bytes: the last wins, as in numpy
        yield from in_file_order(view.part(row), values[row, ...], base)


def _check_repeats(values: Array) -> None:
    if not values.strides[-1]:
        return
    first = np.broadcast_to(values[..., :1], values.shape)
    for index in blocks(values.shape, PIECE):
        if values[index].tobytes() != first[index].tobytes():
            raise UnsupportedError(
                "it is expanded, so its repeats share their bytes and cannot take different values"
            )


def scatter(file: SharedFile, region: Region, values: Array) -> Witness | None:
    """Write `values` in C order into a region, and into no other byte.

    It returns an element that is not zero, if there is one.
    """
    itemsize, run = values.itemsize, region.run
    if is_flat(values) and not region.axes:
        flat = bytes_of(values)
        file.write_at(region.offset, flat.data)
        return _witness(region, flat, 0, itemsize)
    witness, done = None, 0
    block_bytes = _MAX_RUNS * run
    if not is_flat(values):  # each block will be copied
        block_bytes = min(block_bytes, PIECE)
    # A run is whole axes of the array, so a block is either some runs or a part of one.
    for index in blocks(values.shape, block_bytes // itemsize):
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
        first_nonzero = int((flat[start : start + PIECE] != 0).argmax())
        at = start + first_nonzero // itemsize * itemsize
        element = flat[at : at + itemsize].tobytes()
    return Witness(_offset_of(region, done + at), element)


def _offset_of(region: Region, byte: int) -> int:
    number, offset = divmod(byte, region.run)
    for count, stride in reversed(region.axes):
        number, step = divmod(number, count)
        offset += step * stride
    return region.offset + offset
