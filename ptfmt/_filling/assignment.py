"""What is assigned to a tensor: checking it, putting it in file order, and writing it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._bridge import is_torch_tensor
from .._dtypes import DTYPES, Array, DType
from .._errors import NoDataError, UnsupportedError
from .._io.threads import SPAN
from .._storage.arrays import plain_array
from .._storage.check import check_whole, sources_of
from .._storage.memory import check_addressable
from .._storage.storage import Storage
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.composite import CompositeTensor
from .._tensors.dense import Tensor
from .._tensors.streaming import read_blocks, spooled
from .._text import quote

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)  # each kind can hold those before it
_RANKS = {"bool": _BOOL, "integer": _INTEGER, "float": _FLOAT, "complex": _COMPLEX}
_PYTHON_RANKS = {bool: _BOOL, int: _INTEGER, float: _FLOAT, complex: _COMPLEX}
_MAX_READ = 8 * SPAN


def assign_whole(target: BaseTensor, value: Any) -> None:
    """`ck[name] = value`. One of torch's sparse, quantized or nested tensors fills every part."""
    if not (isinstance(target, CompositeTensor) and is_torch_tensor(value)):
        target[...] = value
        return
    from .._bridge.local_shards import plain_values

    with target._named_in_errors():
        source = plain_values(value)
        if _form_of(source) != _form_of(target):
            raise UnsupportedError(
                f"it is {target!r}, but the values are {source!r}; the kind, the sizes of the "
                "parts, and a single scale and zero point are fixed when a skeleton is made"
            )
        parts, given = target._parts(), source._parts()
        # The elements go last, so that they are not written under indices that cannot be.
        for name in sorted(parts, key=lambda name: name == target._MAIN):
            part: Any = parts[name]
            if not (part.is_filled() and part.raw().tobytes() == given[name].raw().tobytes()):
                part[...] = given[name]


def _form_of(tensor: BaseTensor) -> list[Any]:
    """All that the pickle says of a tensor's values, which no fill can change."""
    parts = tensor._parts()
    form: list[Any] = [type(tensor), tensor._dtype, tensor.shape]
    form += [(part.shape, part._dtype) for part in parts.values()]
    fields = ("layout", "is_coalesced", "axis", "scale", "zero_point")
    return form + [getattr(tensor, name, None) for name in fields if name not in parts]


def checked_parts(view: View, value: Any, target: Storage) -> Iterator[tuple[View, Array]]:
    """Parts of a view of `target`, each with its values. Bad input raises before the first."""
    if type(value) is not np.ndarray and is_torch_tensor(value):
        yield from _torch_parts(view, value)
        return
    if not isinstance(value, BaseTensor):
        yield view, _checked_array(view, value)
        return
    if not isinstance(value, Tensor):
        raise UnsupportedError(f"assign the parts of a {type(value).__name__} one by one")
    _check_dtype(view.dtype, value._dtype.name)
    _check_shape(view, value.shape)
    if view.nbytes > _MAX_READ and _may_draw_on(value, target) and value.is_filled():
        value = spooled(value)  # The first blocks could overwrite what the later ones are made of.
    yield from _tensor_parts(view, value)


def _may_draw_on(value: Tensor, target: Storage) -> bool:
    """Only offsets are compared, since one file can be open twice and under two names."""
    unsealed = [source for source in sources_of(value.storage) if not source._has_checksum]
    return target.file_offset in [source.file_offset for source in unsealed]


def _torch_parts(view: View, value: Any) -> Iterator[tuple[View, Array]]:
    """All of an ordinary tensor, or this rank's part of one that is sharded."""
    from .._bridge.incoming import whole_shape
    from .._bridge.local_shards import shards_of

    shards = shards_of(value)
    dtype = DType(value.dtype)
    if dtype is not view.dtype:
        _check_dtype(view.dtype, dtype.name, raw=True)
    if value.ndim:
        _check_shape(view, whole_shape(value))
    for index, values in shards:
        if value.ndim:
            yield from _tensor_parts(view.part(index), values)
        else:
            check_addressable(view.shape, view.dtype.itemsize)
            yield view, np.broadcast_to(_read(values, ...), view.shape)


def _tensor_parts(view: View, value: Tensor) -> Iterator[tuple[View, Array]]:
    storage = value.storage
    if not (storage.has_data or value.is_filled()):
        with value._named_in_errors():
            storage._require()
            raise NoDataError("it is not known to be filled, so it cannot fill another tensor")
    if view.nbytes <= _MAX_READ:
        yield view, _read(value, ...)
        return
    # The blocks are written before the last is read, so damage has to be found first.
    with value._named_in_errors():
        check_whole(storage)
    for index, bits in read_blocks(value, _MAX_READ // 2):
        yield view.part(index), bits


def _read(tensor: Tensor, index: Any) -> Array:
    part = tensor._with_view(tensor._view.part(index))
    if tensor._dtype._ml_dtypes and not (tensor._conj or tensor._neg):
        return part.raw()  # Copying the bits needs no ml_dtypes.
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
    check_addressable(view.shape, view.dtype.itemsize)
    return np.broadcast_to(array, view.shape)


def _from_foreign(value: Any) -> Array:
    try:
        return np.asarray(value)
    except TypeError as error:
        raise UnsupportedError(f"numpy cannot take these values ({error}); pass an array") from None


def _check_dtype(dtype: DType, given: str, *, raw: bool = False) -> None:
    wanted = dtype._raw.name if raw and not dtype._has_numpy else dtype.name
    if given == wanted:
        return
    problem = f"it takes {wanted} values, not {quote(given)}"
    found = DTYPES.get(given)
    is_integer = found is not None and found.kind == "integer" and found.itemsize == dtype.itemsize
    if is_integer and dtype.kind in ("float", "complex", "packed"):
        # These are usually the very bits, which a cast would turn into other numbers.
        advice = (
            f"if these integers are the bits of {wanted} values, pass their .view() as {wanted}; "
            "only if they are the numbers themselves, cast them with .astype()"
        )
    else:
        advice = "nothing is cast, so convert them with .astype(), or torch's .to(), first"
    raise UnsupportedError(f"{problem}; {advice}")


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
