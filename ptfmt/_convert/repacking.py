"""Writing a checkpoint again as a clean .pt, with what can be saved of it if it is damaged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .._checkpoint import Checkpoint, fresh_budget, limits_of, survey_of
from .._errors import CorruptError, Error, UnsupportedError, located
from .._io.targets import Targets
from .._io.threads import Meter, Progress
from .._limits import Budget
from .._marks import strip_marks as remove_marks
from .._opaque import SHARDED_TENSOR, Opaque
from .._pickling.globals.known import DIM_RANGE, ELLIPSIS, FROZENSET, RANGE, SAFE, SLICE
from .._storage.storage import Storage
from .._tensors.base import BaseTensor, kind_of
from .._tensors.compaction import wasted_bytes
from .._tensors.dense import Tensor, dense_parts, tensor
from .._tensors.jagged import JaggedTensor
from .._tensors.tensor_like import is_numeric_array
from .._text import matches, quote_all
from .._tree.names import name_tensors
from .._tree.rebuild import DROP, rebuild
from .._tree.survey import Survey
from .._verify import examine
from .foreign import is_all_accepted, without_foreign
from .losses import Losses
from .pt_output import PtOutput

_BUILTINS = (ELLIPSIS, FROZENSET, RANGE, SLICE)  # read as themselves, yet refused by torch


@dataclass
class Salvage:
    """`lost` has an error for each tensor that is left out of what `survey` is of."""

    survey: Survey
    lost: list[Error]
    unverified: list[str]


def as_saved(checkpoint: Checkpoint, patterns: Iterable[str]) -> Survey:
    """A ShardedTensor of one shard stays what it was only if `patterns` allow its class."""
    survey = survey_of(checkpoint)
    if survey.root is checkpoint.tree or not matches(SHARDED_TENSOR, patterns):
        return survey
    return Survey(checkpoint.tree, limits_of(checkpoint))


def salvage(checkpoint: Checkpoint, progress: Progress | None = None) -> Salvage:
    """Read everything, and leave out each tensor that is damaged, missing or unfilled."""
    report = examine(checkpoint, progress)
    lost = [problem for problem in report.problems if problem.tensor is not None]
    if lost and not (report.verified or report.unverified):
        raise CorruptError("nothing can be salvaged: no tensor is whole", file=checkpoint._name)
    budget = fresh_budget(checkpoint)
    survey = survey_of(checkpoint)
    if not lost:
        return Salvage(survey, lost, report.unverified)

    named = name_tensors(survey, budget, (BaseTensor, Storage))
    lost_ids = {id(named[problem.tensor or ""]) for problem in lost}

    def drop_lost(name: str, value: Any, owner: Any) -> Any:
        return DROP if id(value) in lost_ids else value

    tree = rebuild(survey.root, drop_lost, budget, enter_objects=True)
    return Salvage(Survey(tree, budget.limits), lost, report.unverified)


def savable(
    checkpoint: Checkpoint,
    survey: Survey,
    patterns: Iterable[str],
    drop_foreign: bool,
    losses: Losses,
) -> tuple[Survey, list[str]]:
    """The structure to save, and the foreign globals that `patterns` allow in it."""
    objects = (node for node in survey.containers if type(node) is Opaque)
    foreign = sorted({str(node._global) for node in objects if node._global not in SAFE})
    allowed = [name for name in (*foreign, *map(str, _BUILTINS)) if matches(name, patterns)]
    if drop_foreign:
        if not matches(str(DIM_RANGE), patterns):
            survey = _without_ranges(survey, fresh_budget(checkpoint), losses)
        tensors = (node for node in survey.containers if isinstance(node, BaseTensor))
        if "dtensor" in map(kind_of, tensors):
            losses.other.append("its DTensors load only after `import torch.distributed.tensor`")
        return without_foreign(survey, allowed, fresh_budget(checkpoint), losses), allowed
    refused = [name for name in foreign if name not in allowed]
    if refused:
        raise UnsupportedError(
            f"it names {quote_all(refused)}, which torch.load(weights_only=True) refuses; pass "
            "--drop-foreign, or --allow-global for each name that you trust",
            file=checkpoint._name,
        )
    return survey, allowed


def _without_ranges(survey: Survey, budget: Budget, losses: Losses) -> Survey:
    """Remove, in place, the marks of each tensor that names a class of torch._dynamo's."""
    if not any(map(_has_range, survey.tensor_likes)):
        return survey
    for name, value in name_tensors(survey, budget).items():
        if _has_range(value):
            losses.unmarked.append(name)
            remove_marks(value)
    return Survey(survey.root, budget.limits)


def _has_range(value: Any) -> bool:
    if not isinstance(value, BaseTensor):
        return False
    tensors = [value, *dense_parts(value)]
    if isinstance(value, JaggedTensor) and value._spelling is not None:
        tensors += [bound for bound in value._spelling.cache.values() if type(bound) is Tensor]
    return any(part._attrs and part._attrs.get("_dynamo_dynamic_range") for part in tensors)


def repack(
    checkpoint: Checkpoint,
    survey: Survey,
    path: str,
    targets: Targets,
    losses: Losses,
    *,
    strip_marks: bool = False,
    drop_foreign: bool = False,
    allow_globals: Iterable[str] = (),
    alignment: int = 64,
    progress: Progress | None = None,
) -> tuple[int, int]:
    """Save the surveyed part of `checkpoint`. Gives the bytes of data written, and freed."""
    budget = fresh_budget(checkpoint)
    with located(file=checkpoint._name):
        losses.note_source(checkpoint)
        losses.note_metadata(checkpoint.details)
        if strip_marks:  # the marks are containers, so the survey has to be made again
            survey = Survey(remove_marks(survey.root), budget.limits)
        survey, allowed = savable(checkpoint, survey, list(allow_globals), drop_foreign, losses)
        freed = wasted_bytes(survey.tensor_likes)
        if any(map(is_numeric_array, survey.tensor_likes)):
            survey = Survey(_arrays_as_tensors(survey.root, budget, losses), budget.limits)
        try:
            output = PtOutput(survey, path, budget, losses, alignment=alignment, allowed=allowed)
        except UnsupportedError as error:
            if "--drop-foreign" in error._command_cause or is_all_accepted(survey, allowed):
                raise
            advice = "pass --drop-foreign to leave it out"
            raise UnsupportedError(error._command_cause, place=error.place, advice=advice) from None
        with targets.writing([path]) as (place,), place.open() as sink:
            output.write(sink, Meter(progress, output.nbytes))
    return output.nbytes, freed


def _arrays_as_tensors(tree: Any, budget: Budget, losses: Losses) -> Any:
    """Those inside a foreign object that is kept stay arrays, since its class expects them."""
    wrapped: dict[int, Tensor] = {}

    def wrap(name: str, value: Any, owner: Any) -> Any:
        if not is_numeric_array(value):
            return value
        if id(value) not in wrapped:
            wrapped[id(value)] = tensor(value)
            wrapped[id(value)]._name = name
            losses.arrays.append(name)
        return wrapped[id(value)]

    return rebuild(tree, wrap, budget)
