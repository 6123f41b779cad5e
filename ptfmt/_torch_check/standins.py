"""Stand-ins for the objects that torch would make. Each holds only what torch's checks look at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._dtypes import DType


class BadArguments(Exception):
    """torch's function would raise, given these."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise BadArguments(cause)


@dataclass(eq=False)
class Global:
    """A class, function or constant that the pickle names."""

    name: str


@dataclass(eq=False)
class Instance:
    """The result of a call that is not looked into."""

    name: str
    args: Sequence[Any] = ()


@dataclass(eq=False)
class DictLike:
    """A dict of any class. Only string keys are kept, since only they are safe to hash."""

    name: str = "builtins.dict"
    fields: dict[str, Any] = field(default_factory=dict)
    has_other_keys: bool = False

    def set(self, key: object, value: object) -> None:
        if isinstance(key, str):
            self.fields[key] = value
        else:
            self.has_other_keys = True

    def __bool__(self) -> bool:
        return bool(self.fields) or self.has_other_keys


@dataclass(eq=False)
class Storage:
    dtype: DType
    nbytes: int
    read: Callable[[], bytes]
    byteorder: str = "<"


@dataclass(eq=False)
class Tensor:
    dtype: DType | None = None  # None where torch's checks do not depend on it
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    offset: int = 0
    storage: Storage | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    requires_grad: bool = False


class UnhashableTuple(tuple[Any, ...]):
    """A tuple with an unhashable item. It is marked when made, so that no key needs walking."""


def is_hashable(value: object) -> bool:
    if isinstance(value, Instance):
        return value.name not in ("builtins.set", "builtins.bytearray")
    return not isinstance(value, list | DictLike | UnhashableTuple)


def make_tuple(items: list[Any]) -> tuple[Any, ...]:
    return tuple(items) if all(map(is_hashable, items)) else UnhashableTuple(items)
