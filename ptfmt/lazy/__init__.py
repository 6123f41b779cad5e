"""Tensors that are made from others, and computed only as they are read.

Each function returns an ordinary `Tensor` and reads nothing. Slicing the result computes only that
part, and saving it takes memory that does not grow with its size.
"""

from .functions import (
    astype,
    concatenate,
    elementwise,
    from_array,
    from_function,
    index,
    reshape,
    transpose,
)

__all__ = [
    "astype",
    "concatenate",
    "elementwise",
    "from_array",
    "from_function",
    "index",
    "reshape",
    "transpose",
]
