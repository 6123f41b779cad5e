"""The walk over a structure, and how the paths that it yields are spelt.

A path says exactly where a value is. A name is for people: `1` and `"1"` read alike, so do
`{"a.b": x}` and `{"a": {"b": x}}`, and most tuples read as `<tuple>`.

A structure may share parts and have cycles. A shared container is entered under every path that
leads to it, so that a tied tensor has all its names. Where that would not end, the later paths are
*links*, which are not entered:

- the edge that closes a cycle;
- an object with tensors that is no module, since callbacks and the like all point at each other;
- every shared container, if there are too many paths to list.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from itertools import count, repeat
from typing import Any, Literal

from .._limits import Budget, Steps
from .._opaque import Opaque, unwrapped
from .._tensors.base import BaseTensor
from .._tensors.tensor_like import TENSOR_LIKE, is_tensor_like
from .._text import quote, quote_all
from .children import (
    INDEX,
    INTERNAL,
    KEY,
    STATE,
    EdgeKind,
    children,
    is_container,
    is_machinery,
    is_spelt_out,
    label_text,
)
from .modules import is_module, is_native_object
from .survey import Survey

NAME_COST = 128  # about the bytes that one listed name takes, besides its text
SKIP_COST = NAME_COST // 8  # for a value that is only looked at
_COST_BATCH = 4096  # charging the budget for each value would take most of the time
_FEW_REPEATS = 1000  # so many values are listed again without counting them first
_WALKS_IN_A_CALL = 4  # at most, so each may take this share of the call's budget
_DIGITS = 4  # about the characters of a label that is not a string


class Path:
    """The way from the root to `value`. Paths are equal only to themselves.

    The last step is an edge of `kind` and `key` from `parent`, which is None at the root.
    `is_entered` says that the walk goes on into the value, unless the caller clears it. For a
    shared container, `entries` has every path under which it is entered, once the walk has ended.
    """

    __slots__ = (
        *("parent", "kind", "key", "value", "held", "depth"),
        *("is_in_module", "is_entered", "entries", "name_length", "_name"),
    )

    depth: int
    name_length: int

    def __init__(self, parent: Path | None, kind: EdgeKind, key: Any, value: Any) -> None:
        self.parent = parent
        self.kind = kind
        self.key = key
        self.value = value
        self.held = value  # what the parent really has: a config keeps each value in an object
        self.is_in_module = False
        self.is_entered = False
        self.entries: list[Path] | None = None
        # The name is only spelt when it is asked for. Its length is an estimate, for the budget.
        self._name: str | None = None
        if parent is None:
            self.depth, self.name_length, self._name = 0, 0, ""
        else:
            self.depth = parent.depth + 1
            self.name_length = parent.name_length + 1 + (len(key) if type(key) is str else _DIGITS)

    @property
    def label(self) -> str:
        """The last step, as a part of a name."""
        return "key" if self.kind is KEY else label_text(self.key)

    @property
    def is_link(self) -> bool:
        """Whether this leads to a container that is entered elsewhere instead."""
        return self.entries is not None and not self.is_entered

    @property
    def first(self) -> Path:
        """Where the walk first entered the same container, or else this path."""
        return self.entries[0] if self.entries else self

    def steps(self) -> list[Path]:
        """This path and those that it goes on from, shortest first, without the root's."""
        found = []
        path = self
        while path.parent is not None:
            found.append(path)
            path = path.parent
        return found[::-1]


def root_path(value: Any) -> Path:
    return Path(None, INTERNAL, None, value)


def name_of(path: Path) -> str:
    """The dotted name. `Names` tells apart those that are the same."""
    if path._name is not None:
        return path._name
    unnamed = []
    above: Any = path
    while above._name is None:
        unnamed.append(above)
        above = above.parent
    name: str = above._name
    for step in reversed(unnamed):
        name = step._name = step.label if step.depth == 1 else f"{name}.{step.label}"
    return name


def prefix_of(path: Path) -> str:
    """What the names under a path begin with."""
    return "" if path.parent is None else name_of(path) + "."


class Names:
    """Makes names unique: the second `w` is `w#2`."""

    def __init__(self, values: dict[Any, Any] | None = None) -> None:
        self.values = {} if values is None else values  # what was given with each name, in order
        self._repeats: dict[str, int] = {}

    def unique(self, name: str, value: Any = None) -> str:
        candidate = name
        while candidate in self.values:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            candidate = f"{name}#{self._repeats[name]}"
        self.values[candidate] = value
        return candidate


def is_spelt(path: Path) -> bool:
    """Whether the name says every key on the way, as `a.0` does and `a.<tuple>` does not."""
    while path.parent is not None:
        if path.kind is KEY or not (type(path.key) is str or is_spelt_out(path.key)):
            return False
        path = path.parent
    return True


def place_text(path: Path) -> str:
    """The path as Python would have it, as in `obj['a'][0]`."""
    return "obj" + "".join(map(_step_text, path.steps()))


def _step_text(step: Path) -> str:
    if step.kind is not KEY and type(step.key) is tuple and len(step.key) > 1:
        return f"[({quote_all(step.key)})]"
    if step.kind is not KEY and not isinstance(step.key, str):
        return f"[{step.label}]"
    if step.parent is not None and isinstance(step.parent.value, (Opaque, BaseTensor)):
        return f".{step.label}"
    return f"[{quote(step.label)}]"


class _Role(enum.Enum):
    OUTSIDE = "in no module"
    OUTERMOST = "a module that is in no other"
    SUBMODULE = "a module that is in the state_dict of another"
    ENTRY = "a part of one entry of a state_dict, such as a pair of packed weights"
    EXTRA = "in a module, but not in its state_dict"


_OUTSIDE, _OUTERMOST, _SUBMODULE, _ENTRY, _EXTRA = _Role


def walk(
    survey: Survey,
    budget: Budget,
    enter: Callable[[Path], bool] | None = None,
    *,
    show: Literal["tensors", "members", "all"] = "members",
    shared: Literal["as named", "once", "always"] = "as named",
    top: Path | None = None,
) -> Iterator[tuple[Path, Any]]:
    """Each value with its path: the root, and then depth first in the file's order.

    `top` is a part of the structure to begin at. `enter` is asked about each container. By default,
    those with tensors below them are entered.

    Tensor-likes, and what leads to them, are always yielded. "members" adds the other values, and
    "all" the machinery too: dict keys, classes and the empty private fields of objects.

    "as named" has the order and the links of a checkpoint's names, in which what a module holds
    beyond its state_dict comes after all of that. Otherwise a shared container is entered "once",
    or "always". The last follows cycles too, so the caller must end them.
    """
    with_tensors = survey.with_tensors
    links = _Links(survey, budget, shared)
    extras: list[Path] = []  # of the outermost module that is being walked
    stack: list[tuple[Iterator[Path | None], _Role]] = []
    stack.append((iter([top or root_path(survey.root)]), _OUTSIDE))
    cost = 0
    while stack:
        paths, place = stack[-1]
        for path in paths:
            if cost > _COST_BATCH:
                budget.repeat(cost, "naming the values")
                cost = 0
            if path is None:
                cost += SKIP_COST
                continue
            below = place
            if place is not _OUTSIDE:
                path.is_in_module = True
                below = _place_below(place, path)
                if below is _EXTRA and place is not _EXTRA:
                    extras.append(path)
                    continue
            value = path.value
            if id(value) in with_tensors if enter is None else is_container(value) and enter(path):
                links.try_to_enter(path)
            if path.is_entered or isinstance(value, TENSOR_LIKE):
                cost += NAME_COST + path.name_length
            else:
                cost += SKIP_COST + path.name_length // 4  # Its name is seldom spelt, or kept.
            yield path, value
            if path.is_entered:
                is_object = type(value) is Opaque and shared == "as named"
                if is_object and below is _OUTSIDE and is_module(value):
                    below = _OUTERMOST
                stack.append((_paths_below(path, survey, show), below))
                break
        else:
            stack.pop()
            if place is _OUTERMOST:
                stack.append((iter(extras), _EXTRA))
                extras = []
    if show == "tensors":  # Nothing is rebuilt from these paths, and `open` must leave no cycle.
        for entries in links.entries.values():
            entries.clear()
    budget.repeat(cost, "naming the values")


def edges_of(node: Any, survey: Survey) -> Iterable[tuple[EdgeKind, Any, Any]]:
    """What the walk finds in a container. A config shows its values, and not what wraps them."""
    kind = type(node)
    if kind is list or kind is tuple:
        return zip(repeat(INDEX), count(), node)
    if kind is Opaque and id(node) not in survey.with_tensors:
        wrapped = node._wrapped()
        if isinstance(wrapped, (dict, list)):
            return children(wrapped)
    return children(node)


def _paths_below(parent: Path, survey: Survey, show: str) -> Iterator[Path | None]:
    """None stands for a value that is not shown."""
    node, with_tensors = parent.value, survey.with_tensors
    for kind, key, value in edges_of(node, survey):
        if id(value) in with_tensors or isinstance(value, TENSOR_LIKE):
            yield Path(parent, kind, key, value)
        elif show == "tensors" or (show == "members" and is_machinery(node, kind, key, value)):
            yield None
        else:
            path = Path(parent, kind, key, value)
            path.value = unwrapped(value)
            yield path


def _place_below(place: _Role, path: Path) -> _Role:
    """Where a path leads, from a place in a module."""
    if place is _EXTRA or (path.parent is not None and isinstance(path.parent.value, BaseTensor)):
        return _EXTRA
    if place is _ENTRY:
        return _ENTRY
    if path.kind is not STATE:
        return _EXTRA
    value = path.value
    is_submodule = type(value) is Opaque and not is_native_object(value) and is_module(value)
    return _SUBMODULE if is_submodule else _ENTRY


class _Links:
    """Decides whether a path enters its container, or is a link."""

    def __init__(self, survey: Survey, budget: Budget, shared: str) -> None:
        self._survey = survey
        self._is_as_named = shared == "as named"
        self._tensors_once = self._plain_once = shared == "once"
        if self._is_as_named:
            self._tensors_once = _has_too_many_paths(survey, budget)
            self._plain_once = survey.is_much_shared
        # Both go by the id of a container. Paths and their `entries` refer to each other, which
        # keeps a file open until the collector runs, so only shared containers have those.
        self._first: dict[int, Path] = {}
        self.entries: dict[int, list[Path]] = {}

    def try_to_enter(self, path: Path) -> None:
        key = id(path.value)
        closes_cycle = self._is_as_named and self._closes_cycle(path)
        if not closes_cycle and key not in self._first and key not in self.entries:
            self._first[key] = path
            path.is_entered = True
            return
        entries = path.entries = self.entries.setdefault(key, [])
        if key in self._first and not entries:
            entries.append(self._first[key])
            entries[0].entries = entries
        if not (closes_cycle or (entries and self._is_entered_once(path.value))):
            entries.append(path)
            path.is_entered = True

    def _closes_cycle(self, path: Path) -> bool:
        """Such an edge leads to a container that is not ranked lower than its owner."""
        if path.parent is None or not self._survey.has_cycles:
            return False
        rank = self._survey.rank
        return rank.get(id(path.value), -1) >= rank.get(id(path.parent.value), len(rank))

    def _is_entered_once(self, node: Any) -> bool:
        if id(node) not in self._survey.with_tensors:
            return self._plain_once
        return self._tensors_once or (self._is_as_named and _is_plain_object(node))


def _is_plain_object(node: Any) -> bool:
    return type(node) is Opaque and not is_module(node)


def _has_too_many_paths(survey: Survey, budget: Budget) -> bool:
    """Whether naming shared tensors under every path would take too much of the budget.

    The answer does not depend on what has been spent, so that every walk gives the same names.
    """
    if survey.repeats < _FEW_REPEATS:
        return False
    if survey.naming_cost is None:
        survey.naming_cost = _naming_cost(survey, budget)
    return not budget.allows_repeating(survey.naming_cost * _WALKS_IN_A_CALL)


def _naming_cost(survey: Survey, budget: Budget) -> int:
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
                cost += SKIP_COST
                continue
            inner_names, inner_cost = totals.get(key, (0, 0))
            if key in seen and _is_plain_object(edge.value):
                inner_names = inner_cost = 0
            length = len(edge.label)
            inner_cost += inner_names * (length + 1)
            names += 1 + inner_names
            cost += NAME_COST + length + inner_cost
            seen.add(key)
        budget.work(Steps.EDGE * edges, "listing the tensors")
        totals[id(node)] = names, cost
    return max(cost for _, cost in totals.values())
