"""Comparing the tensors of two checkpoints by value, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, limits_of
from ..dtypes import Array
from ..files.transfer import Meter, Progress, ranges
from ..lookup import as_named, bulk_data
from ..tensors.base import BaseTensor, kind_of
from ..tensors.dense import Tensor, tensor
from ..tensors.dtensor import DTensor
from ..tensors.rounding import widened
from ..tensors.streaming import (
    check_expansion,
    chunks,
)
from ..tensors.wrapper import WrapperTensor
from .listing import shape_text

_SETTINGS = ("layout", "ragged_idx", "scale", "zero_point", "axis")
_STEP = 1 << 13  # values measured at a time: the float64 steps then stay in the cache


@dataclass
class Difference:
    """`change` is "added", "removed", "reshaped", "retyped" or "changed".

    Where values were compared, `count` of them differ, out of `size`, and `largest` is the
    greatest absolute difference. It is NaN if a NaN faces a number.
    """

    name: str
    change: str
    detail: str = ""
    count: int | None = None
    size: int | None = None
    largest: float | None = None


class Comparison:
    """Values agree if they are equal, are both NaN, or |a - b| <= atol + rtol * |b|.

    A change of dtype alone is a difference unless there is a tolerance.
    """

    def __init__(self, a: Checkpoint, b: Checkpoint, atol: float = 0, rtol: float = 0) -> None:
        self._old = bulk_data(as_named(a.tree, a), a)
        self._new = bulk_data(as_named(b.tree, b), b)
        self._atol, self._rtol = atol, rtol
        self._meter = Meter()
        self.common = [name for name in self._old if name in self._new]
        self._alike = [
            name for name in self.common if self._old[name].shape == self._new[name].shape
        ]
        check_expansion(map(self._old.__getitem__, self._alike), limits_of(a), "comparing")

    def differences(self, progress: Progress | None = None) -> Iterator[Difference]:
        self._meter = Meter(progress, sum(self._old[name].nbytes for name in self._alike))
        for name, old in self._old.items():
            if name not in self._new:
                yield Difference(name, "removed", _type_text(old))
            elif (found := self._compare(name, old, self._new[name])) is not None:
                yield found
        for name, new in self._new.items():
            if name not in self._old:
                yield Difference(name, "added", _type_text(new))

    def _compare(self, name: str, old: BaseTensor, new: BaseTensor) -> Difference | None:
        if old.shape != new.shape:
            return Difference(name, "reshaped", f"{_type_text(old)} -> {_type_text(new)}")
        retyped = "" if old._dtype is new._dtype else f"{old.torch_dtype} -> {new.torch_dtype}"
        if _form(old) != _form(new):
            return Difference(name, "changed", f"{_form(old)} -> {_form(new)}")
        found = Difference(name, "changed", retyped, 0, 0)
        for (label, a), b in zip(_parts(old).items(), _parts(new).values(), strict=True):
            if a.shape != b.shape:
                return Difference(name, "changed", f"{label} {shape_text(a)} -> {shape_text(b)}")
            if a._dtype is not b._dtype and not (a._dtype._has_numpy and b._dtype._has_numpy):
                return Difference(name, "retyped", retyped)
            if not a.storage._is_empty:
                self._compare_values(a, b, found, exact=a._dtype is not old._dtype)
        if found.count:
            return found
        if retyped and not (self._atol or self._rtol):
            return Difference(name, "retyped", retyped, 0, found.size, found.largest)
        return None

    def _compare_values(self, a: Tensor, b: Tensor, found: Difference, *, exact: bool) -> None:
        """Add to `found`. No tolerance applies to `exact` parts, such as indices."""
        axes = a._view.storage_order()  # any order will do, and this one reads fastest
        a, b = (t._with_view(t._view.permuted(axes)) for t in (a, b))
        tolerance = (0.0, 0.0) if exact else (self._atol, self._rtol)
        count = 0
        for x, y in zip(chunks(a), chunks(b), strict=True):
            self._meter.advance(x.nbytes)
            if a._dtype is b._dtype and np.array_equal(x, y):
                continue
            if a._dtype._has_numpy:
                beyond, gap = _measure(widened(x, a._dtype), widened(y, b._dtype), *tolerance)
                if not exact:
                    found.largest = float(np.max([gap, found.largest or 0]))  # NaN wins
            else:
                beyond = int(np.count_nonzero(x != y))
            count += beyond
        found.count, found.size = (found.count or 0) + count, (found.size or 0) + a.size


def _measure(a: Array, b: Array, atol: float, rtol: float) -> tuple[int, float]:
    """How many values disagree, and the largest gap."""
    count, peaks = 0, []
    with np.errstate(all="ignore"):
        for low, high in ranges(0, len(a), _STEP):
            x, y = a[low:high], b[low:high]
            gap = _gap(x, y)
            allowed: Any = atol + rtol * np.abs(_as_floats(y)) if rtol else atol
            if not math.isfinite(peak := gap.max()):
                gap[((x == y) & np.isinf(x)) | (np.isnan(x) & np.isnan(y))] = 0
                allowed, peak = np.where(np.isfinite(y), allowed, 0), gap.max()
            count += len(gap) - int(np.count_nonzero(gap <= allowed))
            peaks.append(peak)
    return count, float(np.max(peaks))


def _gap(a: Array, b: Array) -> Array:
    """|a - b|, which is 0 only if they are equal."""
    (a_high, a_low), (b_high, b_low) = _exactly(a), _exactly(b)
    gap = a_high - b_high
    gap += a_low - b_low
    magnitude: Array = np.abs(gap)
    return magnitude


def _exactly(values: Array) -> tuple[Array, Any]:
    """Two floats that add up to each value, since one cannot hold every 64-bit integer."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        low = values & values.dtype.type(0xFFFFFFFF)
        return _as_floats(values - low), _as_floats(low)
    return _as_floats(values), 0.0


def _as_floats(values: Array) -> Array:
    return values.astype(np.result_type(values, np.float64), copy=False)


def _parts(whole: BaseTensor) -> dict[str, Tensor]:
    parts = {"values": whole} if isinstance(whole, Tensor) else whole._parts()
    return {label: p if isinstance(p, Tensor) else tensor(p) for label, p in parts.items()}


def _form(whole: BaseTensor) -> str:
    """All that gives a tensor's parts their meaning."""
    if isinstance(whole, Tensor):
        return "no data" if whole.storage._is_empty else "dense"
    settings = {name: getattr(whole, name, None) for name in _SETTINGS}
    if isinstance(whole, WrapperTensor):
        settings["subclass"] = whole.subclass
    if isinstance(whole, DTensor):
        settings["placements"] = " ".join(map(str, whole.placements))
    words = [f"{name} {v}" for name, v in settings.items() if isinstance(v, (str, int, float))]
    parts = [f"{label} ({_form(part)})" for label, part in _parts(whole).items()]
    return ", ".join([kind_of(whole), *words, *(p.removesuffix(" (dense)") for p in parts)])


def _type_text(whole: BaseTensor) -> str:
    return f"{whole.torch_dtype} {shape_text(whole)}"
