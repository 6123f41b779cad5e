"""The files that say which checkpoint a folder stands for.

Each function gets a folder, the marker's name in it and the names of all that lies under it. It
gives those which are no rivals to the checkpoint that the marker stands for.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterable
from functools import partial

from .._containers.bundle import Bundle, is_litter
from .._containers.downloads import as_text
from .._errors import (
    ChoiceError,
    CorruptError,
    Error,
    NotACheckpointError,
    UnsupportedError,
    located,
)
from .._io.names import INDEX
from .._tensors.base import BaseTensor
from .._text import quote
from .candidates import CHECKPOINT_NAME, EXTENSION, INDEX_ENDING, trying
from .json_text import field, read_json
from .ranks.files import path_of_member
from .ranks.names import SHARD_NUMBER, base_of, folder_of, numbers_in
from .ranks.partial_file import is_placeholder
from .reading import Reading
from .shards import shard_names

_WEIGHTS_INDEX_NAME = re.compile(rf"{EXTENSION}\.{INDEX_ENDING}$", re.IGNORECASE)

# What Hugging Face's Trainer and Accelerate write.
_ARGUMENTS = r"training_args\.bin"
_TRAINER_FILE = re.compile(
    rf"{_ARGUMENTS}|trainer_state\.json|rng_state\w*\.pth|random_states_\d+\.pkl"
    r"|(rank\d+-of-\d+-)?(optimizer|scheduler|scaler|sampler)(_\d+)?\.(pt|bin)"
)
_TRAINER_MODEL = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_TRAINER_COPY = re.compile(
    r"(checkpoint-|global_step|optimizer_|pytorch_model_fsdp_)\d+/.*|pytorch_model_fsdp\.bin"
)

_ZERO_FILE = re.compile(r"mp_rank_\d+_(model|optim)_states\.pt$")
_ZERO3_FILE = re.compile(r"/zero_pp_rank_\d+_?mp_rank_\d+_model_states\.pt$")
_MEGATRON_FILE = re.compile(r"^(iter_\d+|release)/")

_Marker = Callable[[Bundle, str, list[str], Reading], Iterable[str]]


def _index(folder: Bundle, index: str, names: list[str], reading: Reading) -> Iterable[str]:
    """An index stands for its folder, but for other checkpoints that lie directly beside it."""
    reading.limits.check("index_bytes", folder.size(index), quote(index))
    source = folder.source(index)
    try:
        with located(file=source.name):
            shards = shard_names(source, reading)
    except NotACheckpointError:
        if _WEIGHTS_INDEX_NAME.search(index):
            raise
        return [index]  # It only has the name of one.
    if not all(shard in folder for shard in shards):  # Opening the index says what is wrong.
        return [name for name in names if name != index]
    # While a set is replaced, the shards of both the old and the new one lie beside the index.
    numbered = filter(SHARD_NUMBER.search, names)
    shards.update(name for name in numbered if SHARD_NUMBER.sub("", name) + INDEX == index)
    return [name for name in names if name in shards or "/" in name or _is_trainer_state(name)]


def _model(folder: Bundle, model: str, names: list[str], reading: Reading) -> Iterable[str]:
    """Unless ZeRO 3 is told to gather the weights, a Trainer saves a model of empty tensors."""
    steps = {folder_of(name).rstrip("/") for name in filter(_ZERO3_FILE.search, names)}
    if steps and _has_placeholders(folder, model, reading):
        raise ChoiceError(
            f"{quote(folder.root + model)} has empty tensors in the place of weights, which "
            "ZeRO 3 kept in the files of its ranks",
            advice=f"for the weights, open {path_of_member(folder, _last_step(steps))}",
        )
    return []


def _has_placeholders(folder: Bundle, name: str, reading: Reading) -> bool:
    try:
        with trying(folder, name, reading) as survey:
            return any(isinstance(t, BaseTensor) and is_placeholder(t) for t in survey.tensor_likes)
    except Error:
        return False  # Opening it says what is wrong.


def _last_step(steps: Iterable[str]) -> str:
    return max(sorted(steps), key=numbers_in)


def _trainer(folder: Bundle, marker: str, names: list[str], reading: Reading) -> Iterable[str]:
    """A Trainer's folder is its model. Without that, an optimizer must not pass for it."""
    return filter(_is_trainer_state, names) if any(map(_TRAINER_MODEL.fullmatch, names)) else []


def _arguments(folder: Bundle, marker: str, names: list[str], reading: Reading) -> Iterable[str]:
    """A Trainer saves its arguments, which have no tensors, beside a model of any name."""
    models = (name for name in names if not _TRAINER_FILE.fullmatch(base_of(name)))
    has_model = any(name.endswith("/") or CHECKPOINT_NAME.search(name) for name in models)
    return [marker] if has_model else []


def _latest(
    saved: re.Pattern[str], folder: Bundle, marker: str, names: list[str], reading: Reading
) -> Iterable[str]:
    """This file has the name of the last step's folder, or its number. `saved` fits their files."""
    steps = {name.partition("/")[0] for name in filter(saved.search, names) if "/" in name}
    if not steps:
        return []
    step = as_text(folder.read(marker, "small_record_bytes")).strip().rstrip("/")
    for start in (f"{step}/", f"iter_{step:0>7}/"):
        if step and any(name.startswith(start) for name in names):
            return [name for name in names if not name.startswith(start)]
    said = f"names the step {quote(step)}, of which there is no checkpoint"
    example = path_of_member(folder, _last_step(steps))
    raise CorruptError(
        f"{quote(folder.root + marker)} {said if step else 'is empty'}",
        advice=f"open a step's own folder, such as {example}",
    )


def _common(folder: Bundle, marker: str, names: list[str], reading: Reading) -> Iterable[str]:
    """Megatron keeps all but the weights in this file. With a `.metadata`, this is not reached."""
    config = read_json(folder, "metadata.json") if "metadata.json" in names else None
    if type(config) is not dict or "sharded_backend" not in config:
        return []
    backend = field(config, "sharded_backend", str)
    if backend == "torch_dist":
        return [marker]
    raise UnsupportedError(
        f"Megatron saved the weights in {quote(backend)} form, which only it can read",
        advice=f"for the other values, open {path_of_member(folder, marker)}",
    )


def _is_trainer_state(name: str) -> bool:
    return bool(_TRAINER_FILE.fullmatch(name) or _TRAINER_COPY.fullmatch(name))


# A new kind of folder is one row: the name of its marker, and what that rules out. The markers of
# an outer folder are applied first, and those of one folder in this order.
_MARKERS: list[tuple[re.Pattern[str], _Marker]] = [
    (_TRAINER_MODEL, _model),
    (re.compile(rf".*{INDEX_ENDING}", re.IGNORECASE | re.DOTALL), _index),
    (_TRAINER_FILE, _trainer),
    (re.compile("latest"), partial(_latest, _ZERO_FILE)),
    (re.compile(r"latest_checkpointed_iteration\.txt"), partial(_latest, _MEGATRON_FILE)),
    (re.compile(r"common\.pt"), _common),
    (re.compile(_ARGUMENTS), _arguments),
]


def after_markers(bundle: Bundle, names: list[str], reading: Reading) -> list[str]:
    """The names, which are sorted, less those that a marker rules out."""
    markers = [
        (name.count("/"), row, name)
        for name in names
        for row, (pattern, _) in enumerate(_MARKERS)
        if pattern.fullmatch(base_of(name)) and not is_litter(name)
    ]
    left = set(names)
    for _, row, name in sorted(markers):
        if name not in left:
            continue
        folder = folder_of(name)
        start, stop = (bisect.bisect_left(names, folder + end) for end in ("", "\U0010ffff"))
        reading.budget.repeat(64 * (stop - start), "searching folders")
        under = [path[len(folder) :] for path in names[start:stop] if path in left]
        ruled_out = _MARKERS[row][1](bundle.within(folder), name[len(folder) :], under, reading)
        left.difference_update(folder + path for path in ruled_out)
    return sorted(left)
