"""Whether ranks hold the same value under a name, and what is done when they do not."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._dtypes import UINT8
from ..._io.threads import PIECE
from ..._limits import Budget, Steps
from ..._opaque import Opaque
from ..._storage.boxes import blocks
from ..._storage.gather import gather
from ..._storage.storage import Storage
from ..._storage.view import contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._text import quote, quote_all
from ..._tree.children import children, is_container


def name_at_rank(name: str, rank: int) -> str:
    return f"{name}@rank{rank}"


def disagreement(names: list[str], example: str, default: str) -> str:
    return (
        f"the ranks hold different values under {quote_all(names)}. Such a name gives the "
        f"{default} rank's, and each rank's own is under a name such as {quote(example)}"
    )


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
    members = list(node._parts().values()) if isinstance(node, BaseTensor) else []
    if is_container(node):
        for edge in children(node):
            members += edge.key, edge.value
    return members


def _same_node(a: Any, b: Any, budget: Budget) -> bool:
    """For two values of one type, leaving aside what they hold."""
    if isinstance(a, Tensor):
        return same_tensor(a, b, budget)
    if isinstance(a, BaseTensor):
        return (a.shape, a._dtype, a.subclass) == (b.shape, b._dtype, b.subclass)
    if isinstance(a, Storage):
        views = [contiguous_view(UINT8, (storage.nbytes,)) for storage in (a, b)]
        return same_tensor(Tensor(a, views[0]), Tensor(b, views[1]), budget)
    if isinstance(a, (np.ndarray, np.generic)):
        budget.expand(a.nbytes, "comparing the ranks")
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if type(a) is Opaque:
        return bool(a._global == b._global)
    if is_container(a):
        return True
    return bool(a == b or (a != a and b != b))  # NaN is the same as itself here.


def same_tensor(a: Tensor, b: Tensor, budget: Budget) -> bool:
    """The data is read only if the files' checksums do not tell."""
    verdict = by_checksums(a, b)
    if verdict is not None:
        return verdict
    if not (a.storage.has_data and b.storage.has_data):
        return a.storage.has_data == b.storage.has_data
    budget.expand(a.nbytes, "comparing the ranks")
    for index in blocks(a.shape, PIECE):
        ours, theirs = (gather(t.storage, t._view.part(index), t._dtype._raw) for t in (a, b))
        if ours.tobytes() != theirs.tobytes():
            return False
    return True


def by_checksums(a: Tensor, b: Tensor) -> bool | None:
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
