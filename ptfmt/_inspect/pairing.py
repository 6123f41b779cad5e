"""Which value of one checkpoint answers to which of another.

Values pair by dotted name, so that a structure meets its flat export. Where a name does not say
its keys, or is that of two values, they pair only if their paths are the same too. An export has no
paths left, so against one they are not compared.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checkpoint import Checkpoint
from .._convert.rows import Row, part_at, read_table, row_aside, wrap_arrays
from .._convert.select import Renamer
from .._convert.sources import TREE, metadata_of, unfilled_names
from .._errors import located
from .._formats.embedded import embedded_ids
from .._limits import Budget
from .._opaque import Opaque, is_pickled_array, simple_value
from .._tensors.base import BaseTensor
from .._tensors.tensor_like import is_tensor_like
from .._tree.children import (
    ATTRIBUTE,
    CLASS,
    INTERNAL,
    ITEM,
    KEY,
    child_values,
    is_container,
    is_machinery,
)
from .._tree.survey import Survey
from .._tree.walk import Names, Path, edges_of, is_spelt, name_of
from .._values import DICTS, SETS
from .spelling import Speller

_PLAIN_PACKAGES = ("builtins", "datetime", "decimal", "fractions", "numpy", "pathlib", "ptfmt")
_PLAIN_BASES = (str, int, float, enum.Enum, np.generic, np.ndarray, BaseTensor)
_STRING_KEYS_ONLY = ("safetensors", "npz", "sharded", "distributed")  # formats

_Key = tuple[str, str]  # a name, and the path too if the name does not say it


class Link(NamedTuple):
    """A row's value where the structure leads again to a part that was gone through."""

    place: str


class ObjectClass(NamedTuple):
    """A row's value for the class of an object, whose fields are rows of their own."""

    name: str


class Pair(NamedTuple):
    """A row is None on the side that lacks it. An ambiguous name may pair the wrong rows."""

    name: str
    old: Row | None
    new: Row | None
    is_ambiguous: bool = False


class Side:
    """One checkpoint, or the part of it that `key` names, as rows to compare."""

    def __init__(self, checkpoint: Checkpoint, key: str | None, budget: Budget) -> None:
        self.budget = budget
        self.speller = Speller(budget)
        self.has_keys = checkpoint.format not in _STRING_KEYS_ONLY
        with located(file=checkpoint._name):
            self.survey = Survey(part_at(checkpoint, key, budget), budget.limits)
        # By id, the objects of the caller's own classes, whose repr need not show all they hold.
        self.live = _live_objects(self.survey) if checkpoint.format == TREE else {}
        self._embedded = embedded_ids(self.survey)
        self.rows: list[Row] = []
        self.bare_names: dict[Row, str] = {}  # each row's name without the number of a repeat
        self._checkpoint = checkpoint
        self._metadata = metadata_of(checkpoint) if key is None else {}
        self._places: dict[Path, str] = {}
        self._taken_places = Names()
        self._is_whole: dict[int, bool] = {}

    def read(self, *, values: bool, unfolds: bool) -> None:
        """Unless it `unfolds` them, each part without tensors is one row."""
        arrays = filter(is_pickled_array, self.survey.containers)
        holders = self.survey.holders_of([*arrays, *self.live.values()])

        def looks_inside(path: Path) -> bool:
            return id(path.value) in holders or (values and unfolds and self._has_parts(path))

        with located(file=self._checkpoint._name):
            table = read_table(self._checkpoint, self.survey, self.budget, [], looks_inside)
            wrap_arrays(table)
            self.rows = list(self._with_objects(table.rows or self._bare_root()))
            for row in self.rows:
                if not is_spelt(row.path):
                    self.place(row.path)  # Keys that read alike are numbered in the file's order.
            for row in self.rows:
                if row.path.is_link and not is_tensor_like(row.value):
                    row.value = Link(self.place(row.path.first))
        self.bare_names = {row: name_of(row.path) for row in self.rows}

    def _bare_root(self) -> list[Row]:
        """A table has no row for a root without members, whose class counts all the same."""
        root = self.survey.root
        return [row_aside("", root)] if type(root) is Opaque else []

    def _has_parts(self, path: Path) -> bool:
        """An enum, a set, a list of numbers and the versions of modules read best as one value."""
        value = path.value
        if type(value) is Opaque:
            return simple_value(value) is value and not is_pickled_array(value)
        if type(value) in SETS or (path.kind is ATTRIBUTE and path.label == "_metadata"):
            return False
        if id(value) not in self._is_whole:
            self._is_whole[id(value)] = type(value) not in DICTS and not any(
                map(is_container, value)
            )
        return not self._is_whole[id(value)]

    def _with_objects(self, rows: list[Row]) -> Iterator[Row]:
        """Add what a table leaves out of each object: its class, and its empty private fields."""
        seen: set[Path] = set()
        for row in rows:
            owners = []
            owner = row.path if row.path.is_entered else row.path.parent
            while owner is not None and owner not in seen:
                seen.add(owner)
                owners.append(owner)
                owner = owner.parent
            for owner in reversed(owners):
                if isinstance(owner.value, (Opaque, BaseTensor)):
                    yield from self._object_rows(owner)
            if not (row.path.is_entered and type(row.value) is Opaque):
                yield row

    def _object_rows(self, path: Path) -> Iterator[Row]:
        node = path.value
        if type(node) is Opaque:
            value = node if is_pickled_array(node) else ObjectClass(self.speller.text(node._callee))
            yield Row(path, name_of(path), value)
        for kind, key, value in edges_of(node, self.survey):
            if kind not in (KEY, CLASS, INTERNAL) and is_machinery(node, kind, key, value):
                field = Path(path, kind, key, value)
                self.budget.repeat(field.name_length, "naming the values")
                yield Row(field, name_of(field), value)

    def tensors(self) -> list[Row]:
        return [row for row in self.rows if isinstance(row.value, BaseTensor)]

    def rename(self, renamer: Renamer) -> None:
        tensors = self.tensors()
        others = [row for row in self.rows if not isinstance(row.value, BaseTensor)]
        other_names = [*(row.name for row in others), *self.bare_names.values()]
        with located(file=self._checkpoint._name):
            names = iter(renamer.apply([row.name for row in tensors], other_names))
        for row in [*tensors, *others]:
            row.name = next(names)
        self.bare_names = dict(zip(self.rows, names, strict=True))

    def named_rows(self, *, values: bool) -> dict[Row, str]:
        """The rows to compare, with their bare names. A file's metadata is never renamed."""
        if not values:
            return {row: name for row, name in self.bare_names.items() if self._is_data(row.value)}
        return self.bare_names | {row_aside(name, v): name for name, v in self._metadata.items()}

    def _is_data(self, value: Any) -> bool:
        if is_array(value) or type(value) is Link or id(value) in self.live:
            return True
        return id(value) in self._embedded

    def unfilled(self) -> set[int]:
        return {id(self._checkpoint[name]) for name in unfilled_names(self._checkpoint)}

    def place(self, path: Path) -> str:
        """A text that no other path has. An object's fields read as items, as in its dict."""
        text = "obj"
        for step in path.steps():
            if step not in self._places:
                key = self.speller.text(step.key)
                is_item = step.kind not in (KEY, INTERNAL, CLASS)
                text += f"[{key}]" if is_item else f".{step.kind.name.lower()}({key})"
                self.budget.repeat(len(text), "naming the values")
                self._places[step] = self._taken_places.unique(text)
            text = self._places[step]
        return text

    def odd_keys(self, path: Path) -> list[str]:
        """The dict keys on the way that are not strings."""
        keys = (step.key for step in path.steps() if step.kind is ITEM)
        return [self.speller.text(key) for key in keys if not isinstance(key, str)]


def pair_up(old: Side, new: Side, *, values: bool) -> list[Pair]:
    """The pairs in the order of `old` and then of `new`. Plain values are there with `values`."""
    first, second = (side.named_rows(values=values) for side in (old, new))
    doubtful = _doubtful_names(first) | _doubtful_names(second)
    flattened = _flattened_names(first, second) | _flattened_names(second, first)

    def by_key(side: Side, rows: dict[Row, str]) -> dict[_Key, Row]:
        keyed = {}
        for row, name in rows.items():
            if name in flattened:
                keyed[row.name, ""] = row
            else:
                keyed[name, side.place(row.path) if name in doubtful else ""] = row
        return keyed

    before, after = by_key(old, first), by_key(new, second)
    if not values:  # A tensor that has become a plain value has changed, and is not gone.
        _add_plain_partners(before, old, after)
        _add_plain_partners(after, new, before)
    pairs = []
    shown = Names({name: None for name, place in before | after if not place})
    for (name, place), row in (before | after).items():
        a, b = before.get((name, place)), after.get((name, place))
        is_alone = a is None or b is None
        if values or not (is_alone and _is_idle_link(row, old.has_keys and new.has_keys)):
            pairs.append(Pair(shown.unique(place) if place else name, a, b, name in flattened))
    return pairs


def _doubtful_names(named: dict[Row, str]) -> set[str]:
    """The names that do not say where their values are."""
    counts = Counter(named.values())
    return {name for row, name in named.items() if counts[name] > 1 or not is_spelt(row.path)}


def _flattened_names(named: dict[Row, str], others: dict[Row, str]) -> set[str]:
    """The doubtful names that the other side has as an export would: as `w#2` or `<tuple>`."""
    vague = {row: name for row, name in named.items() if row.name != name or not is_spelt(row.path)}
    if not vague:
        return set()
    literal = {name for row, name in others.items() if is_spelt(row.path)}
    literal -= {name for row, name in named.items() if is_spelt(row.path)}
    bare = {name for row, name in vague.items() if row.name in literal}
    return bare | {row.name for row, name in vague.items() if name in bare}


def _add_plain_partners(rows: dict[_Key, Row], side: Side, others: dict[_Key, Row]) -> None:
    for row, name in side.bare_names.items():
        if (name, "") in others and type(row.value) is not ObjectClass:
            rows.setdefault((name, ""), row)


def _is_idle_link(row: Row, has_keys: bool) -> bool:
    """An export holds no links, and one back to an owner adds no data."""
    if type(row.value) is not Link:
        return False
    return not has_keys or row.path.first.depth == 0 or row.path.first in row.path.steps()


def is_array(value: Any) -> bool:
    return is_tensor_like(value) or is_pickled_array(value)


def _live_objects(survey: Survey) -> dict[int, Any]:
    if all(map(_is_plain, survey.other_types)):
        return {}
    values = (value for node in survey.containers for value in child_values(node)[0])
    return {id(value): value for value in values if not _is_plain(type(value))}


def _is_plain(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package in _PLAIN_PACKAGES or kind in DICTS or issubclass(kind, _PLAIN_BASES)
