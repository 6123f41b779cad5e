"""Writing tensors to the formats that hold only names and dense values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..dtypes import DType
from ..errors import Advice, UnsupportedError, option
from ..files.sink import Sink
from ..files.transfer import Meter
from ..formats import npz_writer, safetensors_writer
from ..formats.flat import Entry
from ..storage.arrays import bytes_of
from ..storage.storage import EmptyStore
from ..tensors.base import BaseTensor, kind_of
from ..tensors.dense import Tensor
from ..tensors.rounding import Rounder
from ..tensors.streaming import Streamer
from ..text import quote_all
from .compaction import rounded_chunks

_WRITERS: dict[str, Any] = {"safetensors": safetensors_writer, "npz": npz_writer}


def check_holdable(tensors: Mapping[str, BaseTensor], format: str, rounder: Rounder | None) -> None:
    """Raise, naming every tensor that the format cannot hold."""
    if not tensors:
        raise UnsupportedError(f"there are no tensors in it, and {format} holds nothing else")
    refused: dict[str, list[str]] = {}
    roundable = False
    for name, tensor in tensors.items():
        dtype = _written_dtype(tensor, rounder)
        if not isinstance(tensor, Tensor):
            reason = f"{kind_of(tensor)} tensors"
        elif type(tensor.storage._store) is EmptyStore:
            reason = "tensors with no data"
        else:
            reason = _WRITERS[format].objection(name, dtype, tensor.shape, tensors)
            roundable |= reason == dtype.name and dtype.kind == "float"
        if reason is not None:
            refused.setdefault(reason, []).append(name)
    if refused:
        found = " or ".join(
            f"{reason} ({quote_all(names, 4)})" for reason, names in refused.items()
        )
        template, terms = "leave them out with {}, or write a .pt", [option("exclude")]
        if roundable:
            template, terms = "widen them with {}, " + template, [option("dtype"), *terms]
        advice = Advice.naming(template, *terms)
        raise UnsupportedError(f"{format} cannot hold {found}", advice=advice)


def _written_dtype(tensor: BaseTensor, rounder: Rounder | None) -> DType:
    rounded = rounder is not None and rounder.changes(tensor._dtype)
    return rounder.dtype if rounded and rounder else tensor._dtype


class FlatOutput:
    """One file of tensors that have passed `check_holdable`."""

    def __init__(
        self,
        tensors: Mapping[str, Any],
        path: str,
        format: str,
        rounder: Rounder | None,
        metadata: dict[str, str],
    ) -> None:
        self.path = path
        self._tensors: Mapping[str, Tensor] = tensors
        self._rounder = rounder
        entries = [Entry(name, _written_dtype(t, rounder), t.shape) for name, t in tensors.items()]
        self.nbytes = sum(entry.nbytes for entry in entries)
        self._writer = _WRITERS[format].Writer(entries, metadata)

    def write(self, sink: Sink, meter: Meter) -> None:
        streamer = Streamer()

        def pieces(name: str) -> Iterator[memoryview]:
            for chunk in rounded_chunks(streamer, self._tensors[name], self._rounder):
                yield bytes_of(chunk).data
                meter.advance(chunk.nbytes)

        self._writer.write(sink, pieces)
