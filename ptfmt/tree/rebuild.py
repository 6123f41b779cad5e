"""Copying a structure while a rule decides, member by member, what the copy gets."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

from ..limits import Budget
from ..opaque import Opaque
from ..tensors.base import BaseTensor
from ..values import DICTS, SETS, OrderedSet, set_order
from .children import is_container, label_text
from .survey import Survey

DROP = object()
"""A rule's answer for a value to leave out. None takes its place in a list, so no index moves."""


class Whole(NamedTuple):
    """A rule's answer for a value to keep as it is, without looking inside."""

    value: Any


Rule = Callable[[str, Any, Any], Any]
"""Takes a name, its value and its owner. Gives `DROP`, a `Whole`, or a value to go on into."""

_Steps = Generator[Any, Any, Any]


def rebuild(root: Any, rule: Rule, budget: Budget) -> Any:
    """The copy. Sharing and cycles are kept, and a container that loses all it had goes too."""
    # Each container is a generator that yields those of its members, so depth costs no stack.
    stack, result = [_Editor(rule, budget).visit("", root, None)], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return {} if result is DROP else result


class _Editor:
    def __init__(self, rule: Rule, budget: Budget) -> None:
        self._rule = rule
        self._budget = budget
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original is held so that its id is

    def visit(self, name: str, value: Any, owner: Any) -> _Steps:
        self._budget.repeat(len(name), "naming the values")
        value = self._rule(name, value, owner)
        if type(value) is Whole:
            return value.value
        if value is DROP or type(value) is Opaque or not is_container(value):
            return value
        if id(value) not in self._copies:
            prefix = "" if owner is None else name + "."
            self._copies[id(value)] = value, (yield self._copy(prefix, value))
        return self._copies[id(value)][1]

    def _copy(self, prefix: str, node: Any) -> _Steps:
        if isinstance(node, BaseTensor):
            twin = node._copy()
            self._copies[id(node)] = node, twin
            twin._attrs = {}
            yield self._fill(prefix, node, (node._attrs or {}).items(), twin._attrs)
            return twin
        if type(node) in DICTS:
            table = type(node)()
            self._copies[id(node)] = node, table
            yield self._fill(prefix, node, node.items(), table)
            if type(node) is OrderedDict:
                yield self._fill(prefix, node, vars(node).items(), vars(table))
            return DROP if node and not table else table
        items: list[Any] = []
        if type(node) is list:
            self._copies[id(node)] = node, items
        for index, item in enumerate(set_order(node) if type(node) in SETS else node):
            items.append((yield self.visit(f"{prefix}{index}", item, node)))
        if items and all(item is DROP for item in items):
            return DROP
        if type(node) in SETS:
            kept = [item for item in items if item is not DROP and _is_hashable(item)]
            return frozenset(kept) if type(node) is frozenset else OrderedSet.of(kept)
        items[:] = [None if item is DROP else item for item in items]
        return items if type(node) is list else tuple(items)

    def _fill(
        self, prefix: str, owner: Any, pairs: Iterable[tuple[Any, Any]], table: dict[Any, Any]
    ) -> _Steps:
        for key, member in pairs:
            label = label_text(key)
            value = yield self.visit(prefix + label, member, owner)
            if value is DROP:
                continue
            if is_container(key):
                key = yield self.visit(prefix + "key", key, KEY)
                key = label if key is DROP or not _is_hashable(key) else key
            while key in table:  # two foreign keys that read alike
                key = f"{label}#{len(table)}" if key == label else f"{key}#"
            table[key] = value


KEY = object()
"""The owner that a rule is told of for a dict's key. A key that is dropped becomes its text."""


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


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
