"""The foreign classes that cases name, in a module called `example`, for torch to save and load."""

from __future__ import annotations

import enum
import sys
import types
from typing import Any, NamedTuple

import torch


class Tagged(torch.Tensor):  # type: ignore[misc]
    """A tensor subclass that holds its own data."""


class Scaled(torch.Tensor):  # type: ignore[misc]
    """A wrapper subclass: its data is in its attributes."""

    def __new__(cls, inner: Any, scale: float) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)

    def __init__(self, inner: Any, scale: float) -> None:
        self.inner, self.scale = inner, scale

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:
        return NotImplemented


class Point(NamedTuple):
    x: object
    y: object


class Mode(enum.Enum):
    TRAIN = "train"


class Table(dict[str, object]):
    pass


class Row(list[object]):
    pass


class Config:
    pass


sys.modules["example"] = _module = types.ModuleType("example")
for _class in (Tagged, Scaled, Point, Mode, Table, Row, Config):
    _class.__module__ = "example"
    setattr(_module, _class.__name__, _class)
