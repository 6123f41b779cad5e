"""What training leaves in a folder, told by the names of its files.

A name only suggests that files belong together. The reader of ranks confirms it by their contents.
"""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

from .._errors import CorruptError
from .._text import quote
from .bundle import Bundle

ARGUMENTS = "training_args.bin"  # Hugging Face's Trainer saves this, and it holds no tensors.
COMPANION = re.compile(r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state\w*\.pth")
SAFETENSORS_RANK = re.compile(r"shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors")
MODEL_SHARD = re.compile(
    r"(?:model|pytorch_model)-(\d{1,9})-of-(\d{1,9})\.(?:safetensors|bin)",
)

_TRAINER_MODEL = re.compile(r"(model|pytorch_model|adapter_model)\.(safetensors|bin)")
_TRAINER_STATE = re.compile(
    r"(checkpoint-|global_step|optimizer_|pytorch_model_fsdp_)\d+/.*|pytorch_model_fsdp\.bin"
    r"|(rank\d+-of-\d+-)?optimizer(_\d+)?\.(pt|bin)|(sampler|scheduler)(_\d+)?\.bin"
)
_DEEPSPEED = re.compile(r"mp_rank_\d+_(model|optim)_states\.pt$")
_RANK = re.compile(r"(?:rank[_-]?|consolidated\.)(\d{1,9}(?:_\d{1,9}(?=/))*)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?=(-of-\d+)?\D*$)")
_TORCH_FILE = re.compile(r"\.(pth?|bin|ckpt)(\.tar)?$", re.IGNORECASE)
_NOT_WEIGHTS = re.compile(
    r"(distrib_)?optim|extra_state|rng|random_state|(lr_)?sched|scaler|data(loader|\.)"
)


class Kind(enum.Enum):
    ZERO = enum.auto()  # DeepSpeed's files for one step.
    SAFETENSORS = enum.auto()  # torch's HuggingFaceStorageWriter wrote them.
    SHARDS = enum.auto()  # A Trainer's model, in files of whole tensors with no index.
    RANKS = enum.auto()  # Their names differ only in a rank.
    NUMBERED = enum.auto()  # Their names differ only in a number, which may as well be an epoch.


class FileSet(NamedTuple):
    """Files that may be one checkpoint together."""

    kind: Kind
    files: list[str]
    beside: tuple[str, ...] = ()  # These are checkpoints that were passed over for it.

    @property
    def folder(self) -> str:
        """The deepest folder that holds them all."""
        folder = folder_of(self.files[0])
        while not all(name.startswith(folder) for name in self.files):
            folder = folder_of(folder[:-1])
        return folder


def folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def base_of(name: str) -> str:
    return name[name.rfind("/") + 1 :]


def numbers_in(name: str) -> list[int]:
    """The numbers that tell the ranks' files apart."""
    found = "_".join(_RANK.findall(name))
    if found:
        return [int(number) for number in found.split("_")]
    last = _LAST_NUMBER.search(name)
    return [int(last[1])] if last else []


def without_training_state(bundle: Bundle, found: list[str], names: list[str]) -> list[str]:
    """The candidates, less a Trainer's state beside its model, and DeepSpeed's earlier steps."""
    for folder in sorted(_trainer_folders(names), key=len):
        bundle.inputs.budget.repeat(64 * len(found), "searching folders")
        found = [name for name in found if not _is_trainer_state(name, folder)]
    for name in names:
        if base_of(name) == "latest" and len(found) > 1:
            bundle.inputs.budget.repeat(64 * len(found), "searching folders")
            found = _at_latest_step(bundle, name, found)
    return found


def _trainer_folders(names: list[str]) -> set[str]:
    with_model, with_state = set(), set()
    for name in names:
        base = base_of(name)
        if _TRAINER_MODEL.fullmatch(base) or MODEL_SHARD.fullmatch(base):
            with_model.add(folder_of(name))
        elif base in (ARGUMENTS, "trainer_state.json") or COMPANION.fullmatch(base):
            with_state.add(folder_of(name))
    return with_model & with_state


def _is_trainer_state(name: str, folder: str) -> bool:
    rest = name[len(folder) :]
    match = COMPANION.fullmatch(rest) or _TRAINER_STATE.fullmatch(rest)
    return name.startswith(folder) and match is not None


def _at_latest_step(bundle: Bundle, latest: str, found: list[str]) -> list[str]:
    run = folder_of(latest)
    if not any(name.startswith(run) and _DEEPSPEED.search(name) for name in found):
        return found
    tag = bundle.read(latest, "small_record_bytes").decode(errors="replace").strip()
    step = f"{run}{tag}/"
    if not any(name.startswith(step) for name in found):
        raise CorruptError(
            f"{quote(latest)} names the step {quote(tag)}, of which there is no checkpoint",
            advice="add the name of another step's folder to the path",
        )
    return [name for name in found if name.startswith(step) or not name.startswith(run)]


def file_sets(found: list[str], names: list[str]) -> list[FileSet]:
    """The sets among the candidates."""
    zero_folders = {folder_of(name) for name in found if "zero_pp_rank_" in base_of(name)}
    trainer_folders = _trainer_folders(names)
    members: dict[tuple[Kind, str], list[str]] = {}
    for name in found:
        folder, base = folder_of(name), base_of(name)
        if folder in zero_folders and base.endswith("_states.pt"):
            key = Kind.ZERO, folder
        elif SAFETENSORS_RANK.fullmatch(base):
            key = Kind.SAFETENSORS, folder
        elif folder in trainer_folders and MODEL_SHARD.fullmatch(base):
            key = Kind.SHARDS, _LAST_NUMBER.sub("*", name, 1)
        elif not _TORCH_FILE.search(base):
            continue
        elif _RANK.search(name):
            key = Kind.RANKS, _RANK.sub("*", name)
        else:
            key = Kind.NUMBERED, _LAST_NUMBER.sub("*", name, 1)
        members.setdefault(key, []).append(name)
    return [
        FileSet(kind, sorted(files, key=numbers_in))
        for (kind, _), files in members.items()
        if len(files) > 1 or kind is not Kind.NUMBERED
    ]


def only_set(sets: list[FileSet], found: list[str]) -> FileSet | None:
    """The set that the folder stands for, if there is no doubt about it."""
    weights = [each for each in sets if not is_state(each.files[0])] or sets
    # No longer path could name a set that lies in the folder itself.
    at_top = [each for each in weights if len(each.files) > 1 and not each.folder]
    rivals = at_top or weights
    if len(rivals) != 1:
        return None
    chosen = rivals[0]
    folder, files = chosen.folder, set(chosen.files)
    beside = tuple(name for name in found if name not in files)
    if is_state(chosen.files[0]) and not all(map(is_state, beside)):
        return None  # An optimizer's ranks do not stand for a folder that has a model.
    only_state = all(name.startswith(folder) and is_state(name) for name in beside)
    if only_state or (at_top and chosen.kind is not Kind.SHARDS):
        return chosen._replace(beside=beside)
    return None


def is_state(name: str) -> bool:
    """Whether its name is that of a file of training state, which has no weights."""
    return _NOT_WEIGHTS.match(base_of(name)) is not None
