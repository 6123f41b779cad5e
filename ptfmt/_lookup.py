"""Finding things in a checkpoint by name."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from ._checkpoint import Checkpoint, opened_of, survey_of
from ._errors import RequestError, located
from ._formats.embedded import embedded_bytes, may_embed
from ._formats.ranks.partial_file import with_whole_shards
from ._limits import Budget
from ._opaque import SHARDED_TENSOR
from ._tensors.base import BaseTensor
from ._tensors.tensor_like import TENSOR_LIKE, as_tensor
from ._text import quote, suggestion
from ._tree.names import name_tensors
from ._tree.survey import Survey
from ._tree.walk import Names, Path, name_of, walk


def budget_of(checkpoint: Checkpoint) -> Budget:
    """The budget of the call that opened it. A later call takes this one's `renewed`."""
    return opened_of(checkpoint).reading.budget


def bulk_data(
    tree: Any, checkpoint: Checkpoint, budget: Budget | None = None
) -> dict[str, BaseTensor]:
    """The tensors in a part of a checkpoint by name, with numpy arrays and bare storages too."""
    return bulk_data_in(Survey(tree, budget_of(checkpoint).limits), checkpoint, budget)


def bulk_data_in(
    survey: Survey, checkpoint: Checkpoint, budget: Budget | None = None
) -> dict[str, BaseTensor]:
    """`bulk_data`, for a part that has been surveyed."""
    found = {}
    budget = budget or budget_of(checkpoint).renewed()
    for name, value in name_tensors(survey, budget, TENSOR_LIKE).items():
        tensor = as_tensor(value)
        if tensor is None:
            continue
        if tensor is not value:
            tensor._name, tensor._file = name, checkpoint._name
        found[name] = tensor
    return found


def as_named(tree: Any, checkpoint: Checkpoint, budget: Budget | None = None) -> Any:
    """A part of a checkpoint as its names show it: a ShardedTensor of one shard is that tensor."""
    if SHARDED_TENSOR not in opened_of(checkpoint).reading.foreign:
        return tree
    budget = budget or budget_of(checkpoint).renewed()
    return with_whole_shards(Survey(tree, budget.limits), budget)


def find(checkpoint: Checkpoint, name: str, budget: Budget | None = None) -> Any:
    """The value at a dotted name. A prefix of flat names, as in a state_dict, gives their dict.

    A field that holds a checkpoint as bytes gives the structure that is saved in it.
    """
    if name in checkpoint:
        return checkpoint[name]
    budget = budget or budget_of(checkpoint).renewed()
    root = _unpacked(checkpoint.tree, checkpoint)
    if not name and root is not checkpoint.tree:
        return root
    exact: list[Any] = []
    below = Names()
    near: list[str] = []
    waiting = deque([(root, name)])
    while waiting:
        tree, rest = waiting.popleft()
        for path, value in _towards(rest, tree, budget):
            found = name_of(path)
            near.append(name.removesuffix(rest) + found)
            if found == rest:
                exact.append(value)
            elif found.startswith(rest + "."):
                below.unique(found.removeprefix(rest + "."), value)
            elif rest.startswith(found + ".") and embedded_bytes(value) is not None:
                waiting.append((_unpacked(value, checkpoint), rest.removeprefix(found + ".")))
    if len(set(map(id, exact))) > 1:
        cause = f"{len(exact)} values are named {quote(name)}, as their keys read alike"
        raise RequestError(cause, file=checkpoint._name, advice="name what holds them")
    if exact:
        return _unpacked(exact[0], checkpoint)
    if not below.values:
        raise unknown_name(name, [*near, *checkpoint], checkpoint)
    return below.values


def _towards(name: str, tree: Any, budget: Budget) -> list[tuple[Path, Any]]:
    """The members of each container on the way to a name.

    A dot may separate two keys or lie inside one, so there may be several ways.
    """

    def is_on_the_way(path: Path) -> bool:
        return path.parent is None or name.startswith(name_of(path) + ".")

    return list(walk(Survey(tree, budget.limits), budget, is_on_the_way, shared="always"))[1:]


def _unpacked(value: Any, checkpoint: Checkpoint) -> Any:
    data = embedded_bytes(value)
    if data is None:
        return value
    with located(file=checkpoint._name):
        return opened_of(checkpoint).reading.read_nested(bytes(data))


def embedded_checkpoints(checkpoint: Checkpoint, budget: Budget | None = None) -> list[str]:
    """The names of the fields that hold a checkpoint as bytes. No shard is opened for this."""
    if opened_of(checkpoint).contents.shards is not None:
        return []
    budget = budget or budget_of(checkpoint).renewed()
    return [name_of(path) for path in embedded_in(survey_of(checkpoint), budget)]


def embedded_in(survey: Survey, budget: Budget) -> list[Path]:
    """The paths of the checkpoints that a structure holds as bytes."""
    if not may_embed(survey):
        return []
    paths = walk(survey, budget, lambda path: embedded_bytes(path.value) is None)
    return [path for path, value in paths if embedded_bytes(value) is not None]


def unknown_name(name: str, known: Iterable[str], checkpoint: Checkpoint) -> RequestError:
    cause = f"nothing is named {quote(name)}; {suggestion(name, known)}"
    return RequestError(cause, file=checkpoint._name)
