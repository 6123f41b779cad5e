"""Small torch values other than tensors, and plain containers. Each saves back as what it was."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from ._errors import UnsupportedError
from ._text import quote, quote_all

_DEVICE = re.compile(r"([A-Za-z_][A-Za-z0-9_]{0,63})(?::(0|[1-9][0-9]{0,8}))?")


class Size(tuple[int, ...]):
    """`torch.Size`: a tuple of integers."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[int] = ()) -> Size:
        return super().__new__(cls, map(operator.index, sizes))

    def numel(self) -> int:
        return math.prod(self)

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """`torch.device`: `Device("cuda", 1)` or `Device("cuda:1")`."""

    type: str
    index: int | None

    def __init__(self, type: str, index: int | None = None) -> None:
        match = _DEVICE.fullmatch(type) if isinstance(type, str) else None
        if match and index is not None:
            match = _DEVICE.fullmatch(f"{type}:{quote(index)}")
        if match is None:
            given = quote(type) if index is None else f"{quote(type)} with index {quote(index)}"
            raise UnsupportedError(f"{given} is not a device such as 'cpu' or 'cuda:0'")
        object.__setattr__(self, "type", match[1])
        object.__setattr__(self, "index", None if match[2] is None else int(match[2]))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device('{self}')"


@dataclass(frozen=True, repr=False)
class _Constant:
    name: str
    NAMES: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        bare = self.name.removeprefix("torch.") if isinstance(self.name, str) else None
        if bare not in self.NAMES:
            raise UnsupportedError(f"{quote(self.name)} is not one of {quote_all(self.NAMES)}")
        object.__setattr__(self, "name", bare)

    def __repr__(self) -> str:
        return f"torch.{self.name}"


class TensorLayout(_Constant):
    """`torch.layout`, such as `TensorLayout("sparse_coo")`."""

    NAMES = (
        *("strided", "jagged", "_mkldnn"),
        *("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"),
    )


class QScheme(_Constant):
    """`torch.qscheme`, such as `QScheme("per_tensor_affine")`."""

    NAMES = (
        *("per_tensor_affine", "per_tensor_symmetric"),
        *("per_channel_affine", "per_channel_symmetric", "per_channel_affine_float_qparams"),
    )


class OrderedSet(set[Any]):
    """A set that remembers its order in the file, which rebuilding it would change."""

    _order: tuple[Any, ...] = ()

    @classmethod
    def of(cls, items: list[Any]) -> set[Any]:
        """A plain set if that keeps the order."""
        plain = set(items)
        if all(map(operator.is_, plain, items)):
            return plain
        ordered = cls(plain)
        ordered._order = tuple(items)
        return ordered

    def __repr__(self) -> str:
        return repr(set(self))


def set_order(items: set[Any] | frozenset[Any]) -> list[Any]:
    """A set's items: in the file's order, unless it has been changed since."""
    order = getattr(items, "_order", ())
    is_unchanged = len(order) == len(items) and items.issuperset(order)
    return list(order if is_unchanged else items)


# Exact types: any subclass is foreign, and only ever reaches the emitter, which refuses it.
DICTS = frozenset({dict, OrderedDict, Counter})
SETS = frozenset({set, OrderedSet, frozenset})
