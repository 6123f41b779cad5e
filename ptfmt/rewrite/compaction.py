"""Giving tensors storages that hold only what they show, and in another float dtype if asked.

torch saves the whole storage behind a view, so one row of a matrix can take the room of all.
Here the views of a storage are sorted into clusters that overlap. A cluster keeps the stretch of
the storage that it spans, so whatever shared memory still does. Only if that stretch has gaps
does each distinct view get a storage of its own. A storage with no waste is left as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ..dtypes import UINT8, Array, DType
from ..limits import Limits
from ..storage.arrays import bytes_of
from ..storage.storage import EmptyStore, Storage, Store
from ..storage.view import View, c_strides
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor, dense_parts
from ..tensors.rounding import Rounder
from ..tensors.streaming import Streamer, check_expansion, permuted, storage_order, with_view


class Cut(NamedTuple):
    """One new storage: the elements of `source` in C order, and each old view's place in it."""

    source: View
    views: dict[View, View]


def wasted_bytes(holders: Iterable[Any]) -> int:
    """How many of the stored bytes compacting would save."""
    holders = list(holders)
    whole = _held_whole(holders)
    groups: dict[Hashable, list[Tensor]] = {}
    for part in (part for holder in holders for part in dense_parts(holder)):
        if type(part.storage._store) is not EmptyStore and part.storage._identity not in whole:
            groups.setdefault(part.storage._identity, []).append(part)
    return sum(group[0].storage.nbytes - _size(_cuts(group)) for group in groups.values())


def _held_whole(holders: list[Any]) -> set[Hashable]:
    return {holder._identity for holder in holders if isinstance(holder, Storage)}


def _size(cuts: list[Cut]) -> int:
    return sum(cut.source.nbytes for cut in cuts)


def _cuts(group: list[Tensor]) -> list[Cut]:
    """The new storages for tensors that view one storage. They never add up to more than it."""
    if len(group) == 1 and group[0]._view.is_contiguous:  # nearly always
        view = group[0]._view
        return [Cut(view, {view: view._replace(offset=0)})]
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
    sizes = zip(view.shape, view.stride, strict=True)
    distinct = view._replace(shape=tuple(size if step else min(size, 1) for size, step in sizes))
    axes = storage_order(view)
    source = permuted(distinct, axes)
    steps = dict(zip(axes, c_strides(source.shape), strict=True))
    stride = tuple(steps[axis] if step else 0 for axis, step in enumerate(view.stride))
    return Cut(source, {view: View(view.dtype, view.shape, stride)})


class Compactor:
    """Makes the replacements for the tensors of one file. Nothing is read until they are saved."""

    def __init__(self, limits: Limits | None = None, rounder: Rounder | None = None) -> None:
        self.separated: list[str] = []  # tensors that overlapped another, and no longer do
        self.on_piece: Callable[[int], object] = lambda nbytes: None
        self.streams = False  # whether any replacement has to be computed
        self._limits = limits
        self._rounder = rounder
        self._streamer = Streamer()

    def replacements(self, holders: Iterable[Any]) -> dict[int, BaseTensor]:
        """What to put in the place of each tensor that changes, by its id."""
        holders = list({id(holder): holder for holder in holders}.values())
        whole = _held_whole(holders)
        groups: dict[tuple[Hashable, DType | None, bool], list[Tensor]] = {}
        for holder in holders:
            for part in dense_parts(holder):
                rounded = self._rounded_from(holder, part)
                key = part.storage._identity, rounded, rounded is not None and part._neg
                groups.setdefault(key, []).append(part)
        new: dict[int, Any] = {}
        sources: list[Tensor] = []
        for (identity, rounded, _), group in groups.items():
            storage, cuts = group[0].storage, _cuts(group)
            fixed = identity in whole or type(storage._store) is EmptyStore
            if rounded is not None or (not fixed and _size(cuts) < storage.nbytes):
                sources += self._recut(group, cuts, rounded is not None, new)
        check_expansion(sources, self._limits, "compacting")
        for holder in holders:
            if id(holder) not in new and any(id(part) in new for part in dense_parts(holder)):
                new[id(holder)] = holder._with_parts(lambda part: new.get(id(part), part))
        return new

    def _rounded_from(self, holder: BaseTensor, part: Tensor) -> DType | None:
        """The dtype of a part that is to be rounded. Indices and scales never are."""
        wanted = self._rounder is not None and self._rounder.changes(holder._dtype)
        return part._dtype if wanted and part._dtype is holder._dtype else None

    def _recut(
        self, group: list[Tensor], cuts: list[Cut], rounded: bool, new: dict[int, Any]
    ) -> list[Tensor]:
        """Add the group's replacements to `new`, and give the tensors that they will read."""
        rounder = self._rounder if rounded else None
        first = {tensor._view: tensor for tensor in reversed(group)}
        places: dict[View, tuple[Storage, View]] = {}
        sources, reach = [], -math.inf
        for cut in cuts:
            source = with_view(first[next(iter(cut.views))], cut.source)
            source._conj, source._neg = False, rounded and source._neg
            sources.append(source)
            storage = self._storage_of(source, rounder)
            places.update((old, (storage, view)) for old, view in cut.views.items())
            low, high = cut.source.byte_range
            if low < reach:
                self.separated.append(source._name or "")
            reach = max(reach, high)
        for tensor in group:
            twin = new[id(tensor)] = tensor._copy()
            twin.storage, twin._view = places[tensor._view]
            if rounder is not None:
                twin._view, twin._neg = twin._view._replace(dtype=rounder.dtype), False
        return sources

    def _storage_of(self, source: Tensor, rounder: Rounder | None) -> Storage:
        old = source.storage
        dtype = old.dtype if rounder is None else rounder.dtype
        nbytes = source.nbytes if rounder is None else source.size * rounder.dtype.itemsize
        if type(old._store) is EmptyStore:
            return Storage(EmptyStore(), 0, nbytes, dtype, old.device)
        self.streams = True
        store = _ComputedStore(partial(self._pieces, source, rounder))
        store.tag = old._store.tag
        return Storage(store, 0, nbytes, dtype, old.device)

    def _pieces(self, source: Tensor, rounder: Rounder | None) -> Iterator[memoryview]:
        for chunk in rounded_chunks(self._streamer, source, rounder):
            yield bytes_of(chunk).data
            self.on_piece(chunk.nbytes)


def rounded_chunks(streamer: Streamer, tensor: Tensor, rounder: Rounder | None) -> Iterator[Array]:
    """`Streamer.chunks`, rounded if the tensor is of a float dtype that `rounder` changes."""
    chunks = streamer.chunks(tensor)
    if rounder is None or not rounder.changes(tensor._dtype):
        return chunks
    return (rounder.round(chunk, tensor._dtype, tensor._name or "") for chunk in chunks)


class _ComputedStore(Store):
    """One storage whose bytes are made as they are saved, from first to last."""

    def __init__(self, compute: Callable[[], Iterator[memoryview]]) -> None:
        self._compute = compute

    def is_sequential(self, storage: Storage) -> bool:
        return True

    def pieces(self, storage: Storage, start: int, stop: int) -> Iterator[memoryview]:
        return self._compute()  # saving asks for a sequential storage whole
