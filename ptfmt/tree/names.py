"""Dotted names for the tensors in a structure."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..limits import Budget
from ..opaque import Opaque
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..text import quote
from ..values import DICTS
from .children import (
    is_container,
    is_module,
    label_text,
    labelled_members,
)
from .survey import Survey

_NAME_COST = 128  # about the bytes that one listed name takes, besides its text


def name_tensors(
    survey: Survey, budget: Budget, kinds: type | tuple[type, ...] = BaseTensor
) -> dict[str, Any]:
    """Every value of one of `kinds`, under each name that leads to it, in order.

    Cycles are not followed. A shared Opaque other than a module is entered once, since objects
    such as callbacks all point at each other.
    """
    root = survey.root
    named: dict[str, Any] = {"": root} if isinstance(root, kinds) else {}
    repeats: dict[str, int] = {}
    entered = {id(root)}
    stack: list[tuple[str, int, Iterator[tuple[Any, Any]]]] = []

    def enter(prefix: str, node: Any) -> None:
        flat = _flat_names(prefix, node, kinds, budget)
        if flat is not None and named.keys().isdisjoint(flat):
            named.update(flat)
        else:
            stack.append((prefix, survey.rank[id(node)], iter(labelled_members(node))))

    if id(root) in survey.with_tensors:
        enter("", root)
    while stack:
        prefix, rank, members = stack[-1]
        for label, value in members:
            listed = isinstance(value, kinds)
            inside = id(value) in survey.with_tensors and survey.rank[id(value)] < rank
            if not (listed or inside):
                budget.repeat(_NAME_COST // 8, "listing the tensors")
                continue
            name = prefix + label_text(label)
            budget.repeat(_NAME_COST + len(name), "listing the tensors")
            if listed:
                named[_unused(name, named, repeats)] = value
            if inside and type(value) is Opaque and not is_module(value):
                inside = id(value) not in entered
                entered.add(id(value))
            if inside:
                enter(name + ".", value)
                break
        else:
            stack.pop()
    return named


def _flat_names(
    prefix: str, node: Any, kinds: type | tuple[type, ...], budget: Budget
) -> dict[str, Any] | None:
    """All the names at once, if `node` is a state_dict: strings to plain tensors."""
    if type(node) not in DICTS or len(node) < 16 or set(map(type, node)) != {str}:
        return None
    budget.repeat(len(node) * _NAME_COST // 8, "listing the tensors")
    values = list(node.values())
    kind = type(values[0])
    if kind not in (Tensor, np.ndarray) or not issubclass(kind, kinds):
        return None
    if set(map(type, values)) != {kind} or set(getattr(node, "__dict__", ())) - {"_metadata"}:
        return None
    if kind is Tensor and any(value._attrs or value._class is not None for value in values):
        return None
    metadata = getattr(node, "_metadata", None)
    if metadata is not None and Survey(metadata, budget.limits, unfold=False).tensor_likes:
        return None
    cost = len(node) * (_NAME_COST + len(prefix)) + sum(map(len, node))
    budget.repeat(cost, "listing the tensors")
    return dict(zip(map(prefix.__add__, node) if prefix else node, values, strict=True))


def _unused(name: str, named: dict[str, Any], repeats: dict[str, int]) -> str:
    candidate = name
    while candidate in named:
        repeats[name] = repeats.get(name, 1) + 1
        candidate = f"{name}#{repeats[name]}"
    return candidate


def place_of(root: Any, suspects: Iterable[Any]) -> str:
    """The path, as in `obj['a'][0]`, of the first of `suspects` that `root` leads to."""
    parents: dict[int, tuple[Any, Any] | None] = {id(root): None}
    queue = deque([root] if is_container(root) else [])
    while queue:
        node = queue.popleft()
        for label, value in labelled_members(node):
            if id(value) not in parents:
                parents[id(value)] = node, label
                if is_container(value):
                    queue.append(value)
    steps = []
    link = next((parents[id(s)] for s in suspects if id(s) in parents), None)
    while link is not None:
        node, label = link
        dotted = type(label) is str and (type(node) is Opaque or isinstance(node, BaseTensor))
        text = quote(label) if isinstance(label, str) else label_text(label)
        steps.append(f".{label}" if dotted else f"[{text}]")
        link = parents[id(node)]
    return "obj" + "".join(reversed(steps))
