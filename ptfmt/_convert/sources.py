"""Whatever `convert` is given, as a checkpoint: a file, one that is open, or a tree in memory."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .._bridge import from_torch
from .._checkpoint import Checkpoint, Fills, OpenFile, missing_in, opened_of
from .._errors import (
    ASSUME_COMPLETE,
    ASSUME_FILLED,
    FINALIZE,
    Advice,
    NoDataError,
    UnsupportedError,
)
from .._formats.reading import Contents, Reading, joined_metadata
from .._io.opening import path_of
from .._limits import BYTES_PER_VALUE, Limits
from .._load import open
from .._notes import file_remarks
from .._tensors.base import BaseTensor
from .._tensors.dense import dense_parts
from .._tensors.tensor_like import is_tensor_like
from .._text import quote, quote_all
from .._tree.children import SCALARS, child_values, is_container
from .._tree.names import name_tensors, place_of
from .._tree.survey import Survey
from .._values import Size

TREE = "tree"  # the format of a checkpoint that is in no file
PROGRAM_FORMATS = ("torchscript", "pt2")
METADATA_PREFIX = "__metadata__."  # what the names of a file's own values begin with
BOOKKEEPING = ("format", "total_size", "total_parameters")  # these describe only the old file


def opened(
    source: Any,
    verify: bool,
    limits: Limits | None,
    storage_options: dict[str, Any] | None,
    assume_complete: bool = False,
) -> AbstractContextManager[Checkpoint]:
    """Leaving the result closes only what was opened here."""
    if isinstance(source, Checkpoint):
        return nullcontext(source)
    if _is_file(source):
        return open(
            source,
            verify=verify,
            assume_complete=assume_complete,
            limits=limits,
            storage_options=storage_options,
        )
    return Checkpoint(_Tree(source, Reading(limits=limits)))


def metadata_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """By name, the values that safetensors files and an index of shards have beside the tensors.

    Only the shards that have been opened are asked.
    """
    files = opened_of(checkpoint).files_so_far()
    table = joined_metadata([checkpoint.details, *(file.contents.details for file in files)])
    return {METADATA_PREFIX + name: table[name] for name in table if name not in BOOKKEEPING}


def source_notes(checkpoint: Checkpoint) -> list[str]:
    """What should be known of the source, whatever the target's format."""
    notes = file_remarks(checkpoint)
    if checkpoint.format in PROGRAM_FORMATS:
        notes.append(f"the program in this {checkpoint.format} file is not kept, only its data")
    return notes


def unfilled_names(checkpoint: Checkpoint) -> list[str]:
    """Those that are missing from a skeleton, unless only the caller can tell, and has."""
    opened = opened_of(checkpoint)
    if opened.reading.assume_complete and not opened.fills.journalled:
        return []
    return missing_in(checkpoint)


def refuse_unfinished(checkpoint: Checkpoint) -> None:
    """A copy would get checksums, and its unfilled zeros would pass for values."""
    missing = unfilled_names(checkpoint)
    if missing:
        advice = "fill it and run {}, with {} if another program filled it"
        if not opened_of(checkpoint).fills.journalled:
            advice += "; to copy what is there, pass {}"
        raise NoDataError(
            f"this skeleton is not known to be filled at {quote_all(missing, 3)}",
            advice=Advice.naming(advice, FINALIZE, ASSUME_FILLED, ASSUME_COMPLETE),
            file=checkpoint._name,
        )


def _is_file(source: Any) -> bool:
    if path_of(source) is not None or isinstance(source, (bytes, bytearray, memoryview)):
        return True
    return hasattr(source, "read") and not is_tensor_like(source)


class _Tree(OpenFile):
    """The caller's own structure, in which nothing may be changed."""

    def __init__(self, tree: Any, reading: Reading) -> None:
        survey = Survey(tree, reading.limits)
        tree = from_torch(tree, survey)
        if tree is not survey.root:
            survey = Survey(tree, reading.limits)
        _check_visible(survey)
        super().__init__("<tree>", Contents(tree, TREE), reading)
        nodes = len(survey.containers) + len(survey.tensor_likes)
        reading.budget.input_bytes = nodes * BYTES_PER_VALUE
        self._survey = survey
        self._tensors = name_tensors(survey, reading.budget)
        self.fills = _TreeFills()


class _TreeFills(Fills):
    """A tree may hold the tensors of a skeleton, or ones that are made from those."""

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        return [name for name, tensor in tensors.items() if _is_unfilled(tensor)]


def _is_unfilled(tensor: BaseTensor) -> bool:
    return any(not (part.storage._is_empty or part.is_filled()) for part in dense_parts(tensor))


def _check_visible(survey: Survey) -> None:
    """Refuse weights that no name would lead to, since they would be left out as plain values."""
    values = [survey.root]
    for node in survey.containers:
        if id(node) not in survey.flat:
            values += child_values(node)[0]
    for value in values:
        advice = _advice_on(value)
        if advice is not None:
            place = place_of(survey.root, [value])
            raise UnsupportedError(f"{quote(value)} cannot be read", place=place, advice=advice)
    if not (is_container(survey.root) or is_tensor_like(survey.root)):
        raise UnsupportedError(
            "expected a path, bytes, a binary file object, an open checkpoint or a tree of "
            f"tensors, not {quote(survey.root)}"
        )


def _advice_on(value: Any) -> str | None:
    if type(value) in SCALARS or is_tensor_like(value) or is_container(value):
        return None
    if isinstance(value, (np.generic, Size)):
        return None
    if hasattr(value, "state_dict"):
        return "pass its .state_dict()"
    if isinstance(value, Mapping):
        return "pass dict() of it"
    if isinstance(value, (list, tuple)):
        return "pass list() of it"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return "pass ptfmt.lazy.from_array() of it"
    return None
