"""Rounding the floats of tensors, and counting the values that this ruins."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

import numpy as np

from .._dtypes import Array, DType
from .._errors import UnsupportedError
from .._io.forks import lock_between_forks
from .._lazy.derived import cast_of
from .._storage.storage import Storage
from .._storage.view import View
from .._text import quote, quote_all
from .base import BaseTensor
from .composite import dtype_of
from .dense import Tensor
from .dense import tensor as wrap

_LARGEST = {
    "float64": 1.7976931348623157e308,
    "float32": 3.4028234663852886e38,
    "bfloat16": 3.3895313892515355e38,
    "float16": 65504.0,
    "float8_e4m3fn": 448.0,
    "float8_e4m3fnuz": 240.0,
    "float8_e5m2": 57344.0,
    "float8_e5m2fnuz": 57344.0,
    "float8_e8m0fnu": 2.0**127,
}


_T = TypeVar("_T", bound=BaseTensor)
_counting = lock_between_forks()


@dataclass
class Tally:
    """How many values rounding has ruined in each tensor, by name."""

    overflows: Counter[str] = field(default_factory=Counter)  # finite, and beyond the range
    flushed: Counter[str] = field(default_factory=Counter)  # not zero, and made zero

    def add(self, name: str, overflows: int, flushed: int) -> None:
        with _counting:
            self.overflows[name] += overflows
            self.flushed[name] += flushed

    def merge(self, other: Tally) -> None:
        """Take the counts of a worker. One on a thread hands back this very tally, so none add."""
        self.overflows |= other.overflows
        self.flushed |= other.flushed


class Rounder:
    """Casts float tensors to `dtype`, and counts the values that do not fit it.

    The tensors are lazy, so the counts are complete only once those have been read.
    """

    def __init__(self, dtype: DType) -> None:
        if dtype.name not in _LARGEST:
            raise UnsupportedError(
                f"only floats can be rounded, so not to {quote(dtype.name)}; choose from "
                f"{quote_all(_LARGEST)}"
            )
        self.dtype = dtype
        self.tally = Tally()
        self._names: list[str] = []

    @property
    def overflows(self) -> dict[str, int]:
        return self._in_order(self.tally.overflows)

    @property
    def flushed(self) -> dict[str, int]:
        return self._in_order(self.tally.flushed)

    def _in_order(self, counts: Counter[str]) -> dict[str, int]:
        """In the order of casting, whichever thread or process counted first."""
        return {name: counts[name] for name in self._names if counts.get(name)}

    def cast(self, tensor: _T, name: str | None = None) -> _T:
        """The tensor in the new dtype, or itself if it is not of floats. Nothing is read.

        Of a tensor that is made of parts, only the elements are rounded, not indices or scales.
        The counts go under `name`, or else the tensor's own.
        """
        source = tensor._dtype
        if source.kind != "float" or source is self.dtype:
            return tensor
        if name is None:
            name = tensor._name or ""
        self._names.append(name)
        if isinstance(tensor, Tensor):
            return cast(_T, self._cast_dense(tensor, name))
        return tensor._with_parts(partial(self._cast_part, source, name))

    def _cast_part(self, source: DType, name: str, part: Tensor | Array) -> Tensor | Array:
        if dtype_of(part) is not source:
            return part
        return self._cast_dense(part if isinstance(part, Tensor) else wrap(part), name)

    def _cast_dense(self, tensor: Tensor, name: str) -> Tensor:
        """The storage is cast, not the view, so that tensors which shared one still do."""
        old, source = tensor.storage, tensor._dtype
        nbytes = old.nbytes // source.itemsize * self.dtype.itemsize
        twin = tensor._with_view(View(self.dtype, *tensor._view[1:]))
        twin._neg = False
        if old._is_empty:
            twin.storage = Storage._without_data(nbytes, self.dtype, old.device)
        else:
            watch = partial(_count, self.tally, name, self.dtype)
            twin.storage = cast_of(old, source, self.dtype, negate=tensor._neg, watch=watch)
        return twin


def _count(tally: Tally, name: str, target: DType, values: Array, rounded: Array) -> None:
    largest, overflows = _LARGEST[target.name], 0
    with np.errstate(all="ignore"):
        # This is written so that a NaN takes the careful path too.
        if not -largest <= float(values.min()) <= float(values.max()) <= largest:
            beyond = np.isfinite(values) & (np.abs(values.astype(np.float64)) > largest)
            overflows = int(np.count_nonzero(beyond))
        flushed = _count_flushed(values, rounded, target)
    if overflows or flushed:
        tally.add(name, overflows, flushed)


def _count_flushed(values: Array, rounded: Array, dtype: DType) -> int:
    """How many of the values are zero in `rounded`, the bits of `dtype`, but were not before."""
    if dtype.itemsize >= values.itemsize or dtype.name == "float8_e8m0fnu":  # which has no zero
        return 0
    # Doubling the bits drops the sign. In the fnuz dtypes, though, the sign alone is a NaN.
    magnitudes = rounded if dtype.name.endswith("fnuz") else rounded + rounded
    zeros = rounded.size - int(np.count_nonzero(magnitudes))
    return zeros - int(np.count_nonzero(values == 0)) if zeros else 0
