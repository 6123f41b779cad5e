"""The files of a folder, as a bundle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial

from .._errors import Error
from .._io.folders import Files, stays_inside
from .._io.source import Source
from .._io.threads import run_jobs
from .._io.width import max_requests
from .._limits import KiB
from .._zip.records import LOCAL_SIGNATURE
from .bundle import Bundle
from .inputs import Inputs

_TAIL = 64 * KiB  # of a zip: the directory of a shard, and the records before it


class Folder(Bundle):
    """A local or remote folder. `Files` does all that touches the system or the network."""

    def __init__(self, files: Files, inputs: Inputs) -> None:
        super().__init__(files.name, inputs)
        self.remote = files.remote
        self._files = files
        self._held: set[str] = set()
        self._ahead: dict[str, Source] = {}  # opened, but not yet among the inputs

    def expect(self, names: Iterable[str]) -> None:
        for name in names:
            if self.remote:
                self._held.add(self.root + name)
            else:
                self.source(name)

    def _open_ahead(self, path: str) -> None:
        with suppress(Error, OSError):  # It is raised when the file's own turn comes.
            source = self._ahead[path] = self._files.open(path)
            if source.read(0, len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE:
                source.prefetch(source.size - _TAIL, source.size)

    def absence(self) -> str:
        return "missing, or may not be read" if self._files.has_refused else "missing"

    def _paths(self) -> Iterator[str]:
        return filter(stays_inside, self._files.names(self.root))

    def _size(self, path: str) -> int | None:
        return self._files.size(path) if stays_inside(path) else None

    def _open(self, path: str) -> Source:
        # A caller who needs a second file is likely to need them all.
        if path in self._held and not self._held.isdisjoint(self._sources):
            rest = sorted(self._held - self._sources.keys())
            self._held.clear()
            run_jobs([partial(self._open_ahead, each) for each in rest], max_requests())
        source = self._ahead.pop(path) if path in self._ahead else self._files.open(path)
        return self.inputs.admit(source)

    def _head(self, path: str, size: int) -> bytes:
        # A file that is only looked at is no input, and need not stay open.
        with closing(self._files.open(path)) as source:
            return source.read(0, size)
