"""Looking over a loaded or about-to-be-saved structure.

A structure is a graph: it may share parts, have cycles and be deep. So nothing here recurses,
and each container is visited once. `Survey` makes that one pass; naming and substituting build
on what it learns.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from .._limits import DEFAULT_LIMITS, Budget, Limits, Steps
from .._opaque import CONTAINERS
from .._tensors.dense import Tensor
from .._tensors.tensor_like import TENSOR_LIKE
from .children import SCALARS, child_values, is_container

_STEPS_BATCH = 1024  # charging the budget for each container would take most of the time
_FEW_PLAIN_REPEATS = 10_000
_PLAIN_REPEATS_PER_VALUE = 4
_OPEN = (0, 1)  # the height and size that a cycle counts as


class Survey:
    """What one pass over `root` finds. It raises if the structure is too deep or too shared."""

    def __init__(
        self,
        root: Any,
        limits: Limits = DEFAULT_LIMITS,
        *,
        unfold: bool = True,
        budget: Budget | None = None,
    ) -> None:
        self.root = root
        # Members come before their owners, except in a cycle.
        self.containers: list[Any] = []
        # These two go by id: the containers with a tensor-like somewhere below them, and those
        # that were seen to hold only scalars.
        self.with_tensors: set[int] = set()
        self.flat: set[int] = set()
        # The containers that matter to replacing tensor-likes: those that hold one, and since a
        # tuple has to be made anew, tuples and those that hold one.
        self.holders: list[Any] = []
        # There is one entry for each place that refers to one.
        self.tensor_likes: list[Any] = []
        # The types of the values that are not scalars, containers or tensor-likes.
        self.other_types: set[type] = set()
        # Whether some dict key or set item is not a scalar.
        self.has_odd_keys = False
        # How many more values there would be if no container with tensors were shared.
        self.repeats = 0
        # Whether it would be many times larger if no container at all were shared.
        self.is_much_shared = False
        self.has_cycles = False
        self.naming_cost: int | None = None  # The walk works this out, where it matters.
        self._holding: set[int] = set()
        self._walk(limits, unfold, budget)

    def _walk(self, limits: Limits, unfold: bool, budget: Budget | None) -> None:
        containers, flat, with_tensors = self.containers, self.flat, self.with_tensors
        holders, holding = self.holders, self._holding
        measures: dict[int, tuple[int, int]] = {}  # id -> (height, unfolded size)
        top = [self.root]
        node: Any = top
        unvisited = iter(self._nested_in(top, top))
        height = size = steps = plain_repeats = 0
        stack: list[tuple[Any, Iterator[Any], int, int]] = []
        while True:
            for child in unvisited:
                if steps > _STEPS_BATCH and budget is not None:
                    budget.work(steps, "looking over the structure")
                    steps = 0
                key = id(child)
                if key in measures:
                    below, inside = measures[key]
                    if not below:
                        self.has_cycles = True
                    elif key in with_tensors:
                        with_tensors.add(id(node))
                        self.repeats += inside
                    else:
                        plain_repeats += inside
                elif key in flat:
                    below, inside = 1, 1 + len(child)
                    plain_repeats += inside
                elif stack and _is_flat(child):
                    below, inside = 1, 1 + len(child)
                    containers.append(child)
                    flat.add(key)
                    if type(child) is tuple:
                        holders.append(child)
                    steps += Steps.FLAT_CONTAINER + inside // Steps.ITEMS_IN_ONE
                elif stack and (tensors := _tensors_in_record(child)):
                    below, inside = measures[key] = 1, 1 + len(child)
                    containers.append(child)
                    holders.append(child)
                    self.tensor_likes += tensors
                    with_tensors.add(key)
                    with_tensors.add(id(node))
                    steps += Steps.CONTAINER + inside // Steps.ITEMS_IN_ONE
                else:
                    measures[key] = _OPEN
                    stack.append((node, unvisited, height, size))
                    if len(stack) > limits.depth:
                        limits.check("depth", len(stack), "the depth of nesting")
                    values = self._values_of(child)
                    nested = self._nested_in(child, values)
                    node, unvisited = child, iter(nested)
                    height, size = 0, 1 + len(values) - len(nested)
                    steps += Steps.CONTAINER + size // Steps.ITEMS_IN_ONE
                    steps += Steps.REFERENCE * len(nested)
                    break
                size += inside
                if below > height:
                    height = below
            else:
                if not stack:
                    break
                key, below, inside = id(node), height + 1, size
                if below > limits.depth:
                    limits.check("depth", below, "the depth of nesting")
                if unfold and size > limits.unfolded_nodes:
                    limits.check("unfolded_nodes", size, "the number of values, counting repeats,")
                measures[key] = below, inside
                containers.append(node)
                if key in holding or type(node) is tuple:
                    holders.append(node)
                node, unvisited, height, size = stack.pop()
                size += inside
                if below > height:
                    height = below
                if key in with_tensors:
                    with_tensors.add(id(node))
        if budget is not None:
            budget.work(steps, "looking over the structure")
        with_tensors.discard(id(top))
        distinct = size - self.repeats - plain_repeats
        allowed = _FEW_PLAIN_REPEATS + _PLAIN_REPEATS_PER_VALUE * distinct
        self.is_much_shared = self.repeats + plain_repeats > allowed

    def _values_of(self, node: Any) -> Collection[Any]:
        if type(node) is dict and SCALARS.issuperset(map(type, node)):  # the usual case
            return node.values()
        values, has_odd_keys = child_values(node)
        if has_odd_keys:
            self.has_odd_keys = True
        return values

    def _nested_in(self, node: Any, values: Collection[Any]) -> list[Any]:
        """Note a container's tensor-likes, and give the containers in it."""
        nested = []
        found = self.tensor_likes
        before = len(found)
        for value in values:
            kind = type(value)
            if kind in SCALARS:
                continue
            if kind is Tensor:
                found.append(value)
                if value._attrs or value._class is not None:  # `is_container`, without a call
                    nested.append(value)
            elif kind is np.ndarray:
                found.append(value)
            elif kind in CONTAINERS:
                nested.append(value)
                if kind is tuple and value:
                    self._holding.add(id(node))
            elif isinstance(value, TENSOR_LIKE):
                found.append(value)
                if is_container(value):
                    nested.append(value)
            else:
                self.other_types.add(kind)
        if len(found) > before:
            self.with_tensors.add(id(node))
            self._holding.add(id(node))
        return nested

    def holders_of(self, values: Iterable[Any]) -> set[int]:
        """The ids of the containers that have one of `values` somewhere below them."""
        wanted = set(map(id, values))
        found = set(wanted)
        for node in self.containers if wanted else ():
            if not found.isdisjoint(map(id, child_values(node)[0])):
                found.add(id(node))
        return found - wanted

    @cached_property
    def rank(self) -> dict[int, int]:
        """Each container's place in `containers`, by its id."""
        return dict(zip(map(id, self.containers), count(), strict=False))


def _is_flat(node: Any) -> bool:
    """Whether it holds only scalars, as most containers do."""
    kind = type(node)
    if kind is OrderedDict:
        return not node and not node.__dict__  # a module has a dozen of these
    if kind is dict:
        for key, value in node.items():
            if type(value) not in SCALARS or type(key) not in SCALARS:
                return False
        return True
    if kind is set:
        return not node
    return (kind is list or kind is tuple) and SCALARS.issuperset(map(type, node))


def _tensors_in_record(node: Any) -> list[Any] | None:
    """Those of a dict that has only scalars besides, as a sample or an optimizer's entry has."""
    if type(node) is not dict:
        return None
    tensors = []
    for key, value in node.items():
        kind = type(value)
        if type(key) not in SCALARS:
            return None
        if kind is np.ndarray or (kind is Tensor and not value._attrs and value._class is None):
            tensors.append(value)
        elif kind not in SCALARS:
            return None
    return tensors
