"""`load` and `open`."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from .checkpoint import Checkpoint
from .errors import CorruptError, Error, UnsupportedError
from .files.opening import Input, display_name
from .files.transfer import Progress
from .filling import Fills, attach_fills
from .formats.detect import read
from .formats.reading import Reading
from .formats.recovery import recover
from .limits import Limits
from .listing import listed, survey_of
from .text import quote
from .tree.materialize import materialize
from .values import Device


def load(
    f: Input,
    map_location: str | Device | None = None,
    *,
    weights_only: bool = False,
    mmap: bool = False,
    verify: bool = True,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Read a checkpoint whole, with numpy arrays in the place of its dense tensors.

    `f` is a path, a folder, a URL, bytes or a binary file object. Nothing that the file names is
    imported or run: an object of a foreign class becomes an `Opaque`, or with `weights_only=True`
    is refused. `mmap=True` maps the data copy-on-write instead of reading it. `verify` checks
    the CRC of each storage that is read; mapped ones are not checked.
    """
    _check_map_location(map_location)
    reading = Reading(
        lossless=False,
        weights_only=weights_only,
        mmap=mmap,
        verify=verify,
        limits=limits,
        storage_options=storage_options,
    )
    try:
        contents = read(f, reading)
        if contents.shards is None:
            fills = attach_fills(contents, display_name(f), writable=False)
        else:
            from .sharded import ShardFills, Shards

            shards = Shards(contents.shards, reading)
            fills = ShardFills(shards)
        with closing(fills):
            survey = survey_of(contents.tree if contents.shards is None else dict(shards), reading)
            # The indices of an unfilled sparse tensor are zeros, which need not make sense.
            sealed = not contents.unsealed
            return materialize(survey, reading.budget, progress, mmap=mmap, validate=sealed)
    except Error as error:
        raise error.at(file=display_name(f)) from None
    finally:
        reading.close()


def open(
    f: Input,
    mode: str = "r",
    *,
    map_location: str | Device | None = None,
    weights_only: bool = False,
    mmap: bool = False,
    verify: bool = True,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint as a mapping from names to lazy tensors, reading no tensor's data.

    The keywords are those of `load`; `progress` is never called, as opening moves no bulk data.
    With `mmap=True` the tensors' arrays are views of one private map: a change to one shows in
    later reads, but `save` streams a lazy tensor from its file, so put the array in the tree.
    Mode "r+" opens a skeleton so that its tensors can be assigned to.
    """
    _check_map_location(map_location)
    if mode not in ("r", "r+"):
        raise UnsupportedError(f"mode must be 'r' or 'r+', not {quote(mode)}")
    reading = Reading(
        weights_only=weights_only,
        mmap=mmap,
        verify=verify,
        limits=limits,
        storage_options=storage_options,
    )
    try:
        name, contents = display_name(f), read(f, reading)
        if contents.shards is None:
            survey = survey_of(contents.tree, reading)
            fills = attach_fills(contents, name, writable=mode == "r+")
            return Checkpoint(name, reading, contents, listed(survey, name, reading), fills)
        if mode == "r+":
            raise UnsupportedError("mode 'r+' takes one file; open each shard by itself")
        from .sharded import ShardFills, Shards

        shards = Shards(contents.shards, reading)
        return Checkpoint(name, reading, contents, shards, ShardFills(shards))
    except BaseException as error:
        reading.close()
        if isinstance(error, Error):
            error.at(file=display_name(f))
        raise


def _check_map_location(map_location: object) -> None:
    if map_location is not None and str(map_location) != "cpu":
        raise UnsupportedError(
            f"map_location must be None or 'cpu', not {quote(map_location)}: arrays are always "
            "in memory. For shapes and offsets without data, use ptfmt.open"
        )


def open_damaged(path: str, limits: Limits | None) -> Checkpoint:
    """Open a checkpoint even if it is cut short. Reading a tensor that is gone raises."""
    try:
        return open(path, limits=limits)
    except CorruptError as error:
        refusal = error
    reading, name = Reading(limits=limits), display_name(path)
    try:
        source = reading.open(path)
        if not source.size:  # or the first attempt would not have found damage
            raise UnsupportedError(
                "a pipe cannot be read twice; save it to a file first", file=name
            )
        contents = recover(source, reading)
        if contents is None:
            raise refusal
        tensors = listed(survey_of(contents.tree, reading), name, reading)
        return Checkpoint(name, reading, contents, tensors, Fills())
    except BaseException as error:
        reading.close()
        if isinstance(error, CorruptError):
            cause = f"nothing can be salvaged, as its structure is not whole: {refusal.cause}"
            raise CorruptError(cause, file=name, place=refusal.place) from None
        raise refusal if isinstance(error, IsADirectoryError) else error from None
