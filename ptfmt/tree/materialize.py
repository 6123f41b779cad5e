"""Turning a structure of lazy tensors into one of arrays, which is what `load` returns."""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from ..dtypes import Array
from ..errors import Error
from ..files.transfer import Meter, Progress
from ..limits import Budget
from ..storage.arrays import ArrayStore
from ..storage.storage import EmptyStore, Placed, Storage, Store
from ..storage.view import View
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor, storages_of
from ..tensors.signs import resolve_signs
from .names import name_tensors
from .rebuild import substitute
from .survey import Survey


def materialize(
    survey: Survey, budget: Budget, progress: Progress | None, *, mmap: bool, validate: bool = True
) -> Any:
    """Read every storage once and put arrays in the tensors' places. The structure is used up."""
    holders = dict(zip(map(id, survey.tensor_likes), survey.tensor_likes, strict=True)).values()
    dense = [holder for holder in holders if type(holder) is Tensor]
    others = [h for h in holders if type(h) is not Tensor and not isinstance(h, np.ndarray)]
    storages = [tensor.storage for tensor in dense]
    for holder in others:
        storages += storages_of(holder)
    culprit = None
    try:
        maker = _ArrayMaker(_fetch(dict.fromkeys(storages), progress, mmap), budget)
        replacements = maker.made
        maker.convert_plain(dense)
        for culprit in dense if len(replacements) < len(dense) else ():
            maker.convert(culprit)
        for culprit in others:
            if isinstance(culprit, Storage):
                maker.keep_in_memory(culprit)
            else:
                replacements[id(culprit)] = culprit._with_parts(maker.convert)
                if validate:
                    replacements[id(culprit)]._validate(budget)
    except Error as error:
        raise error.at(tensor=_name_at_fault(survey, budget, error, culprit)) from None
    if survey.has_odd_keys:  # a tensor that is a key stays a Tensor, since arrays have no hash
        for storage in storages:
            maker.keep_in_memory(storage)
    return substitute(survey, replacements, in_place=True)


def _fetch(
    storages: Collection[Storage], progress: Progress | None, mmap: bool
) -> dict[Storage, Placed]:
    placed: dict[Storage, Placed] = {}
    if mmap:
        maps = ((storage, storage._store.map(storage)) for storage in storages)
        placed = {storage: (mapped, 0) for storage, mapped in maps if mapped is not None}
        storages = [storage for storage in storages if storage not in placed]
    by_store: dict[Store, list[Storage]] = {}
    for store, neighbours in groupby(storages, attrgetter("_store")):
        if type(store) is not EmptyStore:
            by_store.setdefault(store, []).extend(neighbours)
    meter = Meter(progress)
    if progress is not None:
        meter.total = sum(storage.nbytes for group in by_store.values() for storage in group)
    for store, group in by_store.items():
        placed.update(zip(group, store.read_many(group, meter), strict=True))
    return placed


class _ArrayMaker:
    def __init__(self, placed: dict[Storage, Placed], budget: Budget) -> None:
        self._placed = placed
        self._budget = budget
        self.made: dict[int, Any] = {}  # by the id of a tensor, so that shared ones stay shared
        self._alive: list[Tensor] = []  # or an id could pass to another tensor

    def convert_plain(self, tensors: list[Tensor]) -> None:
        """`convert`, in a tight loop, for the tensors that need no thought."""
        made, find, ndarray = self.made, self._placed.get, np.ndarray
        forms: dict[int, tuple[Any, ...] | None] = {}  # tensors of one shape share one View
        for tensor in tensors:
            view, place = tensor._view, find(tensor.storage)
            form = forms.get(id(view)) or forms.setdefault(id(view), _numpy_form(view))
            if form and place and not (tensor._conj or tensor._neg):
                shape, dtype, offset, strides = form
                made[id(tensor)] = ndarray(shape, dtype, place[0], place[1] + offset, strides)

    def convert(self, tensor: Tensor | Array) -> Tensor | Array:
        """An array, or the tensor itself if no array can stand for it."""
        if isinstance(tensor, Tensor) and id(tensor) not in self.made:
            self.made[id(tensor)] = self._convert(tensor)
            self._alive.append(tensor)
        converted: Tensor | Array = self.made.get(id(tensor), tensor)
        return converted

    def _convert(self, tensor: Tensor) -> Tensor | Array:
        view, place = tensor._view, self._placed.get(tensor.storage)
        if place is None or not view.dtype._has_numpy:
            self.keep_in_memory(tensor.storage)
            return tensor
        array = view.on(place[0], view.dtype.numpy, place[1])
        if tensor._conj or tensor._neg:
            self._budget.repeat(min(array.nbytes, tensor.storage.nbytes), "copying conjugates")
            return resolve_signs(array, tensor._conj, tensor._neg)
        return array

    def keep_in_memory(self, storage: Storage) -> None:
        """Point a storage that stays visible at the bytes that were read for it."""
        if storage in self._placed and type(storage._store) is not ArrayStore:
            buffer, start = self._placed[storage]
            store = ArrayStore(buffer[start : start + storage.nbytes])
            store.limits = self._budget.limits
            storage._store, storage._slot = store, 0


def _numpy_form(view: View) -> tuple[Any, ...] | None:
    """The shape, dtype, offset and strides for `np.ndarray`, if every numpy takes them as is."""
    dtype, shape, _, offset = view
    if 0 in shape or len(shape) > 32:
        return None
    try:
        return shape, dtype.numpy, offset * dtype.itemsize, view.byte_strides
    except Error:
        return None


def _name_at_fault(survey: Survey, budget: Budget, error: Error, culprit: Any) -> str | None:
    for name, holder in name_tensors(survey, budget, (BaseTensor, Storage)).items():
        if holder is culprit or any(s._identity == error._storage for s in storages_of(holder)):
            return name
    return None
