"""Which of the things that a pickled module holds are in its `state_dict`, and under what names.

An `nn.Module` says so in its tables, and a TorchScript module in the declaration of its class.
torch's quantized modules keep their weights in other places, and those are known here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._opaque import COMPILED, MODULE_TABLES, Global, Opaque
from .._tensors.tensor_like import is_tensor_like
from .._values import DICTS, SETS

SCRIPT_OBJECT = Global("torch", "ScriptObject")
"""How Python pickles an object of one of torch's C++ classes: its state, and the class's name."""

_QUANTIZED = re.compile(r"(__torch__\.)?torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.")

# What the items are called, for the classes whose state is a tuple.
_CONVOLUTION = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "transposed"),
    *("output_padding", "groups", "padding_mode", "weight", "bias", "scale", "zero_point"),
    "training",
)
_EARLY_PACKED_LINEAR = ("weight", "bias", "training", "dtype")


class Module(NamedTuple):
    """The first four are in the order of the `state_dict`, and the last two are not in it."""

    parameters: Mapping[Any, Any]
    buffers: Mapping[Any, Any]
    additions: Mapping[Any, Any]  # The class puts these in by itself.
    submodules: Mapping[Any, Any]
    unsaved_buffers: Mapping[Any, Any]
    fields: Mapping[Any, Any]


def module_of(node: Opaque) -> Module | None:
    """None unless `node` is a module whose state has a form that is known."""
    fields = node._fields()
    if _has_module_tables(fields):
        module = _from_tables(fields)
    elif node._global == COMPILED and node._has_fields_in_args:
        return Module({}, {}, {}, fields, {}, {})
    elif type(Opaque.state(node)) is tuple:
        return _from_tuple(node, Opaque.state(node))
    elif is_script_module(node) and type(Opaque.state(node)) is dict:
        module = _from_declaration(node, fields)
    else:
        return None
    return _with_additions(node, module) if is_quantized(node) else module


def is_module(node: Opaque) -> bool:
    """Whether an object is an `nn.Module`, or anything of TorchScript's."""
    if node._global.module.startswith("__torch__") or _has_module_tables(node._fields()):
        return True
    return module_of(node) is not None


def is_script_module(value: Any) -> bool:
    if type(value) is not Opaque or value._making != "new" or value._callee is None:
        return False
    if not value._global.module.startswith("__torch__") or is_native_object(value):
        return False
    declaration = value._callee._declaration
    return declaration is None or declaration.is_module


def is_native_object(node: Opaque) -> bool:
    """Whether it is of one of torch's C++ classes, as TorchScript pickles those."""
    return node._global.module.startswith("__torch__.torch.classes.")


def is_quantized(node: Opaque) -> bool:
    return _QUANTIZED.match(node._global.module) is not None


def _has_module_tables(fields: Mapping[Any, Any]) -> bool:
    return all(type(fields.get(name)) in DICTS for name in MODULE_TABLES)


def _without(table: Mapping[Any, Any], *taken: Any) -> dict[Any, Any]:
    """A copy of `table` that lacks the keys in each of `taken`."""
    rest = dict(table)
    for keys in taken:
        for key in keys:
            rest.pop(key, None)
    return rest


def _from_tables(fields: Mapping[Any, Any]) -> Module:
    parameters, buffers, submodules = (fields[name] for name in MODULE_TABLES)
    unsaved = {}
    names = fields.get("_non_persistent_buffers_set")
    if type(names) in SETS and names:
        unsaved = {name: value for name, value in buffers.items() if name in names}
        buffers = _without(buffers, unsaved)
    return Module(parameters, buffers, {}, submodules, unsaved, _without(fields, MODULE_TABLES))


def _from_declaration(node: Opaque, fields: Mapping[Any, Any]) -> Module:
    """Early releases declare no buffers, since every tensor but a parameter was one."""
    declaration = node._callee._declaration if node._callee else None
    tensors = {name: value for name, value in fields.items() if is_tensor_like(value)}
    parameters = {}
    if declaration is not None:
        parameters = {name: t for name, t in tensors.items() if name in declaration.parameters}
    buffers = _without(tensors, parameters)
    if declaration is not None and declaration.buffers is not None:
        buffers = {name: t for name, t in buffers.items() if name in declaration.buffers}
    submodules = {name: value for name, value in fields.items() if is_script_module(value)}
    rest = _without(fields, parameters, buffers, submodules)
    return Module(parameters, buffers, {}, submodules, {}, rest)


def _from_tuple(node: Opaque, state: tuple[Any, ...]) -> Module | None:
    """A convolution is known by its state, which the classes derived from it have too."""
    from .._tensors.quantized import QuantizedTensor  # Every load imports this module.

    names: tuple[str, ...]
    saved: tuple[str, ...]
    if len(state) in (14, 15) and type(state[9]) is str and type(state[10]) is QuantizedTensor:
        names, saved = _CONVOLUTION, ("weight", "bias", "scale", "zero_point")
    elif len(state) in (3, 4) and _is_packed_linear(node) and is_tensor_like(state[0]):
        names, saved = _EARLY_PACKED_LINEAR, ("dtype", "weight", "bias")
    else:
        return None
    fields = dict(zip(names, state, strict=False))
    return _adding(Module({}, {}, {}, {}, {}, fields), *saved)


def _is_packed_linear(node: Opaque) -> bool:
    return node._global.qualname == "LinearPackedParams" and is_quantized(node)


def _adding(module: Module, *names: str, **unpacked: Any) -> Module:
    """`module` with some of its fields among its additions: as they are, or `unpacked`."""
    additions = {name: module.fields[name] for name in names if name in module.fields} | unpacked
    return module._replace(additions=additions, fields=_without(module.fields, additions))


def _with_additions(node: Opaque, module: Module) -> Module:
    name, fields = node._global.qualname, module.fields
    if ".reference." in node._global.module:
        return _adding(module, "weight_qscheme", "weight_dtype")
    if name == "LinearPackedParams":
        match _native_state(fields.get("_packed_params")):
            case tuple((_, _)) as weight_and_bias:
                return _adding(module, "dtype", _packed_params=weight_and_bias)
    elif name == "EmbeddingPackedParams":
        match _native_state(fields.get("_packed_weight")):
            case (int(), [weight], [], [int()]):
                return _adding(module, "dtype", _packed_weight=weight)
    elif name == "QFunctional" or name.startswith("Linear"):
        return _adding(module, "scale", "zero_point")
    elif name == "PackedParameter":
        return _adding(module, "param")
    elif name.endswith("Cell"):
        return _adding(module, "_packed_weight_ih", "_packed_weight_hh")
    return module


def _native_state(value: Any) -> Any:
    """The state of an object of one of torch's C++ classes, if it holds nothing else."""
    if (
        type(value) is not Opaque
        or Opaque.args(value)
        or Opaque.list_items(value)
        or Opaque.dict_items(value)
    ):
        return None
    if is_native_object(value):
        return Opaque.state(value)
    match Opaque.state(value):
        case (state, str()) if value._global == SCRIPT_OBJECT:
            return state
    return None
