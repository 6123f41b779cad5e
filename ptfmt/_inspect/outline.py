"""The structure of a checkpoint, as lines of text or as plain JSON values.

A container that is met again, as in a cycle, is named instead of repeated.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from .._limits import Budget
from .._opaque import Opaque, simple_value
from .._tensors.base import BaseTensor, kind_of
from .._tensors.tensor_like import is_tensor_like
from .._text import escape, format_bytes, quote
from .._tree.children import children, in_order, is_container, is_machinery
from .._tree.survey import Survey
from .._tree.walk import Names, Path, name_of, walk
from .listing import shape_text

_MAX_TENSORS = 24  # members with tensors shown in one container: `ls` is for the rest
_MAX_ITEMS = 16  # of a list of plain values
_MAX_DEPTH = 100  # levels: no reader, human or JSON, takes many more
_MAX_TEXT = 200  # characters of a string
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()"}


def lines(root: Any, budget: Budget, *, whole: bool = False) -> Iterator[str]:
    """One indented line for each value. Unless `whole`, long runs and strings are cut short."""
    for line in _lines(Survey(root, budget.limits), budget, whole):
        budget.repeat(len(line), "the text to show")
        yield line


def _lines(survey: Survey, budget: Budget, whole: bool) -> Iterator[str]:
    first: dict[int, Path] = {}  # by id, the containers whose members have been shown
    counts: list[int] = []  # for each container that is open, its members with tensors so far

    def close(depth: int) -> Iterator[str]:
        while len(counts) > depth:
            indent, hidden = "  " * len(counts), counts.pop() - _MAX_TENSORS
            if hidden > 0:
                yield f"{indent}... and {hidden:,} more with tensors"

    for path, value in walk(survey, budget, _has_members, shared="always"):
        has_members, path.is_entered = path.is_entered, False
        yield from close(path.depth)
        if counts and not whole and (is_tensor_like(value) or id(value) in survey.with_tensors):
            counts[-1] += 1
            if counts[-1] > _MAX_TENSORS:
                continue
        start = "  " * path.depth + (f"{escape(path.label)}: " if path.depth else "")
        if id(value) in first:
            earlier = first[id(value)]
            yield f"{start}the same as {quote(name_of(earlier)) if earlier.depth else 'the whole'}"
        elif _is_inline(value, survey, budget):
            yield start + _inline(value, whole)
        else:
            yield start + describe(value, whole)
            # Every state_dict has a _metadata, which is only the versions of its modules.
            if has_members and (whole or path.label != "_metadata") and not _is_bare(value):
                first[id(value)] = path
                path.is_entered = True
                counts.append(0)
    yield from close(0)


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
        return _inline(value, False)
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


def _has_members(path: Path) -> bool:
    """A file's path or an enum reads better as one value."""
    return path.depth < _MAX_DEPTH and simple_value(path.value) is path.value


def _is_bare(container: Any) -> bool:
    return all(is_machinery(container, *edge) for edge in children(container))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, set, frozenset)) and is_container(value)


def _is_inline(value: Any, survey: Survey, budget: Budget) -> bool:
    """Whether it is a sequence of plain values, which is shown on one line wherever it stands."""
    if not _is_sequence(value) or id(value) in survey.with_tensors:
        return False
    budget.repeat(len(value), "the text to show")
    return id(value) in survey.flat or not any(map(is_container, value))


def _inline(container: Any, whole: bool) -> str:
    # The items are never whole: one long string may be in a list a million times.
    shown = [describe(item) for item in islice(in_order(container), None if whole else _MAX_ITEMS)]
    if len(shown) < len(container):
        shown.append(f"... {len(container):,} in all")
    brackets = _BRACKETS.get(type(container), "{}")
    return brackets[0] + ", ".join(shown) + brackets[1]


def plain(root: Any, budget: Budget) -> Any:
    """The structure as JSON values. What JSON lacks is an object whose keys begin with "$"."""
    survey = Survey(root, budget.limits)
    result: list[Any] = []
    owners: list[list[Any] | Names] = [result]  # what is being filled at each depth

    def enter(path: Path) -> bool:
        return _has_members(path) and not is_tensor_like(path.value)

    for path, value in walk(survey, budget, enter, shared="always"):
        del owners[path.depth + 1 :]
        owner = owners[-1]
        made: Any
        if not path.is_entered:
            made = _plain_leaf(value)
            budget.repeat(len(made) if type(made) is str else 0, "the JSON to show")
        elif path.first is not path and id(value) not in survey.flat:
            # A container of plain values is clearer repeated than named.
            made, path.is_entered = {"$same": name_of(path.first)}, False
            budget.repeat(len(made["$same"]), "the JSON to show")
        elif _is_sequence(value):
            made = []
            owners.append(made)
        else:
            made = {"$object": Opaque.name(value)} if type(value) is Opaque else {}
            owners.append(Names(made))
        if isinstance(owner, Names):
            budget.repeat(len(path.label), "the JSON to show")
            owner.unique(path.label, made)
        else:
            owner.append(made)
    return result[0]


def _plain_leaf(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        value = value.item()
    if value is None or isinstance(value, (str, float)):
        return value
    if isinstance(value, int) and value.bit_length() <= 4096:
        return value
    if isinstance(value, BaseTensor):
        return {"$tensor": kind_of(value), "dtype": value.torch_dtype, "shape": list(value.shape)}
    if isinstance(value, np.ndarray):
        return {"$tensor": "numpy", "dtype": str(value.dtype), "shape": list(value.shape)}
    return {"$value": describe(value)}
