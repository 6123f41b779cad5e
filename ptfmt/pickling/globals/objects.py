"""Builders for the helpers through which other picklers spell ordinary objects."""

from __future__ import annotations

from typing import Any

from ...opaque import Global, Opaque
from ...storage.storage import Storage
from ...text import quote
from ..read.context import BadArguments, Context, expect
from .known import builds, named_by

Args = tuple[Any, ...]

_RECONSTRUCTOR = Global("copyreg", "_reconstructor")
_JIT = "torch.jit._pickle"


def inert(context: Context, name: Global, args: Args, state: Any = None) -> Opaque:
    """What a builder gives for a call that it declines: the same as if there were no builder."""
    context.note_foreign(name)
    made = Opaque(name)._called("call", args)
    made.state, made._has_state, made._origins = state, state is not None, context.origins
    return made


@builds(_RECONSTRUCTOR)
def _build_instance(context: Context, args: Args) -> Any:
    """Protocols 0 and 1 have no NEWOBJ. `value` is the object as its built-in base class."""
    kind, base, value = expect(args, Opaque, Opaque, object)
    if named_by(kind) == _RECONSTRUCTOR:
        raise BadArguments("needs a class")
    if named_by(base) == Global("builtins", "object"):
        return context.call(kind, (), "new")
    if type(value) not in (dict, list):
        return context.call(kind, value if type(value) is tuple else (value,), "new")
    made = context.call(kind, (), "new")
    if type(made) is not Opaque:
        raise BadArguments(f"cannot put items into {quote(made)}")
    context.charge_copy(value)
    if type(value) is dict:
        made.dict_items = dict(value)
    else:
        made.list_items = list(value)
    return made


@builds(*(Global(_JIT, f"build_{kind}list") for kind in ("int", "double", "bool", "tensor")))
def _build_typed_list(context: Context, args: Args) -> Any:
    return expect(args, list)[0]


@builds(Global(_JIT, "restore_type_tag"))
def _build_tagged(context: Context, args: Args) -> Any:
    return expect(args, (list, dict), str)[0]


@builds(Global("torch.storage", "_load_from_bytes"))
def _build_inline_storage(context: Context, args: Args) -> Storage:
    """Outside `torch.save`, a storage is pickled as a whole checkpoint of itself."""
    (data,) = expect(args, bytes)
    storage = context.read_nested(data)
    if type(storage) is not Storage:
        raise BadArguments(f"should hold a storage, but holds {quote(storage)}")
    return storage
