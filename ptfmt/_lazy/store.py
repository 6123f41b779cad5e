"""The store of a lazy tensor: a rule and its operands, which may be lazy in their turn.

A loop over checkpoints makes a chain as long as the loop, so nothing here recurses along one, and
making a store looks no further than its own operands.
"""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._limits import MiB
from .._storage.boxes import Box, blocks, box_of, boxes_of, shape_of, slices_of, sub_boxes
from .._storage.gather import Walk, gather_into, in_storage_order, tile_reader
from .._storage.storage import Check, Storage, Store
from .._storage.tiles import is_reordered
from .._storage.view import Shape, View, select
from .._trampoline import Task, run_task
from .derived import CHUNK, ComputedStore
from .rules import Operand, Request, Rule, copied
from .signs import apply_signs

_MAX_HELD = 16 * MiB  # the blocks that one thread has in hand
_MAX_KEPT = 8 * MiB  # the blocks that one thread keeps because a second rule may want them
_MIN_BLOCK = 1 << 12  # elements; with fewer, all the time would go to Python
_MAX_BOX = 8 * MiB  # what a rule that has no operands is asked for at once
_MIN_SHARE = 1 / 32  # of a transposed operand, from which on it is read through tiles

_Item = tuple[Rule, View, list[tuple[Any, ...]]]


class _Tie:
    """Shared by the stores that stand for the same bytes."""

    _numbers = itertools.count()

    def __init__(self, referents: object) -> None:
        self.number = next(self._numbers)
        self.uses = 0  # as an operand
        self._referents = referents  # Its key has their ids, which must not be given to others.


_ties: weakref.WeakValueDictionary[Hashable, _Tie] = weakref.WeakValueDictionary()


class LazyStore(ComputedStore):
    computed = True

    def __init__(self, rule: Rule, dtype: DType, shape: Shape, operands: Sequence[Operand]) -> None:
        super().__init__(dtype, shape, [operand.storage for operand in operands])
        self.rule = rule
        self.operands = operands
        self._lazy = [LazyStore.behind(part) for part in self.parts]
        key = rule.key, dtype, shape, *map(_operand_key, operands)
        others = [s for s, lazy in zip(self.suppliers, self._lazy, strict=True) if lazy is None]
        self.tie: _Tie = _ties.setdefault(key, _Tie((rule, others)))
        for store in filter(None, self._lazy):
            store.tie.uses += 1
        inner = [store for store in self._lazy if store is not None]
        self.is_generated: bool = len(inner) == len(operands) and all(s.is_generated for s in inner)
        self._transposed = [is_reordered(operand.view) for operand in operands]
        self.reorders: bool = any(self._transposed) or any(store.reorders for store in inner)
        self.reads_at_once |= self.reorders  # What is transposed is best read in its own order.
        self._plan_memory()

    def _plan_memory(self) -> None:
        """Order the operands, the most demanding first, so that a chain holds only a few blocks."""
        costs = [(0, 0) if store is None else (store.weight, store.depth) for store in self._lazy]
        self.order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
        self.depth: int = 1 + max((depth for _, depth in costs), default=0)
        self.weight: int = 0  # the bytes that are held at once for each element of a box
        held = 0
        for number in self.order:
            self.weight = max(self.weight, held + costs[number][0])
            if self.rule.is_pointwise:
                held += self.operands[number].view.dtype.itemsize
        self.weight = max(self.weight, held + self.whole.dtype.itemsize)
        self.max_box: int | None = None
        if self.rule.is_pointwise:
            # Small boxes stay in the cache, but each costs a read from every tile that it meets.
            best = 4 * CHUNK if self.reorders else CHUNK
            self.max_box = max(_MIN_BLOCK, min(best, _MAX_HELD // self.weight))
        elif not self.operands:
            self.max_box = _MAX_BOX // self.whole.dtype.itemsize

    # The bytes.

    def compute(self, box: Box, out: Array, check: Check | None) -> None:
        if out.size:
            run_task(_Evaluation(self, out.size, check).box(self, box, out))

    def derive_view(self, view: View, out: Array, check: Check | None) -> bool:
        if view.dtype.itemsize != self.whole.dtype.itemsize or 0 in view.stride:
            return False
        run_task(_Evaluation(self, out.size, check).view(self, view, out))
        return True

    # What it is made of.

    def stores(self) -> list[LazyStore]:
        """This store and the lazy ones beneath it, each once, and each after its operands."""
        found, waiting = {id(self): self}, [self]
        while waiting:
            for store in filter(None, waiting.pop()._lazy):
                if id(store) not in found:
                    found[id(store)] = store
                    waiting.append(store)
        return sorted(found.values(), key=lambda store: store.depth)

    def sources(self) -> list[Storage]:
        """The storages that it draws on and that are not lazy."""
        parts = (part for store in self.stores() for part in store.parts)
        return list(dict.fromkeys(p for p in parts if LazyStore.behind(p) is None))

    def finish_parts(self, check: Check) -> None:
        for source in self.sources():
            check.finish(source)

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        """Each operand is asked as it is read: a short read must not visit thousands."""

    def has_checksum(self, storage: Storage) -> bool:
        sources = self.sources()
        return bool(sources) and all(source._has_checksum for source in sources)

    def has_data(self, storage: Storage) -> bool:
        if all(source.has_data for source in self.sources()):
            return True
        return self._is_filled(self.whole)

    def is_filled(self, storage: Storage, view: View, index: Any) -> bool:
        picked = select(view, index)
        return self.has_data(storage) or self._is_filled(view if picked is None else picked)

    def _is_filled(self, view: View) -> bool:
        waiting, seen = [(self, view)], set()
        while waiting:
            store, view = waiting.pop()
            for box in _boxes_under(view, store.whole):
                for number, part in store.rule.needs(box, len(store.operands)):
                    operand, inner = store.operands[number], store._lazy[number]
                    needed = operand.view.part(slices_of(part))
                    if inner is None:
                        if needed.size and not operand.storage._is_filled(needed):
                            return False
                    elif (id(inner), needed) not in seen:
                        seen.add((id(inner), needed))
                        waiting.append((inner, needed))
        return True

    def identity(self, storage: Storage) -> Hashable:
        return "lazy", self.tie.number

    def anchor(self, storage: Storage) -> tuple[Store, Hashable]:
        """What a rule that is sure to repeat itself makes of files can be known again later."""
        if self.file is None or not all(store.rule.is_repeatable for store in self.stores()):
            return super().anchor(storage)
        anchors = {source: source._anchor for source in self.sources()}
        names = {source: (weakref.ref(store), slot) for source, (store, slot) in anchors.items()}
        recipe = tuple(
            (rule.key, whole, *((names.get(first, first), *rest) for first, *rest in operands))
            for rule, whole, operands in self._flattened()
        )
        return next(iter(anchors.values()))[0], recipe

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


def _rebuild(items: list[_Item]) -> LazyStore:
    storages: list[Storage] = []
    for rule, whole, described in items:
        operands = [Operand(storages[s] if type(s) is int else s, *rest) for s, *rest in described]
        store = LazyStore(rule, whole.dtype, whole.shape, operands)
        storages.append(Storage(store, 0, whole.nbytes, whole.dtype))
    return store


def _operand_key(operand: Operand) -> Hashable:
    storage, array = operand.storage, operand.storage._wrapped_array
    identity = storage._identity
    if array is not None and array.size:  # `save` ties arrays by their memory too.
        identity = array.__array_interface__["data"][0], array.dtype, array.shape, array.strides
    return identity, storage.device, *operand[1:]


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
    """One thread's work on one read. Each task gives bits: in `out`, or else in a new array."""

    def __init__(self, root: LazyStore, size: int, check: Check | None) -> None:
        self._check = check
        self._walk = Walk.of(check) if root.reorders else None
        self._wanted = size if check is None else root.whole.size  # A pass takes all of it.
        self._kept: dict[Hashable, Array] = {}
        self._kept_bytes = 0

    def box(self, store: LazyStore, box: Box, out: Array | None) -> Task:
        shape, dtype = shape_of(box), store.whole.dtype
        if store.max_box is not None and math.prod(shape) > store.max_box:
            out = np.empty(shape, dtype._raw) if out is None else out
            for place, inner in sub_boxes(box, store.max_box):
                yield self.box(store, inner, out[place])
            return out
        key = store.tie.number, box
        if key in self._kept:
            return copied(self._kept[key], out)
        steps, values = store.rule.steps(box, out, dtype, store.order), None
        while True:
            try:
                request = steps.send(values)  # type: ignore[arg-type]
            except StopIteration as end:
                values = end.value
                break
            values = yield self._operand(store, request)
        # Without this, a chain whose links are each used twice would take exponential time.
        if store.tie.uses > 1 and store.depth > 1:
            self._keep(key, values)
        return values

    def view(self, store: LazyStore, view: View, out: Array | None) -> Task:
        box = box_of(view, store.whole)
        if box is not None:
            # The shapes differ only by axes of one element, so this is never a copy.
            values = yield self.box(store, box, None if out is None else out.reshape(shape_of(box)))
            return values.reshape(view.shape)
        out = np.empty(view.shape, view.dtype._raw) if out is None else out
        ordered, target = in_storage_order(view, out)
        for box, part in boxes_of(ordered, store.whole, target):
            yield self.box(store, box, part.reshape(shape_of(box)))
        return out

    def _operand(self, store: LazyStore, request: Request) -> Task:
        number, box, out = request
        operand, inner = store.operands[number], store._lazy[number]
        view = operand.view.part(slices_of(box))
        if self._walk and store._transposed[number] and self._is_worth_tiling(operand, inner, view):
            tiles = self._walk.tiles_for(operand.storage, operand.view, box)
            if tiles is not None:
                out = np.empty(view.shape, view.dtype._raw) if out is None else out
                tiles.read(box, out, tile_reader(operand.storage, self._check))
                return _with_signs(out, operand)
        distinct = view.without_repeats()
        if distinct.shape == view.shape:
            return _with_signs((yield self._read(operand, inner, view, out)), operand)
        values = _with_signs((yield self._read(operand, inner, distinct, None)), operand)
        return copied(np.broadcast_to(values, view.shape), out)

    def _read(
        self, operand: Operand, inner: LazyStore | None, view: View, out: Array | None
    ) -> Task:
        if inner is not None and inner.whole.dtype.itemsize == view.dtype.itemsize:
            return (yield self.view(inner, view, out))
        out = np.empty(view.shape, view.dtype._raw) if out is None else out
        gather_into(operand.storage, view, out, self._check)
        return out

    def _is_worth_tiling(self, operand: Operand, inner: LazyStore | None, part: View) -> bool:
        """Tiles take in all of an operand, which pays only if a fair share of it is to be read."""
        if part.size >= self._wanted:
            return False
        # A function makes any box at the same cost, so it is asked for no more than is wanted.
        share = 1 if inner is not None and inner.is_generated else _MIN_SHARE
        return self._wanted >= share * operand.view.without_repeats().size

    def _keep(self, key: Hashable, values: Array) -> None:
        if values.nbytes > _MAX_KEPT:
            return
        self._kept[key] = values.copy()
        self._kept_bytes += values.nbytes
        while self._kept_bytes > _MAX_KEPT:
            self._kept_bytes -= self._kept.pop(next(iter(self._kept))).nbytes
