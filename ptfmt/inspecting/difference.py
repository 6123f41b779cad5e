"""`diff`: what changed from one checkpoint to another."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from ..checkpoint import Checkpoint, fresh_budget, limits_of
from ..errors import NoDataError, RequestError
from ..files.transfer import Meter, Progress
from ..limits import Limits
from ..lookup import embedded_checkpoints
from ..remarks import remarks
from ..rewrite.renaming import Renamer, Rules
from ..rewrite.sources import opened
from ..tensors.base import BaseTensor
from ..tensors.streaming import check_expansion
from ..tensors.tensor_like import is_tensor_like
from ..text import escape, quote
from ..tree.paths import Leaf, Link, is_pickled_array
from .comparing import Change, Comparer, is_embedded, summary
from .pairing import Pair, pair_up

_UNFILLED = "it is not known to be wholly filled"
_GUESSED = "its values agree, but its name on one side cannot say its key"
_FIRST_SAVE = "only the first save is read"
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
        # A checkpoint in a field is a plain value to the walk, but it holds tensors.
        is_whole = values or bool(embedded_checkpoints(old) and embedded_checkpoints(new))
        pairs, notes = pair_up(old, new, key, renamer, values=is_whole)
        if not values:
            pairs = list(filter(_has_data, pairs))
        found = _compare(pairs, (old, new), float(atol), float(rtol), progress)
        told = [(side._name, remark) for side in (old, new) for remark in remarks(side, key)]
    found.notes.extend([*(f"{escape(file)}: {remark}" for file, remark in told), *notes])
    if sum(remark.startswith(_FIRST_SAVE) for _, remark in told) == 2:
        found.skipped["further saves"] = "each file holds several, and only the first is read"
    return found


def _has_data(pair: Pair) -> bool:
    """A link or a checkpoint's bytes count where both sides have them, since exports drop them."""
    sides = [leaf.value for leaf in (pair.old, pair.new) if leaf is not None]
    if any(map(_is_array, sides)):
        return True
    return len(sides) == 2 and all(type(value) is Link or is_embedded(value) for value in sides)


def _is_array(value: Any) -> bool:
    return is_tensor_like(value) or is_pickled_array(value)


def _compare(
    pairs: list[Pair],
    sides: tuple[Checkpoint, Checkpoint],
    atol: float,
    rtol: float,
    progress: Progress | None,
) -> Difference:
    read = [old.value for _, old, new, _ in pairs if old and new and _are_alike(old, new)]
    check_expansion(read, limits_of(sides[0]), "comparing")
    meter = Meter(progress, sum(tensor.nbytes for tensor in read))
    comparer = Comparer(atol, rtol, list(map(fresh_budget, sides)), meter)
    unfilled = {id(side[name]) for side in sides for name in side.missing()}
    has_keys = all(side.format not in _STRING_KEYS_ONLY for side in sides)
    found = Difference()
    for name, old, new, is_guess in pairs:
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
            change = Change(name, "changed", escape(f"obj{old.path} -> obj{new.path}"))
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


def _are_alike(old: Leaf, new: Leaf) -> bool:
    """Whether both are tensors of one shape, so that their data will be read."""
    a, b = old.value, new.value
    return isinstance(a, BaseTensor) and isinstance(b, BaseTensor) and a.shape == b.shape
