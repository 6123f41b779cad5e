"""Builders for the calls with which other libraries write values that have a usual form too.

Each says which of torch's or numpy's own calls the library's stands for.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..._opaque import Global, Opaque
from ..._storage.storage import Storage
from ..._tensors.dense import Tensor
from . import known
from .family import Args, BuildContext, Declined, Family, Pending, expect
from .known import named_by
from .tensors import FLAG, HOOKS, build_dense, build_from_type

FAMILY = Family()

_FASTAI = ("fastai.torch_core", "fastai2.torch_core")
_DILL = ("dill._dill", "dill.dill")
_NPU = [f"torch_npu.utils.{name}" for name in ("storage", "tensor_methods", "serialization")]

# dill has a name of its own for some types, and calls the rest what Python does.
_DILL_TYPES = {"SetType": "set", "SliceType": "slice", "DictType": "dict", "ObjectType": "object"}
_BUILTIN_TYPES = (
    *("set", "frozenset", "slice", "range", "bytes", "bytearray", "complex"),
    *("bool", "int", "float", "str", "list", "tuple", "dict", "object"),
)
_RANGE = r"range\((-?\d{1,19}), (-?\d{1,19})(?:, (-?\d{1,19}))?\)"


def _in(modules: Iterable[str], name: str) -> list[Global]:
    """A function that has moved between releases."""
    return [Global(module, name) for module in modules]


@FAMILY.builds(*_in(_NPU, "_rebuild_npu_tensor"))
def _build_npu_tensor(context: BuildContext, args: Args) -> Tensor:
    """The last argument is the layout to give it on the device. The bytes are in the usual one."""
    args = expect(args, Storage, int, object, object, FLAG, HOOKS, object, optional=1)
    return build_dense(context, args[0], None, args[1:4], args[4])


@FAMILY.builds(*_in(_FASTAI, "_fa_rebuild_tensor"))
def _build_fastai_tensor(context: BuildContext, args: Args) -> Any:
    return _of_subclass(context, known.TENSOR_V2, args)


@FAMILY.builds(*_in(_FASTAI, "_fa_rebuild_qtensor"))
def _build_fastai_quantized(context: BuildContext, args: Args) -> Any:
    return _of_subclass(context, known.QUANTIZED_TENSOR, args)


def _of_subclass(context: BuildContext, function: Global, args: Args) -> Any:
    """`args` are a class, and then the arguments of one of torch's functions."""
    (subclass,) = expect(args[:1], Opaque)
    return build_from_type(context, (Opaque(function), subclass, args[1:], None))


@FAMILY.builds(
    *_in(["jax._src.array", "jax.experimental.array"], "_reconstruct_array"),
    Global("jax._src.device_array", "reconstruct_device_array"),
)
def _build_jax_array(context: BuildContext, args: Args) -> Any:
    """The last argument only says how its dtype is promoted."""
    *pickled, _ = expect(args, object, object, object, object)
    return _numpy_array(context, *pickled)


@FAMILY.builds(*_in(_DILL, "_create_array"))
def _build_dill_array(context: BuildContext, args: Args) -> Any:
    *pickled, attributes = expect(args, object, object, object, object, optional=1)
    if attributes is not None and (type(attributes) is not dict or attributes):
        raise Declined
    return _numpy_array(context, *pickled)


def _numpy_array(context: BuildContext, function: Any, args: Any, state: Any) -> Any:
    """From the call and the state with which numpy pickles it."""
    maker = named_by(function)
    if maker is None or maker.qualname != "_reconstruct":
        raise Declined
    pending = context.call(function, args)
    if type(pending) is not Pending or pending.finish is None:
        raise Declined
    return pending.finish(state)


@FAMILY.builds(*_in(_DILL, "_load_type"))
def _build_dill_type(context: BuildContext, args: Args) -> Opaque:
    match args:
        case (str(text),) if _DILL_TYPES.get(text, text) in _BUILTIN_TYPES:
            builtin = Global("builtins", _DILL_TYPES.get(text, text))
            if builtin in known.HARMLESS:
                context.list_foreign(builtin)
            return Opaque(builtin)
    raise Declined


@FAMILY.builds(*_in(_DILL, "_eval_repr"))
def _build_dill_singleton(context: BuildContext, args: Args) -> Any:
    """dill would evaluate the text. Here it is only compared with two known forms."""
    text = args[0] if len(args) == 1 and type(args[0]) is str else ""
    if text == "Ellipsis":
        context.list_foreign(known.ELLIPSIS)
        return ...
    bounds = re.fullmatch(_RANGE, text, re.ASCII)
    if bounds is None:
        raise Declined
    context.list_foreign(known.RANGE)
    return context.call(Opaque(known.RANGE), tuple(map(int, bounds.groups("1"))))
