"""Values that have no writer: the few that can be converted, and advice for the rest."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...dtypes import DType
from ...errors import UnsupportedError
from ...text import escape, quote

_STAND_INS = {
    "torch.Size": "ptfmt.Size(size)",
    "torch.device": "ptfmt.Device(str(device))",
    "torch.dtype": "ptfmt.DType(str(dtype))",
    "torch.layout": "ptfmt.TensorLayout(str(layout))",
    "torch.qscheme": "ptfmt.QScheme(str(qscheme))",
}


def as_plain_value(value: Any) -> Any:
    """The Python number or string that equals a numpy scalar. Anything else is refused."""
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    if isinstance(value, np.generic):
        DType(value.dtype)  # refuses longdouble, which would be rounded, and dates
        return value.item()
    name = escape(f"{type(value).__module__}.{type(value).__qualname__}")
    if name in _STAND_INS:
        raise UnsupportedError(f"ptfmt does not take a {name}; use {_STAND_INS[name]}")
    if name.startswith("torch.") and hasattr(value, "detach"):
        raise UnsupportedError(f"ptfmt does not take a {name}; pass its .detach().cpu().numpy()")
    raise UnsupportedError(f"torch.load(weights_only=True) refuses a {name}; {_advice(value)}")


def _advice(value: Any) -> str:
    if isinstance(value, np.dtype) or (type(value) is type and issubclass(value, np.generic)):
        return "use ptfmt.DType(dtype)"
    if isinstance(value, os.PathLike):
        return "convert it with str()"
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
