"""Putting new values in the place of old ones throughout a structure."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from ..opaque import Opaque
from ..tensors.base import BaseTensor
from .survey import DICTS, SETS, Survey


def substitute(survey: Survey, replacements: dict[int, Any], *, in_place: bool = False) -> Any:
    """The surveyed structure, with `replacements[id(x)]` wherever a tensor or Opaque `x` stood.

    Sharing and cycles are kept. Dict keys and set items are left alone, since a replacement may
    not be hashable. Unless `in_place`, the containers are copies.
    """
    new = dict(replacements)
    changing = []
    for node in survey.containers:
        if id(node) in replacements:
            if isinstance(node, BaseTensor) and isinstance(new[id(node)], BaseTensor):
                changing.append(new[id(node)])
        elif in_place and id(node) in survey.flat:
            new[id(node)] = node
        elif type(node) is not tuple and type(node) not in SETS:
            new[id(node)] = node if in_place else _shallow_copy(node)
            changing.append(new[id(node)])
    for node in survey.containers:
        if type(node) is tuple:
            _rebuild_tuple(node, new)
    for node in changing:
        _refill(node, new)
    return new.get(id(survey.root), survey.root)


def _shallow_copy(node: Any) -> Any:
    if isinstance(node, BaseTensor):
        return node._copy()
    twin = Opaque(node._global) if type(node) is Opaque else node.copy()
    if type(node) in (Opaque, OrderedDict):
        vars(twin).update(vars(node))
    return twin


def _rebuild_tuple(outer: tuple[Any, ...], new: dict[int, Any]) -> None:
    """Inner tuples first. The survey's order does not ensure that where there are cycles."""
    stack = [outer]
    while stack:
        node = stack.pop()
        if id(node) in new:
            continue
        waiting = [item for item in node if type(item) is tuple and id(item) not in new]
        if waiting:
            stack += (node, *waiting)
        else:
            new[id(node)] = tuple(_swapped(node, new))


def _refill(node: Any, new: dict[int, Any]) -> None:
    if type(node) is list:
        node[:] = _swapped(node, new)
    elif type(node) in DICTS:
        _refill_values(node, new)
    elif isinstance(node, BaseTensor):
        _refill_values(node._attrs or {}, new)
        node._custom_state = new.get(id(node._custom_state), node._custom_state)
    if type(node) in (Opaque, OrderedDict):
        _refill_values(vars(node), new)


def _refill_values(table: dict[Any, Any], new: dict[int, Any]) -> None:
    # dict's own method: it changes no order, and Counter.update would add.
    dict.update(table, zip(list(table), _swapped(list(table.values()), new), strict=True))


def _swapped(values: Any, new: dict[int, Any]) -> list[Any]:
    return list(map(new.get, map(id, values), values))
