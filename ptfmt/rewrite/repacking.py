"""Writing a checkpoint again as a clean .pt, with what can be saved of it if it is damaged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..checkpoint import Checkpoint, fresh_budget, survey_of
from ..errors import CorruptError, Error, UnsupportedError, located
from ..files.targets import Targets
from ..files.transfer import Meter, Progress
from ..marking import strip_marks as remove_marks
from ..opaque import Opaque
from ..pickling.globals.known import ELLIPSIS, FROZENSET, RANGE, SAFE, SLICE
from ..storage.storage import Storage
from ..tensors.base import BaseTensor
from ..text import matches, quote_all
from ..tree.names import name_tensors
from ..tree.rebuild import DROP, rebuild
from ..tree.survey import Survey
from ..verification import examine
from .compaction import wasted_bytes
from .foreign import without_foreign
from .losses import Losses
from .pt_output import PtOutput

_BUILTINS = (ELLIPSIS, FROZENSET, RANGE, SLICE)  # read as themselves, yet refused by torch


@dataclass
class Salvage:
    """`lost` has an error for each tensor that is left out of what `survey` is of."""

    survey: Survey
    lost: list[Error]
    unverified: list[str]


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
        return without_foreign(survey, allowed, fresh_budget(checkpoint), losses), allowed
    refused = [name for name in foreign if name not in allowed]
    if refused:
        raise UnsupportedError(
            f"it names {quote_all(refused)}, which torch.load(weights_only=True) refuses; pass "
            "--drop-foreign, or --allow-global for each name that you trust",
            file=checkpoint._name,
        )
    return survey, allowed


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
        losses.note_format(checkpoint.format)
        losses.note_metadata(checkpoint.details)
        if strip_marks:  # the marks are containers, so the survey has to be made again
            survey = Survey(remove_marks(survey.root), budget.limits)
        survey, allowed = savable(checkpoint, survey, list(allow_globals), drop_foreign, losses)
        freed = wasted_bytes(survey.tensor_likes)
        output = PtOutput(survey, path, budget, losses, alignment=alignment, allowed=allowed)
        with targets.writing([path]) as open_target, open_target(path) as sink:
            output.write(sink, Meter(progress, output.nbytes))
    return output.nbytes, freed
