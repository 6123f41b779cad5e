"""Writing tensors to the formats that hold only names and dense values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._checkpoint import Checkpoint, limits_of
from .._errors import Advice, UnsupportedError, option
from .._formats.flat import Entry
from .._formats.ranks.partial_file import part_advice
from .._formats.table import Format
from .._io.sink import Sink
from .._io.threads import Meter
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor
from .._tensors.streaming import check_expansion
from .._tensors.ties import sharing, ties
from .._text import quote_all
from .flat_values import TensorValues
from .losses import Losses
from .selection import Chosen, Selection


class FlatPlanner:
    """Plans the safetensors or npz files of one conversion."""

    keeps_ties = False

    def __init__(
        self,
        checkpoint: Checkpoint,
        selection: Selection,
        losses: Losses,
        format: Format,
        *,
        drop_tied: bool,
    ) -> None:
        self._selection = selection
        self._losses = losses
        self._format = format
        self._drop_tied = drop_tied
        self._limits = limits_of(checkpoint)
        self._metadata = {"format": "pt"}  # transformers refuses a file without it.
        if format.name == checkpoint.format == "safetensors":
            self._metadata |= checkpoint.details["metadata"]
        else:
            losses.note_metadata(checkpoint.details)

    def flatten(self, tensors: dict[str, BaseTensor]) -> dict[str, BaseTensor]:
        """The tensors to write. It raises if the format cannot hold them."""
        if self._drop_tied:
            aliases = ties(tensors)
            self._metadata |= aliases  # The safetensors library's save_model puts them there.
            self._losses.aliases += aliases
            tensors = {name: tensor for name, tensor in tensors.items() if name not in aliases}
        _check_holdable(tensors, self._format)
        check_expansion(tensors.values(), self._limits, "the converted data")
        self._losses.note_flags(tensors)
        self._losses.copied += sharing(tensors)
        self._losses.dropped += self._selection.plain_values(in_tensors=True)
        return tensors

    def output(self, chosen: Chosen, path: str) -> FlatOutput:
        return FlatOutput(chosen.tensors, path, self._format, self._metadata)


def _check_holdable(tensors: Mapping[str, BaseTensor], format: Format) -> None:
    """Raise, naming every tensor that the format cannot hold."""
    if not tensors:
        raise UnsupportedError(f"there are no tensors in it, and {format.name} holds nothing else")
    refused: dict[str, list[str]] = {}
    roundable = False
    writer = format.flat_writer()
    reason: str | None
    for name, tensor in tensors.items():
        dtype = tensor._dtype
        if not isinstance(tensor, Tensor):
            reason = f"{kind_of(tensor)} tensors"
        elif tensor.storage._is_empty:
            reason = "tensors with no data"
        else:
            reason = writer.objection(Entry(name, dtype, tensor.shape), tensors)
            roundable |= reason == dtype.name and dtype.kind == "float"
        if reason is not None:
            refused.setdefault(reason, []).append(name)
    if refused:
        found = " or ".join(
            f"{reason} ({quote_all(names, 4)})" for reason, names in refused.items()
        )
        is_any_left = sum(map(len, refused.values())) < len(tensors)
        advice = _advice(roundable, "quantized tensors" in refused, is_any_left)
        part = next((t for t in tensors.values() if kind_of(t) == "dtensor" and t._file), None)
        if part is not None:
            advice = part_advice(str(part._file))
        raise UnsupportedError(f"{format.name} cannot hold {found}", advice=advice)


def _advice(roundable: bool, quantized: bool, is_any_left: bool) -> Advice | str:
    ways = {}
    if quantized:
        ways["make them floats with {}, "] = "dequantize=True", "--dequantize"
    if roundable:
        ways["widen them with {}, "] = option("dtype")
    if is_any_left:
        ways["leave them out with {}, "] = option("exclude")
    if not ways:
        return "write a .pt"
    return Advice.naming("".join(ways) + "or write a .pt", *ways.values())


class FlatOutput:
    """One file of tensors that the format is known to hold."""

    def __init__(
        self, tensors: Mapping[str, Any], path: str, format: Format, metadata: dict[str, str]
    ) -> None:
        self.path = path
        self._tensors: Mapping[str, Tensor] = tensors
        entries = [Entry(name, tensor._dtype, tensor.shape) for name, tensor in tensors.items()]
        self.nbytes = sum(entry.nbytes for entry in entries)
        self._writer = format.flat_writer()(entries, metadata)

    def write(self, sink: Sink, meter: Meter) -> None:
        sink.expect(self.nbytes)
        self._writer.write(sink, TensorValues(self._tensors, meter))
