"""What a node of a structure holds."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from ..dtypes import DType
from ..opaque import CONTAINERS, MODULE_TABLES, Opaque, simple_value, unwrapped
from ..tensors.base import BaseTensor
from ..text import quote
from ..values import DICTS, SETS, Device, set_order


def is_container(value: Any) -> bool:
    """Tensors count when they carry attributes, which may be anything."""
    if type(value) in CONTAINERS:
        return True
    return isinstance(value, BaseTensor) and (bool(value._attrs) or value._class is not None)


def labelled_members(node: Any) -> Iterable[tuple[Any, Any]]:
    """(label, member) for what a container holds. A module shows as its `state_dict` would."""
    kind = type(node)
    if kind in DICTS:
        return _dict_members(node)
    if kind is Opaque:
        return _opaque_members(node)
    if isinstance(node, BaseTensor):
        return [*(node._attrs or {}).items(), ("state", node._custom_state)]
    return enumerate(set_order(node) if kind in SETS else node)


def _dict_members(table: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for key, value in table.items():
        if type(key) is not str:
            yield "key", key
        yield key, value
    if type(table) is OrderedDict:
        yield from vars(table).items()


def _opaque_members(node: Opaque) -> Iterator[tuple[Any, Any]]:
    fields, items = node._fields(), node.dict_items or {}
    tables = MODULE_TABLES if _has_module_tables(node) else ()
    for table in tables:
        yield from _dict_members(fields[table])
    args = (None, *node.args[1:]) if node._has_fields_in_args else node.args
    yield from enumerate(args if node.list_items is None else node.list_items)
    if node.list_items is not None:
        yield "args", node.args
    yield from _dict_members(node.kwargs or {})
    yield from _dict_members(items)
    for label, value in _dict_members(fields):
        # A dict whose items read as attributes has them twice, and so has an RNN its weights.
        repeated = type(label) is str and (
            label in tables
            or (label in items and items[label] is value)
            or (
                label == "_flat_weights"
                and _are_among(value, fields[tables[0]] if tables else fields)
            )
        )
        yield label, None if repeated else value
    if not fields:
        yield "state", node.state
    yield "callee", node._callee


def _are_among(values: Any, table: Mapping[Any, Any]) -> bool:
    fits = type(values) is list and len(values) <= len(table)
    return fits and set(map(id, values)) <= set(map(id, table.values()))


def _has_module_tables(node: Opaque) -> bool:
    fields = node._fields()
    return all(type(fields.get(table)) in DICTS for table in MODULE_TABLES)


def is_module(node: Opaque) -> bool:
    return node._global.module.startswith("__torch__") or _has_module_tables(node)


def label_text(label: Any) -> str:
    """A dict key or an index as part of a name."""
    if isinstance(label, str):
        return label
    if type(label) is int and 0 <= label < 1 << 64:
        return str(label)
    if type(label) is Opaque:
        simple = simple_value(label)
        return "<Opaque>" if simple is label else label_text(simple)
    if isinstance(label, (Device, DType, np.number)):
        return str(label)
    if type(label) is tuple and len(label) <= 16 and all(type(part) is str for part in label):
        return f"({', '.join(map(quote, label))})"
    plain = label is None or isinstance(label, (int, float, complex, bytes))
    numbers = isinstance(label, tuple) and all(type(part) is int for part in label[:17])
    return quote(label) if plain or numbers else f"<{type(label).__name__}>"


def members(node: Any) -> Iterator[tuple[str, Any]]:
    """(name, value) for what a container holds, without the machinery of objects and configs."""
    if type(node) is Opaque and isinstance(node._wrapped(), (dict, list)):
        node = node._wrapped()
    pairs = list(labelled_members(node))
    is_object = type(node) is Opaque or isinstance(node, BaseTensor)
    for (label, value), following in zip_longest(pairs, pairs[1:]):
        if type(label) is str:
            if label == "key" and following and following[0] is value and type(value) is not str:
                continue
            if is_object and (label in ("state", "args") or label[:1] == "_") and is_empty(value):
                continue
            if type(node) is Opaque and label == "callee" and value is node._callee:
                continue
        yield label_text(label), unwrapped(value)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (dict, list, tuple, set)) and not value)
