"""The store of a computed tensor: a rule and its operands, which may be computed in their turn.

A loop over checkpoints makes a chain as long as the loop, so nothing here recurses along one, and
making a store looks no further than its own operands.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array, Bytes, DType
from .._io.threads import SPAN
from .._limits import MiB
from .._storage.arrays import bytes_of
from .._storage.boxes import (
    Box,
    blocks,
    box_of,
    boxes_along,
    boxes_of,
    fill_range,
    shape_of,
    slices_of,
    sub_boxes,
)
from .._storage.check import Check, sources_of
from .._storage.file_stores import ALIGNMENT
from .._storage.gather import Tiling, gather_into, in_storage_order, tile_reader, widest_gap
from .._storage.storage import Storage
from .._storage.store import SMALL, DerivedStore, ReadHints
from .._storage.tiles import is_reordered
from .._storage.view import Shape, View, c_strides
from .._trampoline import Recursion, run_recursion
from .casting import CHUNK
from .rules import Operand, Request, Rule, Unary, copied
from .signs import apply_signs

_MAX_HELD = 16 * MiB  # the blocks that one thread has in hand
_MAX_KEPT = 8 * MiB  # the blocks that one thread keeps because a second rule may want them
_MIN_BLOCK = 1 << 12  # elements; with fewer, all the time would go to Python
_MAX_BOX = 8 * MiB  # what a rule that has no operands is asked for at once
_MIN_SHARE = 1 / 32  # of a transposed operand, from which on it is read through tiles
_MAX_TRANSLATED = 4  # rules in a row that a batch goes through, since that takes recursion
_GENERATED = ReadHints(parallel=True, gap=0)  # A function is asked for no more than is wanted.

_Item = tuple[Rule, View, list[tuple[Any, ...]]]


class Tie:
    """Shared by the stores that stand for the same bytes."""

    _numbers = itertools.count()

    def __init__(self, referents: object) -> None:
        self.number = next(self._numbers)
        self.uses = 0  # as an operand
        self._referents = referents  # Its key has their ids, which must not be given to others.


_ties: weakref.WeakValueDictionary[Hashable, Tie] = weakref.WeakValueDictionary()


class Schedule(NamedTuple):
    """How a store is evaluated in little memory."""

    order: Sequence[int]  # of the operands, the most demanding first
    weight: int  # the bytes that are held at once for each element of a box
    max_box: int | None  # elements
    reorders: bool  # whether anything beneath it is transposed
    is_generated: bool  # whether it comes wholly from functions


class LazyStore(DerivedStore):
    """The elements of a tensor of `shape`, in C order, of which any box can be made alone.

    Converting a checkpoint makes one for every tensor, so most of its state waits to be needed.
    """

    depth = 1
    _tie: Tie | None = None
    _schedule: Schedule | None = None

    def __init__(self, rule: Rule, dtype: DType, shape: Shape, operands: Sequence[Operand]) -> None:
        self.rule = rule
        self.whole = in_c_order(dtype, shape)
        self.operands = operands
        stores = [operand.storage._store for operand in operands]
        hints = _GENERATED
        if stores:
            hints, self.limits, self.file = stores[0].hints, stores[0].limits, stores[0].file
        is_reordering = False
        for operand, store in zip(operands, stores, strict=True):
            hints = hints.joined(store.hints)
            is_reordering |= len(shape) > 1 and is_reordered(operand.view)
            if store.file is None:
                self.file = None
            if isinstance(store, LazyStore):
                self.depth = max(self.depth, store.depth + 1)
                store.tie().uses += 1
                store.schedule()  # Made in this order, no schedule recurses.
        self.hints = hints_for(self.whole, hints, is_reordering)
        if isinstance(rule, Unary) and self.depth <= _MAX_TRANSLATED:
            storage, view, conj, neg = operands[0]
            if view.is_contiguous and view.nbytes == storage.nbytes and not (conj or neg):
                self.original = storage

    @staticmethod
    def behind(storage: Storage) -> LazyStore | None:
        """A storage's store if it is lazy, so that a chain of them can be run as one."""
        return storage._store if isinstance(storage._store, LazyStore) else None

    def as_storage(self, dtype: DType | None, like: Storage | None = None) -> Storage:
        """Its storage, with the device tag of `like`."""
        if like is None:
            return Storage(self, 0, self.whole.nbytes, dtype)
        return Storage(self, 0, self.whole.nbytes, dtype, like.device, like._tag)

    def tie(self) -> Tie:
        if self._tie is None:
            stores = (operand.storage._store for operand in self.operands)
            others = [store for store in stores if not isinstance(store, LazyStore)]
            self._tie = _ties.setdefault(self._key(), Tie((self.rule, others)))
        return self._tie

    def _key(self) -> Hashable:
        return self.rule.key, self.whole, *map(_operand_key, self.operands)

    def schedule(self) -> Schedule:
        if self._schedule is None:
            self._schedule = self._make_schedule()
        return self._schedule

    def _make_schedule(self) -> Schedule:
        inner = [LazyStore.behind(operand.storage) for operand in self.operands]
        beneath = [store.schedule() for store in inner if store is not None]
        costs = [(store.schedule().weight, store.depth) if store else (0, 0) for store in inner]
        order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
        weight = held = 0
        for number in order:
            weight = max(weight, held + costs[number][0])
            if self.rule.is_pointwise:
                held += self.operands[number].view.dtype.itemsize
        weight = max(weight, held + self.whole.dtype.itemsize)
        reorders = any(is_reordered(operand.view) for operand in self.operands)
        reorders |= any(each.reorders for each in beneath)
        max_box = None
        if self.rule.is_pointwise:
            # Small boxes stay in the cache, but each costs a request, or a read from every tile.
            # A unary rule cuts its box into blocks by itself.
            is_large = reorders or self.hints.remote or isinstance(self.rule, Unary)
            best = 4 * CHUNK if is_large else CHUNK
            max_box = max(_MIN_BLOCK, min(best, _MAX_HELD // weight))
        elif not self.operands:
            max_box = _MAX_BOX // self.whole.dtype.itemsize
        is_generated = len(beneath) == len(inner) and all(each.is_generated for each in beneath)
        return Schedule(order, weight, max_box, reorders, is_generated)

    # The bytes.

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        def fill(box: Box, block: Array) -> None:
            run_recursion(_Evaluation(self, block.size, check).box(self, box, block))

        fill_range(self.whole.shape, self.whole.dtype._raw, start, out, fill)

    def read_view(self, view: View, out: Array, check: Check) -> bool:
        if view.dtype.itemsize != self.whole.dtype.itemsize or 0 in view.stride:
            return False
        run_recursion(_Evaluation(self, out.size, check).view(self, view, out))
        return True

    def translation(self) -> Hashable:
        return self.rule.key, self.operands[0].view.dtype, self.whole.dtype

    def translate(self, stores: Sequence[LazyStore], originals: Sequence[Bytes]) -> list[Bytes]:
        """They are converted as one vector, since a small one's time would all go to Python."""
        assert isinstance(self.rule, Unary)
        raw = self.operands[0].view.dtype._raw
        bits = np.concatenate(originals).view(raw)
        bounds = [0, *itertools.accumulate(len(data) // raw.itemsize for data in originals)]
        rules = [store.rule for store in stores]
        made = self.rule.convert_all(rules, bits, bounds, self.whole.dtype)
        # Each gets memory of its own, which is aligned for any view of it.
        return [made[low:high].copy().view(np.uint8) for low, high in itertools.pairwise(bounds)]

    # What it is made of.

    def stores(self) -> list[LazyStore]:
        """This store and the lazy ones beneath it, each once, and each after its operands."""
        found: dict[LazyStore, None] = {}
        waiting = [(self, iter(self.operands))]
        while waiting:
            inner = (LazyStore.behind(operand.storage) for operand in waiting[-1][1])
            new = next((store for store in inner if store and store not in found), None)
            if new is None:
                found[waiting.pop()[0]] = None
            else:
                waiting.append((new, iter(new.operands)))
        return list(found)

    def sources(self) -> list[Storage]:
        parts = (operand.storage for store in self.stores() for operand in store.operands)
        plain = (part for part in parts if LazyStore.behind(part) is None)
        return list(dict.fromkeys(source for part in plain for source in sources_of(part)))

    def has_data(self, storage: Storage, view: View | None) -> bool:
        if not self.hints.may_lack_data or all(source.has_data for source in self.sources()):
            return True
        waiting, seen = [(self, self.whole if view is None else view)], set()
        while waiting:
            store, view = waiting.pop()
            for box in _boxes_under(view, store.whole):
                for number, part in store.rule.needs(box, len(store.operands)):
                    operand = store.operands[number]
                    inner = LazyStore.behind(operand.storage)
                    needed = operand.view.part(slices_of(part))
                    if inner is None:
                        if needed.size and not operand.storage._is_filled(needed):
                            return False
                    elif (id(inner), needed) not in seen:
                        seen.add((id(inner), needed))
                        waiting.append((inner, needed))
        return True

    def identity(self, storage: Storage) -> Hashable:
        if self.depth == 1 and self.original is not None:  # There may be one for every tensor.
            return self._key()
        return "lazy", self.tie().number

    def recipe(self) -> Hashable:
        if not all(store.rule.is_repeatable for store in self.stores()):
            return None
        return tuple(
            (rule.key, whole, *((_name_of(first), *rest) for first, *rest in operands))
            for rule, whole, operands in self._flattened()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._flattened(),)

    def _flattened(self) -> list[_Item]:
        """The chain as a list, in which a lazy operand's storage is an earlier item's number."""
        stores = self.stores()
        numbers = {id(store): number for number, store in enumerate(stores)}
        items = []
        for store in stores:
            operands = [
                (numbers.get(id(LazyStore.behind(o.storage)), o.storage), *o[1:])
                for o in store.operands
            ]
            items.append((store.rule, store.whole, operands))
        return items


@functools.lru_cache(256)  # A model repeats its shapes, and each object costs the collector.
def in_c_order(dtype: DType, shape: Shape) -> View:
    return View(dtype, shape, c_strides(shape))


def hints_for(whole: View, beneath: ReadHints, is_reordering: bool) -> ReadHints:
    """Each box has a cost of its own, so pieces are long, and are whole rows, which are one box."""
    if not is_reordering and whole.nbytes <= SMALL:
        return beneath
    span = min(beneath.span, SPAN)
    if whole.nbytes > span:
        rows = (math.lcm(size, ALIGNMENT) for size in whole.byte_strides)
        span -= span % next((size for size in rows if size <= span), ALIGNMENT)
    piece = span if len(whole.shape) > 1 else min(beneath.piece, span)  # A vector is always a box.
    # What is transposed is best read in its own order.
    uncut = beneath.uncut or is_reordering
    if (span, piece, uncut) == (beneath.span, beneath.piece, beneath.uncut):
        return beneath
    return beneath._replace(piece=piece, span=span, uncut=uncut)


def _name_of(operand: Storage | int) -> Hashable:
    """What stands for an operand in a recipe, without keeping its file open."""
    return operand if isinstance(operand, int) else (weakref.ref(operand._store), operand._slot)


def _rebuild(items: list[_Item]) -> LazyStore:
    storages: list[Storage] = []
    for rule, whole, described in items:
        operands = [Operand(storages[s] if type(s) is int else s, *rest) for s, *rest in described]
        store = LazyStore(rule, whole.dtype, whole.shape, operands)
        storages.append(store.as_storage(whole.dtype))
    return store


def _operand_key(operand: Operand) -> Hashable:
    return operand.storage._identity, operand.storage.device, *operand[1:]


def _boxes_under(view: View, whole: View) -> Iterator[Box]:
    if not view.size:
        return
    if view.dtype.itemsize != whole.dtype.itemsize:
        yield tuple(map(range, whole.shape))
        return
    view = view.without_repeats()
    # Only the boxes are wanted, so all the elements of the stand-in share one byte.
    for part in map(view.part, blocks(view.shape, sys.maxsize)):
        nowhere = np.ndarray(part.shape, np.uint8, bytearray(1), 0, (0,) * len(part.shape))
        part, nowhere = in_storage_order(part, nowhere)
        for box, _ in boxes_of(part, whole, nowhere):
            yield box


def _with_signs(bits: Array, operand: Operand) -> Array:
    return apply_signs(bits, operand.view.dtype, operand.conj, operand.neg)


class _Evaluation:
    """One thread's work on one read. Each call gives bits: in `out`, or else in a new array."""

    def __init__(self, root: LazyStore, size: int, check: Check) -> None:
        self._check = check
        self._tiling = Tiling.of(check) if root.schedule().reorders else None
        self._wanted = size if check.root is None else root.whole.size
        self._kept: dict[Hashable, Array] = {}
        self._kept_bytes = 0

    def box(self, store: LazyStore, box: Box, out: Array | None) -> Recursion:
        shape, dtype, schedule = shape_of(box), store.whole.dtype, store.schedule()
        if schedule.max_box is not None and math.prod(shape) > schedule.max_box:
            out = np.empty(shape, dtype._raw) if out is None else out
            for place, inner in sub_boxes(box, schedule.max_box):
                yield self.box(store, inner, out[place])
            return out
        # Without this, a chain whose links are each used twice would take exponential time.
        key = (store.tie().number, box) if store.depth > 1 and store.tie().uses > 1 else None
        if key in self._kept:
            return copied(self._kept[key], out)
        steps, values = store.rule.steps(box, out, dtype, schedule.order), None
        while True:
            try:
                request = steps.send(values)  # type: ignore[arg-type]
            except StopIteration as end:
                values = end.value
                break
            values = yield self._operand(store, request)
        if key is not None:
            self._keep(key, values)
        return values

    def view(self, store: LazyStore, view: View, out: Array | None) -> Recursion:
        box = box_of(view, store.whole)
        if box is not None:
            # The shapes differ only by axes of one element, so this is never a copy.
            values = yield self.box(store, box, None if out is None else out.reshape(shape_of(box)))
            return values.reshape(view.shape)
        out = np.empty(view.shape, view.dtype._raw) if out is None else out
        ordered, target = in_storage_order(view, out)
        if isinstance(store.rule, Unary) and store.operands[0].view.is_contiguous:
            yield self._view_of_operand(store, store.rule, ordered, target)
        elif widest_gap(ordered) <= store.hints.gap and not store.hints.may_lack_data:
            yield self._view_across_gaps(store, ordered, target)
        else:
            for box, part in boxes_of(ordered, store.whole, target):
                yield self.box(store, box, part.reshape(shape_of(box)))
        return out

    def _view_of_operand(self, store: LazyStore, rule: Unary, view: View, out: Array) -> Recursion:
        """The operand lies in the same order, so the same view of it has what is needed."""
        operand = store.operands[0]
        dtype, _, _, offset = operand.view
        for index in blocks(view.shape, store.schedule().max_box or CHUNK):
            part = view.part(index)
            wanted = View(dtype, part.shape, part.stride, part.offset + offset)
            bits = yield self._read(operand.storage, wanted, None)
            rule.fill(_with_signs(bits, operand), out[index], store.whole.dtype)

    def _view_across_gaps(self, store: LazyStore, view: View, out: Array) -> Recursion:
        """Making what lies in narrow gaps costs less than a box for each run between them."""
        low, high = view.byte_range
        if high - low > _MAX_BOX and view.size > 1:
            axis = next(axis for axis, size in enumerate(view.shape) if size > 1)
            for half in slice(view.shape[axis] // 2), slice(view.shape[axis] // 2, None):
                index = (*[slice(None)] * axis, half)
                yield self._view_across_gaps(store, view.part(index), out[index])
            return
        span = np.empty((high - low) // out.itemsize, out.dtype)
        for box, part in boxes_along(store.whole.shape, view.offset, span):
            yield self.box(store, box, part)
        out[...] = view.on(bytes_of(span), out.dtype, -low)

    def _operand(self, store: LazyStore, request: Request) -> Recursion:
        number, box, out = request
        operand = store.operands[number]
        view = operand.view.part(slices_of(box))
        if self._tiling and is_reordered(operand.view) and self._is_worth_tiling(operand, view):
            tiles = self._tiling.tiles_for(operand.storage, operand.view, box)
            if tiles is not None:
                out = np.empty(view.shape, view.dtype._raw) if out is None else out
                tiles.read(box, out, tile_reader(operand.storage, self._check))
                return _with_signs(out, operand)
        distinct = view.without_repeats()
        if distinct.shape == view.shape:
            return _with_signs((yield self._read(operand.storage, view, out)), operand)
        values = _with_signs((yield self._read(operand.storage, distinct, None)), operand)
        return copied(np.broadcast_to(values, view.shape), out)

    def _read(self, storage: Storage, view: View, out: Array | None) -> Recursion:
        inner = LazyStore.behind(storage)
        if inner is not None and inner.whole.dtype.itemsize == view.dtype.itemsize:
            return (yield self.view(inner, view, out))
        out = np.empty(view.shape, view.dtype._raw) if out is None else out
        gather_into(storage, view, out, self._check)
        return out

    def _is_worth_tiling(self, operand: Operand, part: View) -> bool:
        """Tiles take in all of an operand, which pays only if a fair share of it is to be read."""
        if part.size >= self._wanted:
            return False
        # A function makes any box at the same cost, so it is asked for no more than is wanted.
        inner = LazyStore.behind(operand.storage)
        share = 1 if inner is not None and inner.schedule().is_generated else _MIN_SHARE
        return self._wanted >= share * operand.view.without_repeats().size

    def _keep(self, key: Hashable, values: Array) -> None:
        if values.nbytes > _MAX_KEPT:
            return
        self._kept[key] = values.copy()
        self._kept_bytes += values.nbytes
        while self._kept_bytes > _MAX_KEPT:
            self._kept_bytes -= self._kept.pop(next(iter(self._kept))).nbytes
