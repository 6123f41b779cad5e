"""JSON from a file, in which nothing has the promised type until it is checked."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from ..errors import CorruptError
from ..text import quote
from .bundle import Bundle

_T = TypeVar("_T")
_MEMORY_PER_BYTE = 12


def read_json(bundle: Bundle, name: str) -> Any:
    text, place = bundle.read(name, "index_bytes"), f"{bundle.part} {quote(name)}"
    bundle.reading.budget.spend("object_bytes", _MEMORY_PER_BYTE * len(text), "parsing JSON")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise CorruptError("it is not valid JSON: the file is damaged", place=place) from None


def field(node: Any, key: str, kind: type[_T], default: _T | None = None) -> _T:
    """`node[key]`, which must be of `kind`. With a default, it may be absent or null."""
    if type(node) is not dict:
        raise CorruptError(f"its JSON has {quote(node)} where {quote(key)} should be found")
    value: _T | None = node.get(key)
    if value is None and default is not None:
        return default
    if value is None or type(value) is not kind:
        raise CorruptError(f"its JSON has {quote(value)} as {quote(key)}, not a {kind.__name__}")
    return value
