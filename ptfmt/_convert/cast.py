"""New values for the tensors' rows: dequantized, and then rounded.

All are lazy, so little is read, and nothing computed, until it is written.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._errors import Advice, RequestError, UnsupportedError, option
from .._limits import Limits
from .._tensors.base import BaseTensor, kind_of
from .._tensors.composite import Part
from .._tensors.dense import Tensor
from .._tensors.quantized import PACKED_BITS, QuantizedTensor, dequantized
from .._tensors.rounding import (
    FORCE_DTYPE,
    Loss,
    Rounder,
    Tally,
    altered_counts,
    refuse_losses,
    refuse_scaled,
)
from .._tensors.ties import tie_of
from .._tensors.wrapper import WrapperTensor
from .rows import Row
from .select import Patterns, Strings

_SHIFTS = {bits: np.arange(0, 8, bits, dtype=np.uint8) for bits in PACKED_BITS.values()}
_KEEP_OR_FORCE = Advice.naming(
    "leave such tensors as they are with {}, or cast them as torch's .to() does with {}",
    option("keep"),
    FORCE_DTYPE,
)


class Caster:
    """What `dtype`, `keep` and `force_dtype` ask for. `losses` are known once `check` has run."""

    def __init__(self, dtype: object, keep: Strings, force: bool) -> None:
        self._keep = Patterns(keep, "keep")
        self._force = force
        self._rounder = None if dtype is None else Rounder(DType(dtype))
        if self._rounder is None and (self._keep or force):
            given = option("keep") if self._keep else FORCE_DTYPE
            advice = Advice.naming("{} goes with {}", given, option("dtype"))
            raise RequestError("nothing is to be rounded", advice=advice)
        self.tally = Tally() if self._rounder is None else self._rounder.tally
        self.losses: dict[str, Loss] = {}

    def apply(self, rows: list[Row], *, keeps_ties: bool) -> None:
        """Unless the target `keeps_ties`, a tensor is written, and so counted, under each name."""
        if self._rounder is None:
            return
        rows = self._not_kept(rows)
        if not self._force:
            tensors = {row.name: row.value for row in rows}
            refuse_scaled(tensors, _KEEP_OR_FORCE)
            counts = set(altered_counts(tensors, self._rounder.dtype))
            rows = [row for row in rows if row.name not in counts]
        made: dict[int, BaseTensor] = {}
        for row in rows:
            old = row.value
            if not (keeps_ties and id(old) in made):
                _check_roundable(row, self._rounder.dtype)
                made[id(old)] = self._rounder.cast(old, row.name)
            row.value = made[id(old)]

    def _not_kept(self, rows: list[Row]) -> list[Row]:
        """Tied weights are one tensor, so one of their names keeps them under all."""
        if not self._keep:
            return rows
        self._keep.check_fit([row.name for row in rows], "chosen tensor's name")
        kept = {tie_of(row.value) for row in rows if self._keep.fit(row.name)}
        return [row for row in rows if tie_of(row.value) not in kept]

    def check(self, limits: Limits) -> None:
        """Raise if more was done than rounding. Every tensor must have been written."""
        if self._rounder is not None:
            self.losses = self._rounder.losses(limits)
            if not self._force:
                refuse_losses(self.losses, self._rounder.dtype, _KEEP_OR_FORCE)


def _check_roundable(row: Row, dtype: DType) -> None:
    tensor = row.value
    if not isinstance(tensor, WrapperTensor):
        return
    if tensor._dtype.kind == "float" and tensor._dtype is not dtype:
        raise UnsupportedError(
            f"a {kind_of(tensor)} cannot be rounded",
            advice=Advice.naming("leave it as it is with {}", option("keep")),
            tensor=row.name,
        )


def dequantize(rows: list[Row]) -> None:
    quantized = [row for row in rows if isinstance(row.value, QuantizedTensor)]
    if not quantized:
        raise RequestError(
            "there is nothing to dequantize: no chosen tensor is one of torch's quantized tensors, "
            "and other kinds, such as float8 and torchao's, are left to their own libraries"
        )
    floats = {id(row.value): as_floats(row.value) for row in quantized}
    for row in quantized:
        row.value = floats[id(row.value)]


def as_floats(tensor: QuantizedTensor) -> Tensor:
    """The values of `tensor.dequantize()`, with the tensor's device tag and attributes."""
    from .. import lazy  # An ordinary conversion needs none of it.

    parameters: tuple[Any, ...]
    with tensor._named_in_errors():
        tensor._validate(tensor._budget())
        if tensor.axis is None:
            parameters = (*tensor._tensor_parameters(), True)
        else:
            along = tensor._channel_shape()
            scale = lazy.reshape(tensor.scale, along)
            parameters = (scale, lazy.reshape(tensor.zero_point, along), False)
        floats = lazy.elementwise(dequantized, _integers(tensor), *parameters, dtype="float32")
    floats.is_parameter = tensor.is_parameter
    floats._name, floats._file = tensor._name, tensor._file
    floats._class, floats._custom_state = tensor._class, tensor._custom_state
    floats._slots = tensor._slots
    if tensor._attrs:
        floats._attrs = dict(tensor._attrs)
    return floats


def _integers(tensor: QuantizedTensor) -> Part:
    """What `int_repr` gives, unread. Packed values run on across rows, with the low bits first."""
    from .. import lazy

    bits = PACKED_BITS.get(tensor.torch_dtype)
    if bits is None:
        return tensor.stored
    column = lazy.reshape(tensor.stored, (tensor.stored.size, 1))
    lanes = lazy.elementwise(_lane, column, _SHIFTS[bits], (1 << bits) - 1, dtype="uint8")
    values = lazy.index(lazy.reshape(lanes, lanes.size), slice(tensor.size))
    return lazy.reshape(values, tensor.shape)


def _lane(packed: Array, shifts: Array, mask: int) -> Array:
    return (packed >> shifts) & mask
