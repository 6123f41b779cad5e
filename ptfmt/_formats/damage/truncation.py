"""Saying how much is there of an archive that has lost its end."""

from __future__ import annotations

from contextlib import closing

from ..._containers.downloads import shortfall
from ..._dtypes import DType
from ..._errors import FETCH_AGAIN, Error
from ..._io.source import Source
from ..._limits import KiB
from ..._pickling.read.persistent import StorageTable
from ..._pickling.read.unpickler import unpickle
from ..._storage.storage import Storage
from ..._zip.directory import MissingDirectory
from ..._zip.planner import CLOSING, Plan, leading_records
from ..._zip.records import LOCAL, PICKLE, STORED
from ..reading import Reading

_UNWRITTEN = 4 * KiB  # zeros at the end, where a zip has its directory


class _Sizes(StorageTable):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[str, int] = {}

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        self.sizes[key] = nbytes
        return Storage._without_data(nbytes, dtype, device)


def explain(source: Source, reading: Reading) -> MissingDirectory | None:
    """A better error than the directory reader's, if the pickle at the start allows one."""
    try:
        plan, first, count = _original_plan(source, reading)
    except Error:
        return None
    ends = (plan.offsets[index] + plan.sizes[index] for index in range(first, first + count))
    whole = sum(end <= source.size for end in ends)
    tail = min(_UNWRITTEN, source.size)
    if source.size >= plan.size and not any(source.read(source.size - tail, tail)):
        return MissingDirectory(
            f"the file has {source.size:,} bytes but ends in zeros, as a download that made room "
            "and then stopped does",
            advice=FETCH_AGAIN,
        )
    if source.size >= plan.size:
        return None
    advice = f"{FETCH_AGAIN}. {whole:,} of its {count:,} storages are whole"
    if whole:
        advice += ", and `ptfmt repack --salvage` can rescue those"
    return MissingDirectory(shortfall(source.size, plan.size, "about "), advice=advice)


def _original_plan(source: Source, reading: Reading) -> tuple[Plan, int, int]:
    """The layout that torch gives this pickle, its first storage's index, and their number."""
    _, _, method, _, _, _, name_length, extra_length = LOCAL.unpack(source.read(0, LOCAL.size))
    top, _, name = source.read(LOCAL.size, name_length).decode("utf-8", "replace").partition("/")
    if name != PICKLE or method != STORED:
        raise MissingDirectory(f"it does not begin with {PICKLE}")
    start = LOCAL.size + name_length + extra_length
    table = _Sizes()
    with closing(reading.trial()) as trial:
        _, end = unpickle(source, trial.context, table, start=start)
    plan = Plan(top)
    leading = leading_records(source.read(start, end - start), 64)
    plan.add(leading, map(len, leading.values()))
    plan.add((f"data/{number}" for number in range(len(table.sizes))), table.sizes.values())
    plan.add(CLOSING, CLOSING.values())
    return plan, len(leading), len(table.sizes)
