"""Where everything lies in a saved file."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._storage.view import View
from ._tensors.dense import Tensor
from ._zip.planner import Plan

LAYOUT_VERSION = 1


@dataclass(frozen=True)
class RecordPlace:
    """One record of the archive. `offset` and `nbytes` are those of its payload."""

    name: str
    header_offset: int
    offset: int
    nbytes: int


@dataclass(frozen=True)
class TensorPlace:
    """One dense tensor. `offset` is that of its first element, and `stride` counts elements.

    With `conj` or `neg`, the file stores the conjugates or the negatives of the values. `path`
    is the file for another program to fill, if it is a skeleton's.
    """

    record: str
    offset: int
    nbytes: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    conj: bool = False
    neg: bool = False
    path: str | None = None


class Places(NamedTuple):
    """The dense tensors of a file, as parallel lists."""

    names: list[str]
    keys: list[int]  # of their storages
    views: list[View]


class Layout:
    """The offsets in a file, from the start of the archive. `save`, `plan` and `create` give one.

    A sparse, quantized or nested tensor appears as its parts, such as "name.values". A meta
    tensor has no place, and does not appear.
    """

    _path: str | None = None

    def __init__(
        self,
        plan: Plan,
        first_storage: int,
        places: Places,
        named: Mapping[str, Any],
    ) -> None:
        self.name = plan.name
        self.alignment = plan.alignment
        self.size = plan.size
        self._plan = plan
        self._first_storage = first_storage
        self._places = places
        self._signs = dict(_signs(named))

    @functools.cached_property
    def records(self) -> list[RecordPlace]:
        """Every record, in file order. The names leave out the top folder."""
        plan = self._plan
        names = (name[len(plan.prefix) :].decode() for name in plan.names)
        return list(map(RecordPlace, names, plan.headers, plan.offsets, plan.sizes))

    @functools.cached_property
    def tensors(self) -> dict[str, TensorPlace]:
        """Every tensor, under the name that `ptfmt.open` gives it."""
        places = {}
        for name, key, view in zip(*self._places, strict=True):
            start = self._plan.offsets[self._first_storage + key]
            offset = start + view.offset * view.dtype.itemsize
            conj, neg = self._signs.get(name, (False, False))
            places[name] = TensorPlace(
                record=f"data/{key}",
                offset=offset,
                nbytes=view.nbytes,
                dtype=view.dtype.name,
                itemsize=view.dtype.itemsize,
                shape=view.shape,
                stride=view.stride,
                conj=conj,
                neg=neg,
                path=self._path,
            )
        return places

    def _at(self, path: str) -> Layout:
        """The same layout, for a skeleton at `path`."""
        layout = copy.copy(self)
        layout._path = path
        vars(layout).pop("tensors", None)
        return layout

    def to_json(self) -> str:
        """The layout as JSON text, for programs in other languages to fill a skeleton from."""
        import json

        document = {
            "format": "ptfmt-layout",
            "version": LAYOUT_VERSION,
            "name": self.name,
            "alignment": self.alignment,
            "size": self.size,
            "records": [vars(record) for record in self.records],
            "tensors": {name: vars(place) for name, place in self.tensors.items()},
        }
        return json.dumps(document)

    def __repr__(self) -> str:
        return f"<Layout of {self.size:,} bytes, {len(self._places.names):,} tensors>"


class SetLayout(Layout):
    """That of safetensors, or of shards. `size` is that of all the files, and it has no records."""

    def __init__(self, size: int, places: Callable[[], list[dict[str, TensorPlace]]]) -> None:
        self.name, self.alignment, self.size = "", 1, size
        self.records = []
        self._places_by_file = places

    @functools.cached_property
    def tensors(self) -> dict[str, TensorPlace]:
        return {name: place for file in self._places_by_file() for name, place in file.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return SetLayout, (self.size, [self.tensors].copy)

    def __repr__(self) -> str:
        return f"<Layout of {self.size:,} bytes, {len(self.tensors):,} tensors>"


def part_name(tensor: str, label: str) -> str:
    """What a layout calls a part of a tensor. A tensor that is saved alone has no name."""
    return f"{tensor}.{label}" if tensor else label


def _signs(named: Mapping[str, Any]) -> Iterator[tuple[str, tuple[bool, bool]]]:
    """The few tensors, and parts of tensors, whose stored values differ in sign."""
    if set(map(type, named.values())) == {np.ndarray}:
        return
    for name, tensor in named.items():
        if isinstance(tensor, Tensor):
            if tensor._conj or tensor._neg:
                yield name, (tensor._conj, tensor._neg)
        elif not isinstance(tensor, np.ndarray):
            parts = tensor._parts().items()
            yield from _signs({part_name(name, label): part for label, part in parts})
