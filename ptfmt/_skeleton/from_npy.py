"""Filling a skeleton's tensor from a .npy file."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

from .._checkpoint import Checkpoint, budget_of
from .._dtypes import DType
from .._errors import NotACheckpointError, RequestError, located
from .._formats import npy
from .._formats.reading import Reading
from .._io.opening import display_name
from .._io.source import Source
from .._lookup import tensor_or_part
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .._storage.view import c_strides
from .._tensors.base import kind_of
from .._tensors.dense import Tensor
from .._tensors.rounding import Rounder, altered_counts, loss_of, refuse_losses, refuse_scaled
from .._text import quote, quote_all


def fill(
    skeleton: Checkpoint,
    name: str,
    path: str,
    index: Any,
    stated: DType | None,
    *,
    rounding: bool,
    force: bool,
) -> int:
    """Write the array in a .npy file into a tensor, or the part of it that `index` picks.

    `stated` is the array's dtype, which numpy does not record for all.
    Gives the number of values that were flushed to zero, unless `force` asked for a plain cast.
    """
    whole = _dense_tensor(skeleton, name)
    try:
        target = whole._with_view(whole._view.part(index))
    except (IndexError, ValueError) as error:
        raise RequestError(str(error), file=skeleton._name, tensor=name) from None
    with closing(Reading(limits=budget_of(skeleton).limits)) as reading:
        values = _read_array(path, target._dtype, stated, reading)
        if values.shape != target.shape:
            raise RequestError(
                f"its shape is {quote(values.shape)}, but {quote(target.shape)} is to be filled; "
                "--at picks a part of the tensor",
                file=display_name(path),
            )
        if values._dtype is target._dtype:
            target[...] = values
            return 0
        floats = values._dtype.kind == target._dtype.kind == "float"
        if not (floats and (rounding or force)):
            problem = f"it holds {values.torch_dtype}, but {quote(name)} is {target.torch_dtype}"
            advice = "pass --round to round it" if floats else "save it again with .astype()"
            raise RequestError(f"{problem}; {advice}", file=display_name(path))
        rounded = Rounder(target._dtype).cast(values)
        with located(file=display_name(path)):
            flushed = 0 if force else _check_rounding(name, values, target._dtype)
        target[...] = rounded
        return flushed


def _check_rounding(name: str, values: Tensor, dtype: DType) -> int:
    """A fill cannot be taken back, so the values are judged first. Gives how many are flushed."""
    advice = "pass --force-dtype to cast as torch's .to() does"
    refuse_scaled({name: values}, advice)
    if altered_counts({name: values}, dtype):
        raise RequestError(f"{dtype.name} lacks the whole number {values.item():.0f}; {advice}")
    loss = loss_of(values, dtype)
    refuse_losses({name: loss}, dtype, advice)
    return loss.flushed


def _dense_tensor(skeleton: Checkpoint, name: str) -> Tensor:
    with located(file=skeleton._name):
        found = tensor_or_part(skeleton, name)
    if not isinstance(found, Tensor):
        parts = quote_all(f"{name}.{part}" for part in found._parts())
        cause = f"a {kind_of(found)} tensor is filled part by part: {parts}"
        raise RequestError(cause, file=skeleton._name, tensor=name)
    return found


def _read_array(path: str, wanted: DType, stated: DType | None, reading: Reading) -> Tensor:
    with located(file=display_name(path)):
        source = reading.open(path)
        if source.read(0, min(source.size, len(npy.MAGIC))) != npy.MAGIC:
            raise NotACheckpointError("this is not a .npy file; make one with numpy.save")
        header = npy.read_header(partial(source.read, 0), source.size)
        dtype = stated or wanted
        if header.dtype.kind == "V" and _is_saved_as_void(dtype, header.dtype.itemsize):
            if stated is None and dtype.itemsize == 1:  # Of two bytes, there is only bfloat16.
                raise RequestError(
                    "numpy has not recorded which type of one byte it holds; say which with "
                    f"--npy-dtype, as in --npy-dtype {wanted.name}"
                )
            return _untyped(source, header, dtype, reading)
        values = npy.read_npy(source, reading)
        if not isinstance(values, Tensor):
            raise RequestError(f"it holds {header.dtype}, not {dtype.name}")
        if stated not in (None, values._dtype):
            raise RequestError(f"it holds {values.torch_dtype}, not {dtype.name}")
    return values


def _is_saved_as_void(dtype: DType, itemsize: int) -> bool:
    """numpy saves bfloat16 and its like as bytes of no type."""
    is_numpys_own = dtype._has_numpy and dtype._ml_dtypes is None
    return dtype.itemsize == itemsize and not is_numpys_own


def _untyped(source: Source, header: npy.NpyHeader, dtype: DType, reading: Reading) -> Tensor:
    start = len(header.raw)
    storage = Storage(SourceStore(source, reading.limits), start, source.size - start)
    stride = c_strides(header.shape[::-1])[::-1] if header.fortran_order else None
    return Tensor.from_storage(storage, dtype, header.shape, stride)
