"""Quantized tensors: integers, with the scale and zero point that make them floats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._errors import CorruptError, UnsupportedError
from .._storage.boxes import blocks
from .._storage.storage import Storage
from .._storage.view import Shape, View, c_strides
from .._text import quote, quote_all
from .composite import (
    CompositeTensor,
    Part,
    allocate,
    as_numbers,
    as_part,
    beside,
    check_shape,
    device_of,
    dtype_of,
    read,
)
from .dense import Tensor, empty, tensor

INTEGERS = {
    "qint8": DType("int8"),
    "quint8": DType("uint8"),
    "qint32": DType("int32"),
    "quint4x2": DType("uint8"),
    "quint2x4": DType("uint8"),
}
PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}
_CHANNEL_DTYPES = (("float64", "int64"), ("float32", "float32"))
_BLOCK = 1 << 16  # elements dequantized at a time, so that the steps stay in the cache


def packed_bytes(storage: Storage, view: View) -> Tensor:
    """The bytes that hold a packed `view`. torch allots whole bytes to each of its rows."""
    *outer, columns = view.shape or (1,)
    nbytes = math.prod(outer) * -(-columns * PACKED_BITS[view.dtype.name] // 8)
    return Tensor(storage, View(DType("uint8"), (min(nbytes, storage.nbytes),), (1,)))


class QuantizedTensor(CompositeTensor):
    """A tensor whose values are `(integers - zero_point) * scale`.

    With an `axis`, `scale` and `zero_point` are vectors with an entry for each index along it.
    `dtype` follows from the integers: give it for "quint4x2" and "quint2x4", which take one uint8
    for each value. `stored` is the integers as the file has them: for those two, packed bytes.
    """

    _MAIN = "stored"
    _ADVICE = "use .dequantize() or .int_repr()"

    stored: Part
    scale: Any  # a float, or a part
    zero_point: Any  # an int, or a part
    axis: int | None
    _quantized: DType
    _packed: View | None = None  # where the values lie, if `stored` is their bytes

    def __init__(
        self,
        integers: Part,
        scale: Any,
        zero_point: Any,
        axis: int | None = None,
        *,
        dtype: object = None,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.stored = as_part(integers)
        self._quantized = _quantized_dtype(dtype_of(self.stored), dtype)
        if self.torch_dtype in PACKED_BITS:
            self._packed = View(self._quantized, self.stored.shape, c_strides(self.stored.shape))
            self.stored = _pack(self.stored, PACKED_BITS[self.torch_dtype])
        if axis is None:
            if not isinstance(scale, Real) or not isinstance(zero_point, Integral):
                raise UnsupportedError(
                    "without an axis, scale must be a number and zero_point an integer"
                )
            self.scale, self.zero_point, self.axis = float(scale), int(zero_point), None
        elif isinstance(axis, Integral) and -self.ndim <= axis < self.ndim:
            self.scale, self.zero_point = channel_parameters(scale, zero_point)
            self.axis = int(axis) % self.ndim
        else:
            raise _bad_axis(axis, self.shape)
        self._finish(False, parameter, attrs)
        self._check_parameters()
        if axis is not None:
            self.scale = beside(self.stored, self.scale)
            self.zero_point = beside(self.stored, self.zero_point)

    @property
    def shape(self) -> Shape:
        return (self._packed or self.stored).shape

    @property
    def _dtype(self) -> DType:
        return self._quantized

    @property
    def dtype(self) -> np.dtype[Any]:
        """numpy has no quantized dtypes, so this raises. `torch_dtype` names it."""
        with self._named_in_errors():
            raise UnsupportedError(f"numpy has no {self.torch_dtype}; {self._ADVICE}")

    @property
    def qscheme(self) -> str:
        """torch's name for the scheme, such as "per_tensor_affine"."""
        if self.axis is None:
            return "per_tensor_affine"
        floats = dtype_of(self.zero_point).kind == "float"
        return "per_channel_affine_float_qparams" if floats else "per_channel_affine"

    def int_repr(self) -> Array:
        """The integers, one to an element even where the dtype packs several into a byte."""
        with self._named_in_errors():
            self._validate(self._budget())
            stored = read(self.stored)
        if self._packed is None:
            return stored
        bits = PACKED_BITS[self.torch_dtype]
        values: Array = stored[:, np.newaxis] >> np.arange(0, 8, bits, dtype=np.uint8)
        values &= (1 << bits) - 1
        return values.reshape(-1)[: self.size].reshape(self.shape)

    def _dense_values(self) -> Array:
        return self.dequantize()

    def dequantize(self) -> Array:
        """The values as float32, rounded exactly as torch rounds them on the CPU."""
        with self._named_in_errors():
            out = allocate(DType("float32"), self.shape, self._budget(), "the dequantized array")
            integers = self.int_repr()
            scale, zero_point = self._broadcast_parameters()
        for index in blocks(self.shape, _BLOCK):
            parts = integers[index], scale[index], zero_point[index]
            out[index] = dequantized(*parts, self.axis is None)
        return out

    def _broadcast_parameters(self) -> tuple[Array, Array]:
        pair: list[Any]
        if self.axis is None:
            pair = list(self._tensor_parameters())
        else:
            along = self._channel_shape()
            pair = [read(part).reshape(along) for part in (self.scale, self.zero_point)]
        return np.broadcast_to(pair[0], self.shape), np.broadcast_to(pair[1], self.shape)

    def _tensor_parameters(self) -> tuple[np.float32, np.int64]:
        """The one scale and zero point, in the dtypes in which torch computes with them."""
        with np.errstate(over="ignore"):
            return np.float32(self.scale), np.int64(self.zero_point)

    def _channel_shape(self) -> Shape:
        """The shape in which the scales and zero points of channels broadcast to the tensor's."""
        return tuple(size if axis == self.axis else 1 for axis, size in enumerate(self.shape))

    def _part_names(self) -> tuple[str, ...]:
        return ("stored",) if self.axis is None else ("stored", "scale", "zero_point")

    def _index_parts(self) -> list[Part]:
        return []

    def _check_form(self) -> None:
        if dtype_of(self.stored) is not INTEGERS[self.torch_dtype]:
            raise CorruptError(f"{self.torch_dtype} is not stored as {dtype_of(self.stored).name}")
        if self._packed is not None:
            needed = -(-self.size * PACKED_BITS[self.torch_dtype] // 8)
            if self.stored.ndim != 1 or self.stored.size < needed:
                raise CorruptError(
                    f"{self.size:,} values of {self.torch_dtype} need a run of {needed:,} bytes, "
                    f"but the stored ones have the shape {quote(self.stored.shape)}"
                )
        if self.axis is None:
            whole = type(self.zero_point) is int and self.zero_point.bit_length() < 64
            if type(self.scale) is not float or not whole:
                raise CorruptError(
                    f"the scale {quote(self.scale)} and zero point {quote(self.zero_point)} are "
                    "not a float and a 64-bit integer"
                )
            return
        if type(self.axis) is not int or not 0 <= self.axis < self.ndim:
            raise _bad_axis(self.axis, self.shape)
        reason = f"axis {self.axis} of the shape {quote(self.shape)}"
        check_shape(self.scale, "scale", (self.shape[self.axis],), reason)
        check_shape(self.zero_point, "zero_point", (self.shape[self.axis],), reason)
        dtypes = dtype_of(self.scale).name, dtype_of(self.zero_point).name
        if dtypes not in _CHANNEL_DTYPES:
            raise CorruptError(
                f"scale and zero_point are {' and '.join(dtypes)}, but must be float64 and int64, "
                "or both float32"
            )

    def _check_parameters(self) -> None:
        """torch would load these, and then refuse to dequantize them."""
        if self.qscheme == "per_channel_affine" and self._packed is not None:
            raise UnsupportedError(f"{self.torch_dtype} takes float zero points for its channels")
        if self.qscheme.endswith("float_qparams"):
            if self.torch_dtype == "qint32":
                raise UnsupportedError("qint32 takes integer zero points for its channels")
        elif not isinstance(self.zero_point, Tensor):
            limits = np.iinfo(INTEGERS[self.torch_dtype].numpy)
            top = (1 << PACKED_BITS[self.torch_dtype]) - 1 if self._packed else limits.max
            _check_range(np.asarray(self.zero_point), "the zero point", limits.min, top)

    def _details(self) -> list[str]:
        if self.axis is None:
            words = [f"scale {self.scale:g}", f"zero point {self.zero_point}"]
        else:
            words = [f"per channel on axis {self.axis}"]
        return words + super()._details()


def dequantized(integers: Array, scale: Any, zero_point: Any, per_tensor: bool) -> Array:
    """One block as float32. The steps are in torch's order, so that they round as torch's do."""
    with np.errstate(all="ignore"):
        if per_tensor and integers.itemsize > 1:  # float32 would round them first
            steps = (integers.astype(np.int64) - zero_point).astype(np.float32)
        else:
            steps = integers.astype(np.float32) - zero_point.astype(np.float32)
        values: Array = (steps * scale).astype(np.float32, copy=False)
    return values


def channel_parameters(scale: Any, zero_point: Any, *, floats: bool = False) -> list[Part]:
    """Lists or arrays in the dtypes that torch keeps: float32 if the zero points are floats."""
    given = {"scale": scale, "zero_point": zero_point}
    parts = [v if isinstance(v, Tensor) else as_numbers(v, name) for name, v in given.items()]
    kinds = [dtype_of(part).kind for part in parts]
    if not {"float", "integer"}.issuperset(kinds):
        raise CorruptError("scale and zero_point must be real numbers")
    dtypes = _CHANNEL_DTYPES[floats or (kinds[1] == "float" and parts[1].size > 0)]
    with np.errstate(over="ignore"):
        return [
            part if isinstance(part, Tensor) else part.astype(dtype, copy=False)
            for part, dtype in zip(parts, dtypes, strict=True)
        ]


def _quantized_dtype(integers: DType, asked: object) -> DType:
    fitting = [name for name, dtype in INTEGERS.items() if dtype is integers]
    if not fitting:
        raise UnsupportedError(f"the integers must be int8, uint8 or int32, not {integers.name}")
    chosen = DType(fitting[0] if asked is None else asked)
    if chosen.name not in fitting:
        raise UnsupportedError(
            f"{integers.name} integers can make {quote_all(fitting)}, but not {quote(chosen.name)}"
        )
    return chosen


def _pack(integers: Part, bits: int) -> Part:
    """Low bits first, running on across rows; yet torch allocates whole bytes for every row."""
    per_byte, shape, device = 8 // bits, integers.shape or (1,), device_of(integers)
    nbytes = math.prod(shape[:-1]) * -(-shape[-1] // per_byte)
    if isinstance(integers, Tensor) and not integers.storage.has_data:
        return empty(nbytes, "uint8", device=device)
    values = read(integers).reshape(-1)
    _check_range(values, "the integer", 0, (1 << bits) - 1)
    packed = np.zeros(nbytes, np.uint8)
    for slot in range(per_byte):
        lane = values[slot::per_byte]
        packed[: len(lane)] |= lane << (slot * bits)
    return packed if device == "cpu" else tensor(packed, device=device)


def _check_range(values: Array, what: str, low: int, high: int) -> None:
    if not values.size:
        return
    for extreme in (int(values.min()), int(values.max())):
        if not low <= extreme <= high:
            raise CorruptError(f"{what} {extreme:,} is outside the dtype's {low:,} to {high:,}")


def _bad_axis(axis: object, shape: Shape) -> CorruptError:
    return CorruptError(f"the axis is {quote(axis)}, which the shape {quote(shape)} does not have")
