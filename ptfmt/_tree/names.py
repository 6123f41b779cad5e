"""Dotted names for the tensors in a structure."""

from __future__ import annotations

import enum
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from .._limits import Budget, Steps
from .._opaque import Opaque
from .._tensors.base import BaseTensor
from .._tensors.tensor_like import is_tensor_like
from .._text import quote
from .._values import DICTS
from .children import KEY, STATE, Edge, children, is_container
from .modules import is_module, is_native_object
from .survey import Survey

_NAME_COST = 128  # about the bytes that one listed name takes, besides its text
_SKIP_COST = _NAME_COST // 8  # for looking at a value that gets no name
_MIN_BULK = 16  # a smaller dict is looked over faster one item at a time
_COST_BATCH = 4096  # charging the budget for each value would take most of the time
_FEW_REPEATS = 1000  # so many values are listed again without counting them first


class _Place(enum.Enum):
    OUTSIDE = "in no module"
    OUTERMOST = "a module that is in no other"
    SUBMODULE = "a module that is in the state_dict of another"
    ENTRY = "a part of one entry of a state_dict, such as a pair of packed weights"
    EXTRA = "in a module, but not in its state_dict"


_OUTSIDE, _OUTERMOST, _SUBMODULE, _ENTRY, _EXTRA = _Place


def name_tensors(
    survey: Survey, budget: Budget, kinds: type | tuple[type, ...] = BaseTensor
) -> dict[str, Any]:
    """Every value of one of `kinds`, under each name that leads to it, in order.

    Cycles are not followed. A shared Opaque other than a module is entered once, since objects
    such as callbacks all point at each other. So is every shared container, if there are too many
    paths to list. What a module holds beyond its state_dict comes after all of that.
    """
    each_once = has_too_many_paths(survey, budget)
    root = survey.root
    named: dict[str, Any] = {"": root} if isinstance(root, kinds) else {}
    repeats: dict[str, int] = {}
    entered = {id(root)}
    stack: list[tuple[str, int, Iterator[Edge], _Place]] = []
    extras: list[tuple[str, Any]] = []  # of the outermost module that is being walked
    cost = 0

    def enter(prefix: str, node: Any, place: _Place) -> None:
        nonlocal cost
        flat = _flat_items(node, kinds, survey) if place is _OUTSIDE else None
        if flat is not None:
            cost += _SKIP_COST * (len(node) - len(flat)) + sum(map(len, flat))
            cost += (_NAME_COST + len(prefix)) * len(flat)
            if cost > _COST_BATCH:
                budget.repeat(cost, "listing the tensors")
                cost = 0
            if not named and not prefix:
                named.update(flat)
                return
            for key, value in flat.items():
                name = prefix + key
                named[_unused(name, named, repeats) if name in named else name] = value
            return
        if place is _OUTSIDE and type(node) is Opaque and is_module(node):
            place = _OUTERMOST
        stack.append((prefix, survey.rank[id(node)], children(node), place))

    if id(root) in survey.with_tensors:
        enter("", root, _OUTSIDE)
    while stack:
        prefix, rank, edges, place = stack[-1]
        for edge in edges:
            if cost > _COST_BATCH:
                budget.repeat(cost, "listing the tensors")
                cost = 0
            value = edge.value
            is_named = isinstance(value, kinds)
            # An edge that closes a cycle leads to a container that is not ranked lower.
            has_more = id(value) in survey.with_tensors and survey.rank[id(value)] < rank
            if not (is_named or has_more):
                cost += _SKIP_COST
                continue
            name = prefix + edge.label
            cost += _NAME_COST + len(name)
            below = place if place is _OUTSIDE else _place_below(place, edge)
            if is_named and below is _EXTRA:
                extras.append((name, value))
            elif is_named:
                named[_unused(name, named, repeats)] = value
            if has_more and (each_once or _is_entered_once(value)):
                has_more = id(value) not in entered
                entered.add(id(value))
            if has_more:
                enter(name + ".", value, _EXTRA if is_named and below is not _OUTSIDE else below)
                break
        else:
            stack.pop()
            if place is _OUTERMOST:
                for name, value in extras:
                    named[_unused(name, named, repeats)] = value
                extras.clear()
    budget.repeat(cost, "listing the tensors")
    return named


def _is_entered_once(node: Any) -> bool:
    return type(node) is Opaque and not is_module(node)


def has_too_many_paths(survey: Survey, budget: Budget) -> bool:
    """Whether shared containers, named under every path, would use up the budget."""
    if survey.repeats < _FEW_REPEATS:
        return False
    totals: dict[int, tuple[int, int]] = {}  # by id: the names below a container, and their cost
    seen = set()
    for node in survey.containers:
        if id(node) not in survey.with_tensors:
            continue
        names = cost = edges = 0
        for edge in children(node):
            key = id(edge.value)
            edges += 1
            if key not in totals and not is_tensor_like(edge.value):
                cost += _SKIP_COST
                continue
            inner_names, inner_cost = totals.get(key, (0, 0))
            if key in seen and _is_entered_once(edge.value):
                inner_names = inner_cost = 0
            length = len(edge.label)
            inner_cost += inner_names * (length + 1)
            names += 1 + inner_names
            cost += _NAME_COST + length + inner_cost
            seen.add(key)
        budget.work(Steps.EDGE * edges, "listing the tensors")
        totals[id(node)] = names, cost
        if not budget.can_repeat(cost + cost // 8):
            return True
    return False


def _place_below(place: _Place, edge: Edge) -> _Place:
    """Where an edge leads, from a place in a module."""
    if place is _ENTRY or place is _EXTRA:
        return place
    if edge.kind is not STATE:
        return _EXTRA
    value = edge.value
    is_submodule = type(value) is Opaque and not is_native_object(value) and is_module(value)
    return _SUBMODULE if is_submodule else _ENTRY


def _flat_items(node: Any, kinds: type | tuple[type, ...], survey: Survey) -> dict[str, Any] | None:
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


def _unused(name: str, named: dict[str, Any], repeats: dict[str, int]) -> str:
    candidate = name
    while candidate in named:
        repeats[name] = repeats.get(name, 1) + 1
        candidate = f"{name}#{repeats[name]}"
    return candidate


def place_of(root: Any, suspects: Iterable[Any]) -> str:
    """The path, as in `obj['a'][0]`, of the first of `suspects` that `root` leads to."""
    parents: dict[int, tuple[Any, Edge] | None] = {id(root): None}
    queue = deque([root] if is_container(root) else [])
    while queue:
        node = queue.popleft()
        for edge in children(node):
            if id(edge.value) not in parents:
                parents[id(edge.value)] = node, edge
                if is_container(edge.value):
                    queue.append(edge.value)
    steps = []
    link = next((parents[id(value)] for value in suspects if id(value) in parents), None)
    while link is not None:
        node, edge = link
        steps.append(_step_text(node, edge))
        link = parents[id(node)]
    return "obj" + "".join(reversed(steps))


def _step_text(node: Any, edge: Edge) -> str:
    if edge.kind is not KEY and not isinstance(edge.key, str):
        return f"[{edge.label}]"
    if type(node) is Opaque or isinstance(node, BaseTensor):
        return f".{edge.label}"
    return f"[{quote(edge.label)}]"
