"""Giving tensors storages that hold only what they show.

torch saves the whole storage behind a view, so a slice takes along all that it was cut from. Here
a storage that its views show wholly is left as it is, and any other is cut up:

1. The views are sorted into clusters whose ranges of bytes overlap.
2. A cluster with no gap keeps its stretch of the storage.
3. A cluster with gaps is split into groups that share elements. Each group gets a storage with the
   gaps closed. Where strides cannot then describe them, a lone view is copied out, and several
   are refused.

Only geometry is looked at. No data is read until the new storages are.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import UINT8, Array
from .._errors import Advice, Error, LimitError, UnsupportedError
from .._lazy.derived import shown_part
from .._limits import Budget, GiB, Limits
from .._storage.arrays import array_identity
from .._storage.storage import Storage
from .._storage.view import View, contiguous_view
from .base import BaseTensor
from .dense import Tensor, dense_parts

# Views that cross irregularly are compared run by run, in memory.
_LIMITS = Limits(expansion_bytes=1 * GiB)
_BYTES_PER_RUN = 64
_KEEP_WHOLE = Advice.naming(
    "copy one of the views, or pass {} to save all the bytes that lie behind them",
    ("whole_storages=True", "--whole-storages"),
)


class Compaction(NamedTuple):
    replacements: dict[int, BaseTensor]  # by the id of each tensor that changes
    freed: int  # the bytes that are left out


class _NewStorage(NamedTuple):
    """One new storage: the elements of `source` in C order, and each old view's place in it."""

    source: View
    views: dict[View, View]
    repeated: int = 0  # the bytes that it has more than once


class _Footprint(NamedTuple):
    """The bytes that a view shows: a run of them, repeated along each of the view's `axes`."""

    view: View
    start: int
    run: int
    axes: tuple[int, ...]  # from the shortest step to the longest

    @staticmethod
    def of(view: View) -> _Footprint:
        run, axes = view.dtype.itemsize, []
        steps = view.byte_strides
        for axis in reversed(view.storage_order()):
            if steps[axis] <= run:
                run += (view.shape[axis] - 1) * steps[axis]
            elif view.shape[axis] > 1:
                axes.append(axis)
        return _Footprint(view, view.offset * view.dtype.itemsize, run, tuple(axes))

    @property
    def repeats(self) -> list[tuple[int, int]]:
        """The count and the step of each of `axes`."""
        steps = self.view.byte_strides
        return [(self.view.shape[axis], steps[axis]) for axis in self.axes]

    @property
    def end(self) -> int:
        return self.start + self.run + sum((count - 1) * step for count, step in self.repeats)

    def overlaps_itself(self, budget: Budget) -> bool:
        reach = self.run
        for count, step in self.repeats:
            if step < reach:  # Two axes interleave, so only the runs can tell.
                return bool(np.diff(np.sort(self.starts(budget), None)).min() < self.run)
            reach += (count - 1) * step
        return False

    def starts(self, budget: Budget) -> Array:
        """Where each run starts, with one dimension for each of `axes`."""
        runs = math.prod(count for count, _ in self.repeats)
        budget.expand(runs * _BYTES_PER_RUN, "comparing views")
        starts = np.array(self.start, np.int64)
        for count, step in self.repeats:
            starts = np.add.outer(starts, np.arange(count, dtype=np.int64) * step)
        return starts


def compact(values: Sequence[Any]) -> Compaction:
    """Replacements for the tensors among the tensor-likes of one file."""
    groups = _partly_shown(values)
    if not groups:
        return Compaction({}, 0)
    budget = Budget(_LIMITS)
    new: dict[int, Any] = {}
    freed = 0
    for group in groups:
        try:
            cuts = _cuts(group, budget)
        except Error as error:
            raise _refusal(error, group[0]) from None
        if unshown := _unshown(group, cuts):
            freed += unshown
            new.update(_moved(group, cuts))
    for value in values:
        if id(value) not in new and any(id(part) in new for part in dense_parts(value)):
            new[id(value)] = value._with_parts(lambda part: new.get(id(part), part))
    return Compaction(new, freed)


def wasted_bytes(values: Sequence[Any]) -> int:
    """How many of the stored bytes could be left out."""
    budget, total = Budget(_LIMITS), 0
    for group in _partly_shown(values):
        with suppress(Error):
            total += _unshown(group, _cuts(group, budget))
    return total


def _unshown(group: list[Tensor], cuts: list[_NewStorage]) -> int:
    return group[0].storage.nbytes - sum(cut.source.nbytes - cut.repeated for cut in cuts)


def _partly_shown(values: Sequence[Any]) -> list[list[Tensor]]:
    """The tensors on each storage that has data, and that no one value shows wholly."""
    if {np.ndarray}.issuperset(map(type, values)):
        return []
    whole: list[Storage | Array] = []
    partial: list[Tensor] = []
    lengths: dict[int, int] = {}  # by the id of a view, which many tensors share
    for value in values:
        if not isinstance(value, BaseTensor):
            whole.append(value)
            continue
        for part in (value,) if type(value) is Tensor else dense_parts(value):
            view, storage = part._view, part.storage
            if id(view) not in lengths:
                lengths[id(view)] = view.nbytes if view.is_contiguous else -1
            if lengths[id(view)] == storage.nbytes:
                whole.append(storage)
            elif not storage._is_empty:
                partial.append(part)
    groups: dict[Hashable, list[Tensor]] = {}
    for tensor in partial:
        groups.setdefault(_identity(tensor.storage), []).append(tensor)
    for data in whole if groups else ():
        groups.pop(_identity(data), None)
    return list(groups.values())


def _identity(data: Storage | Array) -> Hashable:
    """An array is saved as the same storage as one that wraps it."""
    return data._identity if isinstance(data, Storage) else array_identity(data)


def _refusal(error: Error, tensor: Tensor) -> Error:
    cause = error.cause
    if isinstance(error, LimitError):
        cause = "the views of its storage cross too finely to tell which bytes they show"
    refusal = UnsupportedError(cause, advice=_KEEP_WHOLE)
    refusal._storages = (tensor.storage._identity,)
    return refusal


def _moved(group: list[Tensor], cuts: list[_NewStorage]) -> Iterator[tuple[int, Tensor]]:
    """The id of each tensor, and its twin on one of the new storages."""
    places: dict[View, tuple[Storage, View]] = {}
    for cut in cuts:
        storage = shown_part(group[0].storage, cut.source)
        places.update((old, (storage, view)) for old, view in cut.views.items())
    for tensor in group:
        twin = tensor._copy()
        twin.storage, twin._view = places[tensor._view]
        yield id(tensor), twin


def _cuts(tensors: list[Tensor], budget: Budget) -> list[_NewStorage]:
    """The new storages for the tensors on one storage."""
    views = dict.fromkeys(tensor._view for tensor in tensors)
    cuts = [_empty(view) for view in views if not view.size]
    for cluster in _clusters([_Footprint.of(view) for view in views if view.size]):
        if _is_stretch(cluster):
            cuts.append(_stretch(cluster))
            continue
        groups, has_gaps = _sharing(cluster, budget)
        if has_gaps:
            cuts += [_closed_up(group, budget) for group in groups]
        else:
            cuts.append(_stretch(cluster))
    return cuts


def _clusters(footprints: list[_Footprint]) -> list[list[_Footprint]]:
    """Those whose ranges overlap, in order of their starts."""
    clusters: list[list[_Footprint]] = []
    reach = 0
    for footprint in sorted(footprints, key=lambda footprint: footprint.start):
        if footprint.start >= reach:
            clusters.append([])
        clusters[-1].append(footprint)
        reach = max(reach, footprint.end)
    return clusters


def _is_stretch(cluster: list[_Footprint]) -> bool:
    """Whether the views that have no gaps are enough to cover the cluster's range."""
    reach = cluster[0].start
    for footprint in cluster:
        if not footprint.axes and footprint.start <= reach:
            reach = max(reach, footprint.end)
    return all(footprint.end <= reach for footprint in cluster)


def _sharing(cluster: list[_Footprint], budget: Budget) -> tuple[list[list[_Footprint]], bool]:
    """The groups of views that share bytes, and whether any byte in the range is not shown."""
    rows, has_gaps = _first_rows(cluster)
    starts, reaches, owners = _runs(rows, budget)
    has_gaps |= bool((starts[1:] > reaches[:-1]).any())
    # A run that starts within the reach of earlier ones is in the group of the one before it.
    meets = starts[1:] < reaches[:-1]
    pairs = np.unique(owners[:-1][meets] * len(cluster) + owners[1:][meets])
    groups = [[number] for number in range(len(cluster))]
    for pair in pairs.tolist():
        small, large = sorted((groups[number] for number in divmod(pair, len(cluster))), key=len)
        if small is not large:
            large += small
            for number in small:
                groups[number] = large
    distinct = {id(group): group for group in groups}.values()
    return [[cluster[number] for number in sorted(group)] for group in distinct], has_gaps


def _first_rows(cluster: list[_Footprint]) -> tuple[list[_Footprint], bool]:
    """Columns of one matrix meet in every row as in the first, so the other rows are dropped.

    Also gives whether there are gaps between the rows.
    """
    has_gaps = False
    while all(footprint.axes for footprint in cluster):
        (_, step), *others = {footprint.repeats[-1] for footprint in cluster}
        rows = [footprint._replace(axes=footprint.axes[:-1]) for footprint in cluster]
        width = max(row.end for row in rows) - rows[0].start
        if others or width > step:
            break
        cluster = rows
        has_gaps |= width < step
    return cluster, has_gaps


def _runs(footprints: list[_Footprint], budget: Budget) -> tuple[Array, Array, Array]:
    """For all the runs in order: the start, the furthest end so far, and whose run it is."""
    each = [footprint.starts(budget).reshape(-1) for footprint in footprints]
    owners = np.repeat(np.arange(len(each), dtype=np.int64), list(map(len, each)))
    starts = np.concatenate(each)
    order = starts.argsort(kind="stable")
    starts, owners = starts[order], owners[order]
    lengths = np.array([footprint.run for footprint in footprints], np.int64)
    return starts, np.maximum.accumulate(starts + lengths[owners]), owners


def _empty(view: View) -> _NewStorage:
    return _NewStorage(View(view.dtype, (0,), (1,)), {view: view._replace(offset=0)})


def _stretch(group: list[_Footprint]) -> _NewStorage:
    """For views that leave no gap."""
    low, high = group[0].start, max(footprint.end for footprint in group)
    views = {each.view: _placed(each, each.start - low, {}, high - low) for each in group}
    return _NewStorage(_source(group, high - low, []), views)


def _closed_up(group: list[_Footprint], budget: Budget) -> _NewStorage:
    """For views that share bytes, or a single one: what they show, in the order that it had."""
    if _is_stretch(group):
        return _stretch(group)
    if len(group) == 1 and not group[0].overlaps_itself(budget):
        (only,) = group
        counts = [count for count, _ in only.repeats]
        *steps, size = accumulate(counts, operator.mul, initial=only.run)
        view = _placed(only, 0, dict(zip(only.axes, steps, strict=True)), size)
        return _NewStorage(_source(group, only.run, only.repeats), {only.view: view})

    starts, reaches, _ = _runs(group, budget)
    gaps = starts[1:] > reaches[:-1]
    starts, ends = starts[np.append(True, gaps)], reaches[np.append(gaps, True)]
    try:
        return _rejoined(group, starts, ends, budget)
    except UnsupportedError:
        if len(group) > 1:
            raise
    return _copied(group[0].view, int((ends - starts).sum()), budget)


def _copied(view: View, shown: int, budget: Budget) -> _NewStorage:
    """For a view that shares only with itself, as dilated windows do. It has `shown` bytes."""
    source = view.without_repeats()
    budget.expand(source.nbytes, "copying a view")
    steps = contiguous_view(view.dtype, source.shape).stride
    stride = tuple(new if old else 0 for new, old in zip(steps, view.stride, strict=True))
    return _NewStorage(source, {view: View(view.dtype, view.shape, stride)}, source.nbytes - shown)


def _rejoined(group: list[_Footprint], starts: Array, ends: Array, budget: Budget) -> _NewStorage:
    """The stretches that the views show, end to end. It raises if no strides describe that."""
    run = int(ends[0] - starts[0])
    if (ends - starts != run).any():
        raise _inseparable()
    source = _source(group, run, _as_repeats(starts))
    views = {}
    for footprint in group:
        old = footprint.starts(budget)
        number = starts.searchsorted(old, "right") - 1
        new = np.asarray(number * run + old - starts[number])
        steps = [_even_step(new, dimension) for dimension in range(new.ndim)]
        by_axis = dict(zip(footprint.axes, steps, strict=True))
        views[footprint.view] = _placed(footprint, int(new.flat[0]), by_axis, source.nbytes)
    return _NewStorage(source, views)


def _as_repeats(starts: Array) -> list[tuple[int, int]]:
    """The counts and steps, from the shortest step on, that lead to each of `starts` in turn."""
    repeats = []
    while len(starts) > 1:
        steps = np.diff(starts)
        count = int(np.append(steps != steps[0], True).argmax()) + 1
        if len(starts) % count:
            raise _inseparable()
        repeats.append((count, _even_step(starts.reshape(-1, count), 1)))
        starts = starts[::count]
    return repeats


def _even_step(positions: Array, dimension: int) -> int:
    steps = np.diff(positions, axis=dimension)
    if steps.min() != steps.max():
        raise _inseparable()
    return int(steps.flat[0])


def _source(group: list[_Footprint], run: int, repeats: list[tuple[int, int]]) -> View:
    """A view of the old storage that has these runs in order."""
    dtypes = {footprint.view.dtype for footprint in group}
    unit = dtypes.pop() if len(dtypes) == 1 else UINT8
    shape = [count for count, _ in reversed(repeats)]
    stride = [step // unit.itemsize for _, step in reversed(repeats)]
    offset = group[0].start // unit.itemsize
    return View(unit, (*shape, run // unit.itemsize), (*stride, 1), offset)


def _placed(footprint: _Footprint, start: int, steps: dict[int, int], size: int) -> View:
    """The view at `start` in a storage of `size`, with new `steps` for some axes, all in bytes."""
    view = footprint.view
    itemsize = view.dtype.itemsize
    if math.gcd(start, size, *steps.values()) % itemsize:  # Narrower elements lie beside its own.
        raise _inseparable()
    stride = list(view.stride)
    for axis, step in steps.items():
        stride[axis] = step // itemsize
    return View(view.dtype, view.shape, tuple(stride), start // itemsize)


def _inseparable() -> Error:
    return UnsupportedError(
        "the views of its storage share elements, and would no longer if the bytes that none of "
        "them shows were left out"
    )
