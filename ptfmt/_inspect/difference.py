"""`diff`: what changed from one checkpoint to another."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from .._checkpoint import Checkpoint, budget_of
from .._convert.rows import Row
from .._convert.select import Renamer, Rules
from .._convert.sources import PROGRAM_FORMATS, opened
from .._errors import Advice, NoDataError, RequestError
from .._io.threads import Meter, Progress
from .._io.width import max_requests
from .._limits import Budget, Limits
from .._lookup import has_name
from .._notes import file_remarks
from .._storage.ahead import plan_for
from .._storage.storage import Storage
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.streaming import check_expansion
from .._text import escape, quote
from .._tree.walk import name_of
from .comparing import Change, Comparer, summary
from .pairing import Pair, Side, is_array, pair_up

_UNFILLED = "it is not known to be wholly filled"
_AMBIGUOUS = "its name does not say its key, and one side has only the name"
_LIVE = "an object in memory is not looked into; pass vars() of it"
_SAY_WHICH = Advice.naming(
    "pass {} to apply it to each side, or {} for the first alone",
    ("both=True", "--both"),
    ("both=False", "--no-both"),
)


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
    both: bool | None = None,
    verify: bool = True,
    assume_complete: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compare the tensors and arrays of two checkpoints by value, in bounded memory.

    Each side is anything that `open` takes, an open `Checkpoint`, or a tree. Two elements agree if
    they are equal, are both NaN, or |a - b| <= atol + rtol * |b|. With `values`, the plain values
    are compared too, exactly.

    `key`, `strip_prefix` and `rename` apply to `a`, as `convert` would apply them, and with `both`
    to `b` too. If `key` or `strip_prefix` fits `b`, then `both` must be given, as true or false.
    """
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
            raise RequestError(f"{name} must be a number of 0 or more, not {quote(tolerance)}")
    renamer = Renamer(strip_prefix, rename)
    reading: dict[str, Any] = {
        "verify": verify,
        "assume_complete": assume_complete,
        "limits": limits,
        "storage_options": storage_options,
    }
    with opened(a, **reading) as first, opened(b, **reading) as second:
        old = Side(first, key, budget_of(first, is_callers=first is a))
        budget = budget_of(second, is_callers=second is b)
        if both is None and key is not None and has_name(second, key, budget):
            raise _fits_second(f"the key {quote(key)}", second)
        new = Side(second, key if both else None, budget)
        # Parts that are shared too often to go through are compared whole, on both sides alike.
        unfolds = not (old.survey.is_much_shared or new.survey.is_much_shared)
        for side in (old, new):
            side.read(values=values, unfolds=unfolds)
        old.rename(renamer)
        if both:
            new.rename(renamer)
        elif both is None and renamer.fits_prefix(row.name for row in new.tensors()):
            raise _fits_second("the prefix", second)
        found = _compare(pair_up(old, new, values=values), old, new, atol, rtol, progress)
        for checkpoint in (first, second):
            found.notes.extend(f"{escape(checkpoint._name)}: {n}" for n in _notes_on(checkpoint))
    return found


def _fits_second(what: str, second: Checkpoint) -> RequestError:
    return RequestError(f"{what} fits the second side too", file=second._name, advice=_SAY_WHICH)


def _notes_on(checkpoint: Checkpoint) -> list[str]:
    notes = file_remarks(checkpoint)
    if checkpoint.format in PROGRAM_FORMATS:
        notes.append("its program is not compared, only its data")
    return notes


def _compare(
    pairs: list[Pair],
    first: Side,
    second: Side,
    atol: float,
    rtol: float,
    progress: Progress | None,
) -> Difference:
    read = [old.value for _, old, new, _ in pairs if old and new and _are_alike(old, new)]
    check_expansion(read, first.budget.limits, "comparing")
    _charge_repeated_arrays(pairs, first.budget)
    meter = Meter(progress, sum(tensor.nbytes for tensor in read))
    comparer = Comparer(float(atol), float(rtol), [first.speller, second.speller], meter)
    unfilled = first.unfilled() | second.unfilled()
    found = Difference()
    with closing(_read_ahead(pairs)) as steps:
        for name, old, new, is_ambiguous in steps:
            rows = [row for row in (old, new) if row is not None]
            if is_ambiguous:
                found.skipped[name] = _AMBIGUOUS
                continue
            if any(id(row.value) in first.live or id(row.value) in second.live for row in rows):
                found.skipped[name] = _LIVE
                continue
            if old is None or new is None:
                word = "added" if old is None else "removed"
                found.changes.append(Change(name, word, summary(rows[0].value)))
                continue
            try:
                change = comparer.compare(name, old.value, new.value)
            except NoDataError:
                found.skipped[name] = _UNFILLED
                continue
            change = change or _change_of_keys(name, old, new, first, second)
            if change is not None:
                found.changes.append(change)
            elif id(old.value) in unfilled or id(new.value) in unfilled:
                found.skipped[name] = _UNFILLED
            elif is_array(old.value):
                found.unchanged.append(name)
    return found


def _read_ahead(pairs: list[Pair]) -> Generator[Pair, None, None]:
    """The pairs. While one is compared, the next are fetched from the sides that are remote."""
    olds = [_fetched(old, new) for _, old, new, _ in pairs]
    news = [_fetched(new, old) for _, old, new, _ in pairs]
    sides = [side for side in (olds, news) if any(side)]
    if not sides:
        yield from pairs
        return
    # Each step of a plan reads one storage.
    plans = [plan_for(zip(side), max_requests() // len(sides)) for side in sides]
    with ExitStack() as stack:
        for plan in plans:
            stack.callback(plan.close)
        for number, pair in enumerate(pairs):
            with ExitStack() as step:
                for plan in plans:
                    step.enter_context(plan.step(number))
                yield pair


def _fetched(row: Row | None, other: Row | None) -> Storage | None:
    """The remote storage that comparing `row` reads whole, if there is one."""
    if not (row and other and isinstance(row.value, Tensor) and row.value.storage._hints.remote):
        return None
    is_whole = row.value.nbytes == row.value.storage.nbytes
    return row.value.storage if is_whole and _are_alike(row, other) else None


def _charge_repeated_arrays(pairs: list[Pair], budget: Budget) -> None:
    """An array of text, dates or records is compared under each name, and may have any number."""
    seen = set()
    for _, old, new, _ in pairs:
        if old and new and isinstance(old.value, np.ndarray):
            if id(old.value) in seen:
                budget.expand(old.value.nbytes, "comparing")
            seen.add(id(old.value))


def _change_of_keys(name: str, old: Row, new: Row, first: Side, second: Side) -> Change | None:
    """One name may stand for two keys, as 1 and "1". A flattened name stands for any."""
    if not (first.has_keys and second.has_keys) or name_of(old.path) != name_of(new.path):
        return None
    if "." in name_of(old.path) and 1 in (old.path.depth, new.path.depth):
        return None
    before, after = first.odd_keys(old.path), second.odd_keys(new.path)
    if before == after:
        return None
    places = [first.place(old.path), second.place(new.path)]
    if places[0] == places[1]:  # A list's index and a dict's integer key are spelt alike.
        places = ["an index", "a dict key"]
        if len(before) > len(after):
            places.reverse()
    return Change(name, "changed", escape(" -> ".join(places)))


def _are_alike(old: Row, new: Row) -> bool:
    """Whether both are tensors of one shape, so that their data will be read."""
    a, b = old.value, new.value
    return isinstance(a, BaseTensor) and isinstance(b, BaseTensor) and a.shape == b.shape
