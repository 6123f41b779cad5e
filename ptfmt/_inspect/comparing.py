"""Comparing two tensors, arrays or plain values, in bounded memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import UnsupportedError
from .._formats.embedded import bytes_in, embedded_bytes
from .._io.threads import Meter, ranges
from .._lazy.casting import widened
from .._opaque import is_pickled_array
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor, tensor
from .._tensors.dtensor import DTensor
from .._tensors.streaming import chunks
from .._tensors.wrapper import WrapperTensor
from .._text import escape
from .listing import shape_text
from .outline import brief
from .pairing import Link, ObjectClass
from .spelling import Speller

_SETTINGS = ("layout", "ragged_idx", "scale", "zero_point", "axis")
_ELEMENTS = ("values", "buffer")  # the parts that a tolerance applies to
_STEP = 1 << 13  # values measured at a time: the float64 steps then stay in the cache


@dataclass
class Change:
    """`change` is "added", "removed", "reshaped", "retyped" or "changed".

    Where elements were compared, `count` of them differ, out of `size`, and `largest` is the
    greatest absolute difference. It is NaN if a NaN faces a number.
    """

    name: str
    change: str
    detail: str = ""
    count: int | None = None
    size: int | None = None
    largest: float | None = None


class Comparer:
    """Elements agree if they are equal, are both NaN, or |a - b| <= atol + rtol * |b|.

    A change of dtype alone is a difference unless there is a tolerance. What is not a tensor must
    be equal.
    """

    def __init__(self, atol: float, rtol: float, spellers: list[Speller], meter: Meter) -> None:
        self._atol, self._rtol = atol, rtol
        self._spellers = spellers
        self._meter = meter

    def compare(self, name: str, old: Any, new: Any) -> Change | None:
        if isinstance(old, BaseTensor) and isinstance(new, BaseTensor):
            return self._compare_tensors(name, old, new)
        if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
            return _compare_arrays(name, old, new)
        if self._spellers[0].text(old) == self._spellers[1].text(new):
            return None
        before, after = summary(old), summary(new)
        if before == after:
            return Change(name, "changed", f"{before}, with other contents")
        return Change(name, "changed", f"{before} -> {after}")

    def _compare_tensors(self, name: str, old: BaseTensor, new: BaseTensor) -> Change | None:
        if old.shape != new.shape:
            return Change(name, "reshaped", f"{summary(old)} -> {summary(new)}")
        retyped = "" if old._dtype is new._dtype else f"{old.torch_dtype} -> {new.torch_dtype}"
        if _form(old) != _form(new):
            return Change(name, "changed", f"{_form(old)} -> {_form(new)}")
        found = Change(name, "changed", retyped, 0, 0)
        for (label, a), b in zip(_parts(old).items(), _parts(new).values(), strict=True):
            if a.shape != b.shape:
                return Change(name, "changed", f"{label} {shape_text(a)} -> {shape_text(b)}")
            if a._dtype is not b._dtype and not (a._dtype._has_numpy and b._dtype._has_numpy):
                return Change(name, "retyped", retyped)
            if not a.storage._is_empty:
                self._compare_values(a, b, found, exact=label not in _ELEMENTS)
        if found.count:
            return found
        if retyped and not (self._atol or self._rtol):
            return Change(name, "retyped", retyped, 0, found.size, found.largest)
        return None

    def _compare_values(self, a: Tensor, b: Tensor, found: Change, *, exact: bool) -> None:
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


def _compare_arrays(name: str, old: Array, new: Array) -> Change | None:
    """Arrays that no tensor can stand for: of text, dates or records."""
    if old.shape != new.shape:
        return Change(name, "reshaped", f"{summary(old)} -> {summary(new)}")
    if old.dtype != new.dtype:
        return Change(name, "retyped", f"{summary(old)} -> {summary(new)}")
    if any(array.dtype.hasobject or hasattr(array, "mask") for array in (old, new)):
        # Only a caller's tree has these as arrays, and != need not see all that they hold.
        cause = "an array of objects, or one with a mask, is compared only in a file"
        raise UnsupportedError(cause, tensor=name, advice="pass its .tolist() with values=True")
    differs = np.zeros(old.shape, bool)
    for a, b in zip(_columns(old), _columns(new), strict=True):
        unequal = (a != b) & ((a == a) | (b == b))  # NaN and NaT each agree with their like.
        differs |= np.any(unequal, axis=tuple(range(old.ndim, a.ndim)))
    count = int(np.count_nonzero(differs))
    return Change(name, "changed", "", count, old.size) if count else None


def _columns(array: Array) -> list[Array]:
    """Each field of a record, however deep, since a NaN in one must not hide another."""
    if array.dtype.names is None:
        return [array]
    return [column for name in array.dtype.names for column in _columns(array[name])]


def _measure(a: Array, b: Array, atol: float, rtol: float) -> tuple[int, float]:
    """How many values disagree, and the largest gap."""
    count, peaks = 0, []
    with np.errstate(all="ignore"):
        for low, high in ranges(0, len(a), _STEP):
            x, y = a[low:high], b[low:high]
            gap = _gap(x, y)
            allowed: Any = atol + np.abs(rtol * _as_floats(y)) if rtol else atol
            if not math.isfinite(peak := gap.max()):  # No tolerance covers an infinite gap.
                gap[((x == y) & np.isinf(x)) | (np.isnan(x) & np.isnan(y))] = 0
                allowed, peak = np.where(np.isfinite(gap) & np.isfinite(y), allowed, 0), gap.max()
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


def summary(value: Any) -> str:
    """The value of a leaf, in a few words."""
    if isinstance(value, BaseTensor):
        return f"{value.torch_dtype} {shape_text(value)}"
    if type(value) is Link:
        return f"the same as {escape(value.place)}"
    if type(value) is ObjectClass:
        return f"an object of {escape(value.name)}"
    if is_pickled_array(value):
        return "numpy masked array" if ".ma." in value._global.module + "." else "numpy array"
    start = (bytes_in(value) or b"")[:4096]  # Long bytes may have many names.
    return brief(value) if embedded_bytes(start) is None else "a checkpoint as bytes"
