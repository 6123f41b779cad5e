"""Whether the checkpoints in a folder are the ranks, or the numbered shards, of one.

Names only suggest which files belong together. Their contents have to confirm it.
"""

from __future__ import annotations

from collections.abc import Callable

from ..._containers.bundle import Bundle
from ..._errors import CorruptError, Error
from ..._tensors.base import BaseTensor
from ..._text import quote
from ..reading import Contents, Reading, joined_metadata
from .files import check_present, path_of_member, read_rank, unrecorded_cuts
from .hugging_face import read_safetensors_ranks
from .names import (
    LATER_SLICE,
    OF_TOTAL,
    SAFETENSORS_RANK,
    TORCH_FILE,
    TRAINING_STATE,
    base_of,
    folder_of,
    names_a_rank,
    numbers_in,
    pattern_of,
    stated_count,
)
from .saved import has_distributed_tensors, read_saved_ranks
from .zero import read_zero

_Reader = Callable[[Bundle, list[str], Reading], Contents | None]


def read_as_ranks(bundle: Bundle, candidates: list[str], reading: Reading) -> Contents | None:
    """What the candidates make together, or None if they are not one checkpoint.

    It raises if they are ranks but not all of them. A lone whole file may be given as it is.
    """
    weights = _without_training_state(candidates)
    sets = _sets(weights)
    if len(sets) != 1:
        return None
    (((read, _), files),) = sets.items()
    reading.limits.check("shards", len(files), "the number of files")
    contents = read(bundle, files, reading)
    if contents is None or len(weights) == len(candidates):
        return contents
    # Files named as training state are passed over for a set of ranks, but not for a lone file.
    return contents if contents.format in ("ranks", "deepspeed") else None


def choices(candidates: list[str]) -> dict[str, list[str]]:
    """The paths to choose from, each with its files. One path opens a set of ranks or shards."""
    paths = {}
    for (read, pattern), files in _sets(candidates).items():
        # A bare number, as in "epoch3.pt", tells whole checkpoints apart.
        is_set = len(files) > 1 and (read is not _read_numbered or names_a_rank(files[0]))
        if not (is_set or stated_count(files[0]) > 1) or not all(map(base_of, files)):
            paths.update({name.rstrip("/"): [name] for name in files})
        elif read is read_zero and folder_of(pattern):
            paths[folder_of(pattern).rstrip("/")] = [folder_of(pattern)]
        else:
            paths[pattern] = files
    return paths


def _without_training_state(names: list[str]) -> list[str]:
    return [name for name in names if not TRAINING_STATE.fullmatch(base_of(name))] or names


def _sets(names: list[str]) -> dict[tuple[_Reader, str], list[str]]:
    """The files that may belong together, in order, by their reader and a pattern for them."""
    zero_folders = {folder_of(name) for name in names if "zero_pp_rank_" in base_of(name)}
    sets: dict[tuple[_Reader, str], list[str]] = {}
    key: tuple[_Reader, str]
    for name in names:
        if folder_of(name) in zero_folders and name.endswith("_states.pt"):
            key = read_zero, folder_of(name) + "*_states.pt"
        elif SAFETENSORS_RANK.fullmatch(base_of(name)):
            key = read_safetensors_ranks, folder_of(name) + "shard-*-model-*.safetensors"
        else:
            key = _read_numbered, pattern_of(name)
        sets.setdefault(key, []).append(name)
    return {key: sorted(files, key=numbers_in) for key, files in sets.items()}


def _read_numbered(bundle: Bundle, files: list[str], reading: Reading) -> Contents | None:
    """Files that may be ranks, shards of whole tensors, or the saves of successive epochs."""
    name = files[0]
    count = stated_count(name)
    if not (TORCH_FILE.search(name) or count or LATER_SLICE.search(name)):
        return None
    try:
        first = reading.read_member(bundle, name)
    except Error:
        if len(files) == 1 or count or names_a_rank(name):
            raise
        return None  # The fault matters only if this file is chosen.
    if has_distributed_tensors(first, reading):
        return read_saved_ranks(bundle, files, first, reading)
    if len(files) == 1:
        _refuse_lone_part(bundle, name, first)
        return first
    contents = _read_shards(bundle, files, first, reading)
    if contents is None and names_a_rank(name):
        raise unrecorded_cuts(bundle, files)
    return contents


def _refuse_lone_part(bundle: Bundle, name: str, contents: Contents) -> None:
    """Plain tensors do not say that they are a part, but the file's name or DeepSpeed may."""
    slices = contents.tree.get("mp_world_size") if type(contents.tree) is dict else None
    count = slices if type(slices) is int and slices > 1 else stated_count(name)
    if count > 1 or LATER_SLICE.search(name):
        total = quote(count) if count > 1 else "several"
        raise CorruptError(
            f"{quote(name)} is one of {total} shards or ranks, and the others are missing",
            advice="gather them all into this folder, or read this part alone as "
            + path_of_member(bundle, name),
        )


def _read_shards(
    bundle: Bundle, files: list[str], first: Contents, reading: Reading
) -> Contents | None:
    """Shards with no index are tables of tensors, no name of which is in two of them."""
    matches = [OF_TOTAL.search(base_of(file)) for file in files]
    numbers = {int(match[1]) for match in matches if match}
    if not numbers:
        return None
    tensors: dict[str, BaseTensor] = {}
    details = []
    for file in files:
        contents = read_rank(bundle, file, reading, first if file == files[0] else None)
        table = contents.tree
        details.append(contents.details)
        if not isinstance(table, dict) or not tensors.keys().isdisjoint(table):
            return None
        if not all(type(key) is str and isinstance(t, BaseTensor) for key, t in table.items()):
            return None
        tensors.update(table)
    start = 0 if 0 in numbers else 1
    expected = range(start, start + stated_count(files[0]))
    check_present(numbers, expected, noun="shard")
    if len(files) > len(expected):
        return None
    metadata = joined_metadata(details)
    return Contents(tensors, "ranks", details={"files": files, "metadata": metadata})
