"""TorchScript archives, as `torch.jit.save` and the mobile `.ptl` format write them.

Only the module's attributes and its constants are read. The code beside them is never looked at.
"""

from __future__ import annotations

from typing import Any

from ..containers.bundle import Bundle
from ..dtypes import UINT8, DType
from ..errors import CorruptError, Error
from ..opaque import Global, Making, Opaque
from ..pickling.globals.known import named_by
from ..pickling.read.context import Context
from ..pickling.read.persistent import StorageTable, element_type
from ..pickling.read.unpickler import unpickle
from ..storage.storage import Storage
from ..tensors.dense import Tensor
from ..text import quote
from .reading import Contents, Reading

CONSTANTS = "CONSTANTS"  # the code calls its constants CONSTANTS.c0, CONSTANTS.c1 and so on

_TENSOR_FROM_ID = Global("torch.jit._pickle", "build_tensor_from_id")


def read_torchscript(bundle: Bundle, reading: Reading) -> Contents:
    context = ScriptContext(reading)
    if "data.pkl" not in bundle:
        from .torchscript_json import read_model_json

        return Contents(read_model_json(bundle, context), "torchscript")
    module, constants = (context.read(bundle, name) for name in ("data", "constants"))
    if type(module) is not Opaque or module._making == "reference" or type(constants) is not tuple:
        raise CorruptError("a TorchScript archive should hold a module and a tuple of constants")
    if constants:
        table = {f"c{number}": value for number, value in enumerate(constants)}
        if type(module.state) is dict and CONSTANTS not in module.state:
            module.state[CONSTANTS] = table
        else:  # the module has a __getstate__ of its own
            module.dict_items = {**(module.dict_items or {}), CONSTANTS: table}
    return Contents(module, "torchscript")


class ScriptContext(Context):
    """TorchScript has a pickler of its own, which departs from Python's in a few calls."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(
            reading.budget, weights_only=reading.weights_only, lossless=reading.lossless
        )
        self.foreign = reading.foreign
        self.tensors: list[Tensor] = []  # until torch 1.2, a pickle gives a number for each
        self.used: set[int] = set()

    def read(self, bundle: Bundle, name: str) -> Any:
        """The value of the pickle `name`.pkl, whose storages are in the folder `name`."""
        data = bundle.read(f"{name}.pkl", "pickle_bytes")
        try:
            return unpickle(data, self, _ScriptTable(bundle, f"{name}/"), fast=False)[0]
        except Error as error:
            raise error.inside(f"{name}.pkl") from None

    def tensor(self, number: Any) -> Tensor:
        if type(number) is not int or not 0 <= number < len(self.tensors):
            raise CorruptError(f"there is no tensor with the number {quote(number)}")
        self.used.add(number)
        return self.tensors[number]

    def call(self, callee: Any, args: Any, making: Making = "call") -> Any:
        name = named_by(callee)
        if name is not None and name.module.startswith("__torch__") and type(args) is not tuple:
            args = (args,)  # an enum's value comes bare
        if name == _TENSOR_FROM_ID and type(args) is tuple and len(args) == 1:
            return self.tensor(args[0])
        return super().call(callee, args, making)


class _ScriptTable(StorageTable):
    """A storage is its whole record, for torch goes by that and not by the count in the id."""

    def __init__(self, bundle: Bundle, folder: str) -> None:
        self._members = bundle.storages(folder)
        self._bundle, self._folder = bundle, folder
        super().__init__()

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        return self._members.locate(key, nbytes, dtype, device)

    def storage(self, kind: Any, key: Any, device: Any, count: Any) -> Storage:
        if type(key) is str and type(count) is int and self._folder + key in self._bundle:
            itemsize = (element_type(kind) or UINT8).itemsize
            count = max(count, self._bundle.size(self._folder + key) // itemsize)
        return super().storage(kind, key, device, count)
