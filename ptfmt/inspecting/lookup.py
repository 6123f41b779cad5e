"""Finding things in a checkpoint by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint
from ..dtypes import DType
from ..errors import RequestError, UnsupportedError
from ..limits import Budget
from ..opaque import Opaque, unwrapped
from ..storage.storage import Storage
from ..tensors.base import BaseTensor
from ..tensors.dense import Tensor, tensor
from ..text import quote, suggestion
from ..tree.names import label_text, labelled_members, name_tensors
from ..tree.survey import Survey, is_container


def fresh_budget(checkpoint: Checkpoint) -> Budget:
    """An account for one more pass over the structure, as large as opening had."""
    budget = checkpoint._reading.budget
    return Budget(budget.limits, budget.input_bytes)


def is_numeric_array(value: Any) -> bool:
    """Whether `value` is a pickled numpy array that a tensor could stand for."""
    if not isinstance(value, np.ndarray):
        return False
    try:
        DType(value.dtype)
    except UnsupportedError:
        return False
    return True


def as_tensor(value: Any) -> BaseTensor | None:
    """A tensor as it is, a numpy array or a bare storage as one, and None for the rest."""
    if isinstance(value, Storage):
        dtype = value.dtype if value.dtype and value.dtype.kind != "quantized" else DType("uint8")
        return Tensor.from_storage(value, dtype, value.nbytes // dtype.itemsize)
    if is_numeric_array(value):
        return tensor(value)
    return value if isinstance(value, BaseTensor) else None


def bulk_data(tree: Any, checkpoint: Checkpoint) -> dict[str, BaseTensor]:
    """The tensors in a part of a checkpoint by name, with numpy arrays and bare storages too."""
    budget = fresh_budget(checkpoint)
    survey = Survey(tree, budget.limits)
    found = {}
    for name, value in name_tensors(survey, budget, (BaseTensor, Storage, np.ndarray)).items():
        held = as_tensor(value)
        if held is not None:
            found[name] = held
            if held is not value:
                held._name, held._file = name, checkpoint._name
    return found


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


def find(checkpoint: Checkpoint, name: str) -> Any:
    """The value at a dotted name. A prefix of flat names, as in a state_dict, gives their dict."""
    if name in checkpoint:
        return checkpoint[name]
    budget = fresh_budget(checkpoint)
    waiting = [(checkpoint.tree, name)] if is_container(checkpoint.tree) else []
    below: dict[str, Any] = {}
    near: list[str] = []
    while waiting:  # one dot may part two keys or lie inside one, so every reading is tried
        node, rest = waiting.pop()
        for label, value in members(node):
            budget.repeat(16 + len(name), "looking for the name")
            near.append(name[: len(name) - len(rest)] + label)
            if label == rest:
                return value
            if label.startswith(rest + "."):
                below.setdefault(label[len(rest) + 1 :], value)
            elif rest.startswith(label + ".") and is_container(value):
                waiting.append((value, rest[len(label) + 1 :]))
    if not below:
        raise unknown_name(name, [*near, *checkpoint], checkpoint)
    return below


def unknown_name(name: str, known: Iterable[str], checkpoint: Checkpoint) -> RequestError:
    cause = f"nothing is named {quote(name)}; {suggestion(name, known)}"
    return RequestError(cause, file=checkpoint._name)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name fits a shell pattern, or is that very text: names may hold brackets."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
