"""The one table of torch's dtypes, for reading and for writing, and the names that they go by."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from ._errors import MissingPackageError, UnsupportedError
from ._text import escape, quote, suggestion

# These spell out `NDArray`, since importing numpy.typing would add to every start.
Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
Bytes = np.ndarray[tuple[Any, ...], np.dtype[np.uint8]]


class _Row(NamedTuple):
    itemsize: int
    kind: str
    storage_class: str | None = None  # None: saved as untyped bytes, by _rebuild_tensor_v3
    ml_dtypes: str | None = None  # the release that has it, if numpy itself does not


_TABLE = {
    "float64": _Row(8, "float", "DoubleStorage"),
    "float32": _Row(4, "float", "FloatStorage"),
    "float16": _Row(2, "float", "HalfStorage"),
    "bfloat16": _Row(2, "float", "BFloat16Storage", "0.5"),
    "float8_e4m3fn": _Row(1, "float", None, "0.5"),
    "float8_e4m3fnuz": _Row(1, "float", None, "0.5"),
    "float8_e5m2": _Row(1, "float", None, "0.5"),
    "float8_e5m2fnuz": _Row(1, "float", None, "0.5"),
    "float8_e8m0fnu": _Row(1, "float", None, "0.5"),
    "float8_e5m3fnu": _Row(1, "float", None, "0.7"),
    "complex128": _Row(16, "complex", "ComplexDoubleStorage"),
    "complex64": _Row(8, "complex", "ComplexFloatStorage"),
    "complex32": _Row(4, "complex", None, "0.6"),
    "bcomplex32": _Row(4, "complex", None, "0.6"),
    "int64": _Row(8, "integer", "LongStorage"),
    "int32": _Row(4, "integer", "IntStorage"),
    "int16": _Row(2, "integer", "ShortStorage"),
    "int8": _Row(1, "integer", "CharStorage"),
    "uint64": _Row(8, "integer"),
    "uint32": _Row(4, "integer"),
    "uint16": _Row(2, "integer"),
    "uint8": _Row(1, "integer", "ByteStorage"),
    "bool": _Row(1, "bool", "BoolStorage"),
    "float4_e2m1fn_x2": _Row(1, "packed"),
    "bits16": _Row(2, "packed"),
    **{name: _Row(1, "packed") for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")},
    "qint32": _Row(4, "quantized", "QInt32Storage"),
    "qint8": _Row(1, "quantized", "QInt8Storage"),
    "quint8": _Row(1, "quantized", "QUInt8Storage"),
    "quint4x2": _Row(1, "quantized", "QUInt4x2Storage"),
    "quint2x4": _Row(1, "quantized", "QUInt2x4Storage"),
    # torch has these names but gives their bytes no meaning, and cannot save such data.
    **{f"{sign}int{bits}": _Row(1, "placeholder") for sign in ("", "u") for bits in range(1, 8)},
}


class DType:
    """A torch dtype, as a value. There is one object for each, so `DType("int8")` finds it.

    It takes any usual name, such as "bf16" or "torch.half". A name in a pickle must be torch's
    own, so is looked up in `DTYPES` instead.

    `kind` is "float", "complex", "integer" or "bool" for those that numpy can hold, and
    "packed", "quantized" or "placeholder" for the rest.
    """

    name: str
    itemsize: int
    kind: str
    _storage_class: str | None
    _ml_dtypes: str | None

    def __new__(cls, dtype: object) -> DType:
        if isinstance(dtype, DType):
            return dtype
        if is_torchs(dtype, "dtype"):
            return _from_name(str(dtype))
        return _from_name(dtype) if isinstance(dtype, str) else dtype_of_numpy(_as_numpy(dtype))

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The numpy dtype with the same bits. Only this imports ml_dtypes."""
        if not self._has_numpy:
            unpack = " or .unpack()" if self.name == "float4_e2m1fn_x2" else ""
            raise UnsupportedError(f"numpy has no {self.name}; use the tensor's .raw(){unpack}")
        if self._ml_dtypes is None:
            return np.dtype(self.name)
        return from_ml_dtypes(self.name, self._ml_dtypes)

    @property
    def _has_numpy(self) -> bool:
        return self.kind in ("float", "complex", "integer", "bool")

    @property
    def _is_differentiable(self) -> bool:
        return self.kind in ("float", "complex") or self.name == "float4_e2m1fn_x2"

    @functools.cached_property
    def _raw(self) -> np.dtype[Any]:
        """A numpy dtype of the same size that gives the bits no meaning."""
        return np.dtype(f"u{self.itemsize}" if self.itemsize <= 8 else f"V{self.itemsize}")

    @property
    def _swap_width(self) -> int:
        """The length of the groups that a change of byte order reverses."""
        return self.itemsize // 2 if self.kind == "complex" else self.itemsize

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return DType, (self.name,)


def _define(name: str, row: _Row) -> DType:
    dtype = object.__new__(DType)
    dtype.name = name
    dtype.itemsize, dtype.kind, dtype._storage_class, dtype._ml_dtypes = row
    return dtype


DTYPES = {name: _define(name, row) for name, row in _TABLE.items()}
UINT8 = DTYPES["uint8"]

# safetensors' names.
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
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "half": "float16",
    "double": "float64",
    "short": "int16",
    "long": "int64",
    "bool_": "bool",
    "chalf": "complex32",
    "cdouble": "complex128",
    "torch.float": "float32",
    "torch.int": "int32",
    "torch.bit": "uint1",
    "torch.cfloat": "complex64",
}

# What each means to numpy, and to torch or safetensors.
_AMBIGUOUS = {
    "float": ("float64", "float32"),
    "int": ("int64", "int32"),
    "complex": ("complex128", "complex64"),
    "cfloat": ("complex128", "complex64"),
    "i8": ("int64", "int8"),
    "u8": ("uint64", "uint8"),
}


def from_ml_dtypes(name: str, release: str) -> np.dtype[Any]:
    try:
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        raise MissingPackageError(
            f"{name} needs ml_dtypes {release} or later: pip install 'ml_dtypes>={release}', "
            "or take the bits from the tensor's .raw()"
        ) from None
    return found


def _from_name(text: str) -> DType:
    exact = DTYPES.get(text) or DTYPES.get(text.removeprefix("torch."))
    if exact is not None:
        return exact
    if text in ("I8", "U8"):  # numpy's codes, which count bytes, are in lower case.
        return DTYPE_CODES[text]
    name = text.strip().lower()
    if name not in _ALIASES:
        name = re.sub(r"^(torch|np|numpy|jnp|ml_dtypes)\.", "", name)
    if name in _AMBIGUOUS:
        numpys, others = _AMBIGUOUS[name]
        raise UnsupportedError(
            f"the dtype {quote(text)} means one thing to numpy and another elsewhere; "
            f"give its width in bits, as in '{others}' or '{numpys}'"
        )
    found = DTYPES.get(_ALIASES.get(name, name))
    if found is None:
        raise UnsupportedError(f"{quote(text)} is not a dtype; {suggestion(name, DTYPES)}")
    return found


def is_torchs(value: object, kind: str) -> bool:
    """Whether a caller who has torch passed one of its own values, which print as their names."""
    return type(value).__module__ == "torch" and type(value).__name__ == kind


# Older numpy picks a width for these, with only a warning.
_ABSTRACT = (
    *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger),
    *(np.inexact, np.floating, np.complexfloating, np.flexible, np.character),
)


def _as_numpy(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, np.dtype):
        return dtype
    if dtype is float or dtype is int or dtype is complex or dtype is bool:
        return _from_name(dtype.__name__).numpy
    if isinstance(dtype, type) and issubclass(dtype, np.generic) and dtype not in _ABSTRACT:
        return np.dtype(dtype)
    raise UnsupportedError(f"a dtype must be a numpy dtype or torch's name, not {quote(dtype)}")


@functools.lru_cache(maxsize=256)
def dtype_of_numpy(dtype: np.dtype[Any]) -> DType:
    found = DTYPES.get(dtype.name)
    if found is None or not found._has_numpy or dtype.names is not None:
        raise UnsupportedError(
            f"torch has no dtype for numpy's {escape(str(dtype))}; convert the array with "
            ".astype(), or to plain values with .tolist()"
        )
    return found
