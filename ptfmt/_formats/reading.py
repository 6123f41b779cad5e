"""What a format's reader is given, and what it gives back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._containers.bundle import Bundle
from .._containers.inputs import Inputs
from .._errors import Error, UnsupportedError, located
from .._io.source import BytesSource, Source
from .._io.threads import Progress
from .._limits import Budget, KiB, Limits, Steps
from .._opaque import Global, Opaque
from .._pickling.read.context import Context
from .._storage.storage import Storage
from .._storage.store import Store
from .._zip.reader import Archive
from .._zip.stores import RecordStorages

_NESTING_COST = 8 * KiB  # the bytes that could be copied in the time that the smallest file takes


class Reading(Inputs):
    """One call of `load` or `open`: its inputs, and the context that all its pickles share.

    `reads_all` says that the caller will go on to read every tensor, so that a checksum which
    covers a whole nested file is worth checking as that is opened. `shared` lets any pickler send
    the tensors as references to their file. `progress` hears of the check before a partial read.
    `in_turn` says that the caller's file object may be left at a further save, for the next call.
    `device` is the tag to give every tensor.
    `mode` is that of `open`, or "seal", which is "r+" except that it starts no journal.
    """

    def __init__(
        self,
        *,
        mode: str = "r",
        lossless: bool = True,
        reads_all: bool = False,
        in_turn: bool = False,
        weights_only: bool = False,
        device: str | None = None,
        mmap: bool = False,
        verify: bool = True,
        assume_complete: bool = False,
        shared: bool = False,
        limits: Limits | None = None,
        progress: Progress | None = None,
        storage_options: dict[str, Any] | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(
            budget or Budget(limits),
            mmap=mmap,
            verify=verify,
            assume_complete=assume_complete,
            shared=shared,
            progress=progress,
            storage_options=storage_options,
        )
        self.mode = mode
        self.reads_all = reads_all
        self.in_turn = in_turn
        self.device = device
        self.context: Context = _NestingContext(self, weights_only=weights_only, lossless=lossless)
        self.foreign = self.context.foreign
        # `detect`, which lies above the readers, sets this for those that meet nested files.
        self.read_source: Callable[[Source, Reading], Contents] = _refuse_nesting
        # `_load`, which lies above skeletons, sets this. `sessions` has those that are open.
        self.find_guard: Callable[[Source, Archive | None, bool, Reading], Store | None] | None = (
            None
        )
        self.sessions: dict[str, Any] = {}

    def guard_of(
        self, source: Source, archive: Archive | None = None, *, unsealed: bool = False
    ) -> Store | None:
        """The store for a .pt or safetensors file that is a skeleton, if it has a journal."""
        if self.find_guard is None or source.path is None:
            return None
        return self.find_guard(source, archive, unsealed, self)

    def trial(self) -> Reading:
        """For finding out what a file is. Nothing that it meets is refused or noted as foreign."""
        trial = Reading(lossless=False, budget=self.budget)
        trial.read_source, trial._depth = self.read_source, self._depth
        return trial

    def note_foreign(self, name: Global) -> None:
        self.context.note_foreign(name)

    def read_nested(self, data: bytes | Source) -> Any:
        """The structure saved in a checkpoint inside this one, read under the same budget."""
        with self.nested():
            if isinstance(data, bytes):
                self.budget.repeat(len(data) + _NESTING_COST, "reading nested checkpoints")
                data = self.hold(BytesSource(data, "a checkpoint inside the pickle"))
                data.placed = False
            return self._read_part(data).tree

    def read_member(self, bundle: Bundle, name: str) -> Contents:
        """One file of a checkpoint that has several, such as a shard or a rank."""
        with self.nested():
            source = bundle.source(name, pin=False)
            self.budget.work(Steps.FILE, "opening the checkpoint's files")
            with located(file=source.name):
                return self._read_part(source)

    def _read_part(self, source: Source) -> Contents:
        """A part may be read long after opening, and a newer file would bring its own CRCs."""
        try:
            contents = self.read_source(source, self).whole()
        except Error:
            source.check_unchanged()
            raise
        if not contents.unsealed:
            source.check_unchanged()
        return contents


class _NestingContext(Context):
    """Lets a pickle hold whole checkpoints."""

    def __init__(self, reading: Reading, *, weights_only: bool, lossless: bool) -> None:
        super().__init__(reading.budget, weights_only=weights_only, lossless=lossless)
        # A cycle would keep the files of a dropped checkpoint open until the next collection.
        self._reading = weakref.ref(reading)

    def read_nested(self, data: bytes) -> Any:
        reading = self._reading()
        return super().read_nested(data) if reading is None else reading.read_nested(data)


def _refuse_nesting(source: Source, reading: Reading) -> Contents:
    raise UnsupportedError("a checkpoint cannot be nested here")


class TrailingBytes(UnsupportedError):
    """A reader found more after the end of what it reads. That may be further saves."""

    def __init__(self, cause: str, *, end: int, advice: str) -> None:
        super().__init__(cause, advice=advice)
        self.end = end


class ShardIndex(NamedTuple):
    """What stands for the tensors of a sharded model until its files are opened."""

    files: dict[str, str]  # It gives the shard for each name, in the index's order.
    read: Callable[[str], tuple[str, Contents]]  # It gives a shard's full name and contents.


@dataclass(eq=False, repr=False)
class Contents:
    """What a file holds: the saved structure, with lazy tensors in place."""

    tree: Any
    format: str

    records: RecordStorages | None = None  # only for a zip archive

    # Only for .pt and safetensors, whose files can be skeletons.
    source: Source | None = field(default=None, kw_only=True)
    guard: Store | None = field(default=None, kw_only=True)  # if it has a journal
    reserved: set[Storage] = field(default_factory=set, kw_only=True)  # if it has none

    # What the format records besides the structure, as plain values: `Checkpoint.details`.
    details: dict[str, Any] = field(default_factory=dict, kw_only=True)

    # What a user should be told of the file, in sentences, though it does not keep it from opening.
    remarks: list[str] = field(default_factory=list, kw_only=True)

    # Early TorchScript has dicts for modules. This has each as a module too, by the dict's id.
    modules: dict[int, Opaque] = field(default_factory=dict, kw_only=True)

    root: str = field(default="", kw_only=True)  # the folder of `archive` that it is in

    # A sharded model has this in place of a tree.
    shards: ShardIndex | None = field(default=None, kw_only=True)

    @property
    def unsealed(self) -> bool:
        return self.guard is not None or bool(self.reserved)

    @property
    def archive(self) -> Archive | None:
        return None if self.records is None else self.records.archive

    def whole(self) -> Contents:
        """For a file that is part of another, and so cannot be an index of yet more files."""
        if self.shards is not None:
            raise UnsupportedError("a sharded model cannot be part of another checkpoint")
        return self


def joined_metadata(details: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """That of several files. A key on which they disagree has the list of their values."""
    found: dict[str, dict[str, Any]] = {}
    for each in details:
        for key, value in each.get("metadata", {}).items():
            found.setdefault(key, {})[repr(value)] = value
    lists = {key: list(values.values()) for key, values in found.items()}
    return {key: values if len(values) > 1 else values[0] for key, values in lists.items()}
