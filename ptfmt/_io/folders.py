"""The files of a folder, by names that may come from an untrusted index."""

from __future__ import annotations

import errno
import os
import re
import stat
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from .source import FileSource, Maps, Source, open_descriptor

if TYPE_CHECKING:
    from .._dtypes import Array

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
_ESCAPES_FOLDER = re.compile(r"[\\\0]|^[A-Za-z]:")
_MAX_OPEN_FILES = 4096
_open_files: weakref.WeakSet[FileSource] = weakref.WeakSet()


def stays_inside(name: str) -> bool:
    """Whether a name leads below its folder on every system.

    The name is judged, and not where it resolves to: model caches are made of symbolic links.
    """
    if _ESCAPES_FOLDER.search(name) or (os.name == "nt" and ":" in name):
        return False
    return all(part.strip(". ") for part in name.split("/"))


class Files:
    """A folder somewhere. Names use "/", and must stay inside."""

    name: str
    remote = False
    has_refused = False  # whether a name was taken as absent since it may not be read

    def names(self, below: str) -> Iterator[str]:
        """The regular files in the subfolder `below` and under it, shallow ones first."""
        raise NotImplementedError

    def size(self, name: str) -> int | None:
        """None unless `name` is a regular file."""
        raise NotImplementedError

    def open(self, name: str) -> Source:
        """A file that `size` has found."""
        raise NotImplementedError


class LocalFiles(Files):
    """A file that is replaced once `size` has seen it can no longer be opened."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._path = os.path.realpath(path)  # `abspath` would take "link/.." for "."
        self._seen: dict[str, os.stat_result] = {}

    def names(self, below: str) -> Iterator[str]:
        folders = deque([below])
        while folders:
            folder = folders.popleft()
            try:
                with os.scandir(os.path.join(self._path, folder)) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except PermissionError:
                if not folder:
                    raise
                continue  # such as lost+found
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    if self.size(folder + entry.name) is not None:
                        yield folder + entry.name
                elif not entry.name.startswith("."):
                    folders.append(f"{folder}{entry.name}/")

    def size(self, name: str) -> int | None:
        if name not in self._seen:
            try:
                status = os.stat(os.path.join(self._path, name))
            except UnicodeError:
                return None
            except OSError as error:
                if error.errno in _ABSENT:
                    return None
                raise
            if not stat.S_ISREG(status.st_mode):
                return None
            self._seen[name] = status
        return self._seen[name].st_size

    def open(self, name: str) -> Source:
        shown, path = os.path.join(self.name, name), os.path.join(self._path, name)
        if len(_open_files) >= _descriptor_allowance():
            return _ReopenedFile.unopened(path, shown, self._seen[name])
        file = _CountedFile.unopened(path, shown, self._seen[name])
        file.fileno()
        _open_files.add(file)
        return file


class _CountedFile(FileSource):
    """A file that counts against the allowance for as long as it is open."""

    def close(self) -> None:
        super().close()
        _open_files.discard(self)


class _ReopenedFile(FileSource):
    """A file that is opened for each read, for a folder can have more than a process may hold.

    So to this one, being replaced is a change like any other.
    """

    def _status(self) -> os.stat_result:
        return os.stat(str(self.path))

    def _opened(self) -> closing[FileSource]:
        return closing(FileSource(open_descriptor(str(self.path), os.O_RDONLY), self.name))

    def _fill(self, offset: int, out: memoryview) -> int:
        with self._opened() as file:
            return file._fill(offset, out)

    def read_rows(self, offset: int, step: int, rows: Array) -> None:
        self.check_open()
        with self._opened() as file:
            file.read_rows(offset, step, rows)

    def map(self, own: Maps | None) -> memoryview | None:
        return None


def _descriptor_allowance() -> int:
    """A quarter of what the process may open, since a map takes a second descriptor."""
    try:
        import resource
    except ImportError:
        return 256
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit < 0:  # unlimited
        return _MAX_OPEN_FILES
    return min(limit // 4, _MAX_OPEN_FILES)
