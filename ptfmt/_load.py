"""`load` and `open`, and the one way of opening a file or a sharded model that lies under them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Literal

from ._checkpoint import Checkpoint, Fills, Opened, OpenFile
from ._errors import (
    CREATE,
    FILL_MODE,
    Advice,
    CorruptError,
    Error,
    UnsupportedError,
    located,
)
from ._formats.detect import read, recover
from ._formats.reading import Contents, Reading
from ._io.opening import Input, display_name
from ._io.threads import Progress
from ._limits import Limits
from ._opaque import SHARDED_TENSOR
from ._tensors.base import BaseTensor
from ._text import quote, quote_all
from ._tree.materialize import materialize
from ._tree.names import name_tensors
from ._tree.survey import Survey
from ._values import Device

if TYPE_CHECKING:
    from ._formats.reading import ShardIndex


def load(
    f: Input,
    map_location: str | Device | None = None,
    *,
    weights_only: bool = False,
    mmap: bool = False,
    verify: bool = True,
    assume_complete: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Read a checkpoint whole, with numpy arrays in the place of its dense tensors.

    `f` is a path, a folder, a URL, bytes or a binary file object. Nothing that the file names is
    imported or run: an object of a foreign class becomes an `Opaque`, or with `weights_only=True`
    is refused. `mmap=True` maps the data copy-on-write instead of reading it. `verify` checks
    the CRC of each storage, mapped ones too.
    """
    _check_map_location(map_location)
    reading = Reading(
        lossless=False,
        reads_all=not mmap,
        in_turn=True,
        weights_only=weights_only,
        mmap=mmap,
        verify=verify,
        assume_complete=assume_complete,
        limits=limits,
        storage_options=storage_options,
    )
    try:
        opened = open_input(f, reading)
        with closing(opened.fills):
            file = opened.whole()
            # The indices of an unfilled sparse tensor are zeros, which need not make sense.
            sealed = not file.contents.unsealed
            return materialize(file.survey(), reading.budget, progress, mmap=mmap, validate=sealed)
    except Error as error:
        raise error.at(file=display_name(f)) from None
    finally:
        reading.close()


def open(
    f: Input,
    mode: Literal["r", "r+"] = "r",
    *,
    map_location: str | Device | None = None,
    weights_only: bool = False,
    mmap: bool = False,
    verify: bool = True,
    assume_complete: bool = False,
    shared: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint as a mapping from names to lazy tensors, reading no tensor's data.

    The keywords are those of `load`; `progress` hears of the check that precedes a first slice.
    `shared=True` lets any pickler send a tensor as its path or URL, credentials included.
    With `mmap=True` the tensors' arrays are read-only views of one map.
    Mode "r+" opens a skeleton so that its tensors can be assigned to.
    """
    _check_map_location(map_location)
    if mode not in ("r", "r+"):
        raise UnsupportedError(f"mode must be 'r' or 'r+', not {quote(mode)}")
    reading = Reading(
        weights_only=weights_only,
        mmap=mmap,
        verify=verify,
        assume_complete=assume_complete,
        shared=shared or mode == "r+",
        limits=limits,
        progress=progress,
        storage_options=storage_options,
    )
    opened = None
    try:
        opened = open_input(f, reading, writable=mode == "r+")
        return Checkpoint(opened)
    except BaseException as error:
        with closing(reading):
            if opened is not None:
                opened.fills.close()
        if isinstance(error, Error):
            error.at(file=display_name(f))
        raise


def _check_map_location(map_location: object) -> None:
    if map_location is not None and str(map_location) != "cpu":
        raise UnsupportedError(
            f"map_location must be None or 'cpu', not {quote(map_location)}: arrays are always "
            "in memory. For shapes and offsets without data, use ptfmt.open"
        )


def open_damaged(path: str, limits: Limits | None, *, assume_complete: bool = False) -> Checkpoint:
    """Open a checkpoint even if it is cut short. Reading a tensor that is gone raises."""
    try:
        return open(path, assume_complete=assume_complete, limits=limits)
    except CorruptError as error:
        refusal = error
    name = display_name(path)
    reading = Reading(assume_complete=assume_complete, limits=limits)
    try:
        source = reading.open(path)
        if not source.size:  # or the first attempt would not have found damage
            raise UnsupportedError(
                "a pipe cannot be read twice; save it to a file first", file=name
            )
        contents = recover(source, reading)
        if contents is None:
            raise refusal
        # What was recovered is read as it lies, so no journal is looked for.
        return Checkpoint(OpenFile(name, contents, reading))
    except BaseException as error:
        reading.close()
        if isinstance(error, CorruptError):
            cause = f"nothing can be salvaged, as its structure is not whole: {refusal.cause}"
            raise CorruptError(cause, file=name, place=refusal.place) from None
        if isinstance(error, IsADirectoryError):
            raise refusal from None
        raise error from None


def open_input(f: Input, reading: Reading, *, writable: bool = False) -> Opened:
    """Read the structure of `f`. The caller closes the result's `fills`, and then `reading`."""
    name = display_name(f)
    contents = read(f, reading)
    if contents.shards is not None:
        if writable:
            raise UnsupportedError("mode 'r+' takes one file; open each shard by itself")
        return Shards(name, contents, contents.shards, reading)
    file = OpenFile(name, contents, reading)
    if SHARDED_TENSOR in reading.foreign and not writable:
        from ._formats.ranks.partial_file import with_whole_shards

        file.read_as(with_whole_shards(file.survey(), reading.budget))
    _prepare(file, writable=writable)
    return file


def _prepare(file: OpenFile, *, writable: bool) -> None:
    """Check a file's structure, and if it is a skeleton, attach what is known of its fills."""
    file.survey()  # This comes first, so that a file that is refused never gets a journal.
    if not (writable or file.lacks_crcs()):
        return
    if file.archive is None:
        raise UnsupportedError(
            "only a skeleton, in one local .pt file, can be filled",
            advice=Advice.naming("make one with {} and fill it with {}", CREATE, FILL_MODE),
        )
    from ._skeleton.attaching import attach_fills  # an ordinary file needs none of the journal

    attach_fills(file, writable=writable)


class Shards(Mapping[str, BaseTensor]):
    """The tensors that an index names. A shard is opened when one of its tensors is asked for."""

    def __init__(self, name: str, contents: Contents, index: ShardIndex, reading: Reading) -> None:
        self.name = name
        self.contents = contents
        self.reading = reading
        self.open_files: dict[str, OpenFile] = {}
        self._index = index
        self._checked: set[str] = set()
        self._whole: OpenFile | None = None

    @property
    def fills(self) -> Fills:
        return _ShardFills(self)

    def tensors(self) -> Mapping[str, BaseTensor]:
        return self

    def whole(self) -> OpenFile:
        if self._whole is None:
            tree = dict(self)
            self._whole = OpenFile(self.name, Contents(tree, self.contents.format), self.reading)
        return self._whole

    def __getitem__(self, name: str) -> BaseTensor:
        shard = self._index.files[name]
        file = self.file(shard)
        tensor = file.tensors().get(name)
        if tensor is None:
            raise not_in_shard(name, file.name)
        self.check_listed(shard)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._index.files

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.files)

    def __len__(self) -> int:
        return len(self._index.files)

    def names_by_shard(self) -> dict[str, list[str]]:
        """The tensors that the index expects in each shard."""
        names: dict[str, list[str]] = {}
        for name, shard in self._index.files.items():
            names.setdefault(shard, []).append(name)
        return names

    def every_file(self) -> list[OpenFile]:
        return [self.file(shard) for shard in self.names_by_shard()]

    def file(self, shard: str) -> OpenFile:
        with self.reading.lock:
            if shard not in self.open_files:
                self.open_files[shard] = self._open(shard)
            return self.open_files[shard]

    def _open(self, shard: str) -> OpenFile:
        name, contents = self._index.read(shard)
        file = OpenFile(name, contents, self.reading)
        with located(file=name):
            _prepare(file, writable=False)
        return file

    def check_listed(self, shard: str) -> None:
        """Raise if a shard has more than the index says: the rest would pass for the model."""
        if shard in self._checked:
            return
        file = self.file(shard)
        tensors = file.tensors()
        unlisted = [name for name in tensors if name not in self]
        if unlisted:  # A tensor's attributes come with it.
            listed = Survey({name: tensors[name] for name in tensors if name in self})
            attributes = name_tensors(listed, self.reading.budget)
            unlisted = [name for name in unlisted if name not in attributes]
        if unlisted:
            raise CorruptError(
                f"this shard also holds {quote_all(unlisted)}, which the index does not list",
                file=file.name,
                advice="fetch the index that goes with it, or open each shard by its own path",
            )
        self._checked.add(shard)


def not_in_shard(tensor: str, shard: str) -> CorruptError:
    return CorruptError(
        "the index puts it in this shard, which has no such tensor; the two may be from "
        "different versions of the model, so fetch them again",
        file=shard,
        tensor=tensor,
    )


class _ShardFills(Fills):
    """Any shard may be a skeleton."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        unfilled = set()
        for file in self._shards.every_file():
            unfilled.update(file.fills.missing(file.tensors()))
        return [name for name in tensors if name in unfilled]

    def filled_bytes(self) -> tuple[int, int]:
        counts = [file.fills.filled_bytes() for file in self._shards.every_file()]
        return sum(filled for filled, _ in counts), sum(reserved for _, reserved in counts)

    def close(self) -> None:
        with ExitStack() as stack:
            for file in self._shards.open_files.values():
                stack.callback(file.fills.close)
