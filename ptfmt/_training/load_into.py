"""`load_into`."""

from __future__ import annotations

import threading
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from .._bridge.group import Group
from .._checkpoint import Checkpoint, budget_of
from .._convert.rows import read_table, survey_part, wrap_arrays
from .._convert.select import Renamer, Rules, Selector, Strings
from .._convert.sources import opened, refuse_unfinished
from .._errors import Error, RequestError, UnsupportedError, located
from .._io.crc import crc32
from .._io.opening import path_of
from .._io.threads import Progress
from .._limits import Limits
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._text import quote, quote_all
from .loading import Loading
from .targets import Target, mark_changed, named_values, target_of


class Unmatched(NamedTuple):
    """The names that only the target has, and those that only the checkpoint has."""

    missing: list[str]
    unexpected: list[str]


def load_into(
    target: Any,
    source: Any,
    *,
    key: str | None = None,
    state_dict: bool = False,
    include: Strings = (),
    exclude: Strings = (),
    strip_prefix: Strings = (),
    rename: Rules = (),
    strict: bool = True,
    group: Any = None,
    verify: bool = True,
    assume_complete: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Unmatched:
    """Read a checkpoint into the memory that `target` already has, with no second copy.

    `target` is a module, or a structure of modules, torch's tensors, DTensors and arrays. A DTensor
    gets its own shard. `source`, and the keywords that choose and rename its tensors, are those of
    `convert`. Floats are cast to the target's dtype, and an overflow raises.

    Names, shapes and dtypes are checked before anything is changed. With `strict`, a name that only
    one side has is an error. A later failure leaves the target partly overwritten.

    All the ranks of a process `group` call this with the same file. They then share the checking
    of its CRCs, and a failure on one raises on all.
    """
    ranks = Group(group)
    with ExitStack() as stack:
        with ranks.step():
            values = named_values(target)
            if key is not None and list(values) == [""]:  # A lone tensor pairs with a lone tensor.
                values = {key.rpartition(".")[2]: values[""]}
            selector, renamer = Selector(include, exclude), Renamer(strip_prefix, rename)
            loading = Loading(ranks.size, progress)
            opening = opened(source, verify, limits, storage_options, assume_complete)
            checkpoint = stack.enter_context(opening)
            stack.enter_context(located(file=checkpoint._name))
            tensors = _chosen(checkpoint, checkpoint is source, key, state_dict, selector, renamer)
            unmatched = _pair(values, tensors, loading, strict)
            version = _version_of(checkpoint) if ranks.size > 1 and path_of(source) else None
        _check_same_versions(ranks.gather(version))
        try:
            with ranks.step():
                for name in values.keys() & tensors.keys():
                    mark_changed(values[name])
                share = loading.run()
            shares = ranks.gather(share)
            with ranks.step():
                loading.finish(shares, ranks.rank, budget_of(checkpoint).limits)
        except Error as error:
            error.cause += "; the target is now partly overwritten"
            error.args = (error.cause,)
            raise
    return unmatched


def _version_of(checkpoint: Checkpoint) -> tuple[str, int]:
    """Its name, and a CRC of what it records of its tensors."""
    dense = ((name, t) for name, t in checkpoint.items() if isinstance(t, Tensor))
    facts = [(name, tensor.shape, tensor.storage._checksum) for name, tensor in dense]
    return checkpoint._name, crc32(ascii(facts).encode())


def _check_same_versions(versions: list[tuple[str, int] | None]) -> None:
    """A rank may have opened a path just before another replaced it, or have a stale copy."""
    first: dict[str, tuple[int, int]] = {}
    for rank, version in enumerate(versions):
        if version is not None:
            name, crc = version
            other, others_crc = first.setdefault(name, (rank, crc))
            if crc != others_crc:
                raise RequestError(
                    f"ranks {other} and {rank} found different checkpoints under this name",
                    advice="put a barrier after the save, and give every machine the same file",
                    file=name,
                )


def _chosen(
    checkpoint: Checkpoint,
    is_callers: bool,
    key: str | None,
    state_dict: bool,
    selector: Selector,
    renamer: Renamer,
) -> dict[str, BaseTensor]:
    """The checkpoint's tensors, under the names that `convert` would give them."""
    refuse_unfinished(checkpoint)
    budget = budget_of(checkpoint, is_callers=is_callers)
    survey = survey_part(checkpoint, key, state_dict, budget, may_be_edited=is_callers)
    table = read_table(checkpoint, survey, budget, [], selector.looks_inside)
    selector.apply(table)
    wrap_arrays(table)
    rows = table.tensors()
    renamer.rename(rows)
    return {row.name: row.value for row in rows}


def _pair(
    values: dict[str, Any], tensors: dict[str, BaseTensor], loading: Loading, strict: bool
) -> Unmatched:
    """Add to `loading` each tensor that has a target, or raise if they do not fit."""
    lock = threading.Lock()
    targets: dict[str, Target] = {}
    for name, tensor in tensors.items():
        if name in values:
            try:
                targets[name] = target_of(values[name], lock)
                loading.add(name, _fitting(tensor, targets[name]), targets[name])
            except Error as error:
                raise error.at(tensor=name) from None
    # safetensors files leave out all but one name of tied weights, and that one fills them all.
    filled = {target.tie for target in targets.values()}
    missing = dict.fromkeys(name for name in values if name not in tensors)
    for name in list(missing):
        with suppress(Error):  # What cannot be filled is tied to nothing that can.
            if target_of(values[name], lock).tie in filled:
                del missing[name]
    unmatched = Unmatched(list(missing), [name for name in tensors if name not in values])
    if strict and any(unmatched):
        raise _mismatch(unmatched)
    return unmatched


def _fitting(tensor: BaseTensor, target: Target) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise UnsupportedError(f"the checkpoint has a {type(tensor).__name__}; {tensor._ADVICE}")
    if tensor.shape != target.shape:
        raise RequestError(
            f"its shape is {quote(tensor.shape)} in the checkpoint, and {quote(target.shape)} in "
            "the target",
            advice="to load the rest, pass exclude=... and strict=False",
        )
    return tensor


def _mismatch(unmatched: Unmatched) -> RequestError:
    missing, unexpected = unmatched
    faults = [f"the checkpoint lacks {quote_all(missing, 4)}"] if missing else []
    faults += [f"the target lacks {quote_all(unexpected, 4)}"] if unexpected else []
    advice = "match the names with key=, strip_prefix= or rename=, or pass strict=False"
    longer = [name for name in unexpected if missing and name.endswith("." + missing[0])]
    if longer:
        advice = f"to take that part of it, pass key={quote(longer[0][: -len(missing[0]) - 1])}"
    wrapped = [name for name in missing if unexpected and name.endswith("." + unexpected[0])]
    if wrapped:
        part = wrapped[0][: -len(unexpected[0]) - 1]
        advice = f"pass the target's {quote(part)}, which has those names"
    elif not missing and unexpected[0].startswith("state."):
        advice = "a new optimizer has no moments to fill yet, so use its load_state_dict()"
    return RequestError(", and ".join(faults), advice=advice)
