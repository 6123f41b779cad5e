"""Values that have no writer: the few that can be converted, and advice for the rest."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..model.dtypes import DType
from ..text import escape, quote


def as_plain_value(value: Any) -> Any:
    """The Python number or string that equals a numpy scalar. Anything else is refused."""
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    if isinstance(value, np.generic):
        DType(value.dtype)  # refuses longdouble, which would be rounded, and dates
        return value.item()
    kind = type(value)
    raise UnsupportedError(
        f"torch.load(weights_only=True) refuses a {escape(kind.__module__)}."
        f"{escape(kind.__qualname__)}; {_advice(value)}"
    )


def _advice(value: Any) -> str:
    if type(value).__module__.partition(".")[0] == "torch":
        return "ptfmt saves numpy arrays, so pass tensor.numpy()"
    if isinstance(value, np.dtype):
        return "use ptfmt.DType(dtype)"
    if isinstance(value, Mapping):
        return "convert it with dict()"
    for base in (list, tuple, str, int, float, set):
        if isinstance(value, base):
            return f"convert it with {base.__name__}()"
    if hasattr(value, "__array__"):
        return "convert it with np.asarray()"
    return "convert it to plain dicts, lists, strings, numbers and arrays"


def check_attribute_name(name: Any) -> None:
    """An OrderedDict may carry attributes, but none that would hide its methods."""
    if type(name) is not str or name.startswith("__") or hasattr(OrderedDict, name):
        raise UnsupportedError(f"an OrderedDict cannot have an attribute named {quote(name)}")
