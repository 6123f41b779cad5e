"""Writing a set of files that belong together, and not over others unless that is wanted."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .opening import address_of, display_name, is_url, open_sink, path_of
from .sink import AtomicFileSink, Sink, sync_folder
from .staging import check_shard_names, staged


def names_beside(path: str) -> list[str]:
    """What is in the folder of a local path, as far as that can be known."""
    with contextlib.suppress(OSError):
        return [] if is_url(path) else os.listdir(os.path.dirname(path) or ".")
    return []


class Targets:
    def __init__(self, overwrite: bool, storage_options: dict[str, Any] | None = None) -> None:
        self._overwrite = overwrite
        self._options = storage_options

    def check(self, path: str) -> None:
        """Raise `FileExistsError` if writing `path` would replace a file that is to stay."""
        if not self._overwrite and self._is_file(str(path_of(path))):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), display_name(path))

    def _is_file(self, path: str) -> bool:
        if not is_url(path):
            return os.path.isfile(path)
        return address_of(path, self._options).is_file()

    @contextlib.contextmanager
    def writing(self, paths: Sequence[str]) -> Iterator[Callable[[str], Sink]]:
        """Gives a function that opens each of `paths`. The last is the index of the others.

        The files take their names only once all are whole, and the old index goes first. So a
        failure leaves the old set, and a crash can never leave an index over a mix of two.
        """
        for path in paths:
            self.check(path)
        if len(paths) == 1:
            yield self._open
            return
        check_shard_names(paths)
        write = self._writing_remote if is_url(paths[0]) else self._writing_local
        yield from write(paths)

    def _open(self, path: str) -> Sink:
        return open_sink(path, None, self._options)

    def _writing_remote(self, paths: Sequence[str]) -> Iterator[Callable[[str], Sink]]:
        with staged(paths, self._options) as places:
            yield lambda path: places[paths.index(path)].open()

    def _writing_local(self, paths: Sequence[str]) -> Iterator[Callable[[str], Sink]]:
        folder, token = os.path.dirname(paths[0]), os.urandom(8).hex()
        if not os.path.isdir(folder or "."):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), folder)
        temporaries = {
            path: os.path.join(folder, f".{token}.{n}.tmp") for n, path in enumerate(paths)
        }
        replacing = any(map(os.path.exists, paths))
        try:
            yield lambda path: AtomicFileSink(temporaries[path], fsync=replacing)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(paths[-1])
            for path, temporary in temporaries.items():
                os.replace(temporary, path)
            if replacing:
                sync_folder(folder or ".")
        finally:
            for temporary in temporaries.values():
                with contextlib.suppress(OSError):
                    os.unlink(temporary)
