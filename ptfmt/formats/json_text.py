"""JSON from a file, under the budget and with one reading."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from ..errors import CorruptError
from ..limits import Budget
from ..text import quote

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
    budget.work(len(text) * 3 // 2, "parsing JSON")
    try:
        return json.loads(text, object_pairs_hook=table)
    except CorruptError:
        raise
    except RecursionError:
        raise CorruptError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise CorruptError(f"{what} is not valid JSON ({error}); fetch or copy it again") from None
