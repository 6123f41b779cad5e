"""One `torch.save` for each rank, of a structure that holds DTensors or ShardedTensors.

The result is the first rank's structure with whole tensors in it, and with whatever only other
ranks have added to it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._containers.bundle import Bundle
from ..._errors import ASSUME_COMPLETE, Advice, CorruptError, UnsupportedError, located
from ..._limits import Budget, Steps
from ..._opaque import Opaque
from ..._storage.view import contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._tensors.ties import tie_of
from ..._text import quote, quote_all
from ..._tree.children import children
from ..._tree.rebuild import substitute
from ..._tree.survey import Survey
from ..._values import DICTS
from ..reading import Contents, Reading
from .agreement import name_at_rank, refuse_disagreement, versions_of
from .assembler import assemble, assemble_terms
from .files import check_present, read_rank, refuse_uncounted
from .names import names_a_rank, numbers_in, stated_count
from .pieces import is_distributed, is_unreduced, membership, pieces_of

_Path = tuple[str, ...]
_LEAF_COST = 128


class _File(NamedTuple):
    name: str
    survey: Survey
    leaves: dict[_Path, Any]


def has_distributed_tensors(contents: Contents, reading: Reading) -> bool:
    survey = Survey(contents.tree, reading.limits, budget=reading.budget)
    return any(map(is_distributed, survey.tensor_likes))


def read_saved_ranks(
    bundle: Bundle, names: list[str], first: Contents, reading: Reading
) -> Contents | None:
    """`first` is what the first of the files holds. None means that they are one rank's epochs."""
    files = [
        _surveyed(name, read_rank(bundle, name, reading, None if number else first), reading)
        for number, name in enumerate(names)
    ]
    ranks = _by_rank(bundle, files, reading)
    return None if ranks is None else _Merger(bundle, reading).merge(ranks)


def _surveyed(name: str, contents: Contents, reading: Reading) -> _File:
    survey = Survey(contents.tree, reading.limits, budget=reading.budget)
    return _File(name, survey, dict(_leaves(survey, reading.budget)))


def _leaves(survey: Survey, budget: Budget) -> Iterator[tuple[_Path, Any]]:
    """The tensors, and the largest parts of the structure that hold none, in order."""
    stack: list[tuple[_Path, Any]] = [((), survey.root)]
    while stack:
        path, node = stack.pop()
        if isinstance(node, BaseTensor) or _is_mesh(node) or id(node) not in survey.with_tensors:
            yield path, node
            continue
        below = []
        labels: Counter[str] = Counter()
        for edge in children(node):
            # An edge that closes a cycle leads to a container that is not ranked lower.
            if survey.rank.get(id(edge.value), -1) >= survey.rank[id(node)]:
                continue
            label = edge.label
            labels[label] += 1
            if labels[label] > 1:
                label += f"#{labels[label]}"
            budget.repeat(_LEAF_COST + sum(map(len, path)) + len(label), "listing the tensors")
            below.append(((*path, label), edge.value))
        stack += reversed(below)


def _is_mesh(value: Any) -> bool:
    return type(value) is Opaque and value._global.qualname == "DeviceMesh"


def _by_rank(bundle: Bundle, files: list[_File], reading: Reading) -> dict[int, _File] | None:
    """The files in order of rank, which must all be there. Contents count for more than names."""
    ranks: dict[int, _File] = {}
    groups: dict[Hashable, Sequence[int]] = {}
    world_size = stated = stated_count(files[0].name)
    for file in files:
        recorded = None
        for path, value in file.leaves.items():
            if is_distributed(value):
                with located(file=bundle.source(file.name, pin=False).name, tensor=".".join(path)):
                    rank, group, known = membership(value)
                recorded = rank if recorded is None else recorded
                world_size = max(world_size, known)
                groups[group if type(group) is range else id(group)] = group
                steps = 1 if type(group) is range else len(group) // Steps.ITEMS_IN_ONE
                reading.budget.work(steps, "finding the ranks")
        rank = [0, *numbers_in(file.name)][-1] if recorded is None else recorded
        if rank in ranks:
            if not names_a_rank(file.name):
                return None
            raise CorruptError(
                f"{quote(ranks[rank].name)} and {quote(file.name)} were both saved by rank {rank}"
            )
        ranks[rank] = file
    for group in sorted(groups.values(), key=len, reverse=True):
        check_present(ranks, group)
    check_present(ranks, range(stated))
    if len(ranks) != world_size:  # Each tensor is whole, but other ranks may have had others.
        refuse_uncounted(len(ranks), reading)
    return dict(sorted(ranks.items()))


class _Merger:
    def __init__(self, bundle: Bundle, reading: Reading) -> None:
        self._bundle = bundle
        self._reading = reading
        self._tied: dict[Hashable, dict[int, Tensor]] = {}

    def merge(self, ranks: dict[int, _File]) -> Contents:
        held: dict[_Path, dict[int, Any]] = {}
        for rank, file in ranks.items():
            for path, value in file.leaves.items():
                held.setdefault(path, {})[rank] = value
        first = next(iter(ranks.values()))
        replacements: dict[int, Any] = {}
        added: dict[_Path, Any] = {}
        differing, unreduced = {}, []
        for path, values in held.items():
            name = ".".join(path)
            with located(tensor=name):
                is_partial = any(map(is_unreduced, values.values()))
                versions = self._versions(values, is_partial)
            value = None if is_partial else next(iter(versions.values()))
            if path not in first.leaves:
                added[path] = value
            elif is_distributed(first.leaves[path]) or _is_mesh(first.leaves[path]):
                replacements[id(first.leaves[path])] = value
            if is_partial:
                unreduced.append(name)
            elif len(versions) > 1:
                differing[name] = versions
            else:
                continue
            for rank, version in versions.items():
                added[(*path[:-1], name_at_rank("".join(path[-1:]), rank))] = version
        refuse_disagreement(differing, self._reading)
        if unreduced and not self._reading.assume_complete:
            advice = "pass {} for each rank's term, under NAME@rank0, NAME@rank1 and so on"
            raise UnsupportedError(
                f"the ranks had yet to reduce {quote_all(unreduced)}, so there is no whole value",
                advice=Advice.naming(advice, ASSUME_COMPLETE),
            )
        tree = _with_added(substitute(first.survey, replacements, in_place=True), added)
        return Contents(tree, "ranks", details={"files": [file.name for file in ranks.values()]})

    def _versions(self, values: dict[int, Any], is_partial: bool) -> dict[int, Any]:
        """What the ranks have under one name, by rank: one value if they agree, or else all."""
        first_rank, first = next(iter(values.items()))
        if _is_mesh(first):
            return {first_rank: None}
        distributed = sum(map(is_distributed, values.values()))
        if not distributed:
            return versions_of(values, self._reading.budget)
        if distributed < len(values):
            raise CorruptError("it is a distributed tensor in only some of the ranks' files")
        versions = {rank: t._copy() for rank, t in self._assembled(values, is_partial).items()}
        for tensor in versions.values():
            tensor.requires_grad, tensor.is_parameter = first.requires_grad, first.is_parameter
        return versions

    def _assembled(self, values: dict[int, Any], is_partial: bool) -> dict[int, Tensor]:
        """Tensors whose pieces are tied on every rank are assembled once, so they stay tied."""
        budget = self._reading.budget
        wholes = {r: contiguous_view(t._dtype, t.shape, budget.limits) for r, t in values.items()}
        pieces = [piece for rank, t in values.items() for piece in pieces_of(t, rank, budget)]
        places = str([is_partial, wholes, *(piece.offsets for piece in pieces)])
        tie = places, *(tie_of(piece.open()) for piece in pieces)
        if tie not in self._tied or not pieces:
            join = assemble_terms if is_partial else assemble
            self._tied[tie] = join(self._bundle, wholes, pieces)
        return self._tied[tie]


def _with_added(tree: Any, added: dict[_Path, Any]) -> Any:
    """Each value goes into the deepest dict on its path, under the rest of its name."""
    if added and type(tree) not in DICTS:
        tree = {"value": tree} if isinstance(tree, BaseTensor) else _as_dict(tree)
    for path, value in added.items():
        node, rest = tree, list(path)
        while len(rest) > 1 and type(node.get(rest[0])) in DICTS:
            node = node[rest.pop(0)]
        key = ".".join(rest)
        if key in node:
            raise CorruptError(f"the ranks have two values called {quote('.'.join(path))}")
        node[key] = value
    return tree


def _as_dict(node: Any) -> dict[str, Any]:
    return {} if node is None else {edge.label: edge.value for edge in children(node)}
