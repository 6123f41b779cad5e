"""Finding the checkpoint in a folder or an outer archive, and refusing to guess among several."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from ..errors import CorruptError, Error, NotACheckpointError, UnsupportedError
from ..formats.kinds import HEAD, kind_of_bundle, kind_of_head
from ..text import quote, quote_all
from .bundle import Bundle

_MOST_NAMES = 20_000  # a mistyped path may be a whole disk
_MOST_SNIFFED = 64  # each costs a request, or a block of decompressing

_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|\.git/|\.cache/)|\.journal/")
_LIKELY = re.compile(
    r"\.(pt[h2l]?|bin|ckpt|safetensors|npz|jit|torchscript)(\.(tar|gz|bz2|xz|zip)){0,2}$",
    re.IGNORECASE,
)
_INDEX = re.compile(r"index(\.[\w-]{1,32})?\.json$", re.IGNORECASE)  # with a variant, such as .fp16
_SHARD = re.compile(r"-\d{1,9}-of-0*([2-9]|[1-9]\d{1,8})(\.\w{1,32}){1,2}$")  # one of several
# What Hugging Face's Trainer saves beside a model. Its arguments hold no tensors.
_COMPANION = re.compile(r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state\w*\.pth")
_ARGUMENTS = "training_args.bin"


def is_litter(name: str) -> bool:
    """Whether a member is an archiver's note, a tool's copy or a skeleton's journal."""
    return _LITTER.search(name) is not None


def only_candidate(bundle: Bundle) -> str:
    """The one member that is a checkpoint, or the one folder, which then ends in "/"."""
    names = list(islice(_outside_checkpoints(bundle), _MOST_NAMES + 1))
    what = "folder" if bundle.part == "file" else "archive"
    found = _candidates(bundle, names)
    if len(names) > _MOST_NAMES and len(found) < 2:
        raise NotACheckpointError(
            f"this {what} has too many files to search; add the checkpoint's name to its path"
        )
    if not found:
        held = f"only {quote_all(names)}" if names else "nothing at all"
        raise NotACheckpointError(f"this {what} holds no checkpoint, but {held}")
    if all(name.endswith(".distcp") for name in found):
        raise CorruptError(
            f"this {what} has the parts of a distributed checkpoint, but not its '.metadata'. "
            "Either the save never finished, or that hidden file was left behind in copying"
        )
    found = [name for name in found if name.rpartition("/")[2] != _ARGUMENTS] or found
    if all(map(_SHARD.search, found)):
        raise CorruptError(
            f"this {what} has shards of a model, {quote_all(found)}, but no *.index.json that "
            "lists them. Fetch that too, or read one shard by adding its name to the path"
        )
    if len(found) > 1:
        shown = [name.rstrip("/") for name in found]
        example = f"{bundle.name.rstrip('/')}/{bundle.root}{shown[0]}"
        raise NotACheckpointError(
            f"this {what} holds {len(found):,} checkpoints: {quote_all(shown, 50)}. Choose one "
            f"by adding its name to the path, as in {quote(example)}"
        )
    return found[0]


def _outside_checkpoints(bundle: Bundle) -> Iterator[str]:
    """The members, with each folder that is a checkpoint standing for all that is in it."""
    is_checkpoint: dict[str, bool] = {}
    for name in bundle.names():
        if is_litter(name):
            continue
        ends = [slash.end() for slash in islice(re.finditer("/", name), 32)]
        for folder in (name[:end] for end in ends):
            if folder not in is_checkpoint:
                bundle.reading.budget.repeat(4096 + len(folder), "searching folders")
                is_checkpoint[folder] = kind_of_bundle(bundle.within(folder)) is not None
                if is_checkpoint[folder]:
                    yield folder
            if is_checkpoint[folder]:
                break
        else:
            yield name


def _candidates(bundle: Bundle, names: list[str]) -> list[str]:
    indexes = [name for name in names if _INDEX.search(name)]
    if len(indexes) > _MOST_SNIFFED:
        return indexes
    shards = {name: _shards_of(bundle, name) for name in indexes}
    for index, files in shards.items():
        if files is not None:
            folder = index[: index.rfind("/") + 1]
            bundle.reading.budget.repeat(64 * len(names), "searching folders")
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
        head = _head(bundle, name) if number < _MOST_SNIFFED else None
        kind = None if head is None else kind_of_head(head)
        torch_zip = kind == "zip" and b"/data.pkl" in (head or b"")
        if torch_zip or kind in ("legacy", "safetensors") or (named and (kind or head is None)):
            found.append(name)
        elif named or kind not in (None, "json"):
            possible.append(name)  # another archive, a pickle, or a bad download to diagnose
    return sorted(found or possible)


def _shards_of(bundle: Bundle, index: str) -> set[str] | None:
    """None if the member only has the name of an index."""
    from ..formats.shards import parse_index

    bundle.reading.limits.check("index_bytes", bundle.size(index), quote(index))
    source = bundle.source(index)
    try:
        return set(parse_index(source, bundle.reading)["weight_map"].values())
    except NotACheckpointError:
        return None
    except Error as error:
        raise error.at(file=source.name) from None


def _belongs(name: str, folder: str, shards: set[str]) -> bool:
    """Whether a member goes with the sharded model in `folder`, and is no rival to it."""
    rest = name[len(folder) :]
    known = rest in shards or "/" in rest or _COMPANION.fullmatch(rest) is not None
    return name.startswith(folder) and known


def _head(bundle: Bundle, name: str) -> bytes | None:
    """None if it cannot be read, which matters only if this member is the one to be opened."""
    try:
        return bundle.head(name, HEAD)
    except (CorruptError, UnsupportedError, PermissionError):
        return None


def follow(bundle: Bundle, path: str) -> tuple[str, str]:
    """The member that `path` starts with and the rest of it, or the folder that it names."""
    path = path.rstrip("/")
    for end in [*(slash.start() for slash in re.finditer("/", path)), len(path)]:
        if path[:end] in bundle:
            return path[:end], path[end + 1 :]
    if next(bundle.within(path + "/").names(), None) is None:
        held = quote_all(name for name in bundle.names() if not is_litter(name))
        raise NotACheckpointError(f"there is no {quote(path)} in it, only {held or 'folders'}")
    return path + "/", ""
