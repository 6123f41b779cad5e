"""One `torch.save` for each rank, of a structure that holds DTensors or ShardedTensors.

The result is the first rank's structure with whole tensors in it, and with whatever only other
ranks have added to it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._containers.bundle import Bundle
from ..._containers.searching import several
from ..._containers.training_folders import FileSet, Kind, numbers_in
from ..._errors import CorruptError, Error, located
from ..._limits import Budget, Steps
from ..._opaque import Opaque
from ..._storage.view import View, contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._tensors.ties import tie_of
from ..._text import quote, quote_all
from ..._tree.children import children
from ..._tree.rebuild import substitute
from ..._tree.survey import Survey
from ..._values import DICTS
from ..reading import Contents, Reading
from .agreement import by_checksums, disagreement, name_at_rank, same_value
from .files import check_present, read_file, read_rank, sealed, unrecorded_cuts
from .partial_file import LATER_SLICE
from .pieces import Piece, assemble, is_distributed, is_unreduced, membership, pieces_of

_Path = tuple[str, ...]
_WORLD_SIZE = re.compile(r"(?:world_size_|-of-)(\d{1,9})")
_LEAF_COST = 128


class _File(NamedTuple):
    name: str
    survey: Survey
    leaves: dict[_Path, Any]


def read_saved_ranks(bundle: Bundle, found: FileSet, reading: Reading) -> Contents:
    first_name, *other_names = found.files
    try:
        contents = read_file(bundle, first_name, reading)
        first = _surveyed(first_name, contents, reading)
    except Error:
        if found.kind is Kind.NUMBERED:
            raise _not_ranks(bundle, found) from None
        raise
    if not any(map(is_distributed, first.leaves.values())):
        if other_names:
            raise _not_ranks(bundle, found)
        if _is_one_of_several(first_name):
            contents.warnings.append(
                f"by its name, {quote(first_name)} is the file of one rank of several. The others "
                "are not here, so it may have only a part of the model"
            )
        return contents
    sealed(contents, first_name)
    others = [_surveyed(name, read_rank(bundle, name, reading), reading) for name in other_names]
    ranks = _by_rank(bundle, found, [first, *others], reading.budget)
    return _Merger(bundle, reading.budget).merge(ranks)


def _is_one_of_several(name: str) -> bool:
    named = _WORLD_SIZE.search(name)
    return bool(LATER_SLICE.search(name)) or (named is not None and int(named[1]) > 1)


def _not_ranks(bundle: Bundle, found: FileSet) -> Error:
    if found.kind is Kind.NUMBERED:
        return several(bundle, sorted([*found.files, *found.beside]))
    return unrecorded_cuts(bundle, found.files)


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


def _by_rank(
    bundle: Bundle, found: FileSet, files: list[_File], budget: Budget
) -> dict[int, _File]:
    """The files in order of rank, which must all be there. Contents count for more than names."""
    ranks: dict[int, _File] = {}
    groups: dict[Hashable, Sequence[int]] = {}
    for file in files:
        recorded = None
        for path, value in file.leaves.items():
            if is_distributed(value):
                with located(file=bundle.source(file.name, pin=False).name, tensor=".".join(path)):
                    rank, group = membership(value)
                recorded = rank if recorded is None else recorded
                groups[group if type(group) is range else id(group)] = group
                steps = 1 if type(group) is range else len(group) // Steps.ITEMS_IN_ONE
                budget.work(steps, "finding the ranks")
        rank = numbers_in(file.name)[-1] if recorded is None else recorded
        if rank in ranks:
            if found.kind is Kind.NUMBERED:
                raise _not_ranks(bundle, found)
            raise CorruptError(
                f"{quote(ranks[rank].name)} and {quote(file.name)} were both saved by rank {rank}"
            )
        ranks[rank] = file
    named = _WORLD_SIZE.search(files[0].name)
    for group in sorted(groups.values(), key=len, reverse=True):
        check_present(ranks, group)
    check_present(ranks, range(int(named[1]) if named else 0))
    return dict(sorted(ranks.items()))


class _Copy(NamedTuple):
    """The pieces that make a distributed tensor once. A replicated tensor has several copies."""

    rank: int  # the first that has a part in it
    whole: View
    pieces: list[Piece]


class _Merger:
    def __init__(self, bundle: Bundle, budget: Budget) -> None:
        self._bundle = bundle
        self._budget = budget
        self._tied: dict[Hashable, Tensor] = {}

    def merge(self, ranks: dict[int, _File]) -> Contents:
        held: dict[_Path, dict[int, Any]] = {}
        for rank, file in ranks.items():
            for path, value in file.leaves.items():
                held.setdefault(path, {})[rank] = value
        first = next(iter(ranks.values()))
        replacements: dict[int, Any] = {}
        added: dict[_Path, Any] = {}
        differing, unreduced, example = [], [], ""
        for path, values in held.items():
            name = ".".join(path)
            with located(tensor=name):
                is_partial = any(map(is_unreduced, values.values()))
                versions = self._versions(values)
            value = None if is_partial else next(iter(versions.values()))
            if path not in first.leaves:
                added[path] = value
            elif is_distributed(first.leaves[path]) or _is_mesh(first.leaves[path]):
                replacements[id(first.leaves[path])] = value
            if is_partial:
                unreduced.append(name)
            elif len(versions) > 1:
                differing.append(name)
                example = example or name_at_rank(name, max(versions))
            else:
                continue
            for rank, version in versions.items():
                added[(*path[:-1], name_at_rank("".join(path[-1:]), rank))] = version

        tree = _with_added(substitute(first.survey, replacements, in_place=True), added)
        files = [file.name for file in ranks.values()]
        contents = Contents(tree, "ranks", details={"files": files})
        if differing:
            contents.warnings.append(disagreement(differing, example, "first"))
        if unreduced:
            contents.warnings.append(
                f"the ranks had yet to reduce {quote_all(unreduced)}, so there is no whole value. "
                f"Each term is under a name such as {quote(name_at_rank(unreduced[0], min(ranks)))}"
            )
        return contents

    def _versions(self, values: dict[int, Any]) -> dict[int, Any]:
        """What the ranks have under one name, by rank: one value if they agree, or else all."""
        first_rank, first = next(iter(values.items()))
        if _is_mesh(first):
            return {first_rank: None}
        distributed = [value for value in values.values() if is_distributed(value)]
        if not distributed:
            agree = all(same_value(first, value, self._budget) for value in values.values())
            return {first_rank: first} if agree else values
        if len(distributed) < len(values):
            raise CorruptError("it is a distributed tensor in only some of the ranks' files")
        copies = self._copies(values)
        if not is_unreduced(first) and all(_same_copy(copies[0], copy) for copy in copies[1:]):
            copies = copies[:1]
        return {copy.rank: self._tensor(copy, first) for copy in copies}

    def _copies(self, values: dict[int, Any]) -> list[_Copy]:
        """The first rank to have a piece gives it to the first copy, the next to the second."""
        copies: dict[tuple[str, int], _Copy] = {}
        counts: Counter[str] = Counter()  # The keys are text, whose hashes a file cannot choose.
        for rank, tensor in values.items():
            whole = contiguous_view(tensor._dtype, tensor.shape, self._budget.limits)
            form = f"{tensor.torch_dtype} {tensor.shape}"
            copies.setdefault((form, 0), _Copy(rank, whole, []))
            for piece in pieces_of(tensor, self._budget):
                place = f"{form} {piece.offsets}"
                copy = copies.setdefault((form, counts[place]), _Copy(rank, whole, []))
                copy.pieces.append(piece)
                counts[place] += 1
        if len({copy.rank for copy in copies.values()}) < len(copies):
            raise CorruptError("two of one rank's parts overlap")
        return list(copies.values())

    def _tensor(self, copy: _Copy, model: BaseTensor) -> Tensor:
        places = str([copy.whole.shape, *(piece.offsets for piece in copy.pieces)])
        tie = places, copy.whole.dtype, *(tie_of(piece.tensor) for piece in copy.pieces)
        if tie not in self._tied or not copy.pieces:
            self._tied[tie] = Tensor(assemble(self._bundle, copy.whole, copy.pieces), copy.whole)
        tensor = self._tied[tie]._copy()
        tensor.requires_grad, tensor.is_parameter = model.requires_grad, model.is_parameter
        return tensor


def _same_copy(a: _Copy, b: _Copy) -> bool:
    """Replicas are taken to agree, as torch takes them, unless their checksums say otherwise."""
    ours, theirs = (sorted(copy.pieces, key=lambda piece: piece.offsets) for copy in (a, b))
    if a.whole != b.whole or [p.offsets for p in ours] != [p.offsets for p in theirs]:
        return False
    pairs = zip(ours, theirs, strict=True)
    return all(by_checksums(one.tensor, other.tensor) is not False for one, other in pairs)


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
