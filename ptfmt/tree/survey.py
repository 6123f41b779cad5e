"""Looking over a loaded or about-to-be-saved structure.

A structure is a graph: it may share parts, have cycles and be deep. So nothing here recurses,
and each container is visited once. `Survey` makes that one pass; naming and substitution build
on what it learns.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..limits import DEFAULT_LIMITS, Budget, Limits
from ..opaque import Opaque
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor
from ..tensors.tensor_like import TENSOR_LIKE, is_tensor_like
from ..values import DICTS, SETS
from .children import is_container

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_FLAT_STEPS, _STEPS, _REFERENCE_STEPS = 10, 36, 3  # here and in the passes that follow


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
        self.containers: list[Any] = []  # members before their owners, but for cycles
        self.rank: dict[int, int] = {}  # id -> place in `containers`
        self.with_tensors: set[int] = set()  # ids of containers with a tensor-like below
        self.flat: set[int] = set()  # ids of containers that were seen to hold only scalars
        self.tensor_likes: list[Any] = []  # one entry for each place that refers to one
        self.has_odd_keys = False  # whether some dict key or set item is not a scalar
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
                if steps > 1024 and budget is not None:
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
                steps += _STEPS + _REFERENCE_STEPS * len(stack[-1][2])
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
        found = self._members(node)
        kinds = set(map(type, found)) - _SCALARS
        held = {kind for kind in kinds if issubclass(kind, TENSOR_LIKE)}
        if held:
            self.with_tensors.add(id(node))
            self.tensor_likes += [member for member in found if type(member) in held]
        nested = []
        if kinds == {Tensor}:
            nested = [m for m in found if type(m) is Tensor and (m._attrs or m._class is not None)]
        elif kinds - {np.ndarray}:
            nested = [member for member in found if is_container(member)]
        return node, len(found), nested, iter(nested)

    def _members(self, node: Any) -> Any:
        """What a container holds, leaving out scalar keys."""
        kind = type(node)
        if kind in DICTS:
            found = list(node.values())
            if kind is OrderedDict:
                found += vars(node).values()
            if not _SCALARS.issuperset(map(type, node)):
                self.has_odd_keys = True
                found += node
            return found
        if kind is Opaque:
            return [
                part for part in vars(node).values() if is_container(part) or is_tensor_like(part)
            ]
        if isinstance(node, BaseTensor):
            return [*(node._attrs or {}).values(), node._custom_state, node._class]
        if kind in SETS and not _SCALARS.issuperset(map(type, node)):
            self.has_odd_keys = True
        return node


def _is_flat(node: Any) -> bool:
    """Whether it holds only scalars, as most containers do."""
    kind = type(node)
    if kind is dict and not _SCALARS.issuperset(map(type, node.values())):
        return False
    return (kind is list or kind is tuple or kind is dict) and _SCALARS.issuperset(map(type, node))
