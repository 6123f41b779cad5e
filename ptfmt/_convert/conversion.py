"""`convert`: from a checkpoint or a tree to .pt, .safetensors or .npz, whole or in shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from .._checkpoint import limits_of
from .._dtype_names import dtype_named
from .._dtypes import DType
from .._errors import RequestError, UnsupportedError, located
from .._formats.table import EXTENSIONS, Format, format_of_name
from .._io.opening import options_of, path_of
from .._io.threads import Progress
from .._limits import Limits
from .._tensors.base import BaseTensor
from .._tensors.rounding import Rounder, Tally
from .._text import quote, quote_all
from . import sharding
from .flat_output import FlatPlanner
from .losses import Losses
from .mapping import map_tensors, unscaled
from .outputs import Index, Output, write_files
from .pt_output import PtPlanner, refuse_unfinished
from .renaming import Renamer, Rules
from .selection import Chosen, Selection
from .sources import opened

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. With shards, the last of `files` is their index.

    `dropped` names each value that the target could not hold, and `excluded` each plain value that
    `exclude` left out. `overflows` and `flushed` count, by name, the values that were too large
    and too small for the new dtype. `notes` says in words all that was not kept.
    """

    files: list[str]
    format: str
    tensors: int
    nbytes: int
    dropped: list[str]
    notes: list[str]
    excluded: list[str] = field(default_factory=list)
    overflows: dict[str, int] = field(default_factory=dict)
    flushed: dict[str, int] = field(default_factory=dict)


class _Planner(Protocol):
    """Plans the files of one format, and adds what they will not keep to the losses."""

    keeps_ties: bool

    def flatten(self, tensors: dict[str, BaseTensor]) -> dict[str, BaseTensor]: ...

    def output(self, chosen: Chosen, path: str) -> Output: ...


def convert(
    source: Any,
    target: str | os.PathLike[str],
    *,
    key: str | None = None,
    state_dict: bool = False,
    include: str | Iterable[str] | None = (),
    exclude: str | Iterable[str] | None = (),
    strip_prefix: str | Iterable[str] = "",
    rename: Rules = (),
    dequantize: bool = False,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    drop_tied: bool = False,
    executor: Executor | None = None,
    overwrite: bool = True,
    verify: bool = True,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Copy a checkpoint into the format that `target`'s extension names, in bounded memory.

    `source` is anything that `open` takes, an open `Checkpoint`, or a tree of tensors and arrays.
    `key` picks a subtree by its dotted name, and `state_dict` replaces each pickled module by its
    state_dict. `include` and `exclude` pick names by shell pattern, `strip_prefix` shortens them,
    and `rename` is a list of (regex, replacement). `dequantize` makes quantized tensors float32,
    and `dtype` rounds the floats as torch would. `max_shard_size`, in bytes or as "5GB", writes
    shards and an index; an `executor` is given one task for each shard. `drop_tied` writes tied
    weights to safetensors once.

    A tensor that the target cannot hold raises before anything is written. All else that is lost
    gets a `UserWarning`, and is in the result.
    """
    path = path_of(target)
    if path is None:
        raise UnsupportedError(f"the target must be a path or a URL, not {quote(target)}")
    format, extension = target_format(path)
    if drop_tied and format.name != "safetensors":
        raise RequestError("only safetensors can record the names of tied weights that it drops")
    if executor is not None:
        _check_executor(executor)
    max_bytes = None if max_shard_size is None else sharding.checked_size(max_shard_size)
    dtype = dtype_named(dtype) if isinstance(dtype, str) else dtype
    rounder = None if dtype is None else Rounder(DType(dtype))
    renamer = Renamer(strip_prefix, rename)
    losses = Losses()
    opening = opened(source, verify, limits, storage_options)
    with opening as checkpoint, located(file=checkpoint._name):
        refuse_unfinished(checkpoint)
        losses.note_source(checkpoint, key)

        # Select.
        selection = Selection(
            checkpoint,
            losses,
            key=key,
            state_dict=state_dict,
            include=include,
            exclude=exclude,
            renamer=renamer,
        )
        chosen = selection.chosen(in_structure=format.name == "zip" and max_bytes is None)
        planner: _Planner
        if format.name == "zip":
            planner = PtPlanner(checkpoint, selection, losses)
        else:
            planner = FlatPlanner(checkpoint, selection, losses, format, drop_tied=drop_tied)

        # Map. Nothing is read or computed until it is written.
        chosen = map_tensors(
            chosen,
            limits_of(checkpoint),
            dequantize=dequantize,
            rounder=rounder,
            keeps_ties=planner.keeps_ties,
        )

        # Shard.
        if chosen.structure is None:
            chosen = Chosen(planner.flatten(chosen.tensors), None)
        outputs: list[Output]
        if max_bytes is None:
            outputs, index = [planner.output(chosen, path)], None
        else:
            outputs, index = _shard(chosen.tensors, planner, path, extension, max_bytes, losses)

        # Write.
        files = write_files(
            outputs,
            index,
            Tally() if rounder is None else rounder.tally,
            executor=executor,
            overwrite=overwrite,
            progress=progress,
            storage_options=options_of(target, storage_options),
        )
    if rounder is not None:
        losses.unscaled = unscaled(selection, rounder.dtype)
        losses.overflows, losses.flushed = rounder.overflows, rounder.flushed
    if rivals := sharding.rivals(path, extension, files):
        losses.other.append(
            f"older files of this name remain, and may be loaded instead: {quote_all(rivals, 4)}"
        )
    notes = list(losses.sentences())
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Conversion(
        files,
        format.name,
        tensors=len(chosen.tensors),
        nbytes=sum(output.nbytes for output in outputs),
        dropped=losses.dropped,
        notes=notes,
        excluded=selection.excluded,
        overflows=losses.overflows,
        flushed=losses.flushed,
    )


def target_format(path: str) -> tuple[Format, str]:
    """The format that a path's extension asks for, and the extension as it is written."""
    found = format_of_name(path)
    if found is None:
        raise RequestError(
            f"the extension says which format to write, so end the name in {quote_all(EXTENSIONS)}",
            file=path,
        )
    return found


def _check_executor(executor: object) -> None:
    if hasattr(executor, "get_executor"):
        raise RequestError("a Dask client is not an executor; pass its .get_executor()")
    if not hasattr(executor, "submit"):
        raise RequestError(f"expected a concurrent.futures.Executor, not {quote(executor)}")


def _shard(
    tensors: dict[str, BaseTensor],
    planner: _Planner,
    path: str,
    extension: str,
    max_bytes: int,
    losses: Losses,
) -> tuple[list[Output], Index]:
    groups = sharding.split(tensors, max_bytes, tie=planner.keeps_ties)
    losses.copied += sharding.parted(groups)
    paths = sharding.paths(path, extension, len(groups))
    outputs = [planner.output(Chosen(g, None), p) for g, p in zip(groups, paths, strict=True)]
    expected = sharding.variant_index(path, extension)
    if expected is not None:
        losses.other.append(
            f"transformers looks for the index of this variant under the name {quote(expected)}; "
            "rename it for that"
        )
    text = sharding.index(groups, paths, sum(output.nbytes for output in outputs))
    return outputs, Index(path + sharding.INDEX, text)
