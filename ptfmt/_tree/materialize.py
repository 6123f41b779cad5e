"""Turning a structure of lazy tensors into one of arrays, which is what `load` returns."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import Error
from .._io.threads import Progress
from .._lazy.signs import resolve_signs
from .._limits import Budget
from .._storage.storage import Storage
from .._storage.store import Placed
from .._storage.transfer import keep_in_memory, read_all
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor, storages_of
from .names import name_at_fault, name_tensors
from .rebuild import substitute
from .survey import Survey

_IS_32_BIT = sys.maxsize < 1 << 32


def materialize(
    survey: Survey, budget: Budget, progress: Progress | None, *, mmap: bool, validate: bool = True
) -> Any:
    """Read every storage once and put arrays in the tensors' places. The structure is used up."""
    found = survey.tensor_likes
    dense = [value for value in found if type(value) is Tensor]
    others = []
    if len(dense) < len(found):
        distinct = {id(value): value for value in found if type(value) is not Tensor}
        others = [value for value in distinct.values() if not isinstance(value, np.ndarray)]
    storages = [tensor.storage for tensor in dense]
    for value in others:
        storages += storages_of(value)
    current = None  # the value to name if an error has no storage
    try:
        maker = _ArrayMaker(read_all(dict.fromkeys(storages), progress, mmap=mmap), budget)
        replacements = maker.made
        for current in maker.convert_plain(dense):
            maker.convert(current)
        for current in others:
            if isinstance(current, Storage):
                maker.keep_in_memory(current)
            else:
                replacements[id(current)] = current._with_parts(maker.convert)
                if validate:
                    replacements[id(current)]._validate(budget)
    except Error as error:
        named = name_tensors(survey, budget, (BaseTensor, Storage))
        raise error.at(tensor=name_at_fault(error, named, current)) from None
    if survey.has_odd_keys:  # A tensor that is a key stays a Tensor, since arrays have no hash.
        for storage in storages:
            maker.keep_in_memory(storage)
    return substitute(survey, replacements, in_place=True, only_tensors=True)


class _ArrayMaker:
    def __init__(self, placed: dict[Storage, Placed], budget: Budget) -> None:
        self._placed = placed
        self._budget = budget
        self.made: dict[int, Any] = {}  # by the id of a tensor, so that shared ones stay shared
        self._alive: list[Tensor] = []  # or an id could pass to another tensor

    def convert_plain(self, tensors: list[Tensor]) -> list[Tensor]:
        """`convert`, in a tight loop, for the tensors that need no thought. Gives the others."""
        made, find, ndarray = self.made, self._placed.get, np.ndarray
        forms: dict[int, tuple[Any, ...] | None] = {}  # tensors of one shape share one View
        left = []
        for tensor in tensors:
            key, place = id(tensor._view), find(tensor.storage)
            if key not in forms:
                forms[key] = _numpy_form(tensor._view)
            form = forms[key]
            if form and place and not (tensor._conj or tensor._neg):
                shape, dtype, offset, strides = form
                made[id(tensor)] = ndarray(shape, dtype, place[0], place[1] + offset, strides)
            else:
                left.append(tensor)
        return left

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
        if storage in self._placed:
            keep_in_memory(storage, self._placed[storage], self._budget.limits)


def _numpy_form(view: View) -> tuple[Any, ...] | None:
    """The shape, dtype, offset and strides for `np.ndarray`, if every numpy takes them as is."""
    dtype, shape, _, offset = view
    if 0 in shape or len(shape) > 32:
        return None
    if _IS_32_BIT and max((view.nbytes, *view.byte_strides)) > sys.maxsize:
        return None
    try:
        return shape, dtype.numpy, offset * dtype.itemsize, view.byte_strides
    except Error:
        return None
