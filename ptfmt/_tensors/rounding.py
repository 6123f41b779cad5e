"""Rounding the floats of tensors, and refusing a cast that does more than round.

A rounded tensor is lazy. Its values are watched as they are read, so judging them costs no pass
of its own, and the verdict comes after the last read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import compress
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .._dtypes import Array, DType
from .._errors import Advice, Error, RequestError, UnsupportedError, located
from .._io.forks import lock_between_forks
from .._lazy.casting import narrowed, widened
from .._lazy.derived import cast_of
from .._limits import Limits
from .._storage.storage import Storage
from .._storage.transfer import read_all
from .._storage.view import View
from .._text import MAX_NAMES, quote, quote_all
from .base import BaseTensor
from .composite import dtype_of
from .dense import Tensor
from .dense import tensor as wrap
from .streaming import check_expansion, chunks

FORCE_DTYPE = "force_dtype=True", "--force-dtype"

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
_UNSIGNED = "float8_e8m0fnu"  # It holds only powers of two: no sign, and no zero.

_T = TypeVar("_T", bound=BaseTensor)
_counting = lock_between_forks()


class Loss(NamedTuple):
    """What a cast did to the values of one tensor, beyond moving each to a neighbour."""

    overflows: int  # values that are beyond the range
    flushed: int  # values that were not zero, and are
    is_erased: bool  # whether some were flushed, and only zeros are left


@dataclass
class Tally:
    """What has been seen of each cast, by its number. Threads share one; workers have copies."""

    overflows: Counter[int] = field(default_factory=Counter)
    flushed: Counter[int] = field(default_factory=Counter)
    nonzero: set[int] = field(default_factory=set)

    def watch(self, number: int, target: DType, values: Array, rounded: Array) -> None:
        """Count one block: its values, and the bits of `target` that they became."""
        if target.itemsize >= values.itemsize:  # Each value is kept as it is.
            return
        if _is_well_inside(rounded, target):
            self.nonzero.add(number)
            return
        with np.errstate(all="ignore"):
            overflows = _count_overflows(values, rounded, target)
            zeros = _count_zeros(rounded, target)
            flushed = zeros - int(np.count_nonzero(values == 0)) if zeros else 0
        if zeros < rounded.size:
            self.nonzero.add(number)
        if overflows or flushed:
            with _counting:
                self.overflows[number] += overflows
                self.flushed[number] += flushed

    def merge(self, other: Tally) -> None:
        """Take the counts of a worker. One on a thread hands back this very tally, so none add."""
        self.overflows |= other.overflows
        self.flushed |= other.flushed
        self.nonzero |= other.nonzero

    def loss(self, numbers: list[int]) -> Loss:
        """That of casts of the very same elements, not all of which need have been read."""
        flushed = max(self.flushed[number] for number in numbers)
        is_erased = flushed > 0 and self.nonzero.isdisjoint(numbers)
        return Loss(max(self.overflows[number] for number in numbers), flushed, is_erased)


@dataclass(slots=True)
class _CastCounter:
    """Counts the blocks of one cast."""

    tally: Tally
    number: int
    target: DType

    def watch(self, values: Array, rounded: Array) -> None:
        self.tally.watch(self.number, self.target, values, rounded)

    def sees_loss(self, values: Array, rounded: Array) -> bool:
        trial = Tally()
        trial.watch(0, self.target, values, rounded)
        return any(trial.loss([0]))


class Rounder:
    """Casts float tensors to `dtype`, and tells afterwards what that did to them."""

    def __init__(self, dtype: DType) -> None:
        if dtype.name not in _LARGEST:
            raise UnsupportedError(
                f"only floats can be rounded, so not to {quote(dtype.name)}; choose from "
                f"{quote_all(_LARGEST)}"
            )
        self.dtype = dtype
        self.tally = Tally()
        self._casts: list[Tensor] = []  # each tensor that was cast
        self._names: list[str] = []
        self._views: dict[int, tuple[View, View]] = {}  # by id, each old one and its new one

    def cast(self, tensor: _T, name: str = "") -> _T:
        """The tensor in the new dtype, or itself if it is not of floats. Nothing is read.

        Of a tensor that is made of parts, only the elements are rounded, not indices or scales.
        """
        source = tensor._dtype
        if source.kind != "float" or source is self.dtype:
            return tensor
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
        twin = tensor._with_view(self._retyped(tensor._view))
        twin._neg = False
        if old._is_empty:
            nbytes = old.nbytes // source.itemsize * self.dtype.itemsize
            twin.storage = Storage._without_data(nbytes, self.dtype, old.device)
        else:
            watch = _CastCounter(self.tally, len(self._casts), self.dtype)
            twin.storage = cast_of(old, source, self.dtype, negate=tensor._neg, watch=watch)
            self._casts.append(tensor)
            self._names.append(name)
        return twin

    def _retyped(self, view: View) -> View:
        """A file's tensors of one shape share a view, and so do their casts."""
        if id(view) not in self._views:
            self._views[id(view)] = view, view._replace(dtype=self.dtype)
        return self._views[id(view)][1]

    def losses(self, limits: Limits) -> dict[str, Loss]:
        """By name, those of the tensors that lost something. All casts must have been read.

        What was watched is storages. So where one that lost something is not just one tensor's
        elements, its tensors are read again, each by itself.
        """
        damaged = self.tally.overflows.keys() | self.tally.flushed.keys()
        if not damaged:
            return {}
        groups: dict[Hashable, list[int]] = {}
        for number, tensor in enumerate(self._casts):
            groups.setdefault(tensor.storage._identity, []).append(number)
        found: dict[int, Loss] = {}
        views: dict[int, Tensor] = {}
        for numbers in groups.values():
            if damaged.isdisjoint(numbers):
                continue
            tensors = {number: self._casts[number] for number in numbers}
            if _are_their_storage(tensors.values()):
                found |= dict.fromkeys(numbers, self.tally.loss(numbers))
            else:
                views |= {n: t._with_view(t._view.without_repeats()) for n, t in tensors.items()}
        check_expansion(views.values(), limits, "checking the rounded views")
        found |= {number: loss_of(view, self.dtype) for number, view in views.items()}
        return {self._names[n]: found[n] for n in sorted(found) if any(found[n])}


def _are_their_storage(tensors: Iterable[Tensor]) -> bool:
    """Whether all are one view, which shows each element of their storage once."""
    first, *others = tensors
    view = first._view
    if any((other._view, other._neg) != (view, first._neg) for other in others):
        return False
    return view.nbytes == first.storage.nbytes and view.permuted(view.storage_order()).is_contiguous


def loss_of(tensor: Tensor, dtype: DType) -> Loss:
    """What casting a tensor of floats would do to it. This reads it."""
    tally = Tally()
    for bits in chunks(tensor):
        values = widened(bits, tensor._dtype)
        tally.watch(0, dtype, values, _rounded_bits(values, dtype))
    return tally.loss([0])


def refuse_losses(losses: Mapping[str, Loss], dtype: DType, advice: Advice | str) -> None:
    """Raise for each overflow, and each tensor that is erased."""
    faults = []
    if too_large := {name: loss.overflows for name, loss in losses.items() if loss.overflows}:
        faults.append(f"values are beyond the range of {dtype.name}: {_counts_text(too_large)}")
    if erased := [name for name, loss in losses.items() if loss.is_erased]:
        faults.append(f"{quote_all(erased, MAX_NAMES)} would be all zeros in {dtype.name}")
    if faults:
        raise RequestError(", and ".join(faults), advice=advice)


def refuse_scaled(tensors: Mapping[str, BaseTensor], advice: Advice | str) -> None:
    """float8 and float4 mean nothing without their scales, which are told only by their names."""
    scaled = [name for name, t in tensors.items() if t._dtype.name.startswith(("float8", "float4"))]
    if scaled:
        raise RequestError(
            "float8 and float4 cannot be rounded, as their scales are not known: "
            + quote_all(scaled, MAX_NAMES),
            advice=advice,
        )


def flushed_text(counts: Mapping[str, int]) -> str:
    return f"values too small for the new dtype, flushed to zero: {_counts_text(counts)}"


def _counts_text(counts: Mapping[str, int]) -> str:
    """Such as "2 in 'a', 1 in 'b'"."""
    first = list(counts.items())[:MAX_NAMES]
    text = ", ".join(f"{count:,} in {quote(name)}" for name, count in first)
    others = len(counts) - len(first)
    return f"{text} and more in {others:,} others" if others else text


def altered_counts(tensors: Mapping[str, BaseTensor], dtype: DType) -> list[str]:
    """The tensors of no dimensions that hold a whole number, such as a step, that `dtype` lacks."""
    by_dtype: dict[DType, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and not tensor.shape and not tensor.storage._is_empty:
            by_dtype.setdefault(tensor._dtype, {})[name] = tensor
    names: list[str] = []
    for source, scalars in by_dtype.items():
        if source.kind == "float" and source is not dtype:
            values = widened(np.frombuffer(b"".join(_bytes_of(scalars)), source._raw), source)
            with np.errstate(all="ignore"):
                is_whole = np.isfinite(values) & (values == np.trunc(values))
                is_altered = widened(_rounded_bits(values, dtype), dtype) != values
            names += compress(scalars, is_whole & is_altered)
    return names


def _bytes_of(scalars: Mapping[str, Tensor]) -> Iterator[bytes]:
    """An optimizer has a step for each parameter, so those that are whole storages go together."""
    whole = [t.storage for t in scalars.values() if t.storage.nbytes == t.nbytes and not t._neg]
    try:
        placed = read_all(dict.fromkeys(whole))
    except Error:
        placed = {}  # Read by itself, the one at fault is named.
    for name, tensor in scalars.items():
        if tensor.storage in placed and not tensor._neg:
            buffer, start = placed[tensor.storage]
            yield buffer[start : start + tensor.nbytes].tobytes()
        else:
            with located(tensor=name):
                bits = [chunk.tobytes() for chunk in chunks(tensor)]
            yield from bits


def _rounded_bits(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return narrowed(values, dtype).view(dtype._raw)


def _is_well_inside(bits: Array, dtype: DType) -> bool:
    """Whether all lie strictly between zero and the largest value, as in nearly every block."""
    if dtype.name == _UNSIGNED or not bits.size:
        return False
    # Without its sign, a float's bits are in the order of its size, and zero wraps round to last.
    below = bits + bits
    below -= 2
    return bool(below.max() < 2 * _largest_bits(dtype) - 2)


@cache
def _largest_bits(dtype: DType) -> int:
    return int(_rounded_bits(np.array([_LARGEST[dtype.name]]), dtype)[0])


def _count_overflows(values: Array, rounded: Array, target: DType) -> int:
    """How many values became infinite, NaN, or the largest value though that is no neighbour."""
    high = _LARGEST[target.name]
    low = 0 if target.name == _UNSIGNED else -high
    if not values.size or low <= float(values.min()) <= float(values.max()) <= high:
        return 0
    is_outside = (values < np.float64(low)) | (values > np.float64(high))
    outside = values[is_outside]
    # Half a value has the same digits, so it shows where the value would go if there were room.
    halves = widened(_rounded_bits(outside / 2, target), target)
    is_rounded = (np.abs(halves) <= high / 2) & ((outside > 0) == (halves > 0))
    is_same = widened(rounded[is_outside], target) == outside  # an infinity that still is one
    return int(np.count_nonzero(~(is_rounded | is_same)))


def _count_zeros(bits: Array, dtype: DType) -> int:
    if dtype.name == _UNSIGNED:
        return 0
    # Doubling the bits drops the sign. In the fnuz dtypes, though, the sign alone is a NaN.
    magnitudes = bits if dtype.name.endswith("fnuz") else bits + bits
    return bits.size - int(np.count_nonzero(magnitudes))
