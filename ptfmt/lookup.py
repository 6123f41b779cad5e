"""Finding things in a checkpoint by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .checkpoint import Checkpoint, fresh_budget, limits_of
from .errors import RequestError
from .tensors.base import BaseTensor
from .tensors.tensor_like import TENSOR_LIKE, as_tensor
from .text import quote, suggestion
from .tree.children import is_container, members
from .tree.names import name_tensors
from .tree.survey import Survey


def bulk_data(tree: Any, checkpoint: Checkpoint) -> dict[str, BaseTensor]:
    """The tensors in a part of a checkpoint by name, with numpy arrays and bare storages too."""
    return bulk_data_in(Survey(tree, limits_of(checkpoint)), checkpoint)


def bulk_data_in(survey: Survey, checkpoint: Checkpoint) -> dict[str, BaseTensor]:
    """`bulk_data`, for a part that has been surveyed."""
    found = {}
    for name, value in name_tensors(survey, fresh_budget(checkpoint), TENSOR_LIKE).items():
        tensor = as_tensor(value)
        if tensor is None:
            continue
        if tensor is not value:
            tensor._name, tensor._file = name, checkpoint._name
        found[name] = tensor
    return found


def find(checkpoint: Checkpoint, name: str) -> Any:
    """The value at a dotted name. A prefix of flat names, as in a state_dict, gives their dict."""
    if name in checkpoint:
        return checkpoint[name]
    budget = fresh_budget(checkpoint)
    waiting = [(checkpoint.tree, name)] if is_container(checkpoint.tree) else []
    below: dict[str, Any] = {}
    near: list[str] = []
    # A dot may separate two keys or lie inside one, so every way to split the name is tried.
    while waiting:
        node, rest = waiting.pop()
        for label, value in members(node):
            budget.repeat(16 + len(name), "looking for the name")
            near.append(name.removesuffix(rest) + label)
            if label == rest:
                return value
            if label.startswith(rest + "."):
                below.setdefault(label.removeprefix(rest + "."), value)
            elif rest.startswith(label + ".") and is_container(value):
                waiting.append((value, rest.removeprefix(label + ".")))
    if not below:
        raise unknown_name(name, [*near, *checkpoint], checkpoint)
    return below


def unknown_name(name: str, known: Iterable[str], checkpoint: Checkpoint) -> RequestError:
    cause = f"nothing is named {quote(name)}; {suggestion(name, known)}"
    return RequestError(cause, file=checkpoint._name)
