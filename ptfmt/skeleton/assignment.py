"""What is assigned to a tensor: checking it, putting it in file order, and writing it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import Array, DType
from ..errors import NoDataError, UnsupportedError
from ..files.transfer import SPAN
from ..storage.arrays import plain_array
from ..storage.boxes import blocks
from ..storage.view import View
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..text import quote

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)  # each kind can hold those before it
_RANKS = {"bool": _BOOL, "integer": _INTEGER, "float": _FLOAT, "complex": _COMPLEX}
_PYTHON_RANKS = {bool: _BOOL, int: _INTEGER, float: _FLOAT, complex: _COMPLEX}
_MAX_READ = 8 * SPAN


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
