"""Python values as the typed JSON of spec/cases.md.

This module knows no tensors: ptfmt's describer and torch's each add their own. It imports nothing
of ptfmt, so that it also runs in an interpreter that has only torch and numpy.
"""

from __future__ import annotations

import hashlib
import json
import types
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Node = dict[str, Any]

VERSION = 1
# Longer data is given by its hash, so that a description stays small whatever the file's size.
MAX_INLINE_BYTES = 1024
JAGGED_CLASS = "torch.nested._internal.nested_tensor.NestedTensor"


def document(value: Node, **fields: object) -> Node:
    return {"version": VERSION, **fields, "value": value}


def to_text(value: object, width: int = 100, indent: str = "") -> str:
    """ASCII JSON, with each part on one line if it fits, or if its indent alone does not."""
    room = width - len(indent)
    if not isinstance(value, dict | list) or room < 0 or _room_after(value, room) >= 0:
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {to_text(item, width, inner)}" for key, item in value.items()]
    else:
        lines = [to_text(item, width, inner) for item in value]
    first, last = "{}" if isinstance(value, dict) else "[]"
    return f"{first}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{last}"


def _room_after(value: object, room: int) -> int:
    """The room left on a line after `value`. It stops counting once there is none."""
    if not isinstance(value, dict | list):
        return room - len(str(value)) - 4
    items = value.items() if isinstance(value, dict) else value
    for item in items:
        room = _room_after(list(item) if isinstance(item, tuple) else item, room - 1)
        if room < 0:
            break
    return room


def data_field(pieces: Iterable[bytes | memoryview]) -> Node:
    digest, head = hashlib.sha256(), b""
    for piece in pieces:
        digest.update(piece)
        head += piece[: MAX_INLINE_BYTES + 1 - len(head)]
    return {"data": head.hex()} if len(head) <= MAX_INLINE_BYTES else {"sha256": digest.hexdigest()}


def little_endian_bytes(array: np.ndarray[Any, Any]) -> bytes:
    if array.dtype.byteorder == ">" or (array.dtype.byteorder == "=" and not np.little_endian):
        array = array.byteswap()
    return array.tobytes()


def array_node(array: np.ndarray[Any, Any], kind: str = "tensor") -> Node:
    """An array's values, with no details."""
    return {
        "type": kind,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        **data_field([little_endian_bytes(array)]),
    }


def qualified_name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


class Describer:
    """Describes one tree. An object met again becomes a reference, so cycles and sharing end."""

    def __init__(self) -> None:
        # Each object is kept alive beside its node, or Python could reuse its id().
        self._nodes: dict[int, tuple[object, Node]] = {}
        self._references = 0
        self._storages: dict[object, int] = {}

    def describe(self, value: Any) -> Node:
        scalar = _scalar(value)
        if scalar is not None and _is_short(value):
            return scalar
        if id(value) in self._nodes:
            return self._reference(self._nodes[id(value)][1])
        node: Node = {}
        self._nodes[id(value)] = value, node
        body = scalar or self.special(value) or self._container(value) or self._object(value)
        # A reference may have given the node an id by now, which is to come last.
        ordered = body | node
        node.clear()
        node.update(ordered)
        return node

    def special(self, value: Any) -> Node | None:
        """The node for one of a library's own types, or None for any other value."""
        return None

    def storage_label(self, key: object, nbytes: int) -> Node:
        # Empty storages have nothing to share, and torch does not keep their identity.
        return {"storage": self._storages.setdefault(key, len(self._storages))} if nbytes else {}

    def attributes(self, attrs: Mapping[str, Any]) -> Node:
        return {"type": "dict", "items": self.pairs(attrs.items())}

    def tensor_details(self, requires_grad: bool, name: str, attrs: Mapping[str, Any]) -> Node:
        """What torch keeps with a tensor of any layout. `name` is that of its class."""
        if name != JAGGED_CLASS:
            return {"requires_grad": requires_grad, "class": name, "attrs": self.attributes(attrs)}
        # A jagged tensor has only one class, and keeps its own fields among its attributes.
        public = {key: value for key, value in attrs.items() if not key.startswith("_")}
        return {"requires_grad": requires_grad, "attrs": self.attributes(public)}

    def pairs(self, items: Iterable[tuple[Any, Any]]) -> list[list[Node]]:
        return [[self.describe(key), self.describe(item)] for key, item in items]

    def object_node(
        self,
        name: str,
        args: Iterable[Any],
        state: Any = None,
        items: Iterable[Any] | None = None,
        entries: Iterable[tuple[Any, Any]] | None = None,
    ) -> Node:
        return {
            "type": "object",
            "class": name,
            "args": [self.describe(argument) for argument in args],
            "state": self.describe(state),
            "items": [self.describe(item) for item in items or ()],
            "entries": self.pairs(entries or ()),
        }

    def _reference(self, target: Node) -> Node:
        if "id" not in target:
            target["id"] = self._references
            self._references += 1
        return {"type": "ref", "to": target["id"]}

    def _container(self, value: Any) -> Node | None:
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            return {"type": kind.__name__, "items": [self.describe(item) for item in value]}
        if kind in (dict, OrderedDict, Counter):
            return self.dict_node(value, kind.__name__, getattr(value, "__dict__", {}))
        if isinstance(value, np.generic):
            return array_node(np.asarray(value), "numpy_scalar")
        if kind is np.ndarray and not value.dtype.hasobject:
            return array_node(value, "ndarray")
        return None

    def dict_node(self, value: Mapping[Any, Any], kind: str, attrs: Mapping[str, Any]) -> Node:
        items = self.pairs(value.items())
        details: Node = {"class": kind}
        if kind == "OrderedDict":
            details["attrs"] = self.attributes(attrs)
        return {"type": "dict", "items": items, "details": details}

    def _object(self, value: Any) -> Node:
        """Any other value, as protocol 2 would pickle it."""
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return {"type": "global", "name": qualified_name(value)}
        reduced = value.__reduce_ex__(2)
        if isinstance(reduced, str):
            return {"type": "global", "name": f"builtins.{reduced}"}
        function, args, *rest = reduced
        if function.__name__ == "__newobj__":
            function, *args = args
        return self.object_node(qualified_name(function), args, *rest)


def _is_short(value: object) -> bool:
    return not isinstance(value, str | bytes | bytearray) or len(value) <= MAX_INLINE_BYTES


def _scalar(value: object) -> Node | None:
    if isinstance(value, np.generic):
        return None
    if value is None:
        return {"type": "none"}
    if isinstance(value, bool):
        return {"type": "bool", "value": value}
    if type(value) is int or type(value) is float:
        return {"type": type(value).__name__, "value": repr(value)}
    if type(value) is complex:
        return {"type": "complex", "real": repr(value.real), "imag": repr(value.imag)}
    if type(value) is bytes or type(value) is bytearray:
        return {"type": type(value).__name__, **data_field([bytes(value)])}
    if type(value) is tuple and not value:
        return {"type": "tuple", "items": []}
    if type(value) is str:
        try:
            value.encode()
        except UnicodeEncodeError:  # A lone surrogate, which many JSON parsers refuse.
            return {"type": "str", **data_field([value.encode(errors="surrogatepass")])}
        return {"type": "str", "value": value}
    return None
