"""Which checkpoint a folder or an outer archive stands for.

It opens by a marker, as the ranks or shards that their contents confirm, or as its only checkpoint.
Otherwise the error lists the choices. A file's name can make it a candidate, so that a bad download
is diagnosed, but only a marker or the file's own contents can rule it out.
"""

from __future__ import annotations

import bisect
import enum
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice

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
from .._limits import MiB
from .._text import quote, quote_all
from .._tree.survey import Survey
from . import table
from .ranks.folder import choices, read_as_ranks
from .ranks.names import SHARD_NUMBER, pattern_of, stated_count
from .reading import Contents, Reading
from .shards import shard_names
from .table import HEAD, Form, format_of_bundle, format_of_head

_MAX_NAMES = 20_000  # A mistyped path may be a whole disk.
_MAX_REMOTE_LOOKS = 256  # Each is a request.
_MAX_TRIAL_BYTES = 16 * MiB  # A larger pickle or archive is offered as a choice, and not unpacked.

_EXTENSION = r"\.(pt[h2l]?|bin|ckpt|safetensors|npz|jit|torchscript)"
_INDEX_ENDING = r"index(\.[\w-]{1,32})?\.json"  # with a variant, such as .fp16
_CHECKPOINT_NAME = re.compile(rf"{_EXTENSION}(\.(tar|gz|bz2|xz|zip)){{0,2}}$", re.IGNORECASE)
_INDEX_NAME = re.compile(rf"{_INDEX_ENDING}$", re.IGNORECASE)
_WEIGHTS_INDEX_NAME = re.compile(rf"{_EXTENSION}\.{_INDEX_ENDING}$", re.IGNORECASE)
# What a save writes before the file takes its name, and where Windows keeps the file it replaced.
_TEMPORARY = re.compile(r"(^|/)\.([^/]*\.)?([0-9a-f]{16}\.tmp(\.[^/]*)?|[0-9a-f]{8}\.old)$")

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


class _Look(enum.Enum):
    """Whether a member is a checkpoint, by its first bytes."""

    OTHER = enum.auto()
    POSSIBLE = enum.auto()  # It is a pickle, an archive or a compressed file, as much else is too.
    CERTAIN = enum.auto()


def choose(bundle: Bundle, path: str, reading: Reading) -> tuple[str, str] | Contents:
    """The member to open next and the rest of `path`, or what a set of members makes together.

    A member that is a folder ends in "/". With no path, the bundle is searched.
    """
    path = path.rstrip("/")
    if not path:
        candidates = _search(bundle, reading)
    elif followed := _follow(bundle, path):
        return followed
    else:
        candidates = _matching(bundle, path)
    if all(map(_is_plain_file, candidates)):
        contents = read_as_ranks(bundle, candidates, reading)
        if contents is not None:
            return contents
    if len(candidates) > 1:
        raise _several(bundle, candidates)
    return candidates[0], ""


def _is_plain_file(name: str) -> bool:
    """Whether a candidate is neither a folder nor an index."""
    return not (name.endswith("/") or _INDEX_NAME.search(name))


def _kind_of(bundle: Bundle) -> str:
    return "folder" if bundle.part == "file" else "archive"


def _several(bundle: Bundle, candidates: list[str]) -> ChoiceError:
    shown = [name.rstrip("/") for name in choices(candidates)]
    folder = f"{bundle.name.rstrip('/')}/{bundle.root}"
    text = (
        f"this {_kind_of(bundle)} holds {len(shown):,} checkpoints: {quote_all(shown, 50)}. "
        f"Choose one by adding its name to the path, as in {quote(folder + shown[0])}"
    )
    shards = [name for name in shown if stated_count(name) > 1]
    if len(shards) > 1:
        text += f". Shards open together with a *, such as {quote(folder + pattern_of(shards[0]))}"
    return ChoiceError(text)


# What a path names


def _follow(bundle: Bundle, path: str) -> tuple[str, str] | None:
    """The member that `path` starts with and the rest of it, or the folder that it names."""
    slashes = [slash.start() for slash in re.finditer("/", path)]
    for end in [*slashes, len(path)]:
        if path[:end] in bundle:
            return path[:end], path[end + 1 :]
    if "*" in path or next(bundle.within(path + "/").names(), None) is None:
        return None
    return path + "/", ""


def _matching(bundle: Bundle, path: str) -> list[str]:
    """The members that fit a path in which "*" stands for any part of one name."""
    pattern = re.compile("[^/]*".join(map(re.escape, path.split("*"))))
    names = [name for name in bundle.names() if not (is_litter(name) or _TEMPORARY.search(name))]
    found = sorted(filter(pattern.fullmatch, names))
    if not found:
        held = f"only {quote_all(names)}" if names else "and no file at all"
        raise NotACheckpointError(f"there is no {quote(path)} in it, {held}")
    return found


# Searching


def _search(bundle: Bundle, reading: Reading) -> list[str]:
    """The candidates, of which there is at least one."""
    listed = list(islice(_outside_checkpoints(bundle), _MAX_NAMES + 1))
    names = _after_markers(bundle, sorted(listed), reading)
    certain = {name for name in names if _is_named_as_checkpoint(name)}
    unknown = [name for name in names if name not in certain]
    if len(listed) > _MAX_NAMES or (bundle.remote and len(unknown) > _MAX_REMOTE_LOOKS):
        if len(choices(sorted(certain))) > 1:
            raise _several(bundle, sorted(certain))
        such_as = f", such as {quote(min(certain))}" if certain else ""
        raise ChoiceError(
            f"this {_kind_of(bundle)} has too many files to search",
            advice=f"add the checkpoint's name to its path{such_as}",
        )
    looks = {name: _look_at(bundle, name) for name in unknown}
    certain.update(name for name in unknown if looks[name] is _Look.CERTAIN)
    possible = [name for name in unknown if looks[name] is _Look.POSSIBLE]
    if certain or len(possible) > 1:
        certain.update(name for name in possible if _may_hold_tensors(bundle, name, reading))
    # With nothing better, a .bin that is no checkpoint is opened, to say what it is.
    found = sorted(certain) or possible or [name for name in unknown if name.endswith(".bin")]
    if not found:
        held = f"only {quote_all(listed)}" if listed else "nothing at all"
        raise NotACheckpointError(f"this {_kind_of(bundle)} holds no checkpoint, but {held}")
    if all(name.endswith(".distcp") for name in found):
        raise CorruptError(
            f"this {_kind_of(bundle)} has the parts of a distributed checkpoint, but not its "
            "'.metadata' or rank 0's '__0.metadata'. Either the save never finished, or that "
            "hidden file was left behind in copying"
        )
    return found


def _outside_checkpoints(bundle: Bundle) -> Iterator[str]:
    """The members, with each folder that is a checkpoint standing for all that is in it."""
    is_checkpoint: dict[str, bool] = {}
    for name in bundle.names():
        if is_litter(name[: name.rfind("/") + 1]) or _TEMPORARY.search(name):
            continue
        ends = [slash.end() for slash in islice(re.finditer("/", name), 32)]
        for folder in (name[:end] for end in ends):
            if folder not in is_checkpoint:
                bundle.inputs.budget.repeat(4096 + len(folder), "searching folders")
                is_checkpoint[folder] = format_of_bundle(bundle.within(folder)) is not None
                if is_checkpoint[folder]:
                    yield folder
            if is_checkpoint[folder]:
                break
        else:
            yield name


def _is_named_as_checkpoint(name: str) -> bool:
    """Much else is called .bin, and macOS names its note on a file after that file."""
    if name.endswith(".bin") or is_litter(name):
        return False
    return not _is_plain_file(name) or _CHECKPOINT_NAME.search(name) is not None


def _look_at(bundle: Bundle, name: str) -> _Look:
    try:
        head = bundle.head(name, HEAD)
    except (CorruptError, UnsupportedError, PermissionError):
        return _Look.CERTAIN if name.endswith(".bin") else _Look.OTHER  # Only its name can tell.
    format = format_of_head(head)
    if format is None or format is table.INDEX:
        return _Look.OTHER
    if name.endswith(".bin") or (format is table.ZIP_ARCHIVE and b"/data.pkl" in head):
        return _Look.CERTAIN
    if format.form is Form.FILE and format is not table.PLAIN_PICKLE:
        return _Look.CERTAIN
    return _Look.POSSIBLE


def _may_hold_tensors(bundle: Bundle, name: str, reading: Reading) -> bool:
    """Whether a pickle or an archive is a rival to the other candidates. Only reading it tells."""
    if bundle.size(name) > _MAX_TRIAL_BYTES:
        return True
    with closing(reading.trial(reading.budget)) as trial:
        try:
            contents = trial.read_member(bundle, name)
            return bool(Survey(contents.tree, trial.limits, budget=trial.budget).tensor_likes)
        except Error as error:
            return isinstance(error, ChoiceError) or not isinstance(error, NotACheckpointError)


# Markers. Each function gets a folder, the marker's name in it and the names of all that lies under
# it, and gives those which are no rivals to the checkpoint that the marker stands for.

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
    # While a set is replaced, the shards of both the old and the new one lie beside the index.
    numbered = filter(SHARD_NUMBER.search, names)
    shards.update(name for name in numbered if SHARD_NUMBER.sub("", name) + ".index.json" == index)
    return [name for name in names if name in shards or "/" in name or _is_trainer_state(name)]


def _trainer(folder: Bundle, marker: str, names: list[str], reading: Reading) -> Iterable[str]:
    """A Trainer's folder is its model. Without that, an optimizer must not pass for it."""
    return filter(_is_trainer_state, names) if any(map(_TRAINER_MODEL.fullmatch, names)) else []


def _arguments(folder: Bundle, marker: str, names: list[str], reading: Reading) -> Iterable[str]:
    """A Trainer saves its arguments, which have no tensors, beside a model of any name."""
    models = (name for name in names if not _TRAINER_FILE.fullmatch(name.rpartition("/")[2]))
    has_model = any(name.endswith("/") or _CHECKPOINT_NAME.search(name) for name in models)
    return [marker] if has_model else []


def _latest(folder: Bundle, marker: str, names: list[str], reading: Reading) -> Iterable[str]:
    """DeepSpeed keeps the name of the last step's folder in this file."""
    if not any(re.search(r"mp_rank_\d+_(model|optim)_states\.pt$", name) for name in names):
        return []
    step = as_text(folder.read(marker, "small_record_bytes")).strip()
    others = [name for name in names if not name.startswith(step + "/")]
    if len(others) == len(names):
        said = f"names the step {quote(step)}, of which there is no checkpoint"
        raise CorruptError(
            f"{quote(folder.root + marker)} {said if step else 'is empty'}",
            advice="add the name of a step's folder to the path",
        )
    return others


def _is_trainer_state(name: str) -> bool:
    return bool(_TRAINER_FILE.fullmatch(name) or _TRAINER_COPY.fullmatch(name))


# A new kind of folder is one row: the name of its marker, and what that rules out. The markers of
# an outer folder are applied first, and those of one folder in this order.
_MARKERS: list[tuple[re.Pattern[str], _Marker]] = [
    (re.compile(rf".*{_INDEX_ENDING}", re.IGNORECASE | re.DOTALL), _index),
    (_TRAINER_FILE, _trainer),
    (re.compile("latest"), _latest),
    (re.compile(_ARGUMENTS), _arguments),
]


def _after_markers(bundle: Bundle, names: list[str], reading: Reading) -> list[str]:
    """The names, which are sorted, less those that a marker rules out."""
    markers = [
        (name.count("/"), row, name)
        for name in names
        for row, (pattern, _) in enumerate(_MARKERS)
        if pattern.fullmatch(name.rpartition("/")[2]) and not is_litter(name)
    ]
    left = set(names)
    for _, row, name in sorted(markers):
        if name not in left:
            continue
        folder = name[: name.rfind("/") + 1]
        start, stop = (bisect.bisect_left(names, folder + end) for end in ("", "\U0010ffff"))
        reading.budget.repeat(64 * (stop - start), "searching folders")
        under = [path[len(folder) :] for path in names[start:stop] if path in left]
        ruled_out = _MARKERS[row][1](bundle.within(folder), name[len(folder) :], under, reading)
        left.difference_update(folder + path for path in ruled_out)
    return sorted(left)
