"""The files that `create` is to write. Those of a set are planned by `convert`'s own steps."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from .._bridge import from_torch
from .._checkpoint import budget_of, survey_of
from .._convert.outputs import FlatOutput, PtOutput, write_draft
from .._convert.planning import OutputForm, plan_files
from .._convert.rows import plain_part, read_table, wrap_arrays
from .._convert.sources import opened
from .._errors import Advice, RequestError, UnsupportedError
from .._filling.archives import zip_structure
from .._filling.ledger import Entry, Ledger
from .._filling.regions import regions_of
from .._formats.flat import Appender
from .._formats.safetensors import SafetensorsWriter
from .._io.crc import crc32
from .._io.sink import Sink
from .._io.threads import Meter
from .._layout import Layout, TensorPlace
from .._save import Draft
from .._storage.arrays import bytes_of
from .._storage.storage import Storage
from .._storage.view import c_strides
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor, dense_parts
from .._tensors.streaming import chunks
from .._tensors.tensor_like import is_tensor_like
from .._text import quote
from .._tree.children import is_container
from .._zip.records import PICKLE


class Blank(Protocol):
    """One planned file. A slot is the index of a zip record, or in safetensors an offset."""

    shard: str  # its name, or "" if it is the only file
    size: int
    structure: int  # as in its journal
    reserved: list[int]  # slots
    given: dict[int, Any]  # the values of the other slots
    nbytes: int  # of those

    def write(self, sink: Sink, meter: Meter) -> dict[int, int]:
        """Gives the CRCs that the file itself has no place for."""

    def places(self, path: str) -> dict[str, TensorPlace]: ...

    def tensor_at(self, slot: int) -> str | None: ...


class Blanks(NamedTuple):
    files: list[Blank]
    index_text: bytes | None  # None unless they are shards
    notes: list[str]


def is_reserved(payload: object) -> bool:
    return type(payload) is Storage and payload.nbytes > 0 and not payload.has_data


def pieces_of(value: Any) -> Iterator[memoryview]:
    """The bytes of one of a blank's `given` values."""
    if isinstance(value, Storage):
        return value._stream()
    arrays = chunks(value) if isinstance(value, Tensor) else [value]
    return (bytes_of(array).data for array in arrays)


def plan_set(obj: Any, target: OutputForm) -> Blanks:
    """safetensors, whole or in shards, or shards of .pt."""
    if target.format.name == "npz":
        raise RequestError("a skeleton is .pt or .safetensors; convert it once it is sealed")
    tree = from_torch(obj, allow_reserved=True, reserve_meta=True)
    if not (is_container(tree) or is_tensor_like(tree)):
        raise UnsupportedError(f"expected a tree of tensors, such as a dict, not {quote(obj)}")
    with opened(tree, True, None, None) as checkpoint:
        budget, survey = budget_of(checkpoint), survey_of(checkpoint)
        survey, reduced = plain_part(survey, (), budget) if target.is_pt else (survey, [])
        table = read_table(checkpoint, survey, budget, reduced, lambda path: False)
        wrap_arrays(table)
        planned = plan_files(table, target, is_renamed=False)
    files: list[Blank] = []
    homes: dict[str, Hashable] = {}  # Tensors with one home share their bytes in the files too.
    for output in planned.outputs:
        name = "" if planned.index is None else os.path.basename(output.path)
        if isinstance(output, PtOutput):
            files.append(PtBlank(name, output.draft))
            homes |= dict.fromkeys(output.draft.named, name)
        elif isinstance(output, FlatOutput) and isinstance(output.writer, SafetensorsWriter):
            files.append(SafetensorsBlank(name, output.tensors, output.writer))
            homes |= {tensor: tensor for tensor in output.tensors}
    tensors = [(row.name, row.value) for row in table.tensors() if row.name in homes]
    _refuse_copies(tensors, homes, target)
    return Blanks(files, planned.index and planned.index.text, table.sentences())


def _refuse_copies(
    tensors: Iterable[tuple[str, BaseTensor]], homes: Mapping[str, Hashable], target: OutputForm
) -> None:
    """Reserved elements that are shared cannot be stored twice: a fill would reach only one."""
    groups: dict[Hashable, list[tuple[str, Tensor]]] = {}
    for name, tensor in tensors:
        for part in dense_parts(tensor):
            groups.setdefault(part.storage._identity, []).append((name, part))
    for group in groups.values():
        if len(group) == 1 or not is_reserved(group[0][1].storage):
            continue
        ledger = Ledger(group[0][1].storage.nbytes)
        for number, (name, part) in enumerate(group):
            for region in regions_of(part._view):
                for fill in ledger.fills_in(region):
                    other, earlier = group[fill.clock]
                    if homes[other] != homes[name]:
                        raise _copied(other, name, earlier._view == part._view, target)
                ledger.add(Entry(number, False, region))


def _copied(first: str, second: str, is_tie: bool, target: OutputForm) -> UnsupportedError:
    advice: Advice | str = "reserve each by itself, or make one .pt file"
    if is_tie and not target.is_pt:
        advice = Advice.naming("pass {} to keep only the first", ("drop_tied=True", "--drop-tied"))
    return UnsupportedError(
        f"{quote(first)} and {quote(second)} {'are tied' if is_tie else 'share elements'}, but "
        "would be stored apart, so one fill would have to reach two places",
        advice=advice,
    )


class PtBlank:
    def __init__(self, shard: str, draft: Draft) -> None:
        plan = draft.plan
        self.shard, self.size = shard, plan.size
        pickle = draft.leading[PICKLE]
        self.structure = zip_structure(plan.headers, plan.sizes, plan.names[0], pickle)
        self.given: dict[int, Any] = dict(enumerate(draft.keys.payloads, len(draft.leading)))
        self.reserved = [slot for slot, payload in self.given.items() if is_reserved(payload)]
        for slot in self.reserved:
            del self.given[slot]
        self.nbytes = sum(plan.sizes[slot] for slot in self.given)
        self.layout: Layout = draft.layout
        self._draft = draft

    def write(self, sink: Sink, meter: Meter) -> dict[int, int]:
        write_draft(self._draft, self.nbytes, sink, meter)
        return {}

    def places(self, path: str) -> dict[str, TensorPlace]:
        return self.layout._at(path).tensors

    def tensor_at(self, slot: int) -> str | None:
        record = self.layout.records[slot].name
        return next((n for n, place in self.layout.tensors.items() if place.record == record), None)


class SafetensorsBlank:
    def __init__(
        self, shard: str, tensors: Mapping[str, Tensor], writer: SafetensorsWriter
    ) -> None:
        self.shard = shard
        self.size, self.structure = writer.size, crc32(writer.head)
        self._head, self._offsets, self._tensors = writer.head, writer.offsets, tensors
        self._names = {at: name for name, at in writer.offsets.items() if tensors[name].nbytes}
        stored = {slot: tensors[name] for slot, name in self._names.items()}
        self.reserved = [slot for slot, tensor in stored.items() if is_reserved(tensor.storage)]
        self.given: dict[int, Any] = {
            slot: t for slot, t in stored.items() if not is_reserved(t.storage)
        }
        self.nbytes = sum(tensor.nbytes for tensor in self.given.values())

    def write(self, sink: Sink, meter: Meter) -> dict[int, int]:
        sink.write_at(self.size - 1, b"\0")
        sink.write_at(0, self._head)
        crcs = dict.fromkeys(self.given, 0)
        for slot, tensor in self.given.items():
            out = Appender(sink, slot)
            for piece in pieces_of(tensor):
                crcs[slot] = crc32(piece, crcs[slot])
                meter.advance(out.write(piece))
            out.flush()
        return crcs

    def places(self, path: str) -> dict[str, TensorPlace]:
        return {
            name: TensorPlace(
                record=name,
                offset=self._offsets[name],
                nbytes=tensor.nbytes,
                dtype=tensor._dtype.name,
                itemsize=tensor._dtype.itemsize,
                shape=tensor.shape,
                stride=c_strides(tensor.shape),
                path=path,
            )
            for name, tensor in self._tensors.items()
        }

    def tensor_at(self, slot: int) -> str | None:
        return self._names[slot]
