"""The attributes that `torch._dynamo.mark_dynamic` and its relatives leave on a tensor.

They are hints to a compiler, so nothing here raises: a mark that makes no sense is not a mark.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from .._opaque import Opaque


class Mark(NamedTuple):
    """What one dimension was marked as, with the bounds on its size if any were given."""

    kind: str  # "static", "maybe_dynamic", "dynamic" or "unbacked"
    min: int | None = None
    max: int | None = None


# Where a dimension has several marks, the later one here is the one that counts.
_KINDS = {
    "_dynamo_static_indices": "static",
    "_dynamo_propagated_dynamic_indices": "maybe_dynamic",  # on jagged tensors, after torch 2.9
    "_dynamo_weak_dynamic_indices": "maybe_dynamic",
    "_dynamo_dynamic_indices": "dynamic",
    "_dynamo_unbacked_indices": "unbacked",
    "_dynamo_strict_unbacked_indices": "unbacked",
}

MARK_ATTRIBUTES = frozenset(_KINDS) | {
    "_dynamo_dynamic_range",
    "_dynamo_unbacked_bounds",
    "_dynamo_hint_overrides",
    "_dynamo_shape_ids",
    "_dynamo_static_input_type",
    "_specialize_on",
    "_has_dynamo_dim_marking",
}

_MAX_MEMBERS = 256  # A file may give many tensors one huge set as an attribute.


def read_marks(attrs: Mapping[str, Any], ndim: int) -> dict[int, Mark]:
    """The marked dimensions, in order. A negative one counts from the end."""
    ranges = _dynamic_bounds(attrs)
    bounds = {"maybe_dynamic": ranges, "dynamic": ranges, "unbacked": _unbacked_bounds(attrs)}
    marks = {}
    for attribute, kind in _KINDS.items():
        for dim in _members(attrs.get(attribute)):
            if type(dim) is int and -ndim <= dim < ndim:
                marks[dim % ndim] = Mark(kind, *bounds.get(kind, {}).get(dim, ()))
    return dict(sorted(marks.items()))


def _dynamic_bounds(attrs: Mapping[str, Any]) -> dict[int, tuple[int | None, int | None]]:
    found: dict[int, tuple[int | None, int | None]] = {}
    for span in _members(attrs.get("_dynamo_dynamic_range")):
        state = Opaque.state(span) if type(span) is Opaque else None
        if isinstance(state, dict):  # up to torch 2.9
            state = [state.get(name) for name in ("dim", "min", "max")]
        if type(state) is list and len(state) == 3 and type(state[0]) is int:
            # Marking a dimension twice leaves two ranges, and both hold.
            low, high = found.get(state[0], (None, None))
            found[state[0]] = _tightest(max, low, state[1]), _tightest(min, high, state[2])
    return found


def _unbacked_bounds(attrs: Mapping[str, Any]) -> dict[int, tuple[int | None, int | None]]:
    table = attrs.get("_dynamo_unbacked_bounds")
    if not isinstance(table, dict):
        return {}
    return {
        dim: (_tightest(max, pair[0]), _tightest(min, pair[1]))
        for dim, pair in islice(table.items(), _MAX_MEMBERS)
        if type(pair) in (tuple, list) and len(pair) == 2
    }


def _tightest(choose: Any, *bounds: Any) -> int | None:
    tightest: int | None = choose((bound for bound in bounds if type(bound) is int), default=None)
    return tightest


def _members(value: Any) -> Any:
    if not isinstance(value, (set, frozenset, list, tuple)):
        return ()
    return islice(value, _MAX_MEMBERS)
