"""Whether ranks hold the same value under a name, and what is done when they do not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._dtypes import UINT8
from ..._errors import ASSUME_COMPLETE, Advice, CorruptError
from ..._limits import Budget, MiB, Steps
from ..._opaque import Opaque
from ..._storage.boxes import blocks
from ..._storage.storage import Storage
from ..._storage.view import contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._text import quote, quote_all
from ..._tree.children import SCALARS, children, is_container
from ..._values import SETS
from ..reading import Reading

_BLOCK = 8 * MiB

# These fields of a tensor say where it was found. Any other may decide its values.
_WHEREABOUTS = frozenset({"_name", "_file", "_device", "_limits", "_spelling"})


def name_at_rank(name: str, rank: int) -> str:
    return f"{name}@rank{rank}"


def refuse_disagreement(differing: Mapping[str, Mapping[int, Any]], reading: Reading) -> None:
    """`differing` has the versions of each name by rank.

    Ranks of one save may each have their own value, as of a random generator, but so do ranks that
    are left from two saves, and nothing in them tells which it is.
    """
    if not differing or reading.assume_complete:
        return
    problem = f"the ranks hold different values under {quote_all(differing)}"
    for name, versions in differing.items():
        (first_rank, first), *others = versions.items()
        for rank, value in others:
            if type(first) is type(value) and type(first) in SCALARS and first != value:
                example = f"{quote(name)} is {quote(first)} on rank {first_rank}"
                raise _disagreement(f"{problem} ({example}, and {quote(value)} on rank {rank})")
    raise _disagreement(problem)


def _disagreement(problem: str) -> CorruptError:
    advice = (
        "if they are from one, pass {}: a plain name then gives the first rank's value, and "
        "NAME@rank0, NAME@rank1 and so on give each rank's own"
    )
    return CorruptError(
        f"{problem}, so they may be from different saves",
        advice=Advice.naming(advice, ASSUME_COMPLETE),
    )


def versions_of(values: dict[int, Any], budget: Budget) -> dict[int, Any]:
    """What the ranks have under one name, by rank: the first's alone if they agree, or else all."""
    rank, first = next(iter(values.items()))
    agree = all(same_value(first, value, budget) for value in values.values())
    return {rank: first} if agree else values


def same_value(first: Any, second: Any, budget: Budget) -> bool:
    pairs = [(first, second)]
    seen = {}  # The values are kept, or their ids could recur.
    while pairs:
        a, b = pair = pairs.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        budget.work(Steps.RANK_NODE, "comparing the ranks")
        if type(a) is not type(b) or not _same_node(a, b, budget):
            return False
        seen[id(a), id(b)] = pair
        ours, theirs = _members(a), _members(b)
        budget.work(Steps.RANK_NODE * (len(ours) + len(theirs)), "comparing the ranks")
        if len(ours) != len(theirs):
            return False
        pairs += zip(ours, theirs, strict=True)
    return True


def _members(node: Any) -> list[Any]:
    """All that decides what a value is, but for what `_same_node` compares."""
    if isinstance(node, BaseTensor) and not isinstance(node, Tensor):
        return _by_name({key: v for key, v in vars(node).items() if key not in _WHEREABOUTS})
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        return list(node.ravel().tolist())
    if not is_container(node) or _is_plain_set(node):
        return []
    if type(node) is dict and {str}.issuperset(map(type, node)):
        return _by_name(node)
    return [member for edge in children(node) for member in (edge.key, edge.value)]


def _by_name(table: dict[str, Any]) -> list[Any]:
    return [member for key in sorted(table) for member in (key, table[key])]


def _is_plain_set(node: Any) -> bool:
    """The order of such a set means nothing, and that of strings differs between processes."""
    return type(node) in SETS and SCALARS.issuperset(map(type, node))


def _same_node(a: Any, b: Any, budget: Budget) -> bool:
    """For two values of one type, leaving aside what they hold."""
    if isinstance(a, Tensor):
        return a.subclass == b.subclass and _same_tensor(a, b, budget)
    if isinstance(a, BaseTensor):
        return True
    if isinstance(a, Storage):
        views = [contiguous_view(UINT8, (storage.nbytes,)) for storage in (a, b)]
        return _same_tensor(Tensor(a, views[0]), Tensor(b, views[1]), budget)
    if isinstance(a, (np.ndarray, np.generic)):
        budget.expand(a.nbytes, "comparing the ranks")
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return a.dtype.hasobject or a.tobytes() == b.tobytes()
    if type(a) is Opaque:
        return bool(a._global == b._global)
    if _is_plain_set(a) or _is_plain_set(b):
        budget.work(len(a), "comparing the ranks")
        return _is_plain_set(a) and _is_plain_set(b) and bool(a == b)
    if is_container(a):
        return True
    return bool(a == b or (a != a and b != b))  # NaN is the same as itself here.


def _same_tensor(a: Tensor, b: Tensor, budget: Budget) -> bool:
    """The data is read only if the files' checksums do not tell."""
    verdict = _by_checksums(a, b)
    if verdict is not None:
        return verdict
    if not (a.storage.has_data and b.storage.has_data):
        return a.storage.has_data == b.storage.has_data
    budget.expand(a.nbytes, "comparing the ranks")
    for index in blocks(a.shape, _BLOCK // a._dtype.itemsize):
        ours, theirs = (t._with_view(t._view.part(index)).raw() for t in (a, b))
        if ours.tobytes() != theirs.tobytes():
            return False
    return True


def _by_checksums(a: Tensor, b: Tensor) -> bool | None:
    """Whether two tensors are the same, or None if only their data can tell."""
    if (a.shape, a._dtype, a._conj, a._neg) != (b.shape, b._dtype, b._conj, b._neg):
        return False
    if not a.size:
        return True
    crcs = a.storage._checksum, b.storage._checksum
    if None in crcs or a._view != b._view or a.storage.nbytes != b.storage.nbytes:
        return None
    if crcs[0] == crcs[1]:
        return True
    return False if a._view.is_contiguous and a.nbytes == a.storage.nbytes else None
