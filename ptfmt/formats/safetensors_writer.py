"""Writing safetensors: the length of a JSON header, the header, and the data with no gaps."""

from __future__ import annotations

import json
from collections.abc import Container

from ..dtype_names import DTYPE_CODES
from ..dtypes import DType
from ..errors import Advice, UnsupportedError, option
from ..files.sink import Sink
from ..storage.view import Shape
from .flat import Appender, Entry, Pieces, is_unicode

_CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}
_METADATA = "__metadata__"
_PAIRS = "float4_e2m1fn_x2"  # torch counts pairs along the last axis, and safetensors values
_LONGEST_HEADER = 100_000_000  # the most that the safetensors library reads


def objection(name: str, dtype: DType, shape: Shape, names: Container[str]) -> str | None:
    """What about a tensor the format cannot hold, if anything."""
    if dtype not in _CODES or (dtype.name == _PAIRS and not shape):
        return dtype.name
    return None if is_unicode(name) and name != _METADATA else "such names"


class Writer:
    def __init__(self, entries: list[Entry], metadata: dict[str, str]) -> None:
        # The widest come first, as in the library's own files, so that every tensor is aligned.
        self._entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
        fields: dict[str, object] = {_METADATA: metadata, **{e.name: None for e in entries}}
        offset = 0
        for entry in self._entries:
            shape = list(entry.shape)
            if entry.dtype.name == _PAIRS:
                shape[-1] *= 2
            extent = [offset, offset := offset + entry.nbytes]
            code = _CODES[entry.dtype]
            fields[entry.name] = {"dtype": code, "shape": shape, "data_offsets": extent}
        text = json.dumps(fields, separators=(",", ":")).encode()
        self._header = text + b" " * (-len(text) % 8)
        if len(self._header) > _LONGEST_HEADER:
            raise UnsupportedError(
                f"{len(entries):,} tensors need a longer header than safetensors allows",
                advice=Advice.naming("write shards, with {}", option("max_shard_size")),
            )

    def write(self, sink: Sink, pieces: Pieces) -> None:
        file = Appender(sink)
        file.write(len(self._header).to_bytes(8, "little") + self._header)
        for entry in self._entries:
            for piece in pieces(entry.name):
                file.write(piece)
        file.flush()
