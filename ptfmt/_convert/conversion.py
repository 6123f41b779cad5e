"""`convert`: from a checkpoint or a tree to .pt, .safetensors or .npz, whole or in shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .._checkpoint import budget_of
from .._errors import Advice, RequestError, UnsupportedError, located, option
from .._io.opening import options_of, path_of
from .._io.threads import Progress
from .._limits import Limits
from .._plain.rules import is_foreign
from .._tensors.base import kind_of
from .._tensors.devices import retag
from .._tensors.rounding import flushed_text
from .._tensors.wrapper import WrapperTensor
from .._text import quote
from .._tree.survey import Survey
from .._values import Device
from . import cast, sharding
from .devices import with_own_tags
from .outputs import write_files
from .planning import OutputForm, plan_files, target_at, with_labels
from .rows import Note, Table, metadata_rows, plain_part, read_table, survey_part, wrap_arrays
from .select import Renamer, Rules, Selector, Strings
from .sources import opened, refuse_unfinished, source_notes

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. With shards, the last of `files` is their index.

    `dropped` names each value that the target could not hold, and `excluded` each plain value that
    `exclude` left out. `overflows` and `flushed` count, by name, the values that were too large
    and too small for the new dtype; there are overflows only with `force_dtype`. `notes` are the
    warnings that were given.
    """

    files: list[str]
    format: str
    tensors: int
    nbytes: int
    dropped: list[str]
    notes: list[str]
    excluded: list[str]
    overflows: dict[str, int]
    flushed: dict[str, int]


def convert(
    source: Any,
    target: str | os.PathLike[str],
    *,
    key: str | None = None,
    state_dict: bool = False,
    include: Strings = (),
    exclude: Strings = (),
    strip_prefix: Strings = (),
    rename: Rules = (),
    dequantize: bool = False,
    dtype: object = None,
    keep: Strings = (),
    force_dtype: bool = False,
    device: str | Device | None = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    drop_tied: bool = False,
    whole_storages: bool = False,
    executor: Executor | None = None,
    overwrite: bool | None = None,
    verify: bool = True,
    assume_complete: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Copy a checkpoint into the format that `target`'s extension names, in bounded memory.

    `source` is anything that `open` takes, an open `Checkpoint`, or a tree of tensors and arrays.
    `key` picks a subtree by its dotted name, and `state_dict` replaces each pickled module by its
    state_dict. `include` and `exclude` pick names by shell pattern, `strip_prefix` shortens them,
    and `rename` is a list of (regex, replacement). `dequantize` makes quantized tensors float32.
    A pattern, prefix or rule that fits nothing is an error.

    `dtype` rounds the floats, but for those that `keep` names and whole-number scalars that it
    would change. It fails on an overflow, on a tensor that would be all zeros, and on float8 or
    float4. `force_dtype` casts as torch's `.to()` does instead.

    `device` is the tag for every tensor that has data. `metadata` is set in a safetensors file,
    over what a safetensors source has.

    `max_shard_size`, in bytes or as "5GB", writes shards and an index; an `executor` is given one
    task for each shard. `drop_tied` writes tied weights to safetensors once. A target is replaced
    unless it is the source or has the other form, whole or in shards; `overwrite` changes that.

    A failure leaves the old target. No tensor or numeric array is left out unasked. A plain value
    that the target cannot hold gets a `UserWarning`, and is named in the result.
    """
    path = path_of(target)
    if path is None:
        raise UnsupportedError(f"the target must be a path or a URL, not {quote(target)}")
    form = target_at(path, max_shard_size, drop_tied=drop_tied, whole_storages=whole_storages)
    form = with_labels(form, device, metadata)
    if executor is not None:
        _check_executor(executor)
    selector = Selector(include, exclude)
    renamer = Renamer(strip_prefix, rename)
    caster = cast.Caster(dtype, keep, force_dtype)
    opening = opened(source, verify, limits, storage_options, assume_complete)
    with opening as checkpoint, located(file=checkpoint._name):
        refuse_unfinished(checkpoint)
        is_callers = checkpoint is source
        budget = budget_of(checkpoint, is_callers=is_callers)

        # Walk.
        part = survey_part(checkpoint, key, state_dict, budget, may_be_edited=is_callers)
        if form.device is not None:
            part = with_own_tags(part, budget)
        survey, reduced = plain_part(part, (), budget) if form.is_pt else (part, [])
        aside = metadata_rows(checkpoint) + reduced
        table = read_table(checkpoint, survey, budget, aside, selector.looks_inside)

        # Change the rows.
        excluded = selector.apply(table)
        _unwrap(table, part)
        wrap_arrays(table)
        tensors = table.tensors()
        if form.device is not None:
            retag([*survey.tensor_likes, *(row.value for row in tensors)], form.device)
        if dequantize:
            cast.dequantize(tensors)
        caster.apply(tensors, keeps_ties=form.is_pt)
        new_names = renamer.rename(tensors, table.aside)

        # Build and write.
        planned = plan_files(table, form, is_renamed=bool(new_names))
        notes = source_notes(checkpoint) + _variant_notes(form) + table.sentences()
        files = write_files(
            planned.outputs,
            planned.index,
            caster.tally,
            source=checkpoint,
            overwrite=overwrite,
            before_replacing=partial(caster.check, budget.limits),
            executor=executor,
            progress=progress,
            storage_options=options_of(target, storage_options),
        )
    losses = {new_names.get(name, name): loss for name, loss in caster.losses.items()}
    flushed = {name: loss.flushed for name, loss in losses.items() if loss.flushed}
    if flushed and not force_dtype:
        notes.append(flushed_text(flushed))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Conversion(
        files,
        form.format.name,
        tensors=planned.tensors,
        nbytes=sum(output.nbytes for output in planned.outputs),
        dropped=table.names_noted(Note.DROPPED, Note.VERSIONS),
        notes=notes,
        excluded=excluded,
        overflows={name: loss.overflows for name, loss in losses.items() if loss.overflows},
        flushed=flushed,
    )


def _check_executor(executor: object) -> None:
    if hasattr(executor, "get_executor"):
        raise RequestError("a Dask client is not an executor; pass its .get_executor()")
    if not hasattr(executor, "submit"):
        raise RequestError(f"expected a concurrent.futures.Executor, not {quote(executor)}")


def _unwrap(table: Table, part: Survey) -> None:
    """A wrapper subclass gives way to the tensors inside it, which have rows of their own."""
    for row in table:
        wrapper = row.value
        if not isinstance(wrapper, WrapperTensor):
            continue
        if id(wrapper) in part.with_tensors:
            if kind_of(wrapper) == "wrapper":
                row.leave_out(Note.UNWRAPPED)
        elif is_foreign(wrapper):
            raise UnsupportedError(
                f"a wrapper of the class {quote(wrapper.subclass)} cannot be made a plain tensor, "
                "and holds none",
                advice=Advice.naming("leave it out with {}", option("exclude")),
                tensor=row.name,
            )


def _variant_notes(target: OutputForm) -> list[str]:
    index = sharding.variant_index(target.path, target.extension)
    if index is None or target.max_bytes is None:
        return []
    return [
        f"transformers looks for the index of this variant under the name {quote(index)}; "
        "rename it for that"
    ]
