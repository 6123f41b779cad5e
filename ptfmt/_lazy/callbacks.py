"""The caller's own functions: telling when two are the same, and checking what they give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._errors import Error, UnsupportedError
from .._storage.arrays import array_of
from .._storage.view import Shape
from .._text import quote


class FunctionError(Error):
    """What a function raised, as an error that can be given the tensor's name.

    Each is an instance of the original's class too, so the caller's `except` still catches it.
    """

    _original: Exception

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    @property
    def __cause__(self) -> Exception:
        """The layers above raise it again `from None`, which would clear a stored cause."""
        return self._original

    @__cause__.setter
    def __cause__(self, cause: object) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrapped, (self._original,), vars(self)


def _wrapped(original: Exception) -> Error:
    kind: Any = type(original)
    try:
        error = _new(_error_class(kind))
    except TypeError:  # Some classes cannot be mixed with others.
        error = _new(FunctionError)
    Error.__init__(error, f"computing it raised {kind.__name__}: {original}")
    error._original = original
    if isinstance(error, OSError) and isinstance(original, OSError):
        error.errno = original.errno
    return error.with_traceback(original.__traceback__)


def _new(kind: type[FunctionError]) -> FunctionError:
    return kind.__new__(kind)


@functools.lru_cache(maxsize=64)
def _error_class(kind: type[Exception]) -> type[FunctionError]:
    if issubclass(kind, StopIteration):  # It would end whatever loop is reading the tensor.
        return FunctionError
    members = {"__str__": Error.__str__, "__reduce__": FunctionError.__reduce__}
    members["__cause__"] = vars(FunctionError)["__cause__"]
    return type(kind.__name__, (kind, FunctionError), {**members, "__module__": kind.__module__})


def call(fn: Callable[..., Any], arguments: list[Any], shape: Shape, dtype: DType) -> Array:
    """The bits of the block that `fn` gives. They may be in memory that `fn` keeps."""
    try:
        result = fn(*arguments)
        block = array_of(result)
    except Error:
        raise
    except Exception as error:
        raise _wrapped(error) from None
    if isinstance(result, np.ndarray) and hasattr(result, "mask"):
        raise UnsupportedError("its function gave a masked array, which would lose its mask")
    if block.shape != shape:
        given = "None" if result is None else f"a block of shape {quote(block.shape)}"
        raise UnsupportedError(f"its function gave {given}, where {quote(shape)} was asked for")
    if not block.dtype.isnative:
        block = block.astype(block.dtype.newbyteorder())
    if block.dtype != block_dtype(dtype):
        raise UnsupportedError(
            f"its function gave {quote(block.dtype.name)} values, not {block_dtype(dtype).name}; "
            "nothing is cast, so end the function with .astype(), or give another dtype"
        )
    return block.view(dtype._raw)


def block_dtype(dtype: DType) -> np.dtype[Any]:
    """The dtype of the blocks that functions take and give. A packed dtype goes as its bits."""
    return dtype.numpy if dtype._has_numpy else dtype._raw


def function_key(fn: object) -> Hashable:
    """Equal for functions that are bound to act alike. It holds for as long as `fn` lives.

    A lambda in a loop is a new object each time, and so is a method each time it is looked up.
    """
    if type(fn) is MethodType:
        return function_key(fn.__func__), id(fn.__self__)
    if type(fn) is functools.partial:
        keywords = tuple((name, id(value)) for name, value in fn.keywords.items())
        return "partial", function_key(fn.func), tuple(map(id, fn.args)), keywords
    if type(fn) is FunctionType:
        keywords = tuple((name, id(value)) for name, value in (fn.__kwdefaults__ or {}).items())
        cells, defaults = (
            tuple(map(id, fn.__closure__ or ())),
            tuple(map(id, fn.__defaults__ or ())),
        )
        return id(fn.__code__), id(fn.__globals__), cells, defaults, keywords
    return id(fn)
