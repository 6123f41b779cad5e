"""Giving tensors storages that hold only what they show.

torch saves the whole storage behind a view, so one row of a matrix can take the room of all.
Here the views of a storage are sorted into clusters that overlap. A cluster keeps the stretch of
the storage that it spans, so whatever shared memory still does. Only if that stretch has gaps
does each distinct view get a storage of its own. A storage with no waste is left as it is.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from .._dtypes import UINT8
from .._lazy.derived import copy_of
from .._limits import Limits
from .._storage.storage import Storage
from .._storage.view import View, c_strides
from .base import BaseTensor
from .dense import Tensor, dense_parts
from .streaming import check_expansion


class Cut(NamedTuple):
    """One new storage: the elements of `source` in C order, and each old view's place in it."""

    source: View
    views: dict[View, View]


class Compaction(NamedTuple):
    replacements: dict[int, BaseTensor]  # by the id of each tensor that changes
    separated: list[str]  # the names of tensors that overlapped another, and no longer do


def wasted_bytes(values: Iterable[Any]) -> int:
    """How many of the stored bytes compacting would save."""
    return sum(group[0].storage.nbytes - _size(_cuts(group)) for group in _groups(list(values)))


def compact(values: Iterable[Any], limits: Limits | None) -> Compaction:
    """Replacements for the tensors of one file. Nothing is read until they are saved."""
    values = list({id(value): value for value in values}.values())
    new: dict[int, Any] = {}
    sources: list[Tensor] = []
    separated: list[str] = []
    for group in _groups(values):
        storage, cuts = group[0].storage, _cuts(group)
        # A computed storage is cut even with no waste, so each part is made under its own name.
        if _size(cuts) < storage.nbytes or (len(cuts) > 1 and storage._is_computed):
            read = _recut(group, cuts, new)
            sources += read
            separated += _overlapping(read)
    check_expansion(sources, limits, "compacting")
    for value in values:
        if id(value) not in new and any(id(part) in new for part in dense_parts(value)):
            new[id(value)] = value._with_parts(lambda part: new.get(id(part), part))
    return Compaction(new, separated)


def _groups(values: list[Any]) -> Iterable[list[Tensor]]:
    """The tensors on each storage that has data and is not saved bare, and so may be cut."""
    bare = {value._identity for value in values if isinstance(value, Storage)}
    groups: dict[Hashable, list[Tensor]] = {}
    for value in values:
        for part in dense_parts(value):
            identity = part.storage._identity
            if not part.storage._is_empty and identity not in bare:
                groups.setdefault(identity, []).append(part)
    return groups.values()


def _recut(group: list[Tensor], cuts: list[Cut], new: dict[int, Any]) -> list[Tensor]:
    """Add the group's replacements to `new`, and give the tensors that they will read."""
    first = {tensor._view: tensor for tensor in reversed(group)}
    places: dict[View, tuple[Storage, View]] = {}
    sources = []
    for cut in cuts:
        source = first[next(iter(cut.views))]._with_view(cut.source)
        sources.append(source)
        storage = copy_of(source.storage, cut.source)
        places.update((old, (storage, view)) for old, view in cut.views.items())
    for tensor in group:
        twin = new[id(tensor)] = tensor._copy()
        twin.storage, twin._view = places[tensor._view]
    return sources


def _overlapping(sources: list[Tensor]) -> Iterator[str]:
    """The names of those that begin before an earlier one ends."""
    reach = 0
    for source in sources:
        low, high = source._view.byte_range
        if low < reach:
            yield source._name or ""
        reach = max(reach, high)


def _size(cuts: list[Cut]) -> int:
    return sum(cut.source.nbytes for cut in cuts)


def _cuts(group: list[Tensor]) -> list[Cut]:
    """The new storages for tensors that view one storage. They never add up to more than it."""
    if len(group) == 1 and group[0]._view.is_contiguous:  # nearly always
        view = group[0]._view
        return [Cut(view, {view: View(view.dtype, view.shape, view.stride)})]
    views = sorted({tensor._view for tensor in group}, key=lambda view: view.byte_range)
    dtypes = {view.dtype for view in views}
    unit = views[0].dtype if len(dtypes) == 1 else UINT8
    cuts: list[Cut] = []
    for cluster, low, high in _clusters(views, max(dtype.itemsize for dtype in dtypes)):
        apart = list(map(_alone, cluster))
        if _size(apart) < high - low:
            cuts += apart
        else:
            stretch = View(unit, ((high - low) // unit.itemsize,), (1,), low // unit.itemsize)
            cuts.append(Cut(stretch, {view: _shifted(view, low) for view in cluster}))
    return cuts


def _clusters(views: list[View], alignment: int) -> Iterator[tuple[list[View], int, int]]:
    cluster: list[View] = []
    low = high = 0
    for view in views:
        start, end = view.byte_range
        start -= start % alignment
        if cluster and start >= high:
            yield cluster, low, high
            cluster = []
        low, high = (low, max(high, end)) if cluster else (start, end)
        cluster.append(view)
    yield cluster, low, high


def _shifted(view: View, low: int) -> View:
    return view._replace(offset=view.offset - low // view.dtype.itemsize if view.size else 0)


def _alone(view: View) -> Cut:
    """The view without its gaps. The order of its axes and its repeats are kept."""
    axes = view.storage_order()
    source = view.without_repeats().permuted(axes)
    steps = dict(zip(axes, c_strides(source.shape), strict=True))
    stride = tuple(steps[axis] if step else 0 for axis, step in enumerate(view.stride))
    return Cut(source, {view: View(view.dtype, view.shape, stride)})
