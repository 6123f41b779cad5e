"""Sinks for URLs. Neither touches the old object unless the new one is complete."""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import Any

from .range_requests import as_os_errors
from .sink import AtomicFileSink, StreamSink


class StreamedUpload(StreamSink):
    """For a store that takes an object in parts, and shows it only once the last is in."""

    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        super().__init__(filesystem.open(path, "wb"), name)
        self._done = False

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        with as_os_errors(self.name):
            super().write_at(offset, data)

    def commit(self) -> None:
        with as_os_errors(self.name):
            self._file.close()
        self._done = True

    def discard(self) -> None:
        if not self._done:
            self._file.closed = True  # or collecting the object would publish what it holds
            with contextlib.suppress(OSError), as_os_errors(self.name):
                self._file.discard()


class StagedUpload(AtomicFileSink):
    """For any other store, where merely opening a path may empty it: a local copy comes first."""

    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        self._filesystem, self._path = filesystem, path
        self._folder = tempfile.TemporaryDirectory(prefix="ptfmt-")
        self._copy = os.path.join(self._folder.name, "upload")
        super().__init__(self._copy, fsync=False)
        self.name = name

    def commit(self) -> None:
        super().commit()
        with as_os_errors(self.name):
            self._filesystem.put_file(self._copy, self._path)
        self._filesystem.invalidate_cache(self._path)

    def discard(self) -> None:
        try:
            super().discard()
        finally:
            self._folder.cleanup()
