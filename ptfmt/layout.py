"""Where everything lies in a saved file."""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass

from .archive.planner import Plan
from .model.view import View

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
    """One dense tensor. `offset` is that of its first element, and `stride` counts elements."""

    record: str
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Layout:
    """The offsets in a file, from the start of the archive. `save`, `plan` and `create` give one.

    A sparse, quantized or nested tensor appears as its parts, such as "name.values". A meta
    tensor has no place, and does not appear.
    """

    def __init__(self, plan: Plan, first_storage: int, placed: dict[str, tuple[int, View]]) -> None:
        self.name = plan.name
        self.alignment = plan.alignment
        self.size = plan.size
        self._plan = plan
        self._first_storage = first_storage
        self._placed = placed  # name -> storage key and view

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
        for name, (key, view) in self._placed.items():
            start = self._plan.offsets[self._first_storage + key]
            offset = start + view.offset * view.dtype.itemsize
            geometry = view.dtype.name, view.shape, view.stride
            places[name] = TensorPlace(f"data/{key}", offset, view.nbytes, *geometry)
        return places

    def to_json(self) -> str:
        """The layout as JSON text, for programs in other languages to fill a skeleton from."""
        import json

        document = {
            "format": "ptfmt-layout",
            "version": LAYOUT_VERSION,
            "name": self.name,
            "alignment": self.alignment,
            "size": self.size,
            "records": [asdict(record) for record in self.records],
            "tensors": {name: asdict(place) for name, place in self.tensors.items()},
        }
        return json.dumps(document)

    def __repr__(self) -> str:
        return f"<Layout of {self.size:,} bytes, {len(self._placed):,} tensors>"
