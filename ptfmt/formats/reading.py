"""What a format's reader is given, and what it gives back."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..archive.reader import Archive
from ..archive.storages import RecordStorages
from ..errors import UnsupportedError
from ..files.opening import move_past, open_source, position_of
from ..files.source import BytesSource, Source, closed_error
from ..limits import Budget, KiB, Limits
from ..pickling.read.context import Context
from ..storage.storage import Storage

if TYPE_CHECKING:
    from .shards import ShardIndex

_NESTING_COST = 8 * KiB  # the bytes that could be copied in the time that the smallest file takes


class Reading(Context):
    """One call of `load` or `open`: its options, its budget and the sources that it holds."""

    def __init__(
        self,
        *,
        lossless: bool = True,
        weights_only: bool = False,
        mmap: bool = False,
        verify: bool = True,
        limits: Limits | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(Budget(limits), weights_only=weights_only, lossless=lossless)
        self.mmap = mmap
        self.verify = verify
        self.storage_options = storage_options
        self.lock = threading.RLock()  # held by whatever goes on reading after `open` returns
        self._depth = 0
        self._closed = False
        self._resources = ExitStack()

    def open(self, f: Any) -> Source:
        """Open an input, which stays open until `close`."""
        start = position_of(f)
        source = self.admit(open_source(f, self.storage_options))
        if start is not None:
            self._resources.callback(move_past, f, start, source)
        return source

    def admit(self, source: Source) -> Source:
        """Hold a source whose bytes count as input."""
        self.budget.input_bytes += source.size
        return self.hold(source)

    def hold(self, source: Source) -> Source:
        """Keep a source open until `close`."""
        self._resources.callback(source.close)
        return source

    def read_nested(self, data: bytes | Source) -> Any:
        """The structure saved in a checkpoint inside this one, read under the same budget."""
        from .detect import read_source

        with self.nested():
            if isinstance(data, bytes):
                self.budget.repeat(len(data) + _NESTING_COST, "reading nested checkpoints")
                data = self.hold(BytesSource(data, "a checkpoint inside the pickle"))
                data.placed = False
            return read_source(data, self).whole().tree

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Go one file deeper."""
        with self.lock:
            self.check_open()
            self.limits.check("nested_files", self._depth + 1, "the depth of files inside files")
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def check_open(self) -> None:
        if self._closed:
            raise closed_error()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._resources.close()


@dataclass
class Contents:
    """What a file holds: the saved structure, with lazy tensors in place."""

    tree: Any
    format: str

    # Only for the zip format, whose files can be skeletons.
    records: RecordStorages | None = None
    # The index of each storage's record, if some record has no CRC.
    storages: dict[Storage, int] = field(default_factory=dict)
    unsealed: bool = False  # its pickle has a CRC, but some storage has none

    # What the format records besides the structure, as plain values: `Checkpoint.details`.
    details: dict[str, Any] = field(default_factory=dict, kw_only=True)

    # A sharded model has this in place of a tree.
    shards: ShardIndex | None = field(default=None, kw_only=True)

    @property
    def archive(self) -> Archive | None:
        return None if self.records is None else self.records.archive

    def whole(self) -> Contents:
        """For a file that is part of another, and so cannot be an index of yet more files."""
        if self.shards is not None:
            raise UnsupportedError("a sharded model cannot be part of another checkpoint")
        return self
