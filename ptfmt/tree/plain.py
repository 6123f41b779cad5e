"""Reading foreign objects as the dicts, lists and values that they mostly are."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from ..opaque import Opaque, unwrapped
from .survey import CONTAINERS, DICTS

_MOST_PARTS, _LONGEST_PATH = 64, 4096


def to_plain(root: Any) -> Any:
    """A copy of `root` without Opaques. Sharing and cycles are kept, and depth costs no stack."""
    copies: dict[int, Any] = {}
    unfilled: list[tuple[Any, Any]] = []

    def convert(value: Any) -> Any:
        value = unwrapped(value)
        if id(value) not in copies:
            plain = _reading(value) if type(value) is Opaque else value
            copy = _empty_copy(plain)
            if copy is not plain:
                unfilled.append((plain, copy))
            copies[id(value)] = copy
        return copies[id(value)]

    result = convert(root)
    while unfilled:
        source, copy = unfilled.pop()
        if type(copy) is list:
            copy += map(convert, source)
            continue
        for key, value in source.items():
            label = simple_value(key)
            copy[key if label in source or label in copy else label] = convert(value)
    return result


def simple_value(value: Any) -> Any:
    """The text or number that an enum, a path or the like stands for, or else `value` itself."""
    if type(value) is not Opaque:
        return value
    args = value.args
    if value._making == "reference":
        return value.name
    if value._is_lookup and args[0]._making == "reference":  # an enum, in some Pythons
        return args[1]
    if value.state is not None or value.list_items or value.dict_items:
        return value
    if value._global.module in ("pathlib", "pathlib._local") and _is_path(args):
        flavour = PureWindowsPath if "Windows" in value._global.qualname else PurePosixPath
        return str(flavour(*args))
    if len(args) == 1 and (type(args[0]) is str or _is_small_number(args[0])):
        return args[0]
    return value


def _is_path(parts: tuple[Any, ...]) -> bool:
    is_text = len(parts) <= _MOST_PARTS and all(type(part) is str for part in parts)
    return is_text and sum(map(len, parts)) <= _LONGEST_PATH


def _is_small_number(value: Any) -> bool:
    """Large integers could be chosen to collide as keys."""
    return type(value) is float or (type(value) is int and value.bit_length() < 64)


def _reading(value: Opaque) -> Any:
    simple = simple_value(value)
    if simple is not value:
        return simple
    contents = value._contents()
    if contents is value.args:  # a named tuple's fields, or else what some function was given
        return contents if value._making == "new" and value.state is None else value
    return contents if contents or value.state is None or value._fields() else value


def _empty_copy(value: Any) -> Any:
    if type(value) in DICTS or (type(value) is not Opaque and isinstance(value, Mapping)):
        return {}
    holds_more = type(value) is tuple and not CONTAINERS.isdisjoint(map(type, value))
    return [] if type(value) is list or holds_more else value
