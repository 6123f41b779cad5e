"""Builders and the reducer for nested jagged tensors.

torch writes each field twice: as a keyword for the constructor, and again in the state. A tensor
that was opened from such a file is written back in that form. Any other gets only the keywords
that it needs, a form that every release from 2.6 on can load and that needs no further import.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._errors import CorruptError, UnsupportedError
from ..._tensors.dense import Tensor
from ..._tensors.jagged import JaggedTensor, Spelling
from ..._text import quote
from . import known
from .composites import assemble, check_for_saving
from .family import (
    Args,
    BadArguments,
    BuildContext,
    Call,
    Family,
    expect,
)
from .tensors import FLAG, set_state

FAMILY = Family()


_NONE = type(None)
_FIELDS: dict[str, tuple[type, ...]] = {
    "values": (Tensor,),
    "offsets": (Tensor,),
    "lengths": (Tensor, _NONE),
    "_ragged_idx": (int,),
    "_metadata_cache": (dict, _NONE),
    "requires_grad": FLAG,
}
_FIELD_IN_STATE = {
    "_values": "values",
    "_offsets": "offsets",
    "_lengths": "lengths",
    "_ragged_idx": "_ragged_idx",
    "_metadata_cache": "_metadata_cache",
}
_PARTS = ("values", "offsets", "lengths")
_BOUNDS = ("min_seqlen", "max_seqlen")


@FAMILY.builds(known.JAGGED_TENSOR)
@FAMILY.builds_with_state(known.JAGGED_TENSOR)
def _build_from_keywords(context: BuildContext, args: Args, state: Any = None) -> JaggedTensor:
    (fields,) = expect(args, dict)
    built = _build(context, fields, state)
    if context.lossless:
        state_keys = tuple(key for key in state or () if key in _FIELD_IN_STATE)
        cache = fields.get("_metadata_cache")
        built._spelling = Spelling(tuple(fields), state_keys, {} if cache is None else cache)
    return built


@FAMILY.builds(known.JAGGED_CLASS)
@FAMILY.builds_with_state(known.JAGGED_CLASS)
def _build_from_constructor(context: BuildContext, args: Args, state: Any = None) -> JaggedTensor:
    """torch 2.4 has the other fields only in the state."""
    values, offsets = expect(args, Tensor, Tensor)
    return _build(context, {"values": values, "offsets": offsets}, state)


def _build(context: BuildContext, keywords: dict[Any, Any], state: Any) -> JaggedTensor:
    if state is not None and type(state) is not dict:
        raise BadArguments(f"is given {quote(state)} as a jagged tensor's attributes")
    context.charge_copy(state or ())
    context.charge_copy(keywords)
    fields, attrs = dict(keywords), dict(state or {})
    for key in attrs.keys() & _FIELD_IN_STATE:
        value = attrs.pop(key)
        given = fields.setdefault(_FIELD_IN_STATE[key], value)
        if given is not value and not (type(given) is type(value) is int and given == value):
            raise CorruptError(f"the jagged tensor is given two different {key.lstrip('_')}")
    for name, value in {"values": None, "offsets": None, **fields}.items():
        if name not in _FIELDS:
            raise UnsupportedError(f"a jagged tensor has no field {quote(name)} that ptfmt knows")
        if type(value) not in _FIELDS[name]:
            raise CorruptError(f"a jagged tensor cannot have {quote(value)} as its {name}")
    built = assemble(
        context,
        JaggedTensor,
        fields.get("requires_grad", False),
        **{name: fields.get(name) for name in _PARTS},
        ragged_idx=fields.get("_ragged_idx", 1),
        **_cached_bounds(fields.get("_metadata_cache") or {}),
    )
    set_state(context, built, attrs or None)
    return built


def _cached_bounds(cache: dict[Any, Any]) -> dict[str, Any]:
    """A cached length n is a tensor of shape (n, 0), or in torch 2.4 a plain integer."""
    bounds = dict.fromkeys(_BOUNDS)
    for name, value in cache.items():
        if name not in _BOUNDS:
            raise UnsupportedError(f"a jagged tensor caches no {quote(name)} that ptfmt knows")
        bounds[name] = value.shape[0] if type(value) is Tensor and value.ndim else value
    return bounds


def _spelling_of(source: JaggedTensor) -> Spelling | None:
    """The file's spelling, unless the tensor has changed in a way that it cannot say."""
    spelling = source._spelling
    if spelling is None or not set(spelling.field_keys) >= _needed_fields(source).keys():
        return None
    unchanged = _cached_bounds(spelling.cache) == {name: getattr(source, name) for name in _BOUNDS}
    return spelling if unchanged else None


def _needed_fields(source: JaggedTensor) -> dict[str, Any]:
    """Those that differ from the constructor's defaults."""
    bounds = {name: getattr(source, name) for name in _BOUNDS}
    cache = {name: np.empty((n, 0), np.float32) for name, n in bounds.items() if n is not None}
    fields: dict[str, Any] = dict(source._parts())
    if source.ragged_idx != 1:
        fields["_ragged_idx"] = source.ragged_idx
    if cache:
        fields["_metadata_cache"] = cache
    if source.requires_grad:
        fields["requires_grad"] = True
    return fields


def _all_fields(source: JaggedTensor, spelling: Spelling) -> dict[str, Any]:
    return {
        **{name: getattr(source, name) for name in _PARTS},
        "_ragged_idx": source.ragged_idx,
        "_metadata_cache": spelling.cache,
        "requires_grad": bool(source.requires_grad),
    }


def _repeated_fields(source: JaggedTensor) -> dict[str, Any]:
    for name in source._attrs or ():
        if name in _FIELD_IN_STATE:
            raise UnsupportedError(
                f"the attribute {quote(name)} would replace a part of the tensor"
            )
    spelling = _spelling_of(source)
    if spelling is None:
        return {}
    fields = _all_fields(source, spelling)
    return {key: fields[_FIELD_IN_STATE[key]] for key in spelling.state_keys}


@FAMILY.reduces_tensor(JaggedTensor, state=_repeated_fields)
def _reduce_jagged(source: JaggedTensor, requires_grad: bool) -> Call:
    check_for_saving(source)
    source._check_cached_bounds()
    spelling = _spelling_of(source)
    if spelling is None:
        return Call(known.JAGGED_TENSOR, (_needed_fields(source),))
    fields = _all_fields(source, spelling)
    return Call(known.JAGGED_TENSOR, ({key: fields[key] for key in spelling.field_keys},))
