"""Builders for the calls with which other libraries write values that have a usual form too."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ..._opaque import Global, Opaque
from ..._storage.storage import Storage
from ..._tensors.dense import Tensor
from . import known
from .family import Args, BuildContext, Family, Pending, expect, inert
from .known import named_by
from .tensors import FLAG, HOOKS, build_dense

FAMILY = Family()

_NPU_MODULES = ("storage", "tensor_methods", "serialization")  # It has moved between releases.

# dill has a name of its own for some types, and calls the rest what Python does.
_DILL_TYPES = {"SetType": "set", "SliceType": "slice", "DictType": "dict", "ObjectType": "object"}
_BUILTIN_TYPES = (
    *("set", "frozenset", "slice", "range", "bytes", "bytearray", "complex"),
    *("bool", "int", "float", "str", "list", "tuple", "dict", "object"),
)
_RANGE = r"range\((-?\d{1,19}), (-?\d{1,19})(?:, (-?\d{1,19}))?\)"


@FAMILY.builds(*(Global(f"torch_npu.utils.{m}", "_rebuild_npu_tensor") for m in _NPU_MODULES))
def _build_npu_tensor(context: BuildContext, args: Args) -> Tensor:
    """The last argument is the layout to give it on the device. The bytes are in the usual one."""
    args = expect(args, Storage, int, object, object, FLAG, HOOKS, object, optional=1)
    return build_dense(context, args[0], None, args[1:4], args[4])


def _build_dill_array(name: Global, context: BuildContext, args: Args) -> Any:
    """dill puts numpy's call and its state into one call, with any attributes last."""
    function, inner_args, state, attributes = expect(
        args, object, object, object, object, optional=1
    )
    maker = named_by(function)
    has_attributes = attributes is not None and (type(attributes) is not dict or bool(attributes))
    if maker is None or maker.qualname != "_reconstruct" or has_attributes:
        return inert(context, name, args)
    pending = context.call(function, inner_args)
    if type(pending) is not Pending or pending.finish is None:
        return inert(context, name, args)
    return pending.finish(state)


def _build_dill_type(name: Global, context: BuildContext, args: Args) -> Opaque:
    match args:
        case (str(text),) if _DILL_TYPES.get(text, text) in _BUILTIN_TYPES:
            builtin = Global("builtins", _DILL_TYPES.get(text, text))
            if builtin in known.HARMLESS:
                context.list_foreign(builtin)
            return Opaque(builtin)
    return inert(context, name, args)


def _build_dill_singleton(name: Global, context: BuildContext, args: Args) -> Any:
    """dill would evaluate the text. Here it is only compared with two known forms."""
    text = args[0] if len(args) == 1 and type(args[0]) is str else ""
    if text == "Ellipsis":
        context.list_foreign(known.ELLIPSIS)
        return ...
    bounds = re.fullmatch(_RANGE, text, re.ASCII)
    if bounds is None:
        return inert(context, name, args)
    context.list_foreign(known.RANGE)
    return context.call(Opaque(known.RANGE), tuple(map(int, bounds.groups("1"))))


for _module in ("dill._dill", "dill.dill"):
    for _name, _builder in {
        Global(_module, "_create_array"): _build_dill_array,
        Global(_module, "_load_type"): _build_dill_type,
        Global(_module, "_eval_repr"): _build_dill_singleton,
    }.items():
        FAMILY.builders[_name] = partial(_builder, _name)
