"""Finding things in a checkpoint by name."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from ._checkpoint import Checkpoint, fresh_budget, limits_of, opened_of, survey_of
from ._errors import RequestError, located
from ._formats.embedded import embedded_bytes
from ._formats.ranks.partial_file import with_whole_shards
from ._opaque import SHARDED_TENSOR
from ._tensors.base import BaseTensor
from ._tensors.tensor_like import TENSOR_LIKE, as_tensor
from ._text import quote, suggestion
from ._tree.children import INDEX, compartments, is_container, members
from ._tree.names import name_tensors
from ._tree.survey import Survey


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


def as_named(tree: Any, checkpoint: Checkpoint) -> Any:
    """A part of a checkpoint as its names show it: a ShardedTensor of one shard is that tensor."""
    if SHARDED_TENSOR not in opened_of(checkpoint).reading.foreign:
        return tree
    return with_whole_shards(Survey(tree, limits_of(checkpoint)), fresh_budget(checkpoint))


def find(checkpoint: Checkpoint, name: str) -> Any:
    """The value at a dotted name. A prefix of flat names, as in a state_dict, gives their dict.

    A field that holds a checkpoint as bytes gives the structure that is saved in it.
    """
    if name in checkpoint:
        return checkpoint[name]
    budget = fresh_budget(checkpoint)
    root = _unpacked(checkpoint.tree, checkpoint)
    if not name and root is not checkpoint.tree:
        return root
    waiting = [(root, name)] if is_container(root) else []
    below: dict[str, Any] = {}
    near: list[str] = []
    # A dot may separate two keys or lie inside one, so every way to split the name is tried.
    while waiting:
        node, rest = waiting.pop()
        for label, value in members(node):
            budget.repeat(16 + len(name), "looking for the name")
            near.append(name.removesuffix(rest) + label)
            if label == rest:
                return _unpacked(value, checkpoint)
            if label.startswith(rest + "."):
                below.setdefault(label.removeprefix(rest + "."), value)
            elif rest.startswith(label + "."):
                inner = _unpacked(value, checkpoint)
                if is_container(inner):
                    waiting.append((inner, rest.removeprefix(label + ".")))
    if not below:
        raise unknown_name(name, [*near, *checkpoint], checkpoint)
    return below


def _unpacked(value: Any, checkpoint: Checkpoint) -> Any:
    data = embedded_bytes(value)
    if data is None:
        return value
    with located(file=checkpoint._name):
        return opened_of(checkpoint).reading.read_nested(bytes(data))


def embedded_checkpoints(checkpoint: Checkpoint) -> list[str]:
    """The names of the fields that hold a checkpoint as bytes. No shard is opened for this."""
    if opened_of(checkpoint).contents.shards is not None:
        return []
    survey = survey_of(checkpoint)
    if not any(map(_has_bytes, [[survey.root], *survey.containers])):
        return []
    budget = fresh_budget(checkpoint)
    names = []
    seen = set()
    waiting = deque([("", survey.root)])
    while waiting:
        name, value = waiting.popleft()
        if id(value) in seen:
            continue
        if embedded_bytes(value) is not None:
            names.append(name)
        elif is_container(value):
            prefix = "" if value is survey.root else name + "."
            for label, member in members(value):
                if is_container(member) or type(member) in (bytes, bytearray):
                    budget.repeat(len(prefix) + len(label), "naming the values")
                    waiting.append((prefix + label, member))
        seen.add(id(value))
    return names


def _has_bytes(node: Any) -> bool:
    """Whether a container holds any bytes. This is much faster than naming its values."""
    for kind, table in compartments(node):
        values = table if kind is INDEX else table.values()
        if not {bytes, bytearray}.isdisjoint(map(type, values)):
            return True
    return False


def unknown_name(name: str, known: Iterable[str], checkpoint: Checkpoint) -> RequestError:
    cause = f"nothing is named {quote(name)}; {suggestion(name, known)}"
    return RequestError(cause, file=checkpoint._name)
