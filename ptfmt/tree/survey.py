"""Looking over a loaded or about-to-be-saved structure.

A structure is a graph: it may share parts, have cycles and be deep. So nothing here recurses,
and each container is visited once. `Survey` makes that one pass; naming and substituting build
on what it learns.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..limits import DEFAULT_LIMITS, Budget, Limits
from ..tensors.dense import Tensor
from ..tensors.tensor_like import TENSOR_LIKE
from .children import SCALARS, child_values, is_container

# What a node costs in the budget's steps, here and in the passes that follow.
_FLAT_STEPS = 10
_CONTAINER_STEPS = 36
_REFERENCE_STEPS = 3
_STEPS_BATCH = 1024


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
        # These three go by id: a container's place in `containers`, those with a tensor-like
        # somewhere below them, and those that were seen to hold only scalars.
        self.rank: dict[int, int] = {}
        self.with_tensors: set[int] = set()
        self.flat: set[int] = set()
        # There is one entry for each place that refers to one.
        self.tensor_likes: list[Any] = []
        # Whether some dict key or set item is not a scalar.
        self.has_odd_keys = False
        self._walk(limits, unfold, budget)

    def _walk(self, limits: Limits, unfold: bool, budget: Budget | None) -> None:
        measures: dict[int, tuple[int, int]] = {}  # id -> (height, unfolded size)
        top = [self.root]
        stack = [self._enter(top)]
        measures[id(top)] = (0, 1)
        steps = 0
        while True:
            node, count, nested, unvisited = stack[-1]
            for child in unvisited:
                if steps > _STEPS_BATCH and budget is not None:
                    budget.work(steps, "looking over the structure")
                    steps = 0
                if id(child) in measures:
                    continue
                if node is not top and _is_flat(child):
                    measures[id(child)] = (1, 1 + len(child))
                    self.rank[id(child)] = len(self.containers)
                    self.containers.append(child)
                    self.flat.add(id(child))
                    steps += _FLAT_STEPS
                    continue
                measures[id(child)] = (0, 1)  # what a cycle back to it counts as
                stack.append(self._enter(child))
                steps += _CONTAINER_STEPS + _REFERENCE_STEPS * len(stack[-1][2])
                if len(stack) - 1 > limits.depth:
                    limits.check("depth", len(stack) - 1, "the depth of nesting")
                break
            else:
                stack.pop()
                if node is top:
                    self.with_tensors.discard(id(top))
                    return
                height, size = 1, 1 + count - len(nested)
                for child in nested:
                    below, inside = measures[id(child)]
                    height, size = max(height, below + 1), size + inside
                    if id(child) in self.with_tensors and id(child) in self.rank:
                        self.with_tensors.add(id(node))
                if height > limits.depth:
                    limits.check("depth", height, "the depth of nesting")
                if unfold and size > limits.unfolded_nodes:
                    limits.check("unfolded_nodes", size, "the number of values, counting repeats,")
                measures[id(node)] = (height, size)
                self.rank[id(node)] = len(self.containers)
                self.containers.append(node)

    def _enter(self, node: Any) -> tuple[Any, int, list[Any], Iterator[Any]]:
        """Note a container's tensor-likes. Gives it, its length, and the containers in it."""
        values, has_odd_keys = child_values(node)
        if has_odd_keys:
            self.has_odd_keys = True
        types = set(map(type, values)) - SCALARS
        tensor_types = {kind for kind in types if issubclass(kind, TENSOR_LIKE)}
        if tensor_types:
            self.with_tensors.add(id(node))
            self.tensor_likes += [value for value in values if type(value) in tensor_types]
        nested = []
        if types == {Tensor}:  # this is `is_container` without a call, for a state_dict
            nested = [v for v in values if type(v) is Tensor and (v._attrs or v._class is not None)]
        elif types - {np.ndarray}:
            nested = [value for value in values if is_container(value)]
        return node, len(values), nested, iter(nested)


def _is_flat(node: Any) -> bool:
    """Whether it holds only scalars, as most containers do."""
    kind = type(node)
    if kind is list or kind is tuple:
        return SCALARS.issuperset(map(type, node))
    if kind is dict:
        return SCALARS.issuperset(map(type, node.values())) and SCALARS.issuperset(map(type, node))
    return kind is OrderedDict and not node and not vars(node)  # a module has a dozen of these
