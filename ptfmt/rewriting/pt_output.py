"""Saving a structure whose tensors are compacted, and perhaps rounded, on the way."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from ..archive.planner import default_name
from ..checkpoint import Checkpoint
from ..errors import NoDataError
from ..files.sink import Sink
from ..files.transfer import Meter
from ..inspecting.lookup import is_numeric_array
from ..limits import Budget
from ..model.base import BaseTensor
from ..model.compaction import Compactor
from ..model.naming import name_tensors
from ..model.rounding import Rounder
from ..model.substitution import substitute
from ..model.tensor import tensor
from ..model.walk import Survey
from ..saving import Draft
from ..text import quote_all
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
        if not allowed:  # inside an object that is kept, an array has to stay one
            survey = _arrays_as_tensors(survey, budget, losses)
        replacements = self._compactor.replacements(survey.holders)
        losses.separated += self._compactor.separated
        tree = substitute(survey, replacements) if replacements else survey.root
        self._draft = Draft(tree, default_name(path), alignment, allowed, allow_reserved=False)
        self.nbytes = sum(self._draft.keys.sizes)

    def write(self, sink: Sink, meter: Meter) -> None:
        start = meter.done

        def catch_up(done: int, total: int) -> None:
            meter.advance(max(start + min(done, self.nbytes) - meter.done, 0))

        if self._compactor.streams:
            # On one thread: memory then stays level, and progress shows inside a large tensor.
            sink.positional, self._compactor.on_piece = False, meter.advance
        self._draft.write(sink, catch_up, skip_data=False)


def _arrays_as_tensors(survey: Survey, budget: Budget, losses: Losses) -> Survey:
    arrays = {id(holder): holder for holder in survey.holders if is_numeric_array(holder)}
    if not arrays:
        return survey
    wrapped: dict[int, BaseTensor] = {key: tensor(array) for key, array in arrays.items()}
    for name, array in name_tensors(survey, budget, np.ndarray).items():
        if id(array) in wrapped:
            wrapped[id(array)]._name = name
            losses.arrays.append(name)
    return Survey(substitute(survey, wrapped), budget.limits)


def refuse_unfinished(checkpoint: Checkpoint) -> None:
    """A copy would get checksums, and its unfilled zeros would pass for values."""
    missing = checkpoint.missing()
    if missing:
        raise NoDataError(
            f"this skeleton is not known to be filled at {quote_all(missing, 3)}; fill it and run "
            "ptfmt.finalize, with assume_filled=True if another program filled it",
            file=checkpoint._name,
        )
