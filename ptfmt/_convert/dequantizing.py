"""A quantized tensor as a lazy one of floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import lazy
from .._dtypes import Array
from .._tensors.composite import Part
from .._tensors.dense import Tensor
from .._tensors.quantized import PACKED_BITS, QuantizedTensor, dequantized

_SHIFTS = {bits: np.arange(0, 8, bits, dtype=np.uint8) for bits in PACKED_BITS.values()}


def as_floats(tensor: QuantizedTensor) -> Tensor:
    """The values of `tensor.dequantize()`, with the tensor's device tag and attributes."""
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
    bits = PACKED_BITS.get(tensor.torch_dtype)
    if bits is None:
        return tensor.stored
    column = lazy.reshape(tensor.stored, (tensor.stored.size, 1))
    lanes = lazy.elementwise(_lane, column, _SHIFTS[bits], (1 << bits) - 1, dtype="uint8")
    values = lazy.index(lazy.reshape(lanes, lanes.size), slice(tensor.size))
    return lazy.reshape(values, tensor.shape)


def _lane(packed: Array, shifts: Array, mask: int) -> Array:
    return (packed >> shifts) & mask
