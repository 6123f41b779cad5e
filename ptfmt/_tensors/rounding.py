"""Changing one float dtype to another, with the results that torch 2.13 gives on x86.

That is rounding to the nearest value, ties to even, with torch's habits on top: float64 goes
through float32, so it is rounded twice, and float8_e4m3fn saturates where ml_dtypes gives NaN.
A NaN stays a NaN. Its payload may differ, as it does between torch's own kernels.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

import numpy as np

from .._dtypes import DTYPES, Array, Bytes, DType
from .._errors import UnsupportedError
from .._io.forks import lock_between_forks
from .._io.threads import PIECE, ranges
from .._lazy.derived import DerivedStore
from .._lazy.signs import resolve_signs
from .._storage.boxes import Box, blocks, fill_range
from .._storage.gather import gather_into
from .._storage.storage import Check, Storage
from .._storage.view import View
from .._text import quote, quote_all
from .base import BaseTensor
from .composite import dtype_of
from .dense import Tensor
from .dense import tensor as wrap
from .streaming import CHUNK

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


_BLOCK = 1 << 17  # elements; the several passes over them stay in the processor's cache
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
            report = partial(self.tally.add, name)
            store = _CastStore(old, source, self.dtype, tensor._neg, report)
            twin.storage = store.as_storage(nbytes, self.dtype)
        return twin


class _CastStore(DerivedStore):
    """Another storage with each of its floats rounded, or widened."""

    computed = True

    def __init__(
        self,
        stored: Storage,
        source: DType,
        target: DType,
        negate: bool,
        report: Callable[[int, int], None],
    ) -> None:
        super().__init__([stored])
        self.recipe = "cast", source, target, negate
        self._source, self._target, self._negate = source, target, negate
        self._report = report
        self.original = stored

    def derive(self, start: int, out: memoryview, check: Check | None) -> None:
        stored, width, itemsize = self.parts[0], self._source.itemsize, self._target.itemsize
        first, count = start // itemsize, len(out) // itemsize
        is_aligned = start % itemsize == len(out) % itemsize == 0
        if is_aligned and count and (count <= CHUNK or self.piece == PIECE):  # the usual read
            rounded = np.frombuffer(out, self._target._raw)
            buffer = np.empty(min(count, CHUNK), self._source._raw)
            for low, high in ranges(0, count, CHUNK):
                bits = buffer[: high - low]
                stored._read_into((first + low) * width, bits.view(np.uint8).data, check)
                rounded[low:high] = self._round(bits)
            return

        def fill(box: Box, block: Array) -> None:
            self.derive_view(View(self._target, block.shape, (1,), box[0].start), block, check)

        fill_range((stored.nbytes // width,), self._target._raw, start, out, fill)

    def translate(self, data: Bytes) -> Bytes:
        bits = np.frombuffer(data, self._source._raw, len(data) // self._source.itemsize)
        return self._round(bits).view(np.uint8)

    def derive_view(self, view: View, out: Array, check: Check | None) -> bool:
        if view.dtype.itemsize != self._target.itemsize:
            return False
        view = view._replace(dtype=self._source)
        for index in blocks(view.shape, self.piece // self._source.itemsize):
            target = out[index]
            bits = np.empty(target.shape, self._source._raw)
            gather_into(self.parts[0], view.part(index), bits, check)
            for chunk in blocks(target.shape, CHUNK):
                target[chunk] = self._round(bits[chunk].reshape(-1)).reshape(target[chunk].shape)
        return True

    def _round(self, bits: Array) -> Array:
        if self._negate:
            bits = resolve_signs(bits.view(self._source.numpy), False, True).view(bits.dtype)
        values, largest = widened(bits, self._source), _LARGEST[self._target.name]
        overflows = 0
        with np.errstate(all="ignore"):
            # This is written so that a NaN takes the careful path too.
            if not -largest <= float(values.min()) <= float(values.max()) <= largest:
                beyond = np.isfinite(values) & (np.abs(values.astype(np.float64)) > largest)
                overflows = int(np.count_nonzero(beyond))
            rounded = _narrowed(values, self._target).view(self._target._raw)
            flushed = _count_flushed(values, rounded, self._target)
        if overflows or flushed:
            self._report(overflows, flushed)
        return rounded


def _count_flushed(values: Array, rounded: Array, dtype: DType) -> int:
    """How many of the values are zero in `rounded`, the bits of `dtype`, but were not before."""
    if dtype.itemsize >= values.itemsize or dtype.name == "float8_e8m0fnu":  # which has no zero
        return 0
    # Doubling the bits drops the sign. In the fnuz dtypes, though, the sign alone is a NaN.
    magnitudes = rounded if dtype.name.endswith("fnuz") else rounded + rounded
    zeros = rounded.size - int(np.count_nonzero(magnitudes))
    return zeros - int(np.count_nonzero(values == 0)) if zeros else 0


def widened(bits: Array, dtype: DType) -> Array:
    """The same values, exactly, in a dtype that numpy itself can compute with."""
    if dtype.name == "bfloat16":  # spares the import of ml_dtypes
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype.kind == "complex" and dtype.itemsize == 4:
        half = DTYPES["bfloat16" if dtype.name == "bcomplex32" else "float16"]
        return widened(bits.view(np.uint16), half).view(np.complex64)
    values = bits.view(dtype.numpy)
    if dtype.kind == "float" and dtype.itemsize < 4:
        with np.errstate(invalid="ignore"):
            return values.astype(np.float32)
    return values


def _narrowed(values: Array, dtype: DType) -> Array:
    if dtype.name == "float64":
        return values.astype(np.float64)
    values = values.astype(np.float32, copy=False)
    if dtype.name == "bfloat16":  # importing ml_dtypes takes as long as rounding a gigabyte
        return _upper_halves(values)
    if dtype.name == "float8_e8m0fnu":
        return _exponents(values.view(np.uint32))
    if dtype.name == "float8_e4m3fn":
        values = np.clip(values, -_LARGEST[dtype.name], _LARGEST[dtype.name])
    return values.astype(dtype.numpy, copy=False)


def _upper_halves(values: Array) -> Array:
    halves = np.empty(len(values), np.uint16)
    for start in range(0, len(values), _BLOCK):
        block, out = values[start : start + _BLOCK], halves[start : start + _BLOCK]
        bits = block.view(np.uint32)
        rounded = bits >> 16
        rounded &= 1  # so that a tie carries only from an odd half
        rounded += 0x7FFF
        rounded += bits
        rounded >>= 16
        out[:] = rounded
        if math.isnan(block.max()):
            out[np.isnan(block)] = 0x7FC0
    return halves


def _exponents(bits: Array) -> Array:
    """The nearest power of two, ties upward. torch drops the sign, and takes zero to the least."""
    size = bits & np.uint32(0x7FFFFFFF)
    half = np.uint32(0x3FFFFF) + (size >= 0x800000)  # below the least normal, a tie goes down
    rounded: Array = np.minimum((size + half) >> 23, 0xFF)
    return rounded.astype(np.uint8)
