"""Which members of a folder may be checkpoints, and which of them to offer as the example."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from .._containers.bundle import Bundle, is_litter
from .._errors import ChoiceError, CorruptError, Error, NotACheckpointError, UnsupportedError
from .._limits import MiB
from .._tensors.tensor_like import is_tensor_like
from .._tree.survey import Survey
from .._tree.walk import Path, walk
from . import table
from .ranks.files import path_of_member
from .reading import Reading
from .table import HEAD, Form, format_of_head

_MAX_TRIAL_BYTES = 16 * MiB  # A larger pickle or archive is offered as a choice, and not unpacked.
_MAX_EXAMPLES_TRIED = 8

MAX_LISTED = 20_000  # files; a mistyped path may be a whole disk
EXTENSION = r"\.(pt[h2l]?|bin|ckpt|safetensors|npz|jit|torchscript)"
INDEX_ENDING = r"index(\.[\w-]{1,32})?\.json"  # with a variant, such as .fp16
CHECKPOINT_NAME = re.compile(rf"{EXTENSION}(\.(tar|gz|bz2|xz|zip)){{0,2}}$", re.IGNORECASE)
_INDEX_NAME = re.compile(rf"{INDEX_ENDING}$", re.IGNORECASE)
_STATE_WORD = re.compile(
    r"(?<![a-z])(opt|optims?|optimi[sz]ers?|adamw?|sched(uler)?|scaler|sampler|rng|random_states?"
    r"|data(loader)?|(extra|trainer)_state|args|variables)(?![a-z])",
    re.IGNORECASE,
)


class Look(enum.Enum):
    """Whether a member is a checkpoint, by its first bytes."""

    OTHER = enum.auto()
    POSSIBLE = enum.auto()  # It is a pickle, an archive or a compressed file, as much else is too.
    CERTAIN = enum.auto()


def is_plain_file(name: str) -> bool:
    """Whether a candidate is neither a folder nor an index."""
    return not (name.endswith("/") or _INDEX_NAME.search(name))


def is_named_as_checkpoint(name: str) -> bool:
    """Much else is called .bin, and macOS names its note on a file after that file."""
    if name.endswith(".bin") or is_litter(name):
        return False
    is_part = name.endswith(".distcp")
    return is_part or not is_plain_file(name) or CHECKPOINT_NAME.search(name) is not None


def look_at(bundle: Bundle, name: str) -> Look:
    try:
        head = bundle.head(name, HEAD)
    except (CorruptError, UnsupportedError, PermissionError):
        return Look.CERTAIN if name.endswith(".bin") else Look.OTHER  # Only its name can tell.
    format = format_of_head(head)
    if format is None or format is table.INDEX:
        return Look.OTHER
    if name.endswith(".bin") or (format is table.ZIP_ARCHIVE and b"/data.pkl" in head):
        return Look.CERTAIN
    if format.form is Form.FILE and format is not table.PLAIN_PICKLE:
        return Look.CERTAIN
    return Look.POSSIBLE


@contextmanager
def trying(bundle: Bundle, name: str, reading: Reading) -> Iterator[Survey]:
    """A look at a member's structure, which leaves no mark on the reading."""
    with closing(reading.trial()) as trial:
        yield Survey(trial.read_member(bundle, name).tree, trial.limits, budget=trial.budget)


def may_hold_tensors(bundle: Bundle, name: str, reading: Reading) -> bool:
    """Whether a pickle or an archive is a rival to the other candidates. Only reading it tells."""
    if bundle.size(name) > _MAX_TRIAL_BYTES:
        return True
    try:
        with trying(bundle, name, reading) as survey:
            return bool(survey.tensor_likes)
    except Error as error:
        return isinstance(error, ChoiceError) or not isinstance(error, NotACheckpointError)


def is_named_as_state(name: str) -> bool:
    """Whether a name suggests what training keeps beside a model. It only orders the choices."""
    return _STATE_WORD.search(name) is not None


def example_of(bundle: Bundle, choices: dict[str, list[str]], reading: Reading) -> str | None:
    """The path of the first choice that may be a model. Each comes with the files that it opens."""
    for choice in sorted(choices, key=is_named_as_state)[:_MAX_EXAMPLES_TRIED]:
        if _may_be_model(bundle, choices[choice][0], reading):
            return path_of_member(bundle, choice)
    return None


def _may_be_model(bundle: Bundle, name: str, reading: Reading) -> bool:
    """False if it does not open, or has no tensors but an optimizer's."""
    if not is_plain_file(name):
        return True
    if bundle.size(name) > _MAX_TRIAL_BYTES:
        is_local_file = bundle.part == "file" and not bundle.remote
        if not (is_local_file and look_at(bundle, name) is Look.CERTAIN):
            return True  # All of it might have to be fetched or unpacked.

    def is_entered(path: Path) -> bool:
        return id(path.value) in survey.with_tensors and not _is_optimizer(path.value)

    try:
        with trying(bundle, name, reading) as survey:
            values = walk(survey, reading.budget, is_entered, show="tensors", shared="once")
            return any(is_tensor_like(value) for _, value in values)
    except (Error, PermissionError):
        return False


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and "param_groups" in value
