"""What people and other formats call torch's dtypes."""

from __future__ import annotations

import re

from ._dtypes import DTYPES, DType
from ._errors import UnsupportedError
from ._text import quote, suggestion

DTYPE_CODES = {
    code: DTYPES[name]
    for code, name in {
        "F64": "float64",
        "F32": "float32",
        "F16": "float16",
        "BF16": "bfloat16",
        **{f"I{bits}": f"int{bits}" for bits in (64, 32, 16, 8)},
        **{f"U{bits}": f"uint{bits}" for bits in (64, 32, 16, 8)},
        "BOOL": "bool",
        "C64": "complex64",
        "F8_E8M0": "float8_e8m0fnu",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F4": "float4_e2m1fn_x2",  # its shape counts single values, where torch's counts pairs
    }.items()
}


_ALIASES = {
    **{code.lower(): dtype.name for code, dtype in DTYPE_CODES.items() if code != "F4"},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "short": "int16",
    "torch.float": "float32",
    "torch.int": "int32",
    "bool_": "bool",
    "cfloat": "complex64",
    "cdouble": "complex128",
    **dict.fromkeys(("fp8_e4m3", "fp8_e4m3fn"), "float8_e4m3fn"),
    "fp8_e5m2": "float8_e5m2",
}


def dtype_named(text: str) -> DType:
    """A dtype under any of its usual names: "BF16", "fp16", "torch.float32", "np.int8"."""
    name = text.strip().lower()
    name = _ALIASES.get(name) or re.sub(r"^(torch|np|numpy|jnp|ml_dtypes)\.", "", name)
    name = _ALIASES.get(name, name)
    if name not in DTYPES and name not in ("float", "int", "complex"):  # DType explains these
        raise UnsupportedError(f"{quote(text)} is not a dtype; {suggestion(name, DTYPES)}")
    return DType(name)
