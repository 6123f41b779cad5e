"""New arrays whose size a file decides, which may be more than memory or 32 bits can hold."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import TooLargeError
from .._text import format_bytes, quote


def new_array(shape: tuple[int, ...], dtype: Any = np.uint8, *, zeroed: bool = False) -> Array:
    try:
        return np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype)
    except MemoryError:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        raise out_of_memory(f"an array of {format_bytes(nbytes)}") from None
    except (OverflowError, ValueError):
        check_addressable(shape, np.dtype(dtype).itemsize)
        raise


def check_addressable(shape: tuple[int, ...], itemsize: int) -> None:
    """numpy holds even an empty or broadcast array to this."""
    if math.prod(filter(None, shape)) * itemsize > sys.maxsize:
        raise TooLargeError(
            f"an array of shape {quote(shape)} is more than a {sys.maxsize.bit_length() + 1}-bit "
            "Python can address; open the file, and take the tensor in slices"
        ) from None


def out_of_memory(what: str = "the result") -> TooLargeError:
    return TooLargeError(
        f"there is not enough memory for {what}; open the file, and take its tensors one at a "
        "time or in slices"
    )
