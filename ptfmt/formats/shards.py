"""The index of a sharded model, which says in which file each tensor is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..containers.bundle import Bundle
from ..errors import CorruptError, Error, NotACheckpointError
from ..files.folders import stays_inside
from ..files.source import Source
from ..files.transfer import run_jobs
from ..text import quote, quote_all
from .damage.diagnosis import other_json
from .json_text import parse_json
from .reading import Contents, Reading

_STEPS = 2000  # for the smallest shard


class ShardIndex:
    """`files` gives the shard for each name, in the index's order."""

    def __init__(self, files: dict[str, str], folder: Bundle) -> None:
        self.files = files
        self._folder = folder

    def read(self, file: str) -> tuple[str, Contents]:
        """What messages call a shard, and its contents."""
        from .detect import read_source

        with self._folder.reading.nested():
            source = self._folder.source(file, pin=False)
            self._folder.reading.budget.work(_STEPS, "opening shards")
            try:
                return source.name, read_source(source, self._folder.reading).whole()
            except Error as error:
                raise error.at(file=source.name) from None


def read_index(source: Source, folder: Bundle | None, reading: Reading) -> Contents:
    """Check that every shard is in `folder`, but open none."""
    index = parse_index(source, reading)
    files = index["weight_map"]
    if folder is None:
        raise NotACheckpointError(
            "this is the index of a sharded model; open it by its path or URL, so that the "
            "shards beside it can be found"
        )
    shards = sorted(set(files.values()))
    reading.limits.check("shards", len(shards), "the number of shards")
    for shard in shards:
        if "/" in shard or not stays_inside(shard):
            raise CorruptError(f"the index names the shard {quote(shard)}, not a file beside it")
    missing = _missing(shards, folder)
    if missing:
        raise CorruptError(
            f"{len(missing):,} of its {len(shards):,} shards {'are' if missing[1:] else 'is'} "
            f"missing: {quote_all(missing, len(missing))}. Fetch what is missing into its folder"
        )
    metadata = index.get("metadata")
    details = {"metadata": metadata if type(metadata) is dict else {}, "weight_map": dict(files)}
    return Contents(None, "sharded", shards=ShardIndex(files, folder), details=details)


def parse_index(source: Source, reading: Reading) -> dict[str, Any]:
    """It raises `NotACheckpointError` for any other JSON."""
    reading.limits.check("index_bytes", source.size, "this JSON file")
    text = source.read(0, source.size)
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
    return index


def _missing(shards: list[str], folder: Bundle) -> list[str]:
    missing: list[str] = []

    def look_for(shard: str) -> int:
        if shard not in folder:
            missing.append(shard)
        return 0

    jobs: list[Callable[[], int]] = [partial(look_for, shard) for shard in shards]
    run_jobs(jobs, parallel=folder.remote)
    return sorted(missing)
