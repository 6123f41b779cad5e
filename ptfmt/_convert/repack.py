"""Writing a checkpoint again as a clean .pt, with what can be saved of it if it is damaged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._checkpoint import Checkpoint, budget_of, survey_of
from .._errors import CorruptError, Error, UnsupportedError, located
from .._io.threads import Progress
from .._limits import Budget
from .._marks import strip_marks as remove_marks
from .._opaque import SHARDED_TENSOR, Opaque
from .._pickling.globals.known import DIM_RANGE, ELLIPSIS, FROZENSET, RANGE, SAFE, SLICE
from .._storage.storage import Storage
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor, dense_parts
from .._tensors.devices import retag
from .._tensors.jagged import JaggedTensor
from .._tensors.rounding import Tally
from .._text import matches, quote_all
from .._tree.names import name_tensors
from .._tree.rebuild import DROP, transform
from .._tree.survey import Survey
from .._verify import Report
from .outputs import PtOutput, write_files
from .planning import is_saved_as_tensor, pt_structure
from .rows import Note, Row, Table, metadata_rows, plain_part, read_table, row_aside, wrap_arrays
from .select import Selector
from .sources import refuse_unfinished, source_notes

_BUILTINS = {ELLIPSIS: type(...), FROZENSET: frozenset, RANGE: range, SLICE: slice}
"""These are read as themselves, yet torch refuses them."""


@dataclass(frozen=True)
class Repacked:
    """`freed` counts the stored bytes that no tensor showed. `lost` is what was not salvaged."""

    file: str
    nbytes: int
    freed: int
    lost: list[Error]
    notes: list[str]


def repack(
    checkpoint: Checkpoint,
    path: str,
    *,
    salvage: Report | None,
    exclude: Sequence[str],
    strip_marks: bool,
    device: str | None,
    drop_foreign: bool,
    allow_globals: Sequence[str],
    alignment: int,
    whole_storages: bool,
    overwrite: bool,
    progress: Progress | None,
) -> Repacked:
    """Write a checkpoint that was opened for this. `salvage` says which tensors are damaged."""
    budget = budget_of(checkpoint)
    selector = Selector((), exclude)
    with located(file=checkpoint._name):
        damaged: list[Row] = []
        if salvage is not None:
            survey, damaged = _without_damage(checkpoint, salvage, budget)
        else:
            survey = survey_of(checkpoint)
            refuse_unfinished(checkpoint)
            if matches(SHARDED_TENSOR, allow_globals):  # One of a single shard then stays as saved.
                survey = Survey(checkpoint.tree, budget.limits)
        if strip_marks:  # The marks are containers, so the survey has to be made again.
            survey = Survey(remove_marks(survey.root), budget.limits)
        if device is not None:
            retag(survey.tensor_likes, device)
        aside = metadata_rows(checkpoint) + damaged
        table, allowed = _read(checkpoint, survey, aside, selector, allow_globals, drop_foreign)
        notes = source_notes(checkpoint) + _import_notes(table, drop_foreign)
        tree = pt_structure(table)
        output = PtOutput(
            tree, path, alignment=alignment, allowed=allowed, whole_storages=whole_storages
        )
        (file,) = write_files(
            [output], None, Tally(), source=checkpoint, overwrite=overwrite, progress=progress
        )
    lost = [row.value for row in damaged if row.value is not DROP]
    return Repacked(file, output.nbytes, output.freed, lost, notes + table.sentences())


def savable(
    checkpoint: Checkpoint, allow_globals: Sequence[str], drop_foreign: bool
) -> tuple[Survey, list[str], list[str]]:
    """The structure as `repack` would save it, the foreign globals in it, and what to report.

    The arrays that it would save as tensors are tensors.
    """
    survey, aside = survey_of(checkpoint), metadata_rows(checkpoint)
    table, allowed = _read(checkpoint, survey, aside, Selector((), ()), allow_globals, drop_foreign)
    wrap_arrays(table, [row for row in table.rows if is_saved_as_tensor(row)])
    survey = Survey(pt_structure(table), table.budget.limits)
    return survey, allowed, _import_notes(table, drop_foreign) + table.sentences()


def _read(
    checkpoint: Checkpoint,
    survey: Survey,
    aside: list[Row],
    selector: Selector,
    allow_globals: Sequence[str],
    drop_foreign: bool,
) -> tuple[Table, list[str]]:
    """The table of what is chosen, and the foreign globals that the patterns allow in it."""
    budget = budget_of(checkpoint)
    allowed = [name for name in _foreign_globals(survey) if matches(name, allow_globals)]
    if drop_foreign and not matches(str(DIM_RANGE), allow_globals):
        survey, unmarked = _without_ranges(survey, budget)
        aside = aside + unmarked
    survey, reduced = plain_part(survey, allowed, budget)
    table = read_table(checkpoint, survey, budget, aside + reduced, selector.looks_inside)
    selector.apply(table)
    if not drop_foreign:
        _refuse_foreign([row for row in reduced if row.value is not DROP], allowed, table)
    for row in reduced:  # `drop_foreign` asked for this, so it is not reported.
        row.notes = tuple(note for note in row.notes if note is not Note.SIMPLIFIED)
    return table, allowed


def _foreign_globals(survey: Survey) -> list[str]:
    objects = [node for node in survey.containers if type(node) is Opaque]
    types = survey.other_types | set(map(type, survey.containers))
    names = {node._global for node in objects} - SAFE
    names |= {name for name, kind in _BUILTINS.items() if kind in types}
    return sorted(map(str, names))


def _refuse_foreign(rows: list[Row], allowed: list[str], table: Table) -> None:
    """Raise if there are any of these rows, of values that would have to be made plain."""
    if not rows:
        return
    survey = Survey([row.value for row in rows], table.budget.limits)
    refused = [name for name in _foreign_globals(survey) if name not in allowed]
    names = dict.fromkeys(row.name for row in rows)
    places = "its top" if "" in names else quote_all(names, 4)
    if refused:
        every = quote_all(refused, len(refused))  # Each has to be allowed.
        cause = f"it names {every}, which torch.load(weights_only=True) refuses"
        advice = "pass --drop-foreign, or --allow-global for each name that you trust"
    else:
        cause = "it has values that torch.load(weights_only=True) refuses"
        advice = "pass --drop-foreign to leave them out"
    raise UnsupportedError(f"{cause}, at {places}", file=table.checkpoint._name, advice=advice)


def _import_notes(table: Table, drop_foreign: bool) -> list[str]:
    if drop_foreign and any(kind_of(row.value) == "dtensor" for row in table.tensors()):
        return ["its DTensors load only after `import torch.distributed.tensor`"]
    return []


def _without_damage(
    checkpoint: Checkpoint, report: Report, budget: Budget
) -> tuple[Survey, list[Row]]:
    """Leave out each tensor that is damaged, missing or unfilled. Its row holds the error."""
    rows = [row_aside(e.tensor, e) for e in report.problems if e.tensor is not None]
    if not rows:
        return survey_of(checkpoint), []
    if not (report.verified or report.unverified):
        raise CorruptError("nothing can be salvaged: no tensor is whole")
    if checkpoint.format == "sharded":  # It has no whole structure if a shard does not open.
        names = {row.name for row in rows}
        whole = {name: checkpoint[name] for name in checkpoint if name not in names}
        return Survey(whole, budget.limits), rows
    survey = survey_of(checkpoint)
    named = name_tensors(survey, budget, (BaseTensor, Storage))
    lost = {id(named[row.name]) for row in rows}
    root = transform(
        survey.root, lambda _, v: DROP if id(v) in lost else v, budget, enter_objects=True
    )
    return Survey(root, budget.limits), rows


def _without_ranges(survey: Survey, budget: Budget) -> tuple[Survey, list[Row]]:
    """Remove, in place, the marks of each tensor that names a class of torch._dynamo's."""
    if not any(map(_has_range, survey.tensor_likes)):
        return survey, []
    named = name_tensors(survey, budget).items()
    rows = [row_aside(name, value, Note.UNMARKED) for name, value in named if _has_range(value)]
    for row in rows:
        remove_marks(row.value)
    return Survey(survey.root, budget.limits), rows


def _has_range(value: Any) -> bool:
    if not isinstance(value, BaseTensor):
        return False
    tensors = [value, *dense_parts(value)]
    if isinstance(value, JaggedTensor) and value._spelling is not None:
        tensors += [bound for bound in value._spelling.cache.values() if type(bound) is Tensor]
    return any(part._attrs and part._attrs.get("_dynamo_dynamic_range") for part in tensors)
