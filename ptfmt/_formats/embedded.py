"""Recognising a checkpoint that lies in a field of another, as skorch and Megatron keep them."""

from __future__ import annotations

import zlib
from typing import Any

from .._opaque import Global, Opaque
from .._tree.children import INDEX, compartments
from .._tree.survey import Survey
from . import table
from .table import HEAD, Form, format_of_head

_BYTES = frozenset({bytes, bytearray})
_BYTES_IO = (Global("_io", "BytesIO"), Global("io", "BytesIO"))
_FIRST_RECORDS = (b"/data.pkl", b"/data/0", b".npy")  # torch.save, TorchScript and numpy
_MAKERS = (b"_rebuild_tensor", b"_reconstruct", b"_frombuffer")  # of tensors, and of arrays
_GZIP_START = 4096


def bytes_in(value: Any) -> bytes | bytearray | None:
    """The bytes that `value` is, or that a BytesIO holds."""
    if type(value) is Opaque and value._global in _BYTES_IO and type(Opaque.state(value)) is tuple:
        value = next(iter(Opaque.state(value)), None)
    return value if type(value) in _BYTES else None


def embedded_bytes(value: Any) -> bytes | bytearray | None:
    """`bytes_in`, if they are a checkpoint. It may search them all, so loops use `embedded_ids`."""
    data = bytes_in(value)
    return data if data is not None and _is_checkpoint(_gunzipped_start(data)) else None


def embedded_ids(survey: Survey) -> set[int]:
    """The ids of the values that hold a checkpoint. Bytes that are shared are searched once."""
    found: dict[int, bytes | bytearray] = {}
    for node in [[survey.root], *survey.containers]:
        if type(node) is Opaque and (data := bytes_in(node)) is not None:
            found[id(node)] = data
        for kind, members in compartments(node):
            values = members if kind is INDEX else members.values()
            if not _BYTES.isdisjoint(map(type, values)):
                found.update((id(value), value) for value in values if type(value) in _BYTES)
    distinct = {id(data): data for data in found.values()}
    checkpoints = {key for key, data in distinct.items() if embedded_bytes(data) is not None}
    return {key for key, data in found.items() if id(data) in checkpoints}


def _gunzipped_start(data: bytes | bytearray) -> bytes | bytearray:
    """The start of what gzip holds, and any other bytes as they are."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return zlib.decompressobj(wbits=31).decompress(data[:_GZIP_START], _GZIP_START)
    except zlib.error:
        return b""


def _is_checkpoint(data: bytes | bytearray) -> bool:
    head = bytes(data[:HEAD])
    format = format_of_head(head)
    if format is table.ZIP_ARCHIVE:
        return any(name in head for name in _FIRST_RECORDS)
    if format is table.PLAIN_PICKLE:
        return any(name in data for name in _MAKERS)
    return format is not None and format.form is Form.FILE
