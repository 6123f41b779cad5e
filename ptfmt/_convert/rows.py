"""A checkpoint as a table, with a row for each tensor and each plain value.

`read_table` walks the structure once. The steps of a conversion then change rows: they leave one
out, give it a new value or name, or hang a note on it. `build` makes the new structure once.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from .._checkpoint import Checkpoint, opened_of, survey_of
from .._formats.embedded import bytes_in
from .._limits import Budget
from .._lookup import as_named, find_all_of
from .._plain.lost_data import unread_data
from .._plain.rules import make_plain
from .._storage.storage import Storage
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor, tensor
from .._tensors.tensor_like import TENSOR_LIKE, as_tensor, is_numeric_array, is_tensor_like
from .._tensors.wrapper import WrapperTensor
from .._text import MAX_NAMES, escape, quote, quote_all, shell_option
from .._tree.rebuild import DROP, rebuild, substitute
from .._tree.state_dicts import with_state_dicts
from .._tree.survey import Survey
from .._tree.walk import Names, Path, name_of, place_text, root_path, walk
from .sources import metadata_of


class Note(enum.Enum):
    """What can become of a value. Each is the start of a sentence that ends in names."""

    DROPPED = "left out, as the target cannot hold them"
    SIMPLIFIED = "foreign objects reduced to the data that they hold"
    UNWRAPPED = "wrapper subclasses written as the tensors inside them"
    UNMARKED = "dynamic-shape marks removed, as they need torch._dynamo to load"
    ARRAY = "numpy arrays written as tensors"
    STORAGE = "data that is in no tensor has no known shape, and converts as a vector"
    EMBEDDED = "checkpoints that are held as bytes are copied, not rounded or retagged"
    COPIED = "tensors that shared memory with another, written as copies"
    PARAMETER = "being a Parameter is not kept"
    REQUIRES_GRAD = "requires_grad is not kept"
    DEVICE = "the device tag is not kept"
    SUBCLASS = "the subclass is not kept"
    KEY = "names that cannot say their keys"
    VERSIONS = ""  # A state_dict's `_metadata` is left out. No reader of flat names expects it.


@dataclass(slots=True, eq=False)
class Row:
    """`path.value` is what the source has. `value` is what is to be written, or `DROP`."""

    path: Path
    name: str
    value: Any
    notes: tuple[Note, ...] = ()

    def leave_out(self, *notes: Note) -> None:
        """With no note, the caller asked for this."""
        self.value, self.notes = DROP, notes


def row_aside(name: str, value: Any, *notes: Note) -> Row:
    """A row for a value that is not in the structure, or no longer is."""
    return Row(root_path(value), name, value, notes)


@dataclass(eq=False)
class Table:
    """`rows` are the values in the surveyed structure, in order.

    `aside` are those that it lacks: a file's metadata, and what was changed before the walk. They
    are chosen by name like the rest, and are reported only if they are chosen.
    """

    checkpoint: Checkpoint
    survey: Survey
    budget: Budget
    rows: list[Row]
    aside: list[Row]

    def __iter__(self) -> Iterator[Row]:
        return chain(self.aside, self.rows)

    def tensors(self) -> list[Row]:
        """The rows of the tensors that are to be written."""
        return [row for row in self.rows if isinstance(row.value, BaseTensor)]

    def names_noted(self, *notes: Note) -> list[str]:
        noted = (row for row in self if row.notes)
        return list(dict.fromkeys(row.name for row in noted if any(n in row.notes for n in notes)))

    def sentences(self) -> list[str]:
        noted: dict[Note, dict[str, Path]] = {}
        for row in self:
            for note in row.notes:
                noted.setdefault(note, {}).setdefault(row.name, row.path)
        return list(_sentences(noted))


def _sentences(noted: Mapping[Note, Mapping[str, Path]]) -> Iterator[str]:
    """One for each note. It is given the names that have it, each with its path."""
    for note in Note:
        paths = noted.get(note)
        if not (paths and note.value):
            continue
        if note is Note.KEY:
            yield f"{note.value}: {_with_places(list(paths.items()))}"
        elif note is Note.EMBEDDED:
            key = shell_option("--key", next(iter(paths)))
            advice = f"'ptfmt convert' reads the first with {key}"
            yield f"{note.value}: {quote_all(paths, MAX_NAMES)}; {advice}"
        else:
            yield f"{note.value}: {quote_all(paths, MAX_NAMES)}"


def _with_places(paths: Sequence[tuple[str, Path]]) -> str:
    first = paths[:MAX_NAMES]
    text = ", ".join(f"{quote(name)} was {escape(place_text(path))}" for name, path in first)
    others = len(paths) - len(first)
    return f"{text} and {others:,} more" if others else text


def metadata_rows(checkpoint: Checkpoint) -> list[Row]:
    return [row_aside(name, value) for name, value in metadata_of(checkpoint).items()]


def part_at(checkpoint: Checkpoint, key: str | None, budget: Budget) -> Any:
    """The part of the structure that `key` names. A lone tensor keeps the last part of its name."""
    root = checkpoint.tree if key is None else find_all_of(checkpoint, key, budget)
    root = as_named(root, checkpoint, budget)
    if key is not None and is_tensor_like(root):
        return {key.rpartition(".")[2]: root}
    return root


def survey_part(
    checkpoint: Checkpoint,
    key: str | None,
    state_dict: bool,
    budget: Budget,
    *,
    may_be_edited: bool,
) -> Survey:
    """The survey of `part_at`, with each module as its state_dict if that is asked for."""
    if key is None and not (state_dict or may_be_edited):
        return survey_of(checkpoint)
    root = part_at(checkpoint, key, budget)
    if state_dict:
        root = opened_of(checkpoint).contents.modules.get(id(root), root)
        root = with_state_dicts(root, budget)
    return Survey(root, budget.limits)


def plain_part(
    survey: Survey, allowed: Collection[str], budget: Budget
) -> tuple[Survey, list[Row]]:
    """`make_plain`, with a row for each value that it changes."""
    plain, changes = make_plain(survey, allowed, budget)
    rows = []
    for name, old, new in changes:
        note = Note.UNWRAPPED if isinstance(old, WrapperTensor) else Note.SIMPLIFIED
        rows.append(row_aside(name, old, Note.DROPPED if new is DROP else note))
    return plain, rows


def read_table(
    checkpoint: Checkpoint,
    survey: Survey,
    budget: Budget,
    aside: list[Row],
    looks_inside: Callable[[Path], bool],
) -> Table:
    """A part without tensors is one row, unless it holds other data or `looks_inside` says so."""
    unread = {id(value): value for value in unread_data(survey)}
    holders = survey.holders_of(unread.values()) | survey.with_tensors

    def enter(path: Path) -> bool:
        value = path.value
        if id(value) in unread and id(value) not in survey.with_tensors:
            return False
        is_open = id(value) in holders or isinstance(value, BaseTensor) or path.parent is None
        return is_open or looks_inside(path)

    rows: list[Row] = []
    names = Names()
    for path, value in walk(survey, budget, enter):
        if rows and rows[-1].path is path.parent and not is_tensor_like(rows[-1].value):
            rows.pop()  # Its members stand for it.
        if isinstance(value, TENSOR_LIKE):
            rows.append(Row(path, names.unique(name_of(path)), value))
        elif id(value) in unread and bytes_in(value) is not None:
            rows.append(Row(path, name_of(path), value, (Note.EMBEDDED,)))
        elif path.parent is not None or not path.is_entered:
            rows.append(Row(path, name_of(path), value))
    return Table(checkpoint, survey, budget, rows, aside)


def wrap_arrays(table: Table, rows: list[Row] | None = None) -> None:
    """Give each numeric array and bare storage, or each in `rows`, a tensor to stand for it."""
    wrapped: dict[int, Any] = {}
    for row in table.rows if rows is None else rows:
        value = row.value
        if not (isinstance(value, Storage) or is_numeric_array(value)):
            continue
        if id(value) not in wrapped:
            made: Any = as_tensor(value) if isinstance(value, Storage) else tensor(value)
            made._name, made._file = row.name, table.checkpoint._name
            wrapped[id(value)] = made
        row.value = wrapped[id(value)]
        if isinstance(value, Storage):
            row.notes += (Note.STORAGE,)


def changes_in(table: Table) -> dict[Path, Any]:
    """By path, what the structure is to have instead of what it has."""
    return {row.path: row.value for row in table.rows if _is_changed(row)}


def _is_changed(row: Row) -> bool:
    """A bare storage stays one, unless its values change."""
    old = row.path.value
    return row.value is not old and not (type(row.value) is Tensor and row.value.storage is old)


def build(table: Table) -> Any:
    """The structure with the rows' values. The source is not changed."""
    changes = changes_in(table)
    if not changes or any(value is DROP for value in changes.values()):
        return rebuild(table.survey, changes, table.budget)
    # A tensor is replaced alike under all its names, and that is several times faster done by id.
    return substitute(table.survey, {id(path.value): new for path, new in changes.items()})
