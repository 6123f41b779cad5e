"""Saving a structure whose tensors are compacted, and perhaps rounded, on the way."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ..archive.planner import default_name
from ..checkpoint import Checkpoint
from ..errors import ASSUME_FILLED, FINALIZE, Advice, NoDataError
from ..files.sink import Sink
from ..files.transfer import Meter
from ..limits import Budget
from ..saving import Draft
from ..tensors.dense import Tensor, tensor
from ..tensors.rounding import Rounder
from ..tensors.tensor_like import is_numeric_array
from ..text import quote_all
from ..tree.rebuild import rebuild, substitute
from ..tree.survey import Survey
from .compaction import Compactor
from .losses import Losses


class PtOutput:
    """One .pt file, planned. Whatever would refuse it has done so."""

    def __init__(
        self,
        tree: Any,
        path: str,
        budget: Budget,
        losses: Losses,
        *,
        rounder: Rounder | None = None,
        alignment: int = 64,
        allowed: Collection[str] = (),
    ) -> None:
        self.path = path
        self._compactor = Compactor(budget.limits, rounder)
        survey = Survey(tree, budget.limits)
        if any(map(is_numeric_array, survey.tensor_likes)):
            survey = Survey(_arrays_as_tensors(tree, budget, losses), budget.limits)
        replacements = self._compactor.replacements(survey.tensor_likes)
        losses.separated += self._compactor.separated
        tree = substitute(survey, replacements) if replacements else survey.root
        self._draft = Draft(tree, default_name(path), alignment, allowed, allow_reserved=False)
        self.nbytes = sum(self._draft.keys.sizes)

    def write(self, sink: Sink, meter: Meter) -> None:
        start = meter.done

        def catch_up(done: int, total: int) -> None:
            """`total` counts the pickle too, which comes first."""
            meter.advance(max(start + self.nbytes - (total - done) - meter.done, 0))

        if self._compactor.streams:
            # On one thread: memory then stays level, and progress shows inside a large tensor.
            sink.positional, self._compactor.on_piece = False, meter.advance
        self._draft.write(sink, catch_up, skip_data=False)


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
