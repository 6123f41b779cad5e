"""Putting values that were saved under dotted names back into the structure they came from."""

from __future__ import annotations

from typing import Any

from ..limits import Budget
from ..pickling.globals.family import ITEM_COST

_LONGEST_LIST = 1 << 20


class _Branch(dict[Any, Any]):
    """A level that the paths imply, as distinct from a saved value that happens to be a dict."""


def unflatten(values: dict[str, Any], paths: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """`paths` has the keys and list indices that each name was joined from.

    Names never change: if the paths do not spell them, or make no tree, the values stay flat.
    """
    root = _Branch()
    branches: list[tuple[_Branch, Any]] = []  # each by its owner and key, owners first
    for name, value in values.items():
        path = paths.get(name, (name,))
        if not _spells(path, name):
            return values
        node = root
        for key in path[:-1]:
            if key not in node:
                node[key] = _Branch()
                branches.append((node, key))
            node = node[key]
            if type(node) is not _Branch:
                return values
        if path[-1] in node:
            return values
        node[path[-1]] = value
    for owner, key in reversed(branches):
        owner[key] = _finished(owner[key], budget)
    return dict(root)


def _spells(path: Any, name: str) -> bool:
    """A path can repeat a long key, so it is measured before it is joined."""
    if type(path) not in (tuple, list) or len(path) > len(name) + 1 or not all(map(_is_key, path)):
        return False
    keys = list(map(str, path))
    return sum(map(len, keys)) + len(keys) == len(name) + 1 and ".".join(keys) == name


def _is_key(key: Any) -> bool:
    return type(key) is str or (type(key) is int and 0 <= key < _LONGEST_LIST)


def _finished(branch: _Branch, budget: Budget) -> dict[Any, Any] | list[Any]:
    """torch turns a dict's keys into strings, so integers are the indices of a list."""
    if set(map(type, branch)) != {int}:
        return dict(branch)
    budget.repeat(ITEM_COST * max(branch), "rebuilding lists")
    return [branch.get(index) for index in range(max(branch) + 1)]
