"""TorchScript archives, as `torch.jit.save` and the mobile `.ptl` format write them.

Only the module's attributes and its constants are read. Of the code beside them, which is never
run, only the lines that list a class's parameters and buffers are looked at.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from .._containers.bundle import Bundle
from .._dtypes import DTYPES, UINT8, DType
from .._errors import CorruptError, Error, UnsupportedError
from .._opaque import Declaration, Global, Making, Opaque
from .._pickling.globals.family import Pending
from .._pickling.globals.known import QUANTIZED_TENSOR, named_by
from .._pickling.globals.tensors import build_dense
from .._pickling.read.context import Context
from .._pickling.read.persistent import StorageTable, element_type
from .._pickling.read.unpickler import unpickle
from .._storage.storage import Storage
from .._tensors.base import BaseTensor
from .._text import quote
from .json_text import field, read_json
from .reading import Contents, Reading

_CONSTANTS = "CONSTANTS"  # the code calls its constants CONSTANTS.c0, CONSTANTS.c1 and so on

_TENSOR_FROM_ID = Global("torch.jit._pickle", "build_tensor_from_id")
# Before those calls, there were objects that took the same argument as their state.
_TENSOR_ID = (Global("__main__", "TensorID"), Global("torch.jit._pickle", "TensorID"))
_INT_LIST = (Global("__main__", "IntList"), Global("torch.jit._pickle", "IntList"))
_CLASS = (
    r"^class (\w+)(?:\((\w+)\))?:\n"
    r"(?:  __parameters__ = (.*)\n)?"
    r"(?:  __buffers__ = (.*)\n)?"
)

_DTYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT16": "float16",
    **{name.upper(): name for name in ("int8", "int16", "int32", "int64", "uint8", "bool")},
}


_QUANTIZED_DTYPES = {"UINT8": "quint8", "INT8": "qint8", "INT32": "qint32"}


class Folders(NamedTuple):
    """Where the parts of a module are. By default, each pickle has a folder of storages."""

    pickles: str = ""
    code: str = "code/"
    storages: str | None = None


def read_torchscript(bundle: Bundle, reading: Reading) -> Contents:
    return Contents(read_module(bundle, reading, Folders()), "torchscript")


def read_module(bundle: Bundle, reading: Reading, folders: Folders) -> Opaque:
    context = _ScriptContext(bundle, reading, folders)
    module = context.read("data")
    constants = context.read("constants")
    if type(module) is not Opaque or module._making == "reference" or type(constants) is not tuple:
        raise CorruptError("a TorchScript archive should hold a module and a tuple of constants")
    if constants:
        table = {f"c{number}": value for number, value in enumerate(constants)}
        if type(Opaque.state(module)) is dict and _CONSTANTS not in Opaque.state(module):
            Opaque.state(module)[_CONSTANTS] = table
        else:  # the module has a __getstate__ of its own
            Opaque.dict_items.set(module, {**(Opaque.dict_items(module) or {}), _CONSTANTS: table})
    return module


class _ScriptContext(Context):
    """TorchScript has a pickler of its own, which departs from Python's in a few calls."""

    def __init__(self, bundle: Bundle, reading: Reading, folders: Folders) -> None:
        super().__init__(
            reading.budget,
            weights_only=reading.context.weights_only,
            lossless=reading.context.lossless,
        )
        self.foreign = reading.foreign
        self.tensors: list[BaseTensor] = []  # until torch 1.2, a pickle gives a number for each
        self.used: set[int] = set()
        self._bundle, self._folders = bundle, folders
        self._declarations: dict[str, dict[str, Declaration]] = {}  # by module, and then by class

    def read(self, name: str) -> Any:
        """The value of the pickle `name`.pkl."""
        data = self._bundle.read(f"{self._folders.pickles}{name}.pkl", "pickle_bytes")
        table = _ScriptTable(self._bundle, self._folders.storages or f"{name}/")
        try:
            return unpickle(data, self, table, fast=False)[0]
        except Error as error:
            raise error.inside(f"{name}.pkl") from None

    def tensor(self, number: Any) -> BaseTensor:
        if type(number) is not int or not 0 <= number < len(self.tensors):
            raise CorruptError(f"there is no tensor with the number {quote(number)}")
        self.used.add(number)
        return self.tensors[number]

    def call(self, callee: Any, args: Any, making: Making = "call") -> Any:
        name = named_by(callee)
        if name is not None and name.module.startswith("__torch__"):
            callee._declaration = self._declaration(name)
            if type(args) is not tuple:
                args = (args,)  # an enum's value comes bare
        if name == _TENSOR_FROM_ID and type(args) is tuple and len(args) == 1:
            return self.tensor(args[0])
        if name in _TENSOR_ID:
            return Pending(self.tensor)
        if name in _INT_LIST:
            return Pending(lambda numbers: numbers)
        return super().call(callee, args, making)

    def note_foreign(self, name: Global) -> None:
        if name not in (_TENSOR_FROM_ID, *_TENSOR_ID, *_INT_LIST):
            super().note_foreign(name)

    def _declaration(self, name: Global) -> Declaration | None:
        if name.module not in self._declarations:
            path = f"{self._folders.code}{name.module.replace('.', '/')}.py"
            code = self._bundle.read(path, "index_bytes") if path in self._bundle else b""
            self.budget.repeat(len(code), "reading declarations")
            self._declarations[name.module] = _declarations_in(code.decode(errors="replace"))
        return self._declarations[name.module].get(name.qualname)


def _declarations_in(code: str) -> dict[str, Declaration]:
    found = {}
    for match in re.finditer(_CLASS, code, re.MULTILINE):
        name, base, parameters, buffers = match.groups()
        found[name] = Declaration(
            base == "Module",
            _names_in(parameters or ""),
            None if buffers is None else _names_in(buffers),
        )
    return found


def _names_in(listing: str) -> frozenset[str]:
    return frozenset(listing.split('"')[1::2])


class _ScriptTable(StorageTable):
    """A storage is its whole record, for torch goes by that and not by the count in the id."""

    def __init__(self, bundle: Bundle, folder: str) -> None:
        self._members = bundle.storages(folder)
        self._bundle, self._folder = bundle, folder
        super().__init__()

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        return self._members.locate(key, nbytes, dtype, device)

    def load(self, identity: Any) -> Any:
        if type(identity) is tuple and len(identity) == 6 and identity[5] is None:
            identity = identity[:5]  # Early releases have a place for a view, as the stream does.
        return super().load(identity)

    def storage(self, kind: Any, key: Any, device: Any, count: Any) -> Storage:
        if type(key) is str and type(count) is int and self._folder + key in self._bundle:
            itemsize = (element_type(kind) or UINT8).itemsize
            count = max(count, self._bundle.size(self._folder + key) // itemsize)
        return super().storage(kind, key, device, count)


# torch 1.0 to 1.2, in which model.json describes the modules and the tensors


def read_old_torchscript(bundle: Bundle, reading: Reading) -> Contents:
    """The modules as nested dicts. A tensor that none of them has is a constant."""
    context = _ScriptContext(bundle, reading, Folders())
    model = read_json(bundle, "model.json")
    context.tensors = [_tensor(bundle, context, spec) for spec in field(model, "tensors", list, [])]
    attributes = context.read("attributes") if "attributes.pkl" in bundle else ()
    if type(attributes) not in (list, tuple):
        raise CorruptError(f"attributes.pkl holds {quote(attributes)}, not a sequence")
    root: dict[str, Any] = {}
    waiting = [(field(model, "mainModule", dict), root)]
    described = []
    while waiting:
        module, members = waiting.pop()
        described.append((module, members))
        for entry in field(module, "parameters", list, []):
            _add(members, entry, context.tensor(_integer(field(entry, "tensorId", str, "0"))))
        for entry in field(module, "attributes", list, []):
            number = _integer(field(entry, "id", str, "0"))
            if number >= 0:  # the others are in the module's own state
                _add(members, entry, _attribute(attributes, number))
        if "getStateAttributeId" in module:
            number = _integer(field(module, "getStateAttributeId", str))
            _add(members, {"name": "state"}, _attribute(attributes, number))
        for entry in field(module, "submodules", list, []):
            submodule: dict[str, Any] = {}
            _add(members, entry, submodule)
            waiting.append((entry, submodule))
    tensors = enumerate(context.tensors)
    constants = {f"c{number}": tensor for number, tensor in tensors if number not in context.used}
    if constants:
        _add(root, {"name": _CONSTANTS}, constants)
    return Contents(root, "torchscript", modules=_as_modules(described))


def _as_modules(described: list[tuple[Any, dict[str, Any]]]) -> dict[int, Opaque]:
    """Each dict as later releases would pickle its module. A parent is listed before its child."""
    modules: dict[int, Opaque] = {}
    for module, members in reversed(described):
        entries = module.get("parameters", [])
        parameters = frozenset(entry["name"] for entry in entries if not entry.get("isBuffer"))
        kind = Opaque(Global("__torch__", "Module"))
        kind._declaration = Declaration(True, parameters, None)
        made = kind._called("new", ())
        if "getStateAttributeId" in module:
            made.state = (members["state"],)
        else:
            made.state = {name: modules.get(id(value), value) for name, value in members.items()}
        modules[id(members)] = made
    return modules


def _attribute(attributes: Any, number: int) -> Any:
    if not 0 <= number < len(attributes):
        raise CorruptError(f"attributes.pkl has no attribute with the number {number}")
    return attributes[number]


def _add(members: dict[str, Any], entry: Any, value: Any) -> None:
    name = field(entry, "name", str)
    if name in members:
        raise CorruptError(f"a module has two members named {quote(name)}")
    members[name] = value


def _tensor(bundle: Bundle, context: _ScriptContext, spec: Any) -> BaseTensor:
    code = field(spec, "dataType", str)
    is_quantized = field(spec, "isQuantized", bool, False)
    names = _QUANTIZED_DTYPES if is_quantized else _DTYPES
    if code not in names:
        what = "quantized tensor" if is_quantized else "tensor"
        raise UnsupportedError(f"model.json has a {what} of the unknown type {quote(code)}")
    dtype, key = DTYPES[names[code]], field(field(spec, "data", dict), "key", str)
    storage = bundle.storage(key, dtype, field(spec, "device", str, "cpu"))
    shape = [_integer(size) for size in field(spec, "dims", list, [])]
    stride = [_integer(step) for step in field(spec, "strides", list, [])]
    geometry = _integer(field(spec, "offset", str, "0")), shape, stride
    if is_quantized:
        parameters = spec.get("scale"), _integer(field(spec, "zeroPoint", str, "0"))
        args = (storage, *geometry, *parameters, False, None)
        quantized: BaseTensor = context.call(Opaque(QUANTIZED_TENSOR), args)
        return quantized
    return build_dense(context, storage, dtype, geometry, field(spec, "requiresGrad", bool, False))


def _integer(text: Any) -> int:
    """The JSON of protocol buffers has 64-bit integers as strings."""
    digits = text.removeprefix("-") if type(text) is str else ""
    if not (digits.isascii() and digits.isdigit()) or len(digits) > 19:
        raise CorruptError(f"model.json has {quote(text)} in place of an integer")
    return int(text)
