"""Which checkpoint a folder or an outer archive stands for.

It opens by a marker, as the ranks or shards that their contents confirm, or as its only checkpoint.
Otherwise the error lists the choices. A file's name can make it a candidate, so that a bad download
is diagnosed, but only a marker or the file's own contents can rule it out.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from .._containers.bundle import Bundle, is_litter
from .._errors import ChoiceError, CorruptError, NotACheckpointError
from .._io.names import is_temporary
from .._io.partial import SUFFIX
from .._text import quote, quote_all
from .candidates import (
    MAX_LISTED,
    Look,
    example_of,
    is_named_as_checkpoint,
    is_plain_file,
    look_at,
    may_hold_tensors,
)
from .markers import after_markers
from .neighbours import byte_ranges, join_error
from .ranks.files import path_of_member
from .ranks.folder import choices, read_as_ranks
from .reading import Contents, Reading
from .table import format_of_bundle

_MAX_REMOTE_LOOKS = 256  # Each is a request.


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
    try:
        return _choose_among(bundle, candidates, reading)
    except (CorruptError, NotACheckpointError):
        parts = byte_ranges(bundle, candidates[0], reading) if candidates[0] in bundle else {}
        if parts.keys() >= set(candidates):
            raise join_error(bundle, parts) from None
        raise


def _choose_among(
    bundle: Bundle, candidates: list[str], reading: Reading
) -> tuple[str, str] | Contents:
    if all(map(is_plain_file, candidates)):
        contents = read_as_ranks(bundle, candidates, reading)
        if contents is not None:
            return contents
    if len(candidates) > 1:
        raise _several(bundle, candidates, reading)
    return candidates[0], ""


def _kind_of(bundle: Bundle) -> str:
    return "folder" if bundle.part == "file" else "archive"


def _several(bundle: Bundle, candidates: list[str], reading: Reading) -> ChoiceError:
    paths = choices(candidates)
    if len(paths) == 1:  # They are named as a set, but have just failed to open as one.
        paths = {name.rstrip("/"): [name] for name in candidates}
    advice = "Choose one by adding its name to the path"
    if bundle.name.startswith("<"):  # such as <bytes>
        advice += ", once it is a file with a path"
    elif example := example_of(bundle, paths, reading):
        advice += f", as in {example}"
    return ChoiceError(
        f"this {_kind_of(bundle)} holds {len(paths):,} checkpoints: {quote_all(paths, 50)}. "
        + advice
    )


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
    names = [name for name in bundle.names() if not (is_litter(name) or is_temporary(name))]
    found = sorted(filter(pattern.fullmatch, names))
    if not found:
        held = f"only {quote_all(names)}" if names else "and no file at all"
        raise NotACheckpointError(f"there is no {quote(path)} in it, {held}")
    return found


# Searching


def _search(bundle: Bundle, reading: Reading) -> list[str]:
    """The candidates, of which there is at least one."""
    listed = list(islice(_outside_checkpoints(bundle), MAX_LISTED + 1))
    names = after_markers(bundle, sorted(listed), reading)
    certain = {name for name in names if is_named_as_checkpoint(name)}
    unknown = [name for name in names if name not in certain]
    if len(listed) > MAX_LISTED or (bundle.remote and len(unknown) > _MAX_REMOTE_LOOKS):
        paths = choices(sorted(certain))
        if len(paths) > 1:
            raise _several(bundle, sorted(certain), reading)
        such_as = f", as in {path_of_member(bundle, min(paths))}" if paths else ""
        raise ChoiceError(
            f"this {_kind_of(bundle)} has too many files to search",
            advice=f"add the checkpoint's name to its path{such_as}",
        )
    looks = {name: look_at(bundle, name) for name in unknown}
    certain.update(name for name in unknown if looks[name] is Look.CERTAIN)
    possible = [name for name in unknown if looks[name] is Look.POSSIBLE]
    if certain or len(possible) > 1:
        certain.update(name for name in possible if may_hold_tensors(bundle, name, reading))
    # With nothing better, a .bin that is no checkpoint is opened, to say what it is.
    found = sorted(certain) or possible or [name for name in unknown if name.endswith(".bin")]
    if not found:
        raise _no_checkpoint(bundle, listed)
    if all(name.endswith(".distcp") for name in found):
        raise CorruptError(
            f"this {_kind_of(bundle)} has the parts of a distributed checkpoint, but not its "
            "'.metadata' or rank 0's '__0.metadata'. Either the save never finished, or that "
            "hidden file was left behind in copying"
        )
    return found


def _no_checkpoint(bundle: Bundle, listed: list[str]) -> NotACheckpointError:
    names = list(islice(bundle.names(), MAX_LISTED))  # with those that a search passes over
    for name in names:
        skeleton, is_unfinished, _ = name.partition(SUFFIX + "/")
        if is_unfinished:
            return NotACheckpointError(
                f"this {_kind_of(bundle)} holds no checkpoint, but an unfinished skeleton",
                advice=f"finalize {path_of_member(bundle, skeleton)}, or open it by that name",
            )
    held = f"only {quote_all(listed or names)}" if names else "nothing at all"
    return NotACheckpointError(f"this {_kind_of(bundle)} holds no checkpoint, but {held}")


def _outside_checkpoints(bundle: Bundle) -> Iterator[str]:
    """The members, with each folder that is a checkpoint standing for all that is in it."""
    is_checkpoint: dict[str, bool] = {}
    for name in bundle.names():
        if is_litter(name[: name.rfind("/") + 1]) or is_temporary(name):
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
