"""The tensors of a checkpoint as a tree of their names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._checkpoint import Checkpoint, budget_of, opened_of, survey_of
from .._tensors.base import BaseTensor, kind_of
from .._tensors.tensor_like import as_tensor
from .._tensors.ties import ties
from .._tree.names import name_tensors

_MAX_DEPTH = 32  # dots past this many stay in the last part, so that the tree is never deep


class Listing(NamedTuple):
    """A checkpoint's tensors and numpy arrays, all as tensors, and the names of the arrays."""

    tensors: Mapping[str, BaseTensor]
    arrays: set[str]

    def kind(self, name: str) -> str:
        return "numpy" if name in self.arrays else kind_of(self.tensors[name])


def listing_of(checkpoint: Checkpoint) -> Listing:
    """No shard is opened for this."""
    if opened_of(checkpoint).contents.shards is not None:
        return Listing(checkpoint, set())
    survey = survey_of(checkpoint)
    if np.ndarray not in map(type, survey.tensor_likes):
        return Listing(checkpoint, set())
    tensors, arrays = {}, set()
    made: dict[int, BaseTensor | None] = {}  # so that an array with two names shows as tied
    named = name_tensors(survey, budget_of(checkpoint), (BaseTensor, np.ndarray))
    for name, value in named.items():
        tensor = made.setdefault(id(value), as_tensor(value))
        if tensor is not None:
            tensors[name] = tensor
            if tensor is not value:
                arrays.add(name)
    return Listing(tensors, arrays)


def shape_text(tensor: BaseTensor) -> str:
    return f"[{', '.join('*' if size is None else str(size) for size in tensor.shape)}]"


@dataclass
class Branch:
    """The names that begin alike. The totals count a tied tensor once in each branch."""

    name: str = ""
    tensor: BaseTensor | None = None
    count: int = 0
    nbytes: int = 0
    branches: dict[str, Branch] = field(default_factory=dict)


def name_tree(tensors: Mapping[str, BaseTensor]) -> Branch:
    root = Branch()
    tied = ties(tensors)
    repeated = set(tied.values())
    counted: set[tuple[int, str]] = set()
    for name, tensor in tensors.items():
        path = [root]
        for part in name.split(".", _MAX_DEPTH):
            path.append(path[-1].branches.setdefault(part, Branch(part)))
        path[-1].tensor = tensor
        first = tied.get(name, name)
        for branch in path:
            branch.count += 1
            if (id(branch), first) not in counted:
                branch.nbytes += tensor.nbytes
            if first in repeated:
                counted.add((id(branch), first))
    _join_single_branches(root)
    return root


def _join_single_branches(parent: Branch) -> None:
    for key, branch in parent.branches.items():
        while branch.tensor is None and len(branch.branches) == 1:
            (only,) = branch.branches.values()
            only.name = f"{branch.name}.{only.name}"
            branch = only
        parent.branches[key] = branch
        _join_single_branches(branch)
