"""A checkpoint in a few figures. No tensor's data is read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._checkpoint import Checkpoint, missing_in, opened_of, survey_of
from .._containers.bundle import is_litter
from .._pickling.globals.code_runners import runs_code
from .._tensors.base import BaseTensor
from .._tensors.compaction import wasted_bytes
from .._tensors.ties import ties
from .._tensors.wrapper import WrapperTensor
from .._zip.directory import fold
from .listing import listing_of, name_tree

_TORCH_RECORDS = (
    r".*/|data\.pkl|data/.*|version|byteorder|\.format_version|\.storage_alignment"
    r"|\.data/(version|serialization_id)"
)
_SCRIPT_RECORDS = (
    r"(code|debug|libs|tensors|constants|traced_inputs|bytecode)/.*|model\.json"
    r"|(attributes|constants|traced_inputs|bytecode|callstack_debug_map|mobile_debug\w*)\.pkl"
)
_KNOWN_RECORDS = {"zip": _TORCH_RECORDS, "torchscript": f"{_TORCH_RECORDS}|{_SCRIPT_RECORDS}"}


@dataclass
class Filling:
    """How far along a skeleton is. With no journal, nothing is known to be filled."""

    filled_bytes: int
    reserved_bytes: int
    missing: int  # tensors
    journal: bool


@dataclass
class Summary:
    """`parameters` counts the elements of all tensors. It and the sizes count a tie once."""

    format: str
    tensors: int
    tied: int
    parameters: int
    nbytes: int
    wasted_bytes: int
    numpy_arrays: int
    foreign_globals: list[str]  # with those that are known to run code first
    runs_code: list[str]
    kinds: dict[str, int]
    devices: dict[str, int]
    bytes_by_dtype: dict[str, int]
    bytes_by_module: dict[str, int]
    skeleton: Filling | None
    unknown_records: list[str]
    details: dict[str, Any]


def summarize(checkpoint: Checkpoint) -> Summary:
    listing = listing_of(checkpoint)
    tensors = listing.tensors
    tied = ties(tensors)
    distinct = {name: tensor for name, tensor in tensors.items() if name not in tied}
    tensor_likes = survey_of(checkpoint).tensor_likes
    runners = list(filter(runs_code, checkpoint.foreign_globals))
    by_dtype: Counter[str] = Counter()
    for tensor in distinct.values():
        by_dtype[tensor.torch_dtype] += tensor.nbytes
    return Summary(
        format=checkpoint.format,
        tensors=len(tensors),
        tied=len(tied),
        # A wrapper's elements are those of the tensors inside it, which are counted themselves.
        parameters=sum(t.size for t in distinct.values() if not isinstance(t, WrapperTensor)),
        nbytes=by_dtype.total(),
        wasted_bytes=wasted_bytes(tensor_likes),
        numpy_arrays=len({id(value) for value in tensor_likes if isinstance(value, np.ndarray)}),
        foreign_globals=list(dict.fromkeys(runners + checkpoint.foreign_globals)),
        runs_code=runners,
        kinds=dict(Counter(map(listing.kind, tensors)).most_common()),
        devices=dict(Counter(tensor.device for tensor in tensors.values()).most_common()),
        bytes_by_dtype=dict(by_dtype.most_common()),
        bytes_by_module=_by_module(distinct),
        skeleton=filling(checkpoint),
        unknown_records=_unknown_records(checkpoint),
        details=_details(checkpoint.details),
    )


def _unknown_records(checkpoint: Checkpoint) -> list[str]:
    """The records of an archive that its format does not provide for, and the user's own."""
    contents = opened_of(checkpoint).contents
    known = _KNOWN_RECORDS.get(contents.format)
    if known is None or contents.archive is None:
        return []
    root = fold(contents.root)
    paths = (path for path in contents.archive.directory.names if fold(path).startswith(root))
    names = (path[len(root) :] for path in paths if not is_litter(path))
    return [name for name in names if name and not re.fullmatch(known, fold(name))]


def _details(details: dict[str, Any]) -> dict[str, Any]:
    """The format's own facts, with the number of shards in the place of their whole map."""
    brief = {key: value for key, value in details.items() if value and key != "weight_map"}
    shards = len(set(details.get("weight_map", {}).values()))
    return {"shards": shards, **brief} if shards else brief


def _by_module(tensors: Mapping[str, BaseTensor]) -> dict[str, int]:
    """Sizes at the first level where the names part ways."""
    top, prefix = name_tree(tensors), ""
    if len(top.branches) == 1:
        (only,) = top.branches.values()
        if only.tensor is None:
            top, prefix = only, only.name + "."
    sizes = {prefix + key: branch.nbytes for key, branch in top.branches.items()}
    return dict(Counter(sizes).most_common())


def filling(checkpoint: Checkpoint) -> Filling | None:
    """None unless the checkpoint is a skeleton that is not yet finalized."""
    opened = opened_of(checkpoint)
    missing, fills = missing_in(checkpoint), opened.fills
    if not (missing or opened.contents.unsealed or fills.journalled):
        return None
    return Filling(*fills.filled_bytes(), len(missing), fills.journalled)
