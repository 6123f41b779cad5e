"""The names of the tensors in a structure, and the place of one value."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from .._errors import Error
from .._limits import Budget, Limits
from .._tensors.base import BaseTensor
from .._tensors.dense import storages_of
from .._tensors.tensor_like import is_tensor_like
from .._values import DICTS
from .survey import Survey
from .walk import (
    NAME_COST,
    SKIP_COST,
    Names,
    Path,
    name_of,
    place_text,
    prefix_of,
    root_path,
    walk,
)

_MIN_BULK = 16  # a smaller dict is looked over faster one item at a time
_UNLIMITED = Limits(depth=sys.maxsize, repeated_bytes=sys.maxsize, steps=sys.maxsize)

Kinds = type | tuple[type, ...]


def name_tensors(survey: Survey, budget: Budget, kinds: Kinds = BaseTensor) -> dict[str, Any]:
    """Every value of one of `kinds`, under each name that leads to it, in the walk's order."""
    names = Names()
    for path, value in walk(survey, budget, show="tensors"):
        if isinstance(value, kinds):
            names.unique(name_of(path), value)
        elif path.is_entered and not path.is_in_module:
            flat = _flat_items(value, kinds, survey)
            if flat is not None:
                path.is_entered = False  # A state_dict is named here, several times faster.
                _add_flat(names, path, flat, budget)
    return names.values


def _add_flat(names: Names, path: Path, flat: dict[str, Any], budget: Budget) -> None:
    prefix = prefix_of(path)
    cost = SKIP_COST * (len(path.value) - len(flat)) + sum(map(len, flat))
    budget.repeat(cost + (NAME_COST + len(prefix)) * len(flat), "listing the tensors")
    named = names.values
    if not named and not prefix:
        named.update(flat)
        return
    for key, value in flat.items():
        name = prefix + key
        if name in named:
            names.unique(name, value)
        else:
            named[name] = value


def _flat_items(node: Any, kinds: Kinds, survey: Survey) -> dict[str, Any] | None:
    """The items to name, if `node` is a dict with string keys and no tensors further down."""
    kind, with_tensors = type(node), survey.with_tensors
    if kind not in DICTS:
        return None
    if kind is OrderedDict:
        for value in vars(node).values():
            if id(value) in with_tensors or is_tensor_like(value):
                return None
    if len(node) >= _MIN_BULK and set(map(type, node)) == {str}:  # It may be a state_dict.
        values = node.values()
        all_named = all(issubclass(found, kinds) for found in set(map(type, values)))
        if all_named and with_tensors.isdisjoint(map(id, values)):
            whole: dict[str, Any] = node
            return whole
    items = {}
    for key, value in node.items():
        if type(key) is not str or id(value) in with_tensors:
            return None
        if isinstance(value, kinds):
            items[key] = value
    return items


def name_at_fault(error: Error, named: dict[str, Any], suspect: Any = None) -> str | None:
    """The first name of a value that lies on a storage which the error blames, or is `suspect`."""
    for name, value in named.items():
        if value is suspect or any(storage._is_blamed(error) for storage in storages_of(value)):
            return name
    return None


def place_of(root: Any, suspects: Iterable[Any]) -> str:
    """The path, as in `obj['a'][0]`, of the first of `suspects` that `root` leads to.

    This is for an error's message, so it meets no limit. It enters each container once.
    """
    survey = Survey(root, _UNLIMITED, unfold=False)
    first: dict[int, Path] = {}
    for path, _ in walk(survey, Budget(_UNLIMITED), lambda _: True, show="all", shared="once"):
        first.setdefault(id(path.held), path)
    found = (first[id(value)] for value in suspects if id(value) in first)
    return place_text(next(found, root_path(root)))
