"""Applying torch's conj and neg flags, which leave a tensor's stored bytes untouched."""

from __future__ import annotations

import numpy as np

from .._dtypes import Array, DType
from .._io.threads import PIECE
from .._storage.arrays import bytes_of
from .._storage.boxes import blocks
from .._storage.view import View


def resolve_signs(values: Array, conj: bool, neg: bool) -> Array:
    """A conjugated or negated copy. Repeated elements stay repeated, so it cannot balloon."""
    dtype = DType(values.dtype)
    view = View(dtype, values.shape, tuple(step // dtype.itemsize for step in values.strides))
    low, high = view.byte_range
    if high - low >= values.nbytes:
        result = values.copy(order="C")
        _change_signs(result.reshape(-1), dtype, conj, neg)
        return result
    corner = values[tuple(slice(None, None, -1 if step < 0 else 1) for step in view.stride)]
    count = (high - low) // dtype.itemsize
    raw = np.lib.stride_tricks.as_strided(corner.view(dtype._raw), (count,), (dtype.itemsize,))
    span = raw.copy().view(values.dtype)
    _change_signs(span, dtype, conj, neg)
    return view.on(bytes_of(span), values.dtype, -low)


def apply_signs(bits: Array, dtype: DType, conj: bool, neg: bool) -> Array:
    """Conjugate or negate the bits of values in place, and return them."""
    if conj or neg:
        values = bits.view(dtype.numpy)
        for index in blocks(values.shape, PIECE // dtype.itemsize):
            values[index] = resolve_signs(values[index], conj, neg)
    return bits


def _change_signs(flat: Array, dtype: DType, conj: bool, neg: bool) -> None:
    if dtype.kind == "complex":
        # Flipping the sign bits is exact for NaN too, and needs no arithmetic from ml_dtypes.
        halves = bytes_of(flat).reshape(-1, 2, dtype.itemsize // 2)
        if neg:
            halves[:, 0, -1] ^= 0x80
        if neg != conj:
            halves[:, 1, -1] ^= 0x80
    elif neg:
        np.negative(flat, out=flat)
