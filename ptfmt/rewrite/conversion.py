"""`convert`: from anything that `open` takes to .pt, .safetensors or .npz, whole or in shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from ..dtype_names import dtype_named
from ..dtypes import DType
from ..errors import (
    RequestError,
    UnsupportedError,
    located,
)
from ..files.opening import Input, display_name, path_of
from ..files.sink import Sink
from ..files.targets import Targets
from ..files.transfer import Meter, Progress
from ..formats.table import EXTENSIONS, Format, format_of_name
from ..limits import Limits
from ..loading import open
from ..tensors.base import BaseTensor
from ..tensors.rounding import Rounder
from ..text import quote, quote_all
from . import shards
from .flat_output import FlatPlanner
from .losses import Losses
from .pt_output import PtPlanner, refuse_unfinished
from .selection import Selection


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. With shards, the last of `files` is their index.

    `dropped` names each value that the target could not hold, and `notes` says in words all that
    was not kept.
    """

    files: list[str]
    format: str
    tensors: int
    nbytes: int
    dropped: list[str]
    notes: list[str]


class _Output(Protocol):
    path: str
    nbytes: int

    def write(self, sink: Sink, meter: Meter) -> None: ...


class _Planner(Protocol):
    """Plans the files of one format, and adds what they will not keep to the losses."""

    keeps_ties: bool

    def structured(self, path: str) -> _Output | None: ...

    def flatten(self, tensors: dict[str, BaseTensor]) -> dict[str, BaseTensor]: ...

    def output(self, tensors: dict[str, BaseTensor], path: str) -> _Output: ...


def convert(
    source: Input,
    target: str | os.PathLike[str],
    *,
    key: str | None = None,
    include: str | Iterable[str] | None = (),
    exclude: str | Iterable[str] | None = (),
    strip_prefix: str = "",
    dtype: object = None,
    max_shard_size: int | str | None = None,
    drop_tied: bool = False,
    overwrite: bool = True,
    verify: bool = True,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Copy a checkpoint into the format that `target`'s extension names, in bounded memory.

    `key` picks a subtree by its dotted name, `include` and `exclude` pick names by shell pattern,
    and `strip_prefix` shortens them. `dtype` rounds the floats as torch would. `max_shard_size`,
    in bytes or as "5GB", writes shards and an index. `drop_tied` writes tied weights to
    safetensors once.

    A tensor that the target cannot hold raises before anything is written. All else that is lost
    gets a `UserWarning`, and is in the result.
    """
    path = path_of(target)
    if path is None:
        raise UnsupportedError(f"the target must be a path or a URL, not {quote(target)}")
    format, extension = target_format(path)
    if drop_tied and format.name != "safetensors":
        raise RequestError("only safetensors can record the names of tied weights that it drops")
    max_bytes = None if max_shard_size is None else shards.checked_size(max_shard_size)
    dtype = dtype_named(dtype) if isinstance(dtype, str) else dtype
    rounder = None if dtype is None else Rounder(DType(dtype))
    transform = None if rounder is None else rounder.cast
    losses = Losses() if rounder is None else Losses(overflows=rounder.overflows)
    checkpoint = open(source, verify=verify, limits=limits, storage_options=storage_options)
    with checkpoint, located(file=display_name(source)):
        refuse_unfinished(checkpoint)
        losses.note_format(checkpoint.format)

        # Select.
        selection = Selection(checkpoint, key, include or (), exclude or (), strip_prefix)
        losses.other += [f"no tensor's name fits {quote(p)}" for p in selection.idle_patterns()]
        planner: _Planner
        if format.name == "zip":
            planner = PtPlanner(checkpoint, selection, losses, transform)
        else:
            planner = FlatPlanner(checkpoint, selection, losses, format, drop_tied=drop_tied)

        # Map. Nothing is read or computed until it is written.
        tensors = selection.tensors
        if transform is not None:
            tensors = {name: transform(tensor) for name, tensor in tensors.items()}

        # Shard.
        outputs: list[_Output]
        index = None
        if max_bytes is not None:
            tensors = planner.flatten(tensors)
            groups = shards.split(tensors, max_bytes, tie=planner.keeps_ties)
            losses.copied += shards.parted(groups)
            paths = shards.paths(path, extension, len(groups))
            outputs = list(map(planner.output, groups, paths))
            index = shards.index(groups, paths, sum(output.nbytes for output in outputs))
        elif (whole := planner.structured(path)) is not None:
            outputs = [whole]
        else:
            tensors = planner.flatten(tensors)
            outputs = [planner.output(tensors, path)]

        # Write.
        files = _write(outputs, index, path, Targets(overwrite, storage_options), progress)
    if rivals := shards.rivals(path, extension, files):
        losses.other.append(
            f"older files of this name remain, and may be loaded instead: {quote_all(rivals, 4)}"
        )
    notes = list(losses.sentences())
    for note in notes:
        warnings.warn(note, stacklevel=2)
    nbytes = sum(output.nbytes for output in outputs)
    return Conversion(files, format.name, len(tensors), nbytes, losses.dropped, notes)


def target_format(path: str) -> tuple[Format, str]:
    """The format that a path's extension asks for, and the extension as it is written."""
    found = format_of_name(path)
    if found is None:
        raise RequestError(
            f"the extension says which format to write, so end the name in {quote_all(EXTENSIONS)}",
            file=path,
        )
    return found


def _write(
    outputs: list[_Output],
    index: bytes | None,
    path: str,
    targets: Targets,
    progress: Progress | None,
) -> list[str]:
    files = [output.path for output in outputs]
    if index is not None:
        files.append(path + shards.INDEX)
    meter = Meter(progress, sum(output.nbytes for output in outputs))
    with targets.writing(files) as open_target:
        for output in outputs:
            with open_target(output.path) as sink:
                output.write(sink, meter)
        if index is not None:
            with open_target(files[-1]) as sink:
                sink.write_at(0, index)
    return files
