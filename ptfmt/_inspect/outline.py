"""The structure of a checkpoint, as lines of text or as plain JSON values.

A container that is met again, as in a cycle, is named instead of repeated.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._limits import Budget
from .._opaque import Opaque, simple_value
from .._tensors.base import BaseTensor, kind_of
from .._tensors.tensor_like import is_tensor_like
from .._text import escape, format_bytes, quote
from .._tree.children import in_order, is_container, members
from .._tree.survey import Survey
from .._values import DICTS
from .listing import shape_text

_MAX_TENSORS = 24  # members with tensors shown in one container: `ls` is for the rest
_MAX_ITEMS = 16  # of a list of plain values
_MAX_DEPTH = 100  # levels: no reader, human or JSON, takes many more
_MAX_TEXT = 200  # characters of a string, or of a part of a name
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()"}


def lines(root: Any, budget: Budget, *, whole: bool = False) -> Iterator[str]:
    """One indented line for each value. Unless `whole`, long runs and strings are cut short."""
    with_tensors = Survey(root, budget.limits).with_tensors
    seen: dict[int, str] = {}

    def visit(label: str, value: Any, name: str, depth: int) -> Iterator[str]:
        start = "  " * depth + (f"{escape(label)}: " if depth else "")
        if id(value) in seen:
            yield f"{start}the same as {seen[id(value)]}"
            return
        inside = list(members(value)) if _has_members(value) else []
        if _is_sequence(value) and not any(is_container(v) or is_tensor_like(v) for _, v in inside):
            yield start + _inline(value, [v for _, v in inside], whole)
            return
        yield start + describe(value, whole)
        # Every state_dict has a _metadata, which is only the versions of its modules.
        if not inside or depth == _MAX_DEPTH or (label == "_metadata" and not whole):
            return
        seen[id(value)] = quote(name[:-1]) if depth else "the whole"
        tensor_count = 0
        for label, member in inside:
            if not whole and (is_tensor_like(member) or id(member) in with_tensors):
                tensor_count += 1
                if tensor_count > _MAX_TENSORS:
                    continue
            yield from visit(label, member, f"{name[-_MAX_TEXT:]}{label[:_MAX_TEXT]}.", depth + 1)
        if tensor_count > _MAX_TENSORS:
            yield f"{'  ' * (depth + 1)}... and {tensor_count - _MAX_TENSORS:,} more with tensors"

    for line in visit("", root, "", 0):
        budget.repeat(len(line), "the text to show")
        yield line


def describe(value: Any, whole: bool = False) -> str:
    """A value in a few words, leaving out what it contains."""
    if isinstance(value, BaseTensor):
        return _describe_tensor(value)
    if isinstance(value, np.ndarray):
        text = f"numpy array {escape(str(value.dtype))} {list(value.shape)}"
        if 0 < value.size <= _MAX_ITEMS and value.dtype.kind in "biufc":
            text += f" {value.tolist()}"
        return text
    if type(value) is Opaque:
        if value._making == "reference":
            return f"reference to {Opaque.name(value)}"
        simple = simple_value(value)
        return (
            Opaque.name(value) if simple is value else f"{Opaque.name(value)}({describe(simple)})"
        )
    if is_container(value):
        noun = "item" if len(value) == 1 else "items"
        return f"{type(value).__name__}, {len(value):,} {noun}"
    if isinstance(value, (str, bytes, bytearray)):
        if whole or len(value) <= _MAX_TEXT:
            return repr(value)
        return f"{value[:_MAX_TEXT]!r}..."
    if isinstance(value, (range, slice)):
        bounds = map(quote, (value.start, value.stop, value.step))
        return f"{type(value).__name__}({', '.join(bounds)})"
    if isinstance(value, int):
        return quote(value)
    return escape(str(value) if isinstance(value, np.generic) else repr(value))


def brief(value: Any) -> str:
    """`describe`, but with the first items of a list, a tuple or a set."""
    if _is_sequence(value):
        return _inline(value, list(in_order(value)), False)
    return describe(value)


def _describe_tensor(tensor: BaseTensor) -> str:
    kind = kind_of(tensor)
    words = ["tensor" if kind == "dense" else f"{kind} tensor"]
    words += [tensor.torch_dtype, shape_text(tensor), format_bytes(tensor.nbytes)]
    if tensor.device != "cpu":
        words.append(tensor.device)
    if tensor.is_parameter:
        words.append("parameter")
    if tensor.subclass:
        words.append(tensor.subclass)
    return " ".join(words)


def _has_members(value: Any) -> bool:
    """A path or an enum reads better as one value."""
    return is_container(value) and simple_value(value) is value


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, set, frozenset)) and is_container(value)


def _inline(container: Any, items: list[Any], whole: bool) -> str:
    # The items are never whole: one long string may be in a list a million times.
    shown = [describe(item) for item in (items if whole else items[:_MAX_ITEMS])]
    if len(shown) < len(items):
        shown.append(f"... {len(items):,} in all")
    brackets = _BRACKETS.get(type(container), "{}")
    return brackets[0] + ", ".join(shown) + brackets[1]


def plain(root: Any, budget: Budget) -> Any:
    """The structure as JSON values. What JSON lacks is an object whose keys begin with "$"."""
    names: dict[int, str] = {}

    def visit(value: Any, name: str, depth: int) -> Any:
        budget.repeat(16 + (len(value) if isinstance(value, str) else 0), "the JSON to show")
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            value = value.item()
        if value is None or isinstance(value, (str, float)):
            return value
        if isinstance(value, int) and value.bit_length() <= 4096:
            return value
        if isinstance(value, BaseTensor):
            kind = kind_of(value)
            return {"$tensor": kind, "dtype": value.torch_dtype, "shape": list(value.shape)}
        if isinstance(value, np.ndarray):
            return {"$tensor": "numpy", "dtype": str(value.dtype), "shape": list(value.shape)}
        if not _has_members(value) or depth == _MAX_DEPTH:
            return {"$value": describe(value)}
        if id(value) in names:
            return {"$same": names[id(value)]}
        names[id(value)] = name[:-1]
        inside: dict[str, Any] = {"$object": Opaque.name(value)} if type(value) is Opaque else {}
        for label, member in members(value):
            budget.repeat(len(name) + len(label), "the JSON to show")
            if label in inside:  # keys such as 1 and "1"
                label = f"{label}#{len(inside)}"
            inside[label] = visit(member, f"{name}{label}.", depth + 1)
        # A container of plain values is clearer repeated than named.
        if not any(isinstance(member, (dict, list)) for member in inside.values()):
            del names[id(value)]
        return inside if type(value) in DICTS or type(value) is Opaque else list(inside.values())

    return visit(root, "", 0)
