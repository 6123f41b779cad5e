"""Making a changed version of a structure. Sharing and cycles are kept, and depth costs no stack.

`rebuild` asks a rule about every value by name, and can leave values out. `substitute` swaps
values that are already known. It needs no names and works from a survey, so it is several times
faster, and can change the structure in place.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from .._limits import Budget
from .._opaque import Opaque
from .._tensors.base import BaseTensor
from .._trampoline import Task, run_task
from .._values import DICTS, SETS, OrderedSet
from .children import ATTRIBUTE, INDEX, KEY, compartments, in_order, is_container, label_text
from .survey import Survey

_FEW = 32

DROP = object()
"""A rule's answer for a value to leave out. None takes its place in a list, so no index moves."""


class Whole(NamedTuple):
    """A rule's answer for a value to keep as it is, without looking inside."""

    value: Any


Rule = Callable[[str, Any, Any], Any]
"""Takes a name, its value and its owner. Gives `DROP`, a `Whole`, or a value to go on into.

The root's owner is None, and that of a dict's key is `KEY`. A dropped key becomes its text.
"""


def rebuild(root: Any, rule: Rule, budget: Budget, *, enter_objects: bool = False) -> Any:
    """A copy of `root` with what `rule` decides. A container that loses all it had goes too.

    Opaques and the state of tensor subclasses are kept as they are, unless `enter_objects`. Their
    classes expect every field, so inside them None takes the place of whatever is dropped.
    """
    rebuilder = _Rebuilder(rule, budget, enter_objects)
    result = run_task(rebuilder.visit("", root, None, False))
    return {} if result is DROP else result


class _Rebuilder:
    def __init__(self, rule: Rule, budget: Budget, enter_objects: bool) -> None:
        self._rule = rule
        self._budget = budget
        self._enter_objects = enter_objects
        self._copies: dict[tuple[int, bool], Any] = {}  # by id, and whether inside an object
        self._originals: list[Any] = []  # kept alive, so that their ids are not used again

    def visit(self, name: str, value: Any, owner: Any, in_object: bool) -> Task:
        self._budget.repeat(len(name), "naming the values")
        value = self._rule(name, value, owner)
        if type(value) is Whole:
            return value.value
        if value is DROP:
            return None if in_object and owner is not KEY else DROP
        if not is_container(value):
            return value
        if type(value) is Opaque:
            if not self._enter_objects:
                return value
            in_object = True
        if (id(value), in_object) not in self._copies:
            self._originals.append(value)
            prefix = "" if owner is None else name + "."
            self._copies[id(value), in_object] = yield self._copy(prefix, value, in_object)
        return self._copies[id(value), in_object]

    def _copy(self, prefix: str, node: Any, in_object: bool) -> Task:
        if isinstance(node, (list, tuple, set, frozenset)):
            return (yield self._copy_items(prefix, node, in_object))
        twin = _shallow_copy(node)
        self._copies[id(node), in_object] = twin  # for a cycle to find
        is_tensor = isinstance(node, BaseTensor)
        for (kind, table), (_, copy) in zip(compartments(node), compartments(twin), strict=True):
            if kind is ATTRIBUTE or not is_tensor:
                copy.clear()
                yield self._fill(prefix, node, table, copy, in_object)
        if is_tensor and self._enter_objects:
            twin._custom_state = yield self.visit(prefix + "state", node._custom_state, node, True)
        if type(node) in DICTS and node and not twin:
            return DROP
        return twin

    def _copy_items(self, prefix: str, node: Any, in_object: bool) -> Task:
        items: list[Any] = []
        if type(node) is list:
            self._copies[id(node), in_object] = items  # for a cycle to find
        for index, item in enumerate(in_order(node)):
            items.append((yield self.visit(f"{prefix}{index}", item, node, in_object)))
        if items and all(item is DROP for item in items):
            return DROP
        if type(node) in SETS:
            kept = [item for item in items if item is not DROP and _is_hashable(item)]
            return frozenset(kept) if type(node) is frozenset else OrderedSet.of(kept)
        items[:] = [None if item is DROP else item for item in items]
        return items if type(node) is list else tuple(items)

    def _fill(
        self, prefix: str, owner: Any, table: dict[Any, Any], copy: dict[Any, Any], in_object: bool
    ) -> Task:
        for key, member in table.items():
            label = label_text(key)
            value = yield self.visit(prefix + label, member, owner, in_object)
            if value is DROP:
                continue
            if is_container(key) or (type(key) is int and key.bit_length() > 64):
                key = yield self.visit(prefix + "key", key, KEY, in_object)
                if key is DROP or not _is_hashable(key):
                    key = label
            while key in copy:  # two foreign keys can read alike
                key = f"{label}#{len(copy)}" if key == label else f"{key}#"
            copy[key] = value


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _shallow_copy(node: Any) -> Any:
    if isinstance(node, BaseTensor):
        return node._copy()
    twin = Opaque(node._global) if type(node) is Opaque else node.copy()
    if type(node) in (Opaque, OrderedDict):
        vars(twin).update(vars(node))
    return twin


def substitute(
    survey: Survey,
    replacements: dict[int, Any],
    *,
    in_place: bool = False,
    only_tensors: bool = False,
) -> Any:
    """The surveyed structure, with `replacements[id(x)]` wherever a tensor or Opaque `x` stood.

    Dict keys and set items are left alone, since a replacement may not be hashable. Unless
    `in_place`, the containers are copies. `only_tensors` promises that no Opaque is replaced.
    """
    new = dict(replacements)
    to_refill = []
    nodes = survey.holders if in_place and only_tensors else survey.containers
    for node in nodes:
        if id(node) in replacements:
            if isinstance(node, BaseTensor) and isinstance(new[id(node)], BaseTensor):
                to_refill.append(new[id(node)])
        elif in_place and id(node) in survey.flat:
            new[id(node)] = node
        elif type(node) is not tuple and type(node) not in SETS:
            new[id(node)] = node if in_place else _shallow_copy(node)
            to_refill.append(new[id(node)])
    for node in nodes:
        if type(node) is tuple:
            _remake_tuple(node, new)
    for node in to_refill:
        _refill(node, new)
    return new.get(id(survey.root), survey.root)


def _remake_tuple(outer: tuple[Any, ...], new: dict[int, Any]) -> None:
    """Inner tuples come first. The survey's order does not ensure that where there are cycles."""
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
    if type(node) is dict and len(node) < _FEW:  # a dataset has many of these
        for key, value in node.items():
            if id(value) in new:
                node[key] = new[id(value)]
        return
    for kind, table in compartments(node):
        if kind is INDEX:
            table[:] = _swapped(table, new)
        elif table:
            values = _swapped(list(table.values()), new)
            # This is dict's own method because Counter.update would add.
            dict.update(table, zip(list(table), values, strict=True))
    if isinstance(node, BaseTensor):
        node._custom_state = new.get(id(node._custom_state), node._custom_state)


def _swapped(values: Any, new: dict[int, Any]) -> list[Any]:
    return list(map(new.get, map(id, values), values))
