"""`load` and `open`, and the one way of opening a file or a sharded model that lies under them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ._checkpoint import Checkpoint, Fills, Opened, OpenFile
from ._errors import CREATE, Advice, CorruptError, Error, UnsupportedError, located
from ._formats.detect import read
from ._formats.reading import Contents, Reading, ShardIndex
from ._io.in_place import local_path, written_anew
from ._io.opening import Input, absolute, display_name, is_url, path_of
from ._io.partial import PartialFolder, file_named, is_superseded
from ._io.threads import Progress
from ._limits import Limits
from ._opaque import SHARDED_TENSOR
from ._storage.storage import allow_multiprocessing
from ._tensors.base import BaseTensor
from ._tensors.tensor_like import TENSOR_LIKE
from ._text import quote, quote_all
from ._tree.materialize import materialize
from ._tree.names import name_tensors
from ._tree.survey import Survey
from ._values import Device

if TYPE_CHECKING:
    from ._io.source import Source
    from ._storage.store import Store
    from ._zip.reader import Archive


def load(
    f: Input,
    map_location: str | Device | None = None,
    *,
    framework: Literal["numpy", "torch"] = "numpy",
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
    the CRC of each storage, mapped ones too. `framework="torch"` gives what
    `torch.load(f, map_location="cpu")` gives instead, but for those `Opaque`s.
    """
    if framework not in ("numpy", "torch"):
        raise UnsupportedError(f"framework must be 'numpy' or 'torch', not {quote(framework)}")
    reading = Reading(
        lossless=False,
        reads_all=not mmap,
        in_turn=True,
        weights_only=weights_only,
        device=_mapped_device(map_location),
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
            if framework == "torch":
                from ._bridge.outgoing import as_torch_loads

                file.tensors()  # Each learns its name, for messages.
                return as_torch_loads(file.survey(), progress)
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
    `map_location="cpu"` gives every tensor that tag, with which it is then saved.
    With `mmap=True` the tensors' arrays are read-only views of one map.
    Mode "r+" opens the unfinished skeleton of this name, so that its tensors can be assigned to.
    Once that is sealed, it opens with nothing missing.
    """
    if mode not in ("r", "r+"):
        raise UnsupportedError(f"mode must be 'r' or 'r+', not {quote(mode)}")
    reading = Reading(
        mode=mode,
        weights_only=weights_only,
        device=_mapped_device(map_location),
        mmap=mmap,
        verify=verify,
        assume_complete=assume_complete,
        shared=shared or mode == "r+",
        limits=limits,
        progress=progress,
        storage_options=storage_options,
    )
    allow_multiprocessing()
    return open_checkpoint(f, reading)


def open_checkpoint(f: Input, reading: Reading) -> Checkpoint:
    """`open`, for tensors that stay in this process, which spares importing `multiprocessing`."""
    opened = None
    try:
        opened = open_input(f, reading)
        path = _path_on_disk(f)
        if path is None or reading.mode == "r+" or reading.sessions:
            return Checkpoint(opened)
        return Checkpoint(opened, partial(is_superseded, absolute(path)))
    except BaseException as error:
        with closing(reading):
            if opened is not None:
                opened.fills.close()
        if isinstance(error, Error):
            error.at(file=display_name(f))
        raise


def _mapped_device(map_location: object) -> str | None:
    if map_location is None:
        return None
    if str(map_location) != "cpu":
        raise UnsupportedError(
            f"map_location must be None or 'cpu', not {quote(map_location)}: values are read "
            "into the host's memory, so move torch's tensors with .to(). For shapes and offsets "
            "without data, use ptfmt.open"
        )
    return "cpu"


def open_damaged(path: str, limits: Limits | None, *, assume_complete: bool = False) -> Checkpoint:
    """Open a checkpoint even if it is cut short. Reading a tensor that is gone raises."""
    from ._formats.damage.recovery import lost_storage

    reading = Reading(assume_complete=assume_complete, limits=limits)
    reading.context.lost_storage = partial(lost_storage, display_name(path), reading.limits)
    return open_checkpoint(path, reading)


def open_input(f: Input, reading: Reading) -> Opened:
    """Read the structure of `f`. The caller closes the result's `fills`, and then `reading`."""
    name, writable = display_name(f), reading.mode != "r"
    reading.find_guard = _find_guard
    path = local_path(f) if writable else _path_on_disk(f)
    contents = read(f, reading) if path is None else _read_named(path, reading)
    if contents.shards is not None:
        return Shards(name, contents, contents.shards, reading)
    file = OpenFile(name, contents, reading)
    if SHARDED_TENSOR in reading.foreign and not writable:
        from ._formats.ranks.partial_file import with_whole_shards

        file.read_as(with_whole_shards(file.survey(), reading.budget))
    _prepare(file)
    return file


def _path_on_disk(f: Input) -> str | None:
    path = path_of(f)
    return None if path is None or is_url(path) else path


def _read_named(path: str, reading: Reading) -> Contents:
    """A name stands for a file, for a set of shards, or for a skeleton that is yet to take it."""
    find = partial(file_named, path, unfinished_first=reading.mode != "r")
    found = find()
    try:
        return _read_file(found, reading)
    except (FileNotFoundError, CorruptError):
        if find() == found:
            raise
    reading.sessions.clear()
    return _read_file(find(), reading)  # Another process has just finalized it.


def _read_file(path: str, reading: Reading) -> Contents:
    folder = PartialFolder.around(path)
    if folder is None or path not in (folder.file, folder.index):
        return read(path, reading)
    from ._filling.attaching import session_of

    session_of(folder, reading)  # Without a journal, nothing in it must be read.
    contents = read(path, reading)

    def read_shard(shard: str) -> tuple[str, Contents]:
        """Not as a member of its folder, which would take a fill for a change."""
        with reading.nested():
            file = os.path.join(folder.path, shard)
            try:
                return file, read(file, reading).whole()
            except FileNotFoundError:  # It was there when the index was read.
                raise written_anew(file) from None

    if contents.shards is not None:
        contents.shards = ShardIndex(contents.shards.files, read_shard)
    return contents


def _find_guard(
    source: Source, archive: Archive | None, unsealed: bool, reading: Reading
) -> Store | None:
    lacks_crcs = archive is not None and not archive.directory.has_every_crc
    if not (lacks_crcs or reading.mode != "r" or PartialFolder.around(str(source.path))):
        return None
    from ._filling.attaching import skeleton_store  # An ordinary file needs none of the journal.

    return skeleton_store(source, archive, unsealed, reading)


def _prepare(file: OpenFile) -> None:
    """Check a file's structure, and if it is a skeleton, attach what is known of its fills."""
    file.survey()
    contents = file.contents
    if file.reading.mode != "r" and contents.source is None:
        raise UnsupportedError(
            "only a skeleton, as .pt or safetensors, can be filled or finalized",
            advice=Advice.naming("make one with {}", CREATE),
        )
    if contents.unsealed and contents.source is not None:
        from ._filling.attaching import SkeletonFills

        contents.source.expect_writes()
        file.fills = SkeletonFills(file)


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

    def files_so_far(self) -> list[OpenFile]:
        return [*self.open_files.values(), *filter(None, [self._whole])]

    def file(self, shard: str) -> OpenFile:
        with self.reading.lock:
            if shard not in self.open_files:
                self.open_files[shard] = self._open(shard)
            return self.open_files[shard]

    def _open(self, shard: str) -> OpenFile:
        name, contents = self._index.read(shard)
        file = OpenFile(name, contents, self.reading)
        with located(file=name):
            _prepare(file)
        return file

    def check_listed(self, shard: str) -> None:
        """Raise if a shard has more than the index says: the rest would pass for the model."""
        if shard in self._checked:
            return
        file = self.file(shard)
        survey, budget = file.survey(), self.reading.budget
        values: dict[str, Any] = file.tensors()
        if len(values) < len(survey.tensor_likes):
            values = name_tensors(survey, budget, TENSOR_LIKE)
        listed = {name: values[name] for name in values if self._index.files.get(name) == shard}
        if len(listed) < len(values):  # A tensor's attributes come with it.
            listed = name_tensors(Survey(listed), budget, TENSOR_LIKE)
        unlisted = [name for name in values if name not in listed]
        if unlisted:
            raise CorruptError(
                f"this shard also holds {quote_all(unlisted)}, which the index does not list here",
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
        self.journalled = bool(shards.reading.sessions)

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        unfilled = set()
        for file in self._shards.every_file():
            unfilled.update(file.fills.missing(file.tensors()))
        return [name for name in tensors if name in unfilled]

    def filled_bytes(self) -> tuple[int, int]:
        counts = [file.fills.filled_bytes() for file in self._shards.every_file()]
        return sum(filled for filled, _ in counts), sum(reserved for _, reserved in counts)

    def assign(self, tensor: BaseTensor, value: Any) -> None:
        from ._filling.assignment import assign_whole

        assign_whole(tensor, value)

    def flush(self) -> None:
        self._shards.reading.check_open()
        for file in list(self._shards.open_files.values()):
            file.fills.flush()

    def close(self) -> None:
        with ExitStack() as stack:
            for file in self._shards.open_files.values():
                stack.callback(file.fills.close)
