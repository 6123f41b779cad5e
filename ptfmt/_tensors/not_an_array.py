"""Errors for one who takes a lazy tensor for an array, as in `t.T`, `t.astype` or `t * 2`.

They are set on the class from outside, so that a type checker still calls these slips. A
`__getattr__` would do too, but it slows the reading of every other attribute.
"""

from __future__ import annotations

from typing import Any, NoReturn

from .base import BaseTensor

# What people try first, from numpy and from torch, and the function of `lazy` that does it.
_MEMBERS = {
    **dict.fromkeys(["T", "mT", "t", "transpose", "permute", "swapaxes"], "transpose"),
    **dict.fromkeys(["astype", "to", "float", "half", "bfloat16", "double"], "astype"),
    **dict.fromkeys(["reshape", "view", "flatten", "ravel", "squeeze", "unsqueeze"], "reshape"),
    **dict.fromkeys(["abs", "clip", "clamp", "round"], "elementwise"),
    **dict.fromkeys(["all", "any", "argmax", "max", "mean", "min", "norm", "std", "sum"]),
    **dict.fromkeys(["clone", "contiguous", "copy", "cpu", "detach", "tobytes", "tolist"]),
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "matmul": "@"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RENAMED = {"numel": "size", "nelement": "size", "dim": "ndim"}  # torch's methods


def _ways_on(function: str | None) -> str:
    lazily = f"ptfmt.lazy.{function}" if function else "ptfmt.lazy"
    return f"call .numpy() to read it as an array, or use {lazily} to compute without reading it"


class _Absent:
    """A member that is not there."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: object, owner: type | None = None) -> NoReturn:
        own = _RENAMED.get(self._name)
        ways = f"use .{own}, as in numpy" if own else _ways_on(_MEMBERS[self._name])
        raise AttributeError(f"a ptfmt.Tensor has no attribute {self._name!r}; {ways}")


def _refusing(symbol: str) -> Any:
    def operator(tensor: object, other: object = 0) -> Any:
        # An array on the other side reads the tensor itself, and so gets its turn.
        if type(other) not in (bool, int, float, complex) and not isinstance(other, BaseTensor):
            return NotImplemented
        raise TypeError(f"a ptfmt.Tensor has no {symbol}; {_ways_on('elementwise')}")

    return operator


def _dir(tensor: object) -> list[str]:
    return [name for name in object.__dir__(tensor) if name not in _MEMBERS | _RENAMED]


def add_array_errors(cls: type) -> None:
    members: dict[str, Any] = {name: _Absent(name) for name in _MEMBERS | _RENAMED}
    for name, symbol in _OPERATORS.items():
        members[f"__{name}__"] = members[f"__r{name}__"] = _refusing(symbol)
    for name, symbol in {**_COMPARISONS, "neg": "-", "abs": "abs()"}.items():
        members[f"__{name}__"] = _refusing(symbol)
    members["__dir__"] = _dir
    for name, member in members.items():
        setattr(cls, name, member)
