"""Writing a .pt file whose tensors are compacted on the way."""

from __future__ import annotations

from collections.abc import Collection

from .._checkpoint import Checkpoint, fresh_budget
from .._errors import ASSUME_FILLED, FINALIZE, Advice, NoDataError
from .._io.sink import Sink
from .._io.threads import Meter
from .._limits import Budget
from .._lookup import bulk_data
from .._save import Draft
from .._tensors.base import BaseTensor
from .._tensors.compaction import compact
from .._text import quote_all
from .._tree.rebuild import substitute
from .._tree.survey import Survey
from .._zip.planner import default_name
from .foreign import without_foreign
from .losses import Losses
from .selection import Chosen, Selection
from .sources import TREE


class PtOutput:
    """One .pt file, planned. Whatever would refuse it has done so."""

    def __init__(
        self,
        survey: Survey,
        path: str,
        budget: Budget,
        losses: Losses,
        *,
        alignment: int = 64,
        allowed: Collection[str] = (),
    ) -> None:
        self.path = path
        compaction = compact(survey.tensor_likes, budget.limits)
        losses.separated += compaction.separated
        tree = survey.root
        if compaction.replacements:
            tree = substitute(survey, compaction.replacements)
        self._draft = Draft(tree, default_name(path), alignment, allowed, allow_reserved=False)
        self.nbytes = sum(self._draft.keys.sizes)

    def write(self, sink: Sink, meter: Meter) -> None:
        start = meter.done

        def catch_up(done: int, total: int) -> None:
            """`total` counts the pickle too, which comes first."""
            meter.advance(max(start + self.nbytes - (total - done) - meter.done, 0))

        self._draft.write(sink, catch_up, skip_data=False)


class PtPlanner:
    """Plans the .pt files of one conversion."""

    keeps_ties = True

    def __init__(self, checkpoint: Checkpoint, selection: Selection, losses: Losses) -> None:
        self._checkpoint = checkpoint
        self._selection = selection
        self._losses = losses
        self._budget = fresh_budget(checkpoint)
        losses.note_metadata(checkpoint.details)
        if checkpoint.format != TREE:  # where an array is the usual way to give a tensor
            losses.arrays += selection.arrays()

    def flatten(self, tensors: dict[str, BaseTensor]) -> dict[str, BaseTensor]:
        """The tensors to write by name. A tensor takes its attributes along, and those in them."""
        inner = set()
        for name, outer in self._selection.tensors.items():
            if outer._attrs:
                inner |= {f"{name}.{part}" for part in bulk_data(outer, self._checkpoint) if part}
        self._losses.dropped += self._selection.plain_values(in_tensors=False)
        return {name: value for name, value in tensors.items() if name not in inner}

    def output(self, chosen: Chosen, path: str) -> PtOutput:
        survey = chosen.structure or Survey(chosen.tensors, self._budget.limits)
        survey = without_foreign(survey, (), self._budget, self._losses)
        return PtOutput(survey, path, self._budget, self._losses)


def refuse_unfinished(checkpoint: Checkpoint) -> None:
    """A copy would get checksums, and its unfilled zeros would pass for values."""
    missing = checkpoint.missing()
    if missing:
        raise NoDataError(
            f"this skeleton is not known to be filled at {quote_all(missing, 3)}",
            advice=Advice.naming(
                "fill it and run {}, with {} if another program filled it", FINALIZE, ASSUME_FILLED
            ),
            file=checkpoint._name,
        )
