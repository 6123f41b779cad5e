"""What a node of a structure holds.

`compartments` says where each type of node keeps its values, and the rest is derived from it:
`child_values` for surveying, `children` for naming, and `members` for showing to a person.
"""

from __future__ import annotations

import enum
from collections import ChainMap, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import DType
from .._opaque import CONTAINERS, Opaque, simple_value, unwrapped
from .._tensors.base import BaseTensor
from .._tensors.tensor_like import is_tensor_like
from .._text import is_quoted_whole, quote
from .._values import DICTS, SETS, Device, set_order
from .modules import module_of

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})

_MAX_TUPLE_IN_LABEL = 16


class EdgeKind(enum.Enum):
    ITEM = "the value of a dict's key"
    KEY = "a dict's key itself, if that is not a string"
    INDEX = "an item of a list, a tuple or a set"
    ATTRIBUTE = "an attribute of an object, a tensor or an OrderedDict"
    STATE = "an entry of a module's state_dict, or a submodule"
    ARGUMENT = "an argument of the call that made an object"
    INTERNAL = "a part of how an object was pickled, such as its whole state"
    CLASS = "a tensor's subclass, or what was called to make an object"


# Looking a member up on its enum is slow before Python 3.12, and these are used for every node.
ITEM, KEY, INDEX, ATTRIBUTE, STATE, ARGUMENT, INTERNAL, CLASS = EdgeKind


class Edge(NamedTuple):
    """One step from a node to a value. `key` is the real dict key, index or attribute name."""

    kind: EdgeKind
    key: Any
    value: Any

    @property
    def label(self) -> str:
        """The step as a part of a dotted name."""
        return "key" if self.kind is KEY else label_text(self.key)


_new_edge = tuple.__new__  # three times as fast as calling `Edge`


def is_container(value: Any) -> bool:
    """Tensors count when they carry attributes, which may be anything."""
    if type(value) in CONTAINERS:
        return True
    return isinstance(value, BaseTensor) and (bool(value._attrs) or value._class is not None)


def compartments(node: Any) -> list[tuple[EdgeKind, Any]]:
    """Where a container keeps its values: in itself for `INDEX`, and otherwise in a dict.

    Changing one changes the node, except for the dicts of a tensor's state and class.
    """
    node_type = type(node)
    if node_type is OrderedDict:
        return [(ITEM, node), (ATTRIBUTE, vars(node))]
    if node_type in DICTS:
        return [(ITEM, node)]
    if node_type is Opaque:
        return [(INTERNAL, vars(node))]
    if isinstance(node, BaseTensor):
        return [
            (ATTRIBUTE, node._attrs or {}),
            (INTERNAL, {"state": node._custom_state}),
            (CLASS, {"class": node._class}),
        ]
    return [(INDEX, node)]


def child_values(node: Any) -> tuple[Collection[Any], bool]:
    """All that a container refers to, and whether some key or set item of it is not a scalar.

    The keys are among the values only in that case. No edges are made, since this is the inner
    loop of every load and save.
    """
    values: list[Any] = []
    for kind, table in compartments(node):
        if kind is INDEX:
            return table, type(table) in SETS and not SCALARS.issuperset(map(type, table))
        values += table.values()
    if type(node) is Opaque:  # the rest of its fields are ptfmt's own records
        return [value for value in values if is_container(value) or is_tensor_like(value)], False
    if type(node) in DICTS and not SCALARS.issuperset(map(type, node)):
        return [*values, *node], True
    return values, False


def children(node: Any) -> Iterator[Edge]:
    """The edges that names are made of, in order.

    An Opaque's compartment is opened one level further, so that its fields are its own children
    and a module shows as its `state_dict` would.
    """
    if type(node) is Opaque:
        yield from _object_edges(node)
        return
    for kind, table in compartments(node):
        if kind is INDEX:
            for index, value in enumerate(in_order(table)):
                yield Edge(INDEX, index, value)
        elif kind is not CLASS:
            yield from _table_edges(kind, table)


def in_order(items: Any) -> Collection[Any]:
    """The items of a list, a tuple or a set, as the file had them."""
    return set_order(items) if type(items) in SETS else items


def _table_edges(kind: EdgeKind, table: Mapping[Any, Any]) -> Iterator[Edge]:
    for key, value in table.items():
        if type(key) is not str:
            yield Edge(KEY, key, key)
        yield _new_edge(Edge, (kind, key, value))


def _object_edges(node: Opaque) -> Iterator[Edge]:
    fields = node._fields()
    items = Opaque.dict_items(node) or {}
    has_bare_state = not fields
    layers = fields.maps if isinstance(fields, ChainMap) else None
    weights = fields
    module = module_of(node)
    if module is not None:
        for table in (module.parameters, module.buffers, module.additions, module.submodules):
            yield from _table_edges(STATE, table)
        yield from _table_edges(ATTRIBUTE, module.unsaved_buffers)
        fields, has_bare_state = module.fields, False
        weights = module.parameters or weights

    args, kwargs, list_items = Opaque.args(node), Opaque.kwargs(node), Opaque.list_items(node)
    if list_items is None:
        first = 1 if node._has_fields_in_args else 0
        for index in range(first, len(args)):
            yield Edge(ARGUMENT, index, args[index])
    else:
        for index, value in enumerate(list_items):
            yield Edge(INDEX, index, value)
        yield Edge(INTERNAL, "args", args)
    if kwargs:
        yield from _table_edges(ARGUMENT, kwargs)
    if items:
        yield from _table_edges(ITEM, items)

    for key, value in fields.items():
        if type(key) is str:
            # A dict whose items read as attributes has them twice, and so has an RNN its weights.
            if key in items and items[key] is value:
                continue
            if key == "_flat_weights" and _are_among(value, weights):
                continue
        else:
            yield Edge(KEY, key, key)
        yield Edge(ATTRIBUTE, key, value)
    if layers is not None:
        # A state of two dicts need not be slots and attributes, so one key may have two values.
        slots, attributes = layers
        for key, value in attributes.items():
            if key in slots:
                yield Edge(ATTRIBUTE, key, value)
    if has_bare_state:
        yield Edge(INTERNAL, "state", Opaque.state(node))
    yield Edge(CLASS, "callee", node._callee)


def _are_among(values: Any, table: Mapping[Any, Any]) -> bool:
    if type(values) is not list or len(values) > len(table):
        return False
    return set(map(id, values)) <= set(map(id, table.values()))


def members(node: Any) -> Iterator[tuple[str, Any]]:
    """(label, value) for what a container holds, without the machinery of objects and configs."""
    if type(node) is Opaque and isinstance(node._wrapped(), (dict, list)):
        node = node._wrapped()
    for edge in children(node):
        if not is_machinery(node, *edge):
            yield edge.label, unwrapped(edge.value)


def is_machinery(node: Any, kind: EdgeKind, key: Any, value: Any) -> bool:
    """Whether an edge leads to a dict's key, a class, or a private field that is empty."""
    if kind is ITEM or kind is INDEX:
        return False
    if kind is KEY or kind is CLASS:
        return True
    is_field = isinstance(node, (Opaque, BaseTensor))
    is_private = kind is INTERNAL or (is_field and label_text(key).startswith("_"))
    return is_private and is_empty(value)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (dict, list, tuple, set)) and not value)


def label_text(key: Any) -> str:
    """A dict key or an index as part of a name."""
    if isinstance(key, str):
        return key
    if type(key) is int and 0 <= key < 1 << 64:
        return str(key)
    if type(key) is Opaque:
        simple = simple_value(key)
        return "<Opaque>" if simple is key else label_text(simple)
    if isinstance(key, (Device, DType, np.number)):
        return str(key)
    if key is None or isinstance(key, (int, float, complex, bytes)):
        return quote(key)
    if isinstance(key, tuple):
        is_short = type(key) is tuple and len(key) <= _MAX_TUPLE_IN_LABEL
        if is_short and all(type(part) is str for part in key):
            return f"({', '.join(map(quote, key))})"
        if all(type(part) is int for part in key[: _MAX_TUPLE_IN_LABEL + 1]):
            return quote(key)
    return f"<{type(key).__name__}>"


def is_spelt_out(key: Any) -> bool:
    """Whether `label_text` says all of a key. It only names or shortens a long or nested one."""
    key = simple_value(key)
    if isinstance(key, (str, float, complex, Device, DType, np.number)) or key is None:
        return True
    if type(key) is tuple and len(key) <= _MAX_TUPLE_IN_LABEL and set(map(type, key)) <= {str}:
        return all(map(is_quoted_whole, key))
    return is_quoted_whole(key)
