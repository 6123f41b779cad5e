"""Writing a set of files that belong together, and not over others unless that is wanted.

Each writer makes one whole file under a name that it is told, and the caller then gives the files
their own names. So writers in other processes, or on other machines, share no open file or lock.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import UnsupportedError
from .._text import quote
from .folders import stays_inside
from .opening import address_of, display_name, is_url, open_sink, path_of
from .replacing import LOCKS_OPEN_FILES, Move, replace_files
from .sink import Sink, check_writable, sync_folder


def names_beside(path: str) -> list[str]:
    """What is in the folder of a local path, as far as that can be known."""
    with contextlib.suppress(OSError):
        return [] if is_url(path) else os.listdir(os.path.dirname(path) or ".")
    return []


def make_folder_of(path: str) -> None:
    """An object store has no folders to make."""
    folder = os.path.dirname(path)
    if folder and not is_url(path) and not os.path.lexists(folder):
        os.makedirs(folder, exist_ok=True)


def new_token() -> str:
    return os.urandom(8).hex()


class Place(NamedTuple):
    """Where one file is to be written. It can be pickled."""

    path: str
    fsync: bool | None
    options: dict[str, Any] | None

    def open(self) -> Sink:
        return open_sink(self.path, self.fsync, self.options)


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
    def writing(self, paths: Sequence[str], *, by_workers: bool = False) -> Iterator[list[Place]]:
        """Gives a place for each of `paths`, the last of which is the index of the others.

        The block must write them all, and no writer may outlive it. A failure in it leaves the old
        set, and since the old index goes first, a crash never leaves an index over a mix of two.
        """
        for path in paths:
            self.check(path)
        _check_shard_names(paths)
        store = _Remote(self._options) if is_url(paths[0]) else _Local()
        if by_workers and not is_url(paths[0]):  # A worker may have another working folder.
            paths = [str(Path(path).absolute()) for path in paths]
        # On Windows, a worker could not replace a file that the caller has open.
        is_locked = by_workers and LOCKS_OPEN_FILES and not is_url(paths[0])
        if len(paths) == 1 and is_locked and os.path.isfile(paths[0]):
            yield from self._writing_set([os.path.realpath(paths[0])], store)
            return
        if len(paths) > 1:
            yield from self._writing_set(paths, store)
            return
        yield [Place(paths[0], None, self._options)]  # One file is replaced in a single step.
        if by_workers:
            _check_arrived(store, paths[0], paths[0])

    def _writing_set(self, paths: Sequence[str], store: _Local | _Remote) -> Iterator[list[Place]]:
        options = self._options
        replacing = any(map(store.exists, paths))
        if replacing and LOCKS_OPEN_FILES and not is_url(paths[0]):
            # Windows replaces no read-only file, and would say so only once the index had gone.
            for path in filter(store.exists, paths):
                check_writable(path, display_name(path))
        if replacing and is_url(paths[0]) and not address_of(paths[0], options).can_move():
            from .uploads import warn_of_replacing

            warn_of_replacing(display_name(paths[-1]), "a set of shards")
            store.remove(paths[-1])
            yield [Place(path, None, options) for path in paths]
            return
        temporaries = list(paths)
        if replacing or not is_url(paths[0]):  # On an object store, a new name costs a whole copy.
            token = new_token()
            temporaries = [_beside(path, f".{token}.{n}.tmp") for n, path in enumerate(paths)]
        try:
            yield [Place(temporary, replacing, options) for temporary in temporaries]
            for path, temporary in zip(paths, temporaries, strict=True):
                _check_arrived(store, temporary, path)
            if temporaries != list(paths):
                store.replace(list(zip(temporaries, paths, strict=True)))
        except BaseException:
            for temporary in reversed(temporaries):
                with contextlib.suppress(OSError):
                    store.remove(temporary)
            raise
        if replacing and not is_url(paths[0]):
            sync_folder(os.path.dirname(paths[0]) or ".")


def _check_shard_names(paths: Sequence[str]) -> None:
    """The last of `paths` is the index, which must be able to name the others."""
    for name in map(os.path.basename, paths[:-1]):
        if not stays_inside(name):
            raise UnsupportedError(
                f"no index may name the shard {quote(name)}, which on Windows is a path to "
                "another folder; choose a name with no backslash or drive letter"
            )


def _beside(path: str, name: str) -> str:
    return path.removesuffix(os.path.basename(path)) + name


def _check_arrived(store: _Local | _Remote, temporary: str, path: str) -> None:
    if not store.exists(temporary):
        cause = "a worker wrote it where the caller cannot see it, so they share no such folder"
        raise FileNotFoundError(errno.ENOENT, cause, display_name(path))


class _Local:
    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def replace(self, moves: Sequence[Move]) -> None:
        replace_files(moves)


class _Remote:
    def __init__(self, options: dict[str, Any] | None) -> None:
        self._options = options

    def exists(self, url: str) -> bool:
        return address_of(url, self._options).is_file()

    def remove(self, url: str) -> None:
        if self.exists(url):
            address_of(url, self._options).remove()

    def replace(self, moves: Sequence[Move]) -> None:
        self.remove(moves[-1][1])
        for new, url in moves:
            address_of(new, self._options).move_to(address_of(url, self._options))
