"""Writing a .pt file whose tensors are compacted on the way."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from ..archive.planner import default_name
from ..checkpoint import Checkpoint, fresh_budget
from ..errors import ASSUME_FILLED, FINALIZE, Advice, NoDataError, UnsupportedError, option
from ..files.sink import Sink
from ..files.transfer import Meter
from ..limits import Budget
from ..lookup import bulk_data, bulk_data_in
from ..saving import Draft
from ..tensors.base import BaseTensor, kind_of
from ..tensors.dense import Tensor, tensor
from ..tensors.tensor_like import is_numeric_array
from ..tensors.wrapper import WrapperTensor
from ..text import quote, quote_all
from ..tree.rebuild import rebuild, substitute
from ..tree.survey import Survey
from .compaction import compact
from .foreign import is_foreign, without_foreign
from .losses import Losses
from .selection import Selection

Transform = Callable[[BaseTensor], BaseTensor]
"""Gives the tensor to write for one that was read. Applied to its own result, it gives that."""


class PtOutput:
    """One .pt file, planned. Whatever would refuse it has done so."""

    def __init__(
        self,
        survey: Survey,
        path: str,
        budget: Budget,
        losses: Losses,
        *,
        transform: Transform | None = None,
        alignment: int = 64,
        allowed: Collection[str] = (),
    ) -> None:
        self.path = path
        if any(map(is_numeric_array, survey.tensor_likes)):
            survey = Survey(_arrays_as_tensors(survey.root, budget, losses), budget.limits)
        values = {id(value): value for value in survey.tensor_likes}
        written = dict(values)
        for key, value in values.items():
            if transform is not None and isinstance(value, BaseTensor):
                written[key] = transform(value)
        compaction = compact(written.values(), budget.limits)
        losses.separated += compaction.separated
        replacements = {}
        for key, value in written.items():
            final = compaction.replacements.get(id(value), value)
            if final is not values[key]:
                replacements[key] = final
        tree = substitute(survey, replacements) if replacements else survey.root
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

    def __init__(
        self,
        checkpoint: Checkpoint,
        selection: Selection,
        losses: Losses,
        transform: Transform | None,
    ) -> None:
        self._checkpoint = checkpoint
        self._selection = selection
        self._losses = losses
        self._transform = transform
        self._budget = fresh_budget(checkpoint)
        losses.note_metadata(checkpoint.details)
        _check_wrappers(selection.tensors, changing=transform is not None)

    def structured(self, path: str) -> PtOutput | None:
        """The one file, if keeping the structure gives its tensors the names asked for."""
        selection = self._selection
        survey = selection.pruned()
        found = selection.found
        if survey is not selection.survey:
            found = bulk_data_in(survey, self._checkpoint)
        return self._output(survey, path) if found.keys() == selection.tensors.keys() else None

    def flatten(self, tensors: dict[str, BaseTensor]) -> dict[str, BaseTensor]:
        """The tensors to write by name. A tensor takes its attributes along, and those in them."""
        inner = set()
        for name, outer in self._selection.tensors.items():
            if outer._attrs:
                inner |= {f"{name}.{part}" for part in bulk_data(outer, self._checkpoint) if part}
        self._losses.dropped += self._selection.plain_values(in_tensors=False)
        return {name: value for name, value in tensors.items() if name not in inner}

    def output(self, tensors: dict[str, BaseTensor], path: str) -> PtOutput:
        return self._output(Survey(tensors, self._budget.limits), path)

    def _output(self, survey: Survey, path: str) -> PtOutput:
        survey = without_foreign(survey, (), self._budget, self._losses)
        return PtOutput(survey, path, self._budget, self._losses, transform=self._transform)


def _check_wrappers(tensors: dict[str, BaseTensor], *, changing: bool) -> None:
    """Only its class knows what a wrapper's inner tensors mean."""
    for name, value in tensors.items():
        if isinstance(value, WrapperTensor) and (is_foreign(value) or changing):
            task = "be made a plain tensor" if is_foreign(value) else "be rounded"
            raise UnsupportedError(
                f"a {kind_of(value)} of the class {quote(value.subclass)} cannot {task}",
                advice=Advice.naming(
                    "leave it out with {}, which keeps the tensors inside it", option("exclude")
                ),
                tensor=name,
            )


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
