"""The TorchScript of torch 1.0 to 1.2, in which `model.json` describes modules and tensors."""

from __future__ import annotations

from typing import Any

from ..containers.bundle import Bundle
from ..dtypes import DTYPES
from ..errors import CorruptError, UnsupportedError
from ..pickling.globals.tensors import build_dense
from ..tensors.dense import Tensor
from ..text import quote
from .json_fields import field, read_json
from .torchscript import CONSTANTS, ScriptContext

_DTYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT16": "float16",
    **{name.upper(): name for name in ("int8", "int16", "int32", "int64", "uint8", "bool")},
}


def read_model_json(bundle: Bundle, context: ScriptContext) -> dict[str, Any]:
    """The modules as nested dicts. A tensor that none of them has is a constant."""
    model = read_json(bundle, "model.json")
    context.tensors = [_tensor(bundle, context, spec) for spec in field(model, "tensors", list, [])]
    attributes = context.read(bundle, "attributes") if "attributes.pkl" in bundle else ()
    if type(attributes) not in (list, tuple):
        raise CorruptError(f"attributes.pkl holds {quote(attributes)}, not a sequence")
    root: dict[str, Any] = {}
    waiting = [(field(model, "mainModule", dict), root)]
    while waiting:
        module, members = waiting.pop()
        for entry in field(module, "parameters", list, []):
            _add(members, entry, context.tensor(_integer(field(entry, "tensorId", str, "0"))))
        for entry in field(module, "attributes", list, []):
            number = _integer(field(entry, "id", str, "0"))
            if number >= len(attributes):
                raise CorruptError(f"attributes.pkl has no attribute with the number {number}")
            if number >= 0:  # the others are in the module's own state
                _add(members, entry, attributes[number])
        for entry in field(module, "submodules", list, []):
            waiting.append((entry, _add(members, entry, {})))
    tensors = enumerate(context.tensors)
    constants = {f"c{number}": tensor for number, tensor in tensors if number not in context.used}
    if constants:
        _add(root, {"name": CONSTANTS}, constants)
    return root


def _add(members: dict[str, Any], entry: Any, value: Any) -> Any:
    name = field(entry, "name", str)
    if name in members:
        raise CorruptError(f"a module has two members named {quote(name)}")
    members[name] = value
    return value


def _tensor(bundle: Bundle, context: ScriptContext, spec: Any) -> Tensor:
    code = field(spec, "dataType", str)
    if code not in _DTYPES or field(spec, "isQuantized", bool, False):
        raise UnsupportedError(
            f"ptfmt cannot read a {quote(code)} or quantized tensor from TorchScript this old; "
            "load and save the module with torch 1.4"
        )
    dtype, key = DTYPES[_DTYPES[code]], field(field(spec, "data", dict), "key", str)
    storage = bundle.storage(key, dtype, field(spec, "device", str, "cpu"))
    shape, stride = ([*map(_integer, field(spec, part, list, []))] for part in ("dims", "strides"))
    geometry = _integer(field(spec, "offset", str, "0")), shape, stride
    return build_dense(context, storage, dtype, geometry, field(spec, "requiresGrad", bool, False))


def _integer(text: Any) -> int:
    """The JSON of protocol buffers has 64-bit integers as strings."""
    digits = text.removeprefix("-") if type(text) is str else ""
    if not (digits.isascii() and digits.isdigit()) or len(digits) > 19:
        raise CorruptError(f"model.json has {quote(text)} in place of an integer")
    return int(text)
