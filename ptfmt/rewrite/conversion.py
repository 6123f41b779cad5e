"""`convert`: from anything that `open` takes to .pt, .safetensors or .npz, whole or in shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ..checkpoint import Checkpoint, fresh_budget
from ..dtypes import DType
from ..errors import (
    Advice,
    Error,
    RequestError,
    UnsupportedError,
    option,
)
from ..files.opening import Input, display_name, path_of
from ..files.sink import Sink
from ..files.targets import Targets
from ..files.transfer import Meter, Progress
from ..limits import Limits
from ..loading import open
from ..lookup import bulk_data, bulk_data_in
from ..skeleton.specs import dtype_named
from ..tensors.base import BaseTensor, kind_of
from ..tensors.rounding import Rounder
from ..tensors.streaming import check_expansion
from ..tensors.ties import sharing, ties
from ..tensors.wrapper import WrapperTensor
from ..text import quote, quote_all
from ..tree.survey import Survey
from . import shards
from .flat_output import FlatOutput, check_holdable
from .foreign import is_foreign, without_foreign
from .losses import Losses
from .pt_output import PtOutput, refuse_unfinished
from .selection import Selection

_FORMATS = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".pth.tar"), "zip"),
    ".safetensors": "safetensors",
    ".npz": "npz",
}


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
    if drop_tied and format != "safetensors":
        raise RequestError("only safetensors can record the names of tied weights that it drops")
    most = None if max_shard_size is None else shards.checked_size(max_shard_size)
    dtype = dtype_named(dtype) if isinstance(dtype, str) else dtype
    rounder = None if dtype is None else Rounder(DType(dtype))
    with open(source, verify=verify, limits=limits, storage_options=storage_options) as checkpoint:
        try:
            refuse_unfinished(checkpoint)
            selection = Selection(checkpoint, key, include or (), exclude or (), strip_prefix)
            job = _Job(checkpoint, selection, format, rounder, drop_tied)
            index = None
            if most is None:
                outputs = [job.whole(path)]
            else:
                groups = shards.split(job.flat(), most, rounder, tie=format == "zip")
                job.losses.copied += shards.parted(groups)
                paths = shards.paths(path, extension, len(groups))
                outputs = list(map(job.part, groups, paths))
                index = shards.index(groups, paths, sum(output.nbytes for output in outputs))
            files = _write(outputs, index, path, Targets(overwrite, storage_options), progress)
        except Error as error:
            raise error.at(file=display_name(source)) from None
    if rivals := shards.rivals(path, extension, files):
        job.losses.other.append(
            f"older files of this name remain, and may be loaded instead: {quote_all(rivals, 4)}"
        )
    notes = list(job.losses.sentences())
    for note in notes:
        warnings.warn(note, stacklevel=2)
    nbytes = sum(output.nbytes for output in outputs)
    return Conversion(files, format, len(job.tensors), nbytes, job.losses.dropped, notes)


def target_format(path: str) -> tuple[str, str]:
    """The format that a path's extension asks for, and the extension as it is written."""
    for extension, format in _FORMATS.items():
        if path.lower().endswith(extension):
            return format, path[-len(extension) :]
    raise RequestError(
        f"the extension says which format to write, so end the name in {quote_all(_FORMATS)}",
        file=path,
    )


def _write(
    outputs: list[_Output],
    index: bytes | None,
    path: str,
    targets: Targets,
    progress: Progress | None,
) -> list[str]:
    files = [output.path for output in outputs] + [path + shards.INDEX] * (index is not None)
    meter = Meter(progress, sum(output.nbytes for output in outputs))
    with targets.writing(files) as open_target:
        for output in outputs:
            with open_target(output.path) as sink:
                output.write(sink, meter)
        if index is not None:
            with open_target(files[-1]) as sink:
                sink.write_at(0, index)
    return files


class _Job:
    """Plans the files of one conversion, and keeps the account of what they lose."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        selection: Selection,
        format: str,
        rounder: Rounder | None,
        drop_tied: bool,
    ) -> None:
        self._checkpoint, self._selection = checkpoint, selection
        self._format, self._rounder = format, rounder
        self._budget = fresh_budget(checkpoint)
        self.tensors = selection.tensors
        self.losses = Losses() if rounder is None else Losses(overflows=rounder.overflows)
        self.losses.note_format(checkpoint.format)
        self.losses.other += [
            f"no tensor's name fits {quote(p)}" for p in selection.idle_patterns()
        ]
        self._metadata = {"format": "pt"}  # transformers refuses a file without it
        if format == checkpoint.format == "safetensors":
            self._metadata |= checkpoint.details["metadata"]
        else:
            self.losses.note_metadata(checkpoint.details)
        if drop_tied:
            aliases = ties(self.tensors)
            self._metadata |= aliases  # where the safetensors library's save_model puts them
            self.losses.aliases += aliases
            self.tensors = {name: t for name, t in self.tensors.items() if name not in aliases}
        if format == "zip":
            _check_wrappers(self.tensors, rounder)
        else:
            check_holdable(self.tensors, format, rounder)
            check_expansion(self.tensors.values(), self._budget.limits, "the converted data")

    def whole(self, path: str) -> _Output:
        """One file. A .pt keeps the structure, if that gives its tensors the names asked for."""
        if self._format == "zip":
            survey = self._selection.pruned()
            if bulk_data_in(survey, self._checkpoint).keys() == self.tensors.keys():
                return self._pt(survey, path)
        return self.part(self.flat(), path)

    def flat(self) -> dict[str, BaseTensor]:
        """The tensors by name, the rest of the structure being given up."""
        if self._format == "zip":  # a tensor takes its attributes along, and so those in them
            inner = set(self._inside_others())
            self.tensors = {name: t for name, t in self.tensors.items() if name not in inner}
        else:
            self.losses.note_flags(self.tensors)
            self.losses.copied += sharing(self.tensors)
        self.losses.dropped += self._selection.plain_values(in_tensors=self._format != "zip")
        return self.tensors

    def _inside_others(self) -> Iterator[str]:
        for name, tensor in self.tensors.items():
            if tensor._attrs:
                yield from (f"{name}.{n}" for n in bulk_data(tensor, self._checkpoint) if n)

    def part(self, tensors: dict[str, BaseTensor], path: str) -> _Output:
        if self._format == "zip":
            return self._pt(Survey(tensors, self._budget.limits), path)
        return FlatOutput(tensors, path, self._format, self._rounder, self._metadata)

    def _pt(self, survey: Survey, path: str) -> _Output:
        tree = without_foreign(survey, (), self._budget, self.losses).root
        return PtOutput(tree, path, self._budget, self.losses, rounder=self._rounder)


def _check_wrappers(tensors: dict[str, BaseTensor], rounder: Rounder | None) -> None:
    """Only its class knows what a wrapper's inner tensors mean."""
    for name, tensor in tensors.items():
        if isinstance(tensor, WrapperTensor) and (is_foreign(tensor) or rounder is not None):
            task = "be made a plain tensor" if is_foreign(tensor) else "be rounded"
            raise UnsupportedError(
                f"a {kind_of(tensor)} of the class {quote(tensor.subclass)} cannot {task}",
                advice=Advice.naming(
                    "leave it out with {}, which keeps the tensors inside it", option("exclude")
                ),
                tensor=name,
            )
