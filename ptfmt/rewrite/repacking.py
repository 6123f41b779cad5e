"""Writing a checkpoint again as a clean .pt, with what can be saved of it if it is damaged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..checkpoint import Checkpoint, fresh_budget
from ..errors import CorruptError, Error, UnsupportedError
from ..files.targets import Targets
from ..files.transfer import Meter, Progress
from ..marking import strip_marks as remove_marks
from ..opaque import Opaque
from ..pickling.globals.known import ELLIPSIS, FROZENSET, RANGE, SAFE, SLICE
from ..storage.storage import Storage
from ..tensors.base import BaseTensor
from ..text import matches, quote_all
from ..tree.names import name_tensors
from ..tree.rebuild import DROP, rebuild, substitute
from ..tree.survey import Survey
from ..verification import examine
from .compaction import wasted_bytes
from .foreign import without_foreign
from .losses import Losses
from .pt_output import PtOutput

_BUILTINS = (ELLIPSIS, FROZENSET, RANGE, SLICE)  # read as themselves, yet refused by torch


@dataclass
class Salvage:
    """`lost` has an error for each tensor that is left out of `tree`."""

    tree: Any
    lost: list[Error]
    unverified: list[str]


def salvage(checkpoint: Checkpoint, progress: Progress | None = None) -> Salvage:
    """Read everything, and leave out each tensor that is damaged, missing or unfilled."""
    report, budget = examine(checkpoint, progress), fresh_budget(checkpoint)
    lost = [problem for problem in report.problems if problem.tensor is not None]
    tree = checkpoint.tree
    if lost and not (report.verified or report.unverified):
        raise CorruptError("nothing can be salvaged: no tensor is whole", file=checkpoint._name)
    if lost:
        named = name_tensors(Survey(tree, budget.limits), budget, (BaseTensor, Storage))
        gone = {id(named[problem.tensor or ""]): None for problem in lost}
        tree = rebuild(tree, lambda _, value, owner: DROP if id(value) in gone else value, budget)
        tree = substitute(Survey(tree, budget.limits), gone)  # inside foreign objects
    return Salvage(tree, lost, report.unverified)


def savable(
    checkpoint: Checkpoint, tree: Any, patterns: Iterable[str], drop_foreign: bool, losses: Losses
) -> tuple[Any, list[str]]:
    """The tree to save, and the foreign globals that `patterns` allow in it."""
    budget = fresh_budget(checkpoint)
    objects = (node for node in Survey(tree, budget.limits).containers if type(node) is Opaque)
    foreign = sorted({str(node._global) for node in objects if node._global not in SAFE})
    allowed = [name for name in (*foreign, *map(str, _BUILTINS)) if matches(name, patterns)]
    if drop_foreign:
        return without_foreign(tree, allowed, budget, losses), allowed
    refused = [name for name in foreign if name not in allowed]
    if refused:
        raise UnsupportedError(
            f"it names {quote_all(refused)}, which torch.load(weights_only=True) refuses; pass "
            "--drop-foreign, or --allow-global for each name that you trust",
            file=checkpoint._name,
        )
    return tree, allowed


def repack(
    checkpoint: Checkpoint,
    tree: Any,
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
    """Save `tree`, all or part of `checkpoint`. Gives the bytes of data written, and freed."""
    budget = fresh_budget(checkpoint)
    try:
        losses.note_format(checkpoint.format)
        losses.note_metadata(checkpoint.details)
        tree = remove_marks(tree) if strip_marks else tree
        tree, allowed = savable(checkpoint, tree, list(allow_globals), drop_foreign, losses)
        freed = wasted_bytes(Survey(tree, budget.limits).tensor_likes)
        output = PtOutput(tree, path, budget, losses, alignment=alignment, allowed=allowed)
        with targets.writing([path]) as open_target, open_target(path) as sink:
            output.write(sink, Meter(progress, output.nbytes))
    except Error as error:
        raise error.at(file=checkpoint._name) from None
    return output.nbytes, freed
