"""The tensors of a checkpoint as a list, and as a tree of their names."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor

_DEEPEST = 32  # dots past this many stay in the last part, so that the tree is never deep


def tie_of(tensor: BaseTensor) -> Hashable:
    """Equal for tensors that are the same elements of the same storage."""
    if isinstance(tensor, Tensor) and tensor.size:
        return tensor.storage._identity, tensor._view, tensor._conj, tensor._neg
    return id(tensor)


def ties(tensors: Mapping[str, BaseTensor]) -> dict[str, str]:
    """For each name of a tensor that was listed before, the first name that it had."""
    first: dict[Hashable, str] = {}
    found = {name: first.setdefault(tie_of(tensor), name) for name, tensor in tensors.items()}
    return {name: earlier for name, earlier in found.items() if earlier != name}


def sharing(tensors: Mapping[str, BaseTensor]) -> dict[str, str]:
    """For each dense tensor on a storage that was listed before, the first name on it."""
    first: dict[Hashable, str] = {}
    dense = {name: t.storage._identity for name, t in tensors.items() if isinstance(t, Tensor)}
    found = {name: first.setdefault(identity, name) for name, identity in dense.items()}
    return {name: earlier for name, earlier in found.items() if earlier != name}


def kind_of(tensor: BaseTensor) -> str:
    """One of dense, sparse, quantized, nested, jagged, wrapper and dtensor."""
    word = type(tensor).__name__.removesuffix("Tensor").lower()
    return {"": "dense", "d": "dtensor"}.get(word, word)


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
        for part in name.split(".", _DEEPEST):
            path.append(path[-1].branches.setdefault(part, Branch(part)))
        path[-1].tensor, first = tensor, tied.get(name, name)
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
            only.name, branch = f"{branch.name}.{only.name}", only
        parent.branches[key] = branch
        _join_single_branches(branch)
