"""The sources that one call holds open, and the terms on which it reads them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._io.forks import call_after_fork, process_id
from .._io.opening import move_past, open_source, position_of
from .._io.source import Source, closed_error
from .._io.threads import Progress
from .._limits import Budget


class Inputs:
    """The files that one call has open, and its options. `Reading` adds what formats need."""

    def __init__(
        self,
        budget: Budget,
        *,
        mmap: bool,
        verify: bool,
        assume_complete: bool,
        shared: bool,
        progress: Progress | None,
        storage_options: dict[str, Any] | None,
    ) -> None:
        self.budget = budget
        self.limits = budget.limits
        self.mmap = mmap
        self.verify = verify
        self.storage_options = storage_options
        self.assume_complete = assume_complete
        self.shared = shared
        self.progress = progress
        self.lock = threading.RLock()  # Whatever goes on reading after `open` returns holds it.
        self.file_object: Source | None = None  # the caller's own, if it can seek
        self.paths: list[str] = []  # of every file that has been opened as input
        self._depth = 0
        self._closed = False
        self._resources = ExitStack()
        call_after_fork(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self._depth = 0

    def open(self, f: Any) -> Source:
        """Open an input, which stays open until `close`."""
        start = position_of(f)
        source = self.admit(open_source(f, self.storage_options))
        if start is not None:
            self.file_object = source
            self._resources.callback(move_past, f, start, source, process_id())
        return source

    def admit(self, source: Source) -> Source:
        """Hold a source whose bytes count as input."""
        self.budget.input_bytes += source.size
        self.paths.append(source.path or source.name)
        outermost = source.outermost
        outermost.shared += self.shared
        outermost.progress = self.progress
        return self.hold(source)

    def hold(self, source: Source) -> Source:
        """Keep a source open until `close`."""
        self._resources.callback(source.close)
        return source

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
