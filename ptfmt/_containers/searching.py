"""Finding the checkpoint in a folder or an outer archive, and refusing to guess among several."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from .._errors import CorruptError, NotACheckpointError, UnsupportedError, located
from .._io.source import Source
from .._text import quote, quote_all
from .bundle import Bundle, Likeness, is_litter
from .training_folders import (
    ARGUMENTS,
    COMPANION,
    FileSet,
    Kind,
    base_of,
    file_sets,
    only_set,
    without_training_state,
)

_MAX_NAMES = 20_000  # a mistyped path may be a whole disk
_MAX_SNIFFED = 64  # each costs a request, or a block of decompressing

_LIKELY = re.compile(
    r"\.(pt[h2l]?|bin|ckpt|safetensors|npz|jit|torchscript)(\.(tar|gz|bz2|xz|zip)){0,2}$",
    re.IGNORECASE,
)
_INDEX = re.compile(r"index(\.[\w-]{1,32})?\.json$", re.IGNORECASE)  # with a variant, such as .fp16
_SHARD = re.compile(r"-\d{1,9}-of-0*([2-9]|[1-9]\d{1,8})(\.\w{1,32}){1,2}$")  # one of several


class Recognisers(NamedTuple):
    """What a search needs to know of formats."""

    is_checkpoint: Callable[[Bundle], bool]
    head_bytes: int  # `likeness` is given this many of a member's first bytes.
    likeness: Callable[[bytes], Likeness]
    shard_names: Callable[[Source], set[str] | None]  # It gives None for what is not an index.


def only_candidate(bundle: Bundle, recognisers: Recognisers) -> str | FileSet:
    """The one member that is a checkpoint, the one folder, which ends in "/", or the one set."""
    names = list(islice(_outside_checkpoints(bundle, recognisers), _MAX_NAMES + 1))
    what = "folder" if bundle.part == "file" else "archive"
    found = _candidates(bundle, names, recognisers)
    if len(names) > _MAX_NAMES and len(found) < 2:
        raise NotACheckpointError(
            f"this {what} has too many files to search",
            advice="add the checkpoint's name to its path",
        )
    if not found:
        held = f"only {quote_all(names)}" if names else "nothing at all"
        raise NotACheckpointError(f"this {what} holds no checkpoint, but {held}")
    if all(name.endswith(".distcp") for name in found):
        raise CorruptError(
            f"this {what} has the parts of a distributed checkpoint, but not its '.metadata' "
            "or rank 0's '__0.metadata'. Either the save never finished, or that hidden file "
            "was left behind in copying"
        )
    others = [name for name in found if base_of(name) != ARGUMENTS]
    if not all(COMPANION.fullmatch(base_of(name)) for name in others):
        found = others  # With no model there, an optimizer's state must not pass for one.
    if len(found) > 1:
        found = without_training_state(bundle, found, names)
    sets = file_sets(found, names)
    chosen = only_set(sets, found)
    is_sharded = all(map(_SHARD.search, found))
    if chosen is not None and not (is_sharded and chosen.kind is Kind.NUMBERED):
        return chosen
    if is_sharded:
        raise CorruptError(
            f"this {what} has shards of a model, {quote_all(found)}, but no *.index.json that "
            "lists them. Fetch that too, or read one shard by adding its name to the path"
        )
    if len(found) > 1:
        raise several(bundle, _with_folders_for_sets(found, sets))
    return found[0]


def several(bundle: Bundle, found: list[str]) -> NotACheckpointError:
    what = "folder" if bundle.part == "file" else "archive"
    shown = [name.rstrip("/") for name in found]
    example = f"{bundle.name.rstrip('/')}/{bundle.root}{shown[0]}"
    return NotACheckpointError(
        f"this {what} holds {len(found):,} checkpoints: {quote_all(shown, 50)}. Choose one "
        f"by adding its name to the path, as in {quote(example)}"
    )


def _with_folders_for_sets(found: list[str], sets: list[FileSet]) -> list[str]:
    """A set of ranks is chosen by its folder, and not by one of its files."""
    folders = {}
    for each in sets:
        if each.kind is not Kind.NUMBERED and len(each.files) > 1 and each.folder:
            folders.update(dict.fromkeys(each.files, each.folder))
    shown = list(dict.fromkeys(folders.get(name, name) for name in found))
    return shown if len(shown) > 1 else found


def _outside_checkpoints(bundle: Bundle, recognisers: Recognisers) -> Iterator[str]:
    """The members, with each folder that is a checkpoint standing for all that is in it."""
    is_checkpoint: dict[str, bool] = {}
    for name in bundle.names():
        if is_litter(name):
            continue
        ends = [slash.end() for slash in islice(re.finditer("/", name), 32)]
        for folder in (name[:end] for end in ends):
            if folder not in is_checkpoint:
                bundle.inputs.budget.repeat(4096 + len(folder), "searching folders")
                is_checkpoint[folder] = recognisers.is_checkpoint(bundle.within(folder))
                if is_checkpoint[folder]:
                    yield folder
            if is_checkpoint[folder]:
                break
        else:
            yield name


def _candidates(bundle: Bundle, names: list[str], recognisers: Recognisers) -> list[str]:
    indexes = [name for name in names if _INDEX.search(name)]
    if len(indexes) > _MAX_SNIFFED:
        return indexes
    shards = {name: _shards_of(bundle, name, recognisers) for name in indexes}
    for index, files in shards.items():
        if files is not None:
            folder = index[: index.rfind("/") + 1]
            bundle.inputs.budget.repeat(64 * len(names), "searching folders")
            names = [name for name in names if not _belongs(name, folder, files)]
    found = [name for name in names if name.endswith("/") or shards.get(name) is not None]
    others = [name for name in names if not name.endswith("/") and name not in shards]
    others.sort(key=lambda name: not _LIKELY.search(name))
    possible = []
    for number, name in enumerate(others):
        named = _LIKELY.search(name) is not None
        if named and not name.endswith(".bin"):
            found.append(name)
            continue
        likeness = _likeness(bundle, name, recognisers) if number < _MAX_SNIFFED else None
        if likeness is Likeness.CERTAIN or (named and likeness is not Likeness.NONE):
            found.append(name)
        elif named or likeness is Likeness.POSSIBLE:
            possible.append(name)  # With a likely name, it may be a bad download to diagnose.
    return sorted(found or possible)


def _shards_of(bundle: Bundle, index: str, recognisers: Recognisers) -> set[str] | None:
    """None if the member only has the name of an index."""
    bundle.inputs.limits.check("index_bytes", bundle.size(index), quote(index))
    source = bundle.source(index)
    with located(file=source.name):
        return recognisers.shard_names(source)


def _belongs(name: str, folder: str, shards: set[str]) -> bool:
    """Whether a member goes with the sharded model in `folder`, and is no rival to it."""
    rest = name[len(folder) :]
    known = rest in shards or "/" in rest or COMPANION.fullmatch(rest) is not None
    return name.startswith(folder) and known


def _likeness(bundle: Bundle, name: str, recognisers: Recognisers) -> Likeness | None:
    """None if it cannot be read, which matters only if this member is the one to be opened."""
    try:
        return recognisers.likeness(bundle.head(name, recognisers.head_bytes))
    except (CorruptError, UnsupportedError, PermissionError):
        return None


class MissingMember(NotACheckpointError):
    """A path names nothing in its archive or folder."""


def follow(bundle: Bundle, path: str) -> tuple[str, str]:
    """The member that `path` starts with and the rest of it, or the folder that it names."""
    path = path.rstrip("/")
    slashes = [slash.start() for slash in re.finditer("/", path)]
    for end in [*slashes, len(path)]:
        if path[:end] in bundle:
            return path[:end], path[end + 1 :]
    if next(bundle.within(path + "/").names(), None) is None:
        held = quote_all(name for name in bundle.names() if not is_litter(name))
        raise MissingMember(f"there is no {quote(path)} in it, only {held or 'folders'}")
    return path + "/", ""
