"""The index of a sharded model, which says in which file each tensor is."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._containers.bundle import Bundle
from .._containers.downloads import as_text
from .._errors import FETCH_AGAIN, CorruptError, NotACheckpointError
from .._io.folders import stays_inside
from .._io.source import Source
from .._io.threads import run_jobs
from .._io.width import max_requests
from .._text import quote, quote_all
from .damage.diagnosis import diagnose, other_json
from .json_text import parse_json
from .ranks.names import SHARD_NUMBER
from .reading import Contents, Reading, ShardIndex

_START_BYTES = 1024


class MissingShards(CorruptError):
    """`shards` are those that an index names and its folder lacks."""

    shards: list[str]
    has_others: bool


def read_index(source: Source, folder: Bundle | None, reading: Reading) -> Contents:
    """Check that every shard is in `folder`, but read none."""
    index = _parse_index(source, reading)
    files = index["weight_map"]
    if folder is None:
        raise NotACheckpointError(
            "this is the index of a sharded model",
            advice="open it by its path or URL, so that the shards beside it can be found",
        )
    shards = sorted(set(files.values()))
    reading.limits.check("shards", len(shards), "the number of shards")
    for shard in shards:
        if "/" in shard or not stays_inside(shard):
            raise CorruptError(f"the index names the shard {quote(shard)}, not a file beside it")
    missing = _missing(shards, folder)
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        error = MissingShards(
            f"{len(missing):,} of its {len(shards):,} shards {verb} {folder.absence()}: "
            f"{quote_all(missing, len(missing))}. Fetch what is missing into its folder"
        )
        error.shards, error.has_others = missing, len(missing) < len(shards)
        raise error
    _refuse_unlisted(shards, folder, reading)
    folder.expect(shards)
    source.check_not_replaced()  # A new set begins with a new index, so these are all of one set.
    metadata = index.get("metadata")
    details = {"metadata": metadata if type(metadata) is dict else {}, "weight_map": dict(files)}
    read_shard = partial(_read_shard, folder, reading)
    return Contents(None, "sharded", shards=ShardIndex(files, read_shard), details=details)


def shard_names(source: Source, reading: Reading) -> set[str]:
    """The files that an index lists. It raises `NotACheckpointError` for any other file."""
    return set(_parse_index(source, reading)["weight_map"].values())


def _read_shard(folder: Bundle, reading: Reading, file: str) -> tuple[str, Contents]:
    contents = reading.read_member(folder, file)
    return folder.source(file, pin=False).name, contents


def _parse_index(source: Source, reading: Reading) -> dict[str, Any]:
    reading.limits.check("index_bytes", source.size, "this JSON file")
    text = source.read(0, source.size)
    start = as_text(text[:_START_BYTES])
    if not start and len(text) <= _START_BYTES:
        raise NotACheckpointError("this index is empty", advice=FETCH_AGAIN)
    if start and not start.startswith(("{", "[")):
        raise diagnose(text[:_START_BYTES])
    try:
        index = parse_json(text, "the index", reading.budget)
    except CorruptError:
        if b"weight_map" in text.replace(b"\0", b""):
            raise
        index = None
    if type(index) is not dict or "weight_map" not in index:
        raise other_json(index)
    files = index["weight_map"]
    if type(files) is not dict or not all(type(file) is str for file in files.values()):
        raise CorruptError("the index's weight_map must give a file name for each tensor")
    # An empty weight_map is right only for a model of no tensors.
    if not files and index.get("metadata") != {"total_size": 0}:
        raise CorruptError("this index is empty: its weight_map lists no tensor")
    return index


def _refuse_unlisted(shards: list[str], folder: Bundle, reading: Reading) -> None:
    """Raise if the folder has more of a numbered set than its index lists."""
    matches = [match for match in map(SHARD_NUMBER.search, shards) if match]
    if not matches or len(matches) < len(shards):
        return
    first = matches[0]
    start, end, count = first.string[: first.start(1)], first.string[first.end(1) :], int(first[2])
    reading.limits.check("shards", count, "the number of shards")
    numbered = {f"{start}{number:0{len(first[1])}}{end}" for number in range(1, count + 1)}
    others = sorted(numbered.difference(shards))
    if unlisted := sorted(set(others).difference(_missing(others, folder))):
        raise CorruptError(
            f"the index does not list {quote_all(unlisted)}, of the same set of shards",
            advice="fetch the index that goes with them, or open each shard by its own path",
        )


def _missing(shards: list[str], folder: Bundle) -> list[str]:
    missing: list[str] = []

    def look_for(shard: str) -> None:
        if shard not in folder:
            missing.append(shard)

    run_jobs([partial(look_for, shard) for shard in shards], max_requests() if folder.remote else 1)
    return sorted(missing)
