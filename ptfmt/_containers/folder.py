"""The files of a folder, as a bundle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing

from .._io.folders import Files, stays_inside
from .._io.source import Source
from .bundle import Bundle
from .inputs import Inputs


class Folder(Bundle):
    """A local or remote folder. `Files` does all that touches the system or the network."""

    def __init__(self, files: Files, inputs: Inputs) -> None:
        super().__init__(files.name, inputs)
        self.remote = files.remote
        self._files = files

    def hold(self, names: Iterable[str]) -> None:
        for name in () if self.remote else names:
            self.source(name)

    def _paths(self) -> Iterator[str]:
        return filter(stays_inside, self._files.names(self.root))

    def _size(self, path: str) -> int | None:
        return self._files.size(path) if stays_inside(path) else None

    def _open(self, path: str) -> Source:
        return self.inputs.admit(self._files.open(path))

    def _head(self, path: str, size: int) -> bytes:
        # A file that is only looked at is no input, and need not stay open.
        with closing(self._files.open(path)) as source:
            return source.read(0, size)
