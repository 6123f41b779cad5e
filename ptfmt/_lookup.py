"""Finding things in a checkpoint by name."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from ._checkpoint import Checkpoint, opened_of
from ._errors import Advice, RequestError, located, option
from ._formats.embedded import embedded_bytes
from ._formats.ranks.partial_file import with_whole_shards
from ._limits import Budget
from ._opaque import SHARDED_TENSOR
from ._text import quote, suggestion
from ._tree.survey import Survey
from ._tree.walk import Names, Path, name_of, walk


def as_named(tree: Any, checkpoint: Checkpoint, budget: Budget) -> Any:
    """A part of a checkpoint as its names show it: a ShardedTensor of one shard is that tensor."""
    if SHARDED_TENSOR not in opened_of(checkpoint).reading.foreign:
        return tree
    return with_whole_shards(Survey(tree, budget.limits), budget)


def find(checkpoint: Checkpoint, name: str, budget: Budget) -> Any:
    """The value at a dotted name. A prefix of flat names, as in a state_dict, gives their dict.

    A field that holds a checkpoint as bytes gives the structure that is saved in it.
    """
    if name in checkpoint:
        return checkpoint[name]
    exact, below, near = _search(checkpoint, name, budget)
    if len(set(map(id, exact))) > 1:
        cause = f"{len(exact)} values are named {quote(name)}, as their keys read alike"
        raise RequestError(cause, file=checkpoint._name, advice="name what holds them")
    if exact:
        return unpacked(exact[0], checkpoint)
    if not below:
        raise unknown_name(name, [*near, *checkpoint], checkpoint)
    return below


def find_all_of(checkpoint: Checkpoint, name: str, budget: Budget) -> Any:
    """`find`, unless that would pass over values whose names go on from this one."""
    exact, below, _ = _search(checkpoint, name, budget)
    if exact and below:
        raise RequestError(
            f"{quote(name)} names a value, and also begins {quote(f'{name}.{next(iter(below))}')}, "
            "which is not inside that",
            file=checkpoint._name,
            advice=Advice.naming("choose with {} and {}", option("include"), option("exclude")),
        )
    return find(checkpoint, name, budget)


def has_name(checkpoint: Checkpoint, name: str, budget: Budget) -> bool:
    """Whether anything has that name, or lies under it."""
    if name in checkpoint:
        return True
    exact, below, _ = _search(checkpoint, name, budget)
    return bool(exact or below)


def _search(
    checkpoint: Checkpoint, name: str, budget: Budget
) -> tuple[list[Any], dict[str, Any], list[str]]:
    """The values of that name, those whose flat names go on from it, and the names on the way."""
    root = unpacked(checkpoint.tree, checkpoint)
    if not name and root is not checkpoint.tree:
        return [root], {}, []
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
                waiting.append((unpacked(value, checkpoint), rest.removeprefix(found + ".")))
    return exact, below.values, near


def _towards(name: str, tree: Any, budget: Budget) -> list[tuple[Path, Any]]:
    """The members of each container on the way to a name.

    A dot may separate two keys or lie inside one, so there may be several ways.
    """

    def is_on_the_way(path: Path) -> bool:
        return path.parent is None or name.startswith(name_of(path) + ".")

    return list(walk(Survey(tree, budget.limits), budget, is_on_the_way, shared="always"))[1:]


def unpacked(value: Any, checkpoint: Checkpoint) -> Any:
    """The structure that is saved in a field of bytes, or else the value as it is."""
    data = embedded_bytes(value)
    if data is None:
        return value
    with located(file=checkpoint._name):
        return opened_of(checkpoint).reading.read_nested(bytes(data))


def tensor_or_part(tensors: Mapping[str, Any], name: str) -> Any:
    """A tensor, or a part of one under the name that its layout gives it, such as graph.values."""
    owner, _, label = name.rpartition(".")
    found = tensors.get(name)
    if found is None and owner in tensors:
        found = tensors[owner]._parts().get(label)
    if found is None:
        raise RequestError(f"no tensor is named {quote(name)}; {suggestion(name, tensors)}")
    return found


def unknown_name(name: str, known: Iterable[str], checkpoint: Checkpoint) -> RequestError:
    cause = f"nothing is named {quote(name)}; {suggestion(name, known)}"
    return RequestError(cause, file=checkpoint._name)
