"""JSON from a file: parsed under the budget, and with each field checked for its type."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, TypeVar

from .._containers.bundle import Bundle
from .._errors import FETCH_AGAIN, CorruptError
from .._limits import Budget, Steps
from .._text import quote

_T = TypeVar("_T")
_OBJECT_BYTES = 16  # about what one byte of the densest text takes once it is parsed


def parse_json(text: bytes | str, what: str, budget: Budget) -> Any:
    """Bytes may be UTF-8 or UTF-16, with or without a byte order mark."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise CorruptError(f"{what} gives {quote(key)} twice, so readers would disagree on it")
        return made

    budget.spend("object_bytes", _OBJECT_BYTES * len(text), "the memory for objects")
    budget.work(Steps.JSON_PAIR_OF_BYTES * len(text) // 2, "parsing JSON")
    try:
        return json.loads(text, object_pairs_hook=table)
    except CorruptError:
        raise
    except RecursionError:
        raise CorruptError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise CorruptError(f"{what} is not valid JSON ({error})", advice=FETCH_AGAIN) from None


def read_json(bundle: Bundle, name: str) -> Any:
    text = bundle.read(name, "index_bytes")
    return parse_json(text, f"the {bundle.part} {quote(name)}", bundle.inputs.budget)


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
