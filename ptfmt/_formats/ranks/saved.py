"""One `torch.save` for each rank, of a structure that holds distributed tensors.

The result is the first rank's structure with whole tensors in it, and with whatever only other
ranks have added to it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..._containers.bundle import Bundle
from ..._errors import ASSUME_COMPLETE, Advice, CorruptError, UnsupportedError, located
from ..._limits import Steps
from ..._opaque import Opaque
from ..._storage.view import contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._tensors.ties import tie_of
from ..._text import quote, quote_all
from ..._tree.children import ITEM, children
from ..._tree.rebuild import substitute
from ..._tree.survey import Survey
from ..._tree.walk import Names, Path, name_of, prefix_of, walk
from ..._values import DICTS
from ..reading import Contents, Reading
from .agreement import name_at_rank, refuse_disagreement, versions_of
from .assembler import assemble, assemble_terms
from .files import check_present, read_rank, refuse_uncounted
from .names import names_a_rank, numbers_in, stated_count
from .pieces import is_distributed, is_unreduced, membership, pieces_of, whole_shape


class _File(NamedTuple):
    name: str
    survey: Survey
    leaves: dict[str, Path]  # the tensors, and the largest parts that hold none, by name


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

    def is_branch(path: Path) -> bool:
        is_leaf = isinstance(path.value, BaseTensor) or _is_mesh(path.value)
        return not is_leaf and id(path.value) in survey.with_tensors

    leaves = Names()
    for path, _ in walk(survey, reading.budget, is_branch):
        if not (path.is_entered or path.is_link):
            leaves.unique(name_of(path), path)
    return _File(name, survey, leaves.values)


def _is_mesh(value: Any) -> bool:
    return type(value) is Opaque and value._global.qualname == "DeviceMesh"


def _by_rank(bundle: Bundle, files: list[_File], reading: Reading) -> dict[int, _File] | None:
    """The files in order of rank, which must all be there. Contents count for more than names."""
    ranks: dict[int, _File] = {}
    groups: dict[Hashable, Sequence[int]] = {}
    world_size = stated = stated_count(files[0].name)
    for file in files:
        recorded = None
        for name, path in file.leaves.items():
            if is_distributed(path.value):
                with located(file=bundle.source(file.name, pin=False).name, tensor=name):
                    rank, group, known = membership(path.value)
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
        held: dict[str, dict[int, Path]] = {}
        for rank, file in ranks.items():
            for name, path in file.leaves.items():
                held.setdefault(name, {})[rank] = path
        first = next(iter(ranks.values()))
        replacements: dict[int, Any] = {}
        added: list[tuple[Path, str, Any]] = []
        differing, unreduced = {}, []
        for name, paths in held.items():
            path = next(iter(paths.values()))
            values = {rank: each.value for rank, each in paths.items()}
            with located(tensor=name):
                is_partial = any(map(is_unreduced, values.values()))
                versions = self._versions(values, is_partial)
            value = None if is_partial else next(iter(versions.values()))
            if name not in first.leaves:
                added.append((path, name, value))
            elif is_distributed(path.value) or _is_mesh(path.value):
                replacements[id(path.value)] = value
            if is_partial:
                unreduced.append(name)
            elif len(versions) > 1:
                differing[name] = versions
            else:
                continue
            added += [(path, name_at_rank(name, rank), each) for rank, each in versions.items()]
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
        wholes = {
            r: contiguous_view(t._dtype, whole_shape(t), budget.limits) for r, t in values.items()
        }
        pieces = [piece for rank, t in values.items() for piece in pieces_of(t, rank, budget)]
        places = str([is_partial, wholes, *(piece.offsets for piece in pieces)])
        tie = places, *(tie_of(piece.open()) for piece in pieces)
        if tie not in self._tied or not pieces:
            join = assemble_terms if is_partial else assemble
            self._tied[tie] = join(self._bundle, wholes, pieces)
        return self._tied[tie]


def _with_added(tree: Any, added: list[tuple[Path, str, Any]]) -> Any:
    """Each value goes into the deepest dict on its path, under the rest of its name."""
    if added and type(tree) not in DICTS:
        tree = {"value": tree} if isinstance(tree, BaseTensor) else _as_dict(tree)
    for path, name, value in added:
        node, key = tree, name
        for step in path.steps()[:-1]:
            below = node.get(step.key if step.kind is ITEM else step.label)
            if type(below) not in DICTS:
                break
            node, key = below, name.removeprefix(prefix_of(step))
        if key in node:
            raise CorruptError(f"the ranks have two values called {quote(name)}")
        node[key] = value
    return tree


def _as_dict(node: Any) -> dict[str, Any]:
    return {} if node is None else {edge.label: edge.value for edge in children(node)}
