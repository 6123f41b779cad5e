"""Storages that are copies, casts, byte swaps or joins of others. Making one reads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from .._dtypes import DTYPES, UINT8, DType
from .._storage.boxes import box_of, slices_of
from .._storage.storage import Storage
from .._storage.view import View
from .rules import Cast, CastWatcher, Copy, Join, Operand, Swap
from .store import LazyStore, in_c_order

_MAX_JOINED = 32  # operands of one join; more make a tree, so that to cut one stays cheap
_GROUP = 8  # operands in each of its branches


def copy_of(storage: Storage, view: View, *, conj: bool = False, neg: bool = False) -> Storage:
    """The elements of `view` in C order."""
    store = LazyStore(Copy(), view.dtype, view.shape, [Operand(storage, view, conj, neg)])
    return store.as_storage(storage.dtype, storage)


def shown_part(storage: Storage, view: View) -> Storage:
    """`copy_of`, to be saved in the storage's place. It is never tied to a copy of the caller's."""
    store = LazyStore(Copy("shown"), view.dtype, view.shape, [Operand(storage, view)])
    return store.as_storage(storage.dtype, storage)


def cast_of(
    storage: Storage, source: DType, target: DType, *, negate: bool, watch: CastWatcher | None
) -> Storage:
    """A storage of `source` elements as one of `target` elements."""
    view = _as_vector(storage, source)
    operand = Operand(storage, view, neg=negate)
    store = LazyStore(Cast(source, watch), target, view.shape, [operand])
    return store.as_storage(target, storage)


def swapped(storage: Storage, width: int) -> Storage:
    """A big-endian storage as a little-endian one. If it already is that, the width is changed."""
    stored = _swapped_from(storage) or storage
    view = _as_vector(stored, DTYPES[f"uint{8 * width}"])
    store = LazyStore(Swap(), view.dtype, view.shape, [Operand(stored, view)])
    if view.nbytes < stored.nbytes:  # An untyped storage can end in part of a number.
        numbers = store.as_storage(None)
        rest = View(UINT8, (stored.nbytes - view.nbytes,), (1,), view.nbytes)
        store = joined([Operand(numbers, _as_vector(numbers, UINT8)), Operand(stored, rest)], 0)
    return store.as_storage(storage.dtype, storage)


def swap_width(storage: Storage) -> int | None:
    """The width that `swapped` gave a storage, or None if it is not one of those."""
    store = _swap_behind(storage)
    return None if store is None else store.whole.dtype.itemsize


def _swapped_from(storage: Storage) -> Storage | None:
    store = _swap_behind(storage)
    return None if store is None else store.operands[0].storage


def _swap_behind(storage: Storage) -> LazyStore | None:
    store = LazyStore.behind(storage)
    if store is not None and isinstance(store.rule, _Concatenation) and storage.dtype is None:
        store = LazyStore.behind(store.operands[0].storage)
    return store if store is not None and type(store.rule) is Swap else None


def _as_vector(storage: Storage, dtype: DType) -> View:
    return in_c_order(dtype, (storage.nbytes // dtype.itemsize,))


def joined(operands: Sequence[Operand], axis: int) -> LazyStore:
    """The operands one after another along `axis`.

    An earlier join, or a slice of one, is replaced by the operands in it. Otherwise a loop that
    appends or patches one row at a time would make a chain, all of which each row has to go down.
    """
    parts = [part for operand in operands for part in _parts_of(operand, axis)]
    while len(parts) > _MAX_JOINED:
        parts = _grouped(parts, axis)
    return _join(parts, axis)


def _parts_of(operand: Operand, axis: int) -> list[Operand]:
    """The operands that make up an operand. A branch that lies wholly inside it is not opened."""
    parts = []
    waiting = [operand]
    while waiting:
        part = waiting.pop()
        inside = _operands_in(part, axis, opens_whole=part is operand)
        if inside is None:
            parts.append(part)
        else:
            waiting += reversed(inside)
    return parts


def _operands_in(operand: Operand, axis: int, *, opens_whole: bool) -> Sequence[Operand] | None:
    """What makes up a slice along `axis` of a join along that axis. None for any other operand."""
    store, view = LazyStore.behind(operand.storage), operand.view
    if store is None or not isinstance(store.rule, _Concatenation) or store.rule.axis != axis:
        return None
    whole = store.whole
    if operand.conj or operand.neg or not view.size:
        return None
    if view == whole:
        return store.operands if opens_whole else None
    is_slice = (view.dtype, view.stride) == (whole.dtype, whole.stride)
    box = box_of(view, whole) if is_slice else None
    if box is None or tuple(map(len, box)) != view.shape:
        return None
    needed = ((store.operands[number], part) for number, part in store.rule.needs(box, 0))
    return [inner._replace(view=inner.view.part(slices_of(part))) for inner, part in needed]


def _grouped(parts: list[Operand], axis: int) -> list[Operand]:
    """Fewer operands. Only the shallowest neighbours are joined, so the tree stays low."""
    stores = [LazyStore.behind(part.storage) for part in parts]
    depths = [0 if store is None else store.depth for store in stores]
    deepest = [max(depths[at : at + _GROUP]) for at in range(len(parts) - _GROUP + 1)]
    least = min(deepest)
    grouped: list[Operand] = []
    done = 0
    for at, depth in enumerate(deepest):
        if depth == least and at >= done:
            store = _join(parts[at : at + _GROUP], axis)
            grouped += [*parts[done:at], Operand(store.as_storage(store.whole.dtype), store.whole)]
            done = at + _GROUP
    return grouped + parts[done:]


class _Concatenation(Join):
    def __init__(self, axis: int, shapes: Sequence[tuple[int, ...]]) -> None:
        before, after = (0,) * axis, (0,) * (len(shapes[0]) - axis - 1)
        *starts, self.length = accumulate((shape[axis] for shape in shapes), initial=0)
        super().__init__([(*before, start, *after) for start in starts], shapes)
        self.axis = axis


def _join(operands: Sequence[Operand], axis: int) -> LazyStore:
    rule = _Concatenation(axis, [operand.view.shape for operand in operands])
    dtype, shape, _, _ = operands[0].view
    return LazyStore(rule, dtype, (*shape[:axis], rule.length, *shape[axis + 1 :]), operands)
