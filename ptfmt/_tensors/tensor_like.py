"""The values that have bulk data: tensors, bare storages and numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dtypes import DType
from .._errors import UnsupportedError
from .._storage.storage import Storage
from .base import BaseTensor
from .dense import Tensor, tensor

TENSOR_LIKE = (BaseTensor, Storage, np.ndarray)


def is_tensor_like(value: Any) -> bool:
    return isinstance(value, TENSOR_LIKE)


def is_numeric_array(value: Any) -> bool:
    """Whether `value` is a pickled numpy array that a tensor could stand for."""
    if not isinstance(value, np.ndarray):
        return False
    try:
        DType(value.dtype)
    except UnsupportedError:
        return False
    return True


def as_tensor(value: Any) -> BaseTensor | None:
    """A tensor as it is, a numpy array or a bare storage as one, and None for the rest."""
    if isinstance(value, Storage):
        dtype = value.dtype
        if dtype is None or dtype.kind == "quantized":
            dtype = DType("uint8")
        return Tensor.from_storage(value, dtype, value.nbytes // dtype.itemsize)
    if is_numeric_array(value):
        return tensor(value)
    return value if isinstance(value, BaseTensor) else None
