"""JSON from a file, in which nothing has the promised type until it is checked."""

from __future__ import annotations

from typing import Any, TypeVar

from ..containers.bundle import Bundle
from ..errors import CorruptError
from ..text import quote
from .json_text import parse_json

_T = TypeVar("_T")


def read_json(bundle: Bundle, name: str) -> Any:
    text = bundle.read(name, "index_bytes")
    return parse_json(text, f"the {bundle.part} {quote(name)}", bundle.reading.budget)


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
