"""What a format's reader is given, and what it gives back."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ..archive.reader import Archive
from ..files.opening import open_source
from ..files.source import Source
from ..limits import Budget, Limits
from ..model.storage import Storage
from ..pickling.context import Context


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
        self._resources = ExitStack()

    def open(self, f: Any) -> Source:
        """Open an input, which stays open until `close`."""
        source = open_source(f, self.storage_options)
        self._resources.callback(source.close)
        self.budget.input_bytes += source.size
        return source

    def close(self) -> None:
        self._resources.close()


@dataclass
class Contents:
    """What a file holds: the saved structure, with lazy tensors in place."""

    tree: Any
    format: str

    # Only for the zip format, whose files can be skeletons.
    archive: Archive | None = None
    storages: list[Storage] = field(default_factory=list)  # a slot is an index in the archive
    unsealed: bool = False  # its pickle has a CRC, but some storage has none
