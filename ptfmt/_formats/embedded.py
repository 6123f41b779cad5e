"""Recognising a checkpoint that lies in a field of another, as skorch and Megatron keep them."""

from __future__ import annotations

import zlib
from typing import Any

from .._opaque import Global, Opaque
from .._tree.children import INDEX, compartments
from .._tree.survey import Survey
from . import table
from .table import HEAD, Form, format_of_head

_BYTES_IO = (Global("_io", "BytesIO"), Global("io", "BytesIO"))
_FIRST_RECORDS = (b"/data.pkl", b"/data/0", b".npy")  # torch.save, TorchScript and numpy
_MAKERS = (b"_rebuild_tensor", b"_reconstruct", b"_frombuffer")  # of tensors, and of arrays
_GZIP_START = 4096


def embedded_bytes(value: Any) -> bytes | bytearray | None:
    """The bytes that `value` is, or that a BytesIO holds, if they begin as a checkpoint does."""
    if type(value) is Opaque and value._global in _BYTES_IO and type(Opaque.state(value)) is tuple:
        value = next(iter(Opaque.state(value)), None)
    if type(value) is not bytes and type(value) is not bytearray:
        return None
    return value if _is_checkpoint(_gunzipped_start(value)) else None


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


def may_embed(survey: Survey) -> bool:
    """Whether any value is a checkpoint's bytes. This is much faster than naming the values."""
    for node in [[survey.root], *survey.containers]:
        for kind, members in compartments(node):
            values = members if kind is INDEX else members.values()
            has_bytes = not {bytes, bytearray}.isdisjoint(map(type, values))
            if has_bytes and any(embedded_bytes(value) is not None for value in values):
                return True
    return False
