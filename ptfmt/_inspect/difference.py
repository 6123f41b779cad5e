"""`diff`: what changed from one checkpoint to another."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from .._checkpoint import Checkpoint, fresh_budget, limits_of, opened_of, survey_of
from .._convert.losses import PROGRAM_FORMATS
from .._convert.renaming import Renamer, Rules
from .._convert.sources import TREE, opened
from .._errors import NoDataError, RequestError
from .._io.threads import Meter, Progress
from .._limits import Limits
from .._lookup import embedded_checkpoints
from .._notes import remarks
from .._tensors.base import BaseTensor
from .._tensors.streaming import check_expansion
from .._tensors.tensor_like import is_tensor_like
from .._text import escape, quote
from .._tree.children import child_values
from .._tree.paths import Leaf, Link, is_pickled_array, items_of
from .._values import DICTS
from .comparing import Change, Comparer, is_embedded, summary
from .pairing import Pair, pair_up

_UNFILLED = "it is not known to be wholly filled"
_GUESSED = "its values agree, but its name on one side cannot say its key"
_LIVE = "an object in memory is not looked into; pass vars() of it"
_PLAIN_PACKAGES = ("builtins", "datetime", "decimal", "fractions", "numpy", "pathlib", "ptfmt")
_PLAIN_BASES = (str, int, float, enum.Enum, np.generic, np.ndarray, BaseTensor)
_STRING_KEYS_ONLY = ("safetensors", "npz", "sharded", "distributed")  # formats


@dataclass(frozen=True)
class Difference:
    """What `diff` found. It is true unless `same`.

    `changes` has every change in order, and `added`, `removed` and `changed` have them by name.
    `skipped` says by name why something could not be compared, and `unchanged` names the tensors
    and arrays that agree. `notes` are sentences on what else should be known of the files.
    """

    changes: list[Change] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    unchanged: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def same(self) -> bool:
        """Whether nothing differs, and nothing was skipped."""
        return not (self.changes or self.skipped)

    @property
    def added(self) -> dict[str, Change]:
        return self._by_name("added")

    @property
    def removed(self) -> dict[str, Change]:
        return self._by_name("removed")

    @property
    def changed(self) -> dict[str, Change]:
        """What both sides have, with another shape, dtype or value."""
        return self._by_name("reshaped", "retyped", "changed")

    def _by_name(self, *kinds: str) -> dict[str, Change]:
        return {change.name: change for change in self.changes if change.change in kinds}

    def __bool__(self) -> bool:
        return not self.same

    def __repr__(self) -> str:
        labels = ("added", "removed", "changed", "skipped", "unchanged")
        counts = ", ".join(f"{len(getattr(self, label)):,} {label}" for label in labels)
        return f"<Difference: {counts}>"


def diff(
    a: Any,
    b: Any,
    *,
    atol: float = 0,
    rtol: float = 0,
    values: bool = False,
    key: str | None = None,
    strip_prefix: str | Iterable[str] = "",
    rename: Rules = (),
    verify: bool = True,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compare the tensors and arrays of two checkpoints by value, in bounded memory.

    Each side is anything that `open` takes, an open `Checkpoint`, or a tree. Two elements agree if
    they are equal, are both NaN, or |a - b| <= atol + rtol * |b|. With `values`, the plain values
    are compared too, exactly. `key`, `strip_prefix` and `rename` are those of `convert`, and apply
    to each side that they fit.
    """
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
            raise RequestError(f"{name} must be a number of 0 or more, not {quote(tolerance)}")
    renamer = Renamer(strip_prefix, rename)
    with (
        opened(a, verify, limits, storage_options) as old,
        opened(b, verify, limits, storage_options) as new,
    ):
        sides = old, new
        # A checkpoint in a field, or a live object, is a plain value that may hold tensors.
        is_whole = values or any(_has_live(side) or embedded_checkpoints(side) for side in sides)
        pairs, notes = pair_up(old, new, key, renamer, values=is_whole)
        has_keys = all(side.format not in _STRING_KEYS_ONLY for side in sides)
        if not values:
            pairs = [pair for pair in pairs if _has_data(pair, has_keys)]
        found = _compare(pairs, sides, has_keys, float(atol), float(rtol), progress)
        for side in sides:
            found.notes.extend(f"{escape(side._name)}: {note}" for note in _notes_on(side, key))
            if opened_of(side).contents.has_later_saves:
                found.skipped["further saves"] = "only the first save of a file is read"
    found.notes.extend(notes)
    return found


def _notes_on(side: Checkpoint, key: str | None) -> list[str]:
    notes = remarks(side, key)
    if side.format in PROGRAM_FORMATS:
        notes.append("its program is not compared, only its data")
    return notes


def _has_data(pair: Pair, has_keys: bool) -> bool:
    sides = [leaf for leaf in (pair.old, pair.new) if leaf is not None]
    if any(test(leaf.value) for leaf in sides for test in (_is_array, is_embedded, _is_live)):
        return True
    links = [leaf for leaf in sides if type(leaf.value) is Link]
    if len(links) == 1:  # An export holds no links, and one back to an owner adds no data.
        return has_keys and not links[0].path.startswith(links[0].value.path)
    return bool(links)


def _has_live(side: Checkpoint) -> bool:
    if side.format != TREE:
        return False
    return any(_is_live(list(child_values(node)[0])) for node in survey_of(side).containers)


def _is_live(value: Any) -> bool:
    """Whether it is an object of the caller's, whose repr need not show all that it holds."""
    return not all(map(_is_plain, set(map(type, items_of(value)))))


def _is_plain(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package in _PLAIN_PACKAGES or kind in DICTS or issubclass(kind, _PLAIN_BASES)


def _is_array(value: Any) -> bool:
    return is_tensor_like(value) or is_pickled_array(value)


def _compare(
    pairs: list[Pair],
    sides: tuple[Checkpoint, Checkpoint],
    has_keys: bool,
    atol: float,
    rtol: float,
    progress: Progress | None,
) -> Difference:
    read = [old.value for _, old, new, _ in pairs if old and new and _are_alike(old, new)]
    check_expansion(read, limits_of(sides[0]), "comparing")
    meter = Meter(progress, sum(tensor.nbytes for tensor in read))
    comparer = Comparer(atol, rtol, list(map(fresh_budget, sides)), meter)
    unfilled = {id(side[name]) for side in sides for name in side.missing()}
    found = Difference()
    for name, old, new, is_guess in pairs:
        if any(_is_live(leaf.value) for leaf in (old, new) if leaf is not None):
            found.skipped[name] = _LIVE
            continue
        if old is None or new is None:
            (only,) = filter(None, (old, new))
            word = "added" if old is None else "removed"
            found.changes.append(Change(name, word, summary(only.value)))
            continue
        try:
            change = comparer.compare(name, old.value, new.value)
        except NoDataError:
            found.skipped[name] = _UNFILLED
            continue
        if change is None and has_keys and _keys_differ(old, new):
            change = Change(name, "changed", escape(_change_of_keys(old, new)))
        if change is not None:
            found.changes.append(change)
        elif id(old.value) in unfilled or id(new.value) in unfilled:
            found.skipped[name] = _UNFILLED
        elif is_guess:
            found.skipped[name] = _GUESSED
        elif _is_array(old.value):
            found.unchanged.append(name)
    return found


def _keys_differ(old: Leaf, new: Leaf) -> bool:
    """Whether one name stands for two keys, as 1 and "1". A flattened name stands for any."""
    is_flattened = any("." in leaf.name and leaf.path == f"[{leaf.name!r}]" for leaf in (old, new))
    return old.keys != new.keys and old.name == new.name and not is_flattened


def _change_of_keys(old: Leaf, new: Leaf) -> str:
    if old.path != new.path:
        return f"obj{old.path} -> obj{new.path}"
    # A list's index and a dict's integer key are spelt alike.
    steps = ["an index", "a dict key"]
    return " -> ".join(steps if len(old.keys) < len(new.keys) else reversed(steps))


def _are_alike(old: Leaf, new: Leaf) -> bool:
    """Whether both are tensors of one shape, so that their data will be read."""
    a, b = old.value, new.value
    return isinstance(a, BaseTensor) and isinstance(b, BaseTensor) and a.shape == b.shape
