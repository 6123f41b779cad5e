"""Which value of one checkpoint answers to which of another.

Values pair by dotted name, so that a structure meets its flat export. But where two values of a
side read alike, the name says nothing, and those pair only by their real paths. An export
has no paths left, so against one they go by the names that `convert` gave them.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._checkpoint import Checkpoint, fresh_budget, limits_of
from .._convert.losses import metadata_of
from .._convert.renaming import Renamer, old_names
from .._convert.selection import part_at
from .._errors import LimitError, RequestError, located
from .._tensors.tensor_like import as_tensor, is_tensor_like
from .._tree.paths import Leaf, leaves, unsaid
from .._tree.survey import Survey
from .._tree.walk import has_too_many_paths


class Pair(NamedTuple):
    """A leaf is None on the side that lacks it. Arrays and storages have become tensors."""

    name: str
    old: Leaf | None
    new: Leaf | None
    is_guess: bool = False  # whether it was made by order, for want of a key on one side


class _Reading(NamedTuple):
    """One way to take a side: with the key or without, as listed or by path, and renamed or not."""

    leaves: list[Leaf]
    names: list[str]
    has_key: bool
    used: set[int]  # which of the renamer's steps fitted
    has_unsaid: bool  # whether some names of the listing do not say their keys
    as_listed: bool  # whether it has those names all the same


def pair_up(
    a: Checkpoint, b: Checkpoint, key: str | None, renamer: Renamer, *, values: bool
) -> tuple[list[Pair], list[str]]:
    """The pairs in the order of `a` and then of `b`, and sentences on rules that did nothing."""
    sides = [list(_readings(side, key, renamer, values)) for side in (a, b)]
    if key is not None and not any(reading.has_key for side in sides for reading in side):
        part_at(a, key)  # It raises, with a suggestion.
    old, new = _best(sides[0], sides[1])
    notes = renamer.check_used(old.used | new.used, [leaf.name for leaf in old.leaves])
    for checkpoint, reading in ((a, old), (b, new)):
        with located(file=checkpoint._name):
            old_names([leaf.name for leaf in reading.leaves], reading.names)
    if old.as_listed or new.as_listed:
        notes.append("tensors whose names do not say their keys were paired by their order")
    return list(_pairs(old, new)), notes


def _readings(
    checkpoint: Checkpoint, key: str | None, renamer: Renamer, values: bool
) -> Iterator[_Reading]:
    """Those that apply the most come first."""
    for part in dict.fromkeys([key, None]):
        try:
            root = part_at(checkpoint, part)
        except RequestError:  # The key does not fit this side.
            continue
        with located(file=checkpoint._name):
            found, listed = _leaves_of(root, checkpoint, values)
        found = [_with_tensor(leaf, checkpoint) for leaf in found]
        if values and part is None:
            metadata = metadata_of(checkpoint.details)
            found += [Leaf(name, name, value) for name, value in metadata.items()]
        for as_listed in (False, True) if listed else (False,):
            if as_listed:
                found = _as_listed(found, listed)
            names = [leaf.name for leaf in found]
            reading = _Reading(found, names, part is not None, set(), bool(listed), as_listed)
            renamed, used = renamer.rename(names, [is_tensor_like(leaf.value) for leaf in found])
            if used:
                yield reading._replace(names=renamed, used=used)
            yield reading
        # An export may still have the key, as the start of its names. A side that has no tensor
        # under the key is no such export, and taking it whole would hide that the part is gone.
        if not any(is_tensor_like(leaf.value) for leaf in found):
            return


def _leaves_of(
    root: Any, checkpoint: Checkpoint, values: bool
) -> tuple[list[Leaf], dict[str, Leaf]]:
    """A part's leaves, and those of them whose listed names do not say where they are."""
    survey, budget = Survey(root, limits_of(checkpoint)), fresh_budget(checkpoint)
    # There may be too many paths to go through, as when every sample shares one table.
    each_once = has_too_many_paths(survey, budget)
    try:
        found = leaves(survey, budget, values=values, each_once=each_once)
    except LimitError:  # Paths cost more than names do, and plain values have paths too.
        if each_once:
            raise
        budget = fresh_budget(checkpoint)
        found = leaves(survey, budget, values=values, each_once=True)
    return found, unsaid(found, survey, budget)


def _as_listed(found: list[Leaf], listed: dict[str, Leaf]) -> list[Leaf]:
    """The leaves under the names that `convert` gives them."""
    by_path = {leaf.path: leaf._replace(name=name) for name, leaf in listed.items()}
    return [by_path.get(leaf.path, leaf)._replace(value=leaf.value) for leaf in found]


def _with_tensor(leaf: Leaf, checkpoint: Checkpoint) -> Leaf:
    tensor = as_tensor(leaf.value)
    if tensor is None or tensor is leaf.value:
        return leaf
    tensor._name, tensor._file = leaf.name, checkpoint._name
    return leaf._replace(value=tensor)


def _best(old: list[_Reading], new: list[_Reading]) -> tuple[_Reading, _Reading]:
    """The readings with the most names in common, of those that apply all they can to some side.

    The names of an export may still fit the options that made it: "model.model.x" has become
    "model.x", and must not be stripped again.
    """
    choices = [
        (a, b)
        for a, b in itertools.product(old, new)
        if not (a.as_listed and b.has_unsaid) and not (b.as_listed and a.has_unsaid)
    ]
    choices = [(a, b) for a, b in choices if a.has_key or b.has_key] or choices

    def merit(choice: tuple[_Reading, _Reading]) -> tuple[int, int]:
        a, b = choice
        return len(a.used | b.used), len(set(a.names).intersection(b.names))

    # A side that has the key is taken whole only where that brings more names together.
    first = choices[0]
    common = merit(first)[1]
    others = [
        (a, b)
        for a, b in choices[1:]
        if (a.has_key, b.has_key) == (first[0].has_key, first[1].has_key)
        or merit((a, b))[1] > common
    ]
    return max([first, *others], key=merit)


def _pairs(old: _Reading, new: _Reading) -> Iterator[Pair]:
    repeated = {name for side in (old, new) for name, n in Counter(side.names).items() if n > 1}

    def table(side: _Reading) -> dict[tuple[str, str], Leaf]:
        named = zip(side.names, side.leaves, strict=True)
        return {(name, leaf.path if name in repeated else ""): leaf for name, leaf in named}

    before, after = table(old), table(new)
    taken = {name for name, path in before | after if not path}
    for name, path in before | after:
        shown = name
        if path:
            shown = f"obj{path}"
            while shown in taken:
                shown += "#"
            taken.add(shown)
        a, b = before.get((name, path)), after.get((name, path))
        is_guess = any(s.as_listed and leaf and leaf.is_vague for s, leaf in ((old, a), (new, b)))
        yield Pair(shown, a, b, is_guess)
