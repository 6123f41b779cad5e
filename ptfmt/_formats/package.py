"""`torch.package` archives. Their pickles are read, and the code beside them never is."""

from __future__ import annotations

import re
from typing import Any

from .._containers.bundle import Bundle, is_litter
from .._dtypes import DType
from .._errors import CorruptError, Error, UnsupportedError
from .._opaque import Global
from .._pickling.globals.family import Pending
from .._pickling.globals.known import named_by
from .._pickling.read.persistent import StorageTable, key_text
from .._pickling.read.unpickler import unpickle
from .._storage.storage import Storage
from .._text import quote
from .._tree.survey import Survey
from .reading import Contents, Reading
from .torchscript import Folders, read_module

_OWN = ".data/"  # torch's records are in here, and the user's are outside
_SCRIPTS = ".data/ts_code/"
_UNPACK_SCRIPT = Global("torch.jit._script", "unpackage_script_module")


def read_package(bundle: Bundle, reading: Reading) -> Contents:
    """The tree is what the only pickle holds, or else a dict of that for each pickle."""
    table = _PackageTable(bundle, reading)
    trees = {}
    for name in bundle.names():
        if _is_pickle(bundle, name):
            data = bundle.read(name, "pickle_bytes")
            try:
                trees[name], _ = unpickle(data, reading.context, table, fast=False)
            except Error as error:
                raise error.inside(name) from None
    if not Survey(trees, reading.limits, budget=reading.budget).tensor_likes:
        raise UnsupportedError(
            "no pickle in this torch.package archive holds a tensor",
            advice="unzip it to see its code and its other files",
        )
    return Contents(trees.popitem()[1] if len(trees) == 1 else trees, "package")


def _is_pickle(bundle: Bundle, name: str) -> bool:
    """A pickle can have any name. The exporter writes protocol 3 or 4."""
    if name.startswith(_OWN) or name.endswith(".py"):
        return False
    if name.endswith(".pkl") and not is_litter(name):
        return True
    return re.match(rb"\x80[\x03\x04]", bundle.head(name, 2)) is not None


class _PackageTable(StorageTable):
    """All the pickles of a package share its storages."""

    def __init__(self, bundle: Bundle, reading: Reading) -> None:
        super().__init__()
        self._bundle, self._reading = bundle, reading
        self._members = bundle.storages(_OWN)
        self._objects: dict[str, Any] = {}

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        return self._members.locate(f"{key}.storage", nbytes, dtype, device)

    def load(self, identity: Any) -> Any:
        match identity:
            case (str("storage"), kind, key, device, count):
                return self.storage(kind, key_text(key), device, count)
            case (str("reduce_package"), function, args):
                return self._object(function, args)
            case (str("reduce_package"), key, function, args):
                if key_text(key) not in self._objects:
                    self._objects[key_text(key)] = self._object(function, args)
                return self._objects[key_text(key)]
        raise CorruptError(f"{quote(identity)} is not the persistent id of a storage or an object")

    def _object(self, function: Any, args: Any) -> Any:
        match args:
            case (key,) if named_by(function) == _UNPACK_SCRIPT:
                folders = Folders(f"{_SCRIPTS}{key_text(key)}/", f"{_SCRIPTS}code/", _OWN)
                with self._reading.nested():
                    return read_module(self._bundle, self._reading, folders)
        made = self._reading.context.call(function, args)
        if type(made) is Pending:
            raise CorruptError(f"{quote(function)} does not make an object of a package")
        return made
