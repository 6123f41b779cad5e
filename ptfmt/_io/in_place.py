"""A file that several processes write into where it lies."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import Advice, CorruptError, UnsupportedError
from .opening import path_of
from .sink import is_replaceable, sync_file, write_fully
from .source import FileSource, open_descriptor
from .threads import PIECE, ranges

_NO_ALLOCATION = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)


class SharedFile(FileSource):
    """A file whose bytes may change while it is open. Its inode and size identify it."""

    _expects_writes = True

    def __init__(self, descriptor: int, name: str, path: str, writable: bool) -> None:
        super().__init__(descriptor, name, path)
        self.writable = writable
        self.shared = int(writable)  # To send its tensors to workers is what "r+" is for.

    @staticmethod
    def open(path: str) -> SharedFile:
        return SharedFile(open_descriptor(path, os.O_RDONLY), path, os.path.realpath(path), False)

    @staticmethod
    def like(source: FileSource, *, writable: bool) -> SharedFile:
        """The same file that `source` has open, which must have been opened by path."""
        path = str(source.path)
        if writable:
            file = SharedFile(open_descriptor(path, os.O_RDWR), source.name, path, True)
            if file.inode != os.fstat(source.fileno()).st_ino:
                file.close()
                raise written_anew(source.name)
        else:
            file = SharedFile(os.dup(source.fileno()), source.name, path, False)
            file._lock = source._lock  # Without pread, the two share one position.
        file.shared += source.shared
        file.progress = source.progress
        return file

    @staticmethod
    def _fingerprint_of(status: os.stat_result) -> tuple[int, ...]:
        return status.st_ino, status.st_size

    @property
    def inode(self) -> int:
        return self._fingerprint[0]

    def modified(self) -> int:
        """The time of the last write, in nanoseconds."""
        return max(os.fstat(self.fileno()).st_mtime_ns, 0)

    def is_at_path(self) -> bool:
        try:
            return self._fingerprint_of(os.stat(str(self.path))) == self._fingerprint
        except (FileNotFoundError, NotADirectoryError):
            return False

    def holds(self, offset: int, data: bytes) -> bool:
        """Whether these bytes are at `offset` now."""
        # Every assignment asks twice, so the usual answer takes the shortest way.
        if hasattr(os, "pread") and os.pread(self.fileno(), len(data), offset) == data:
            return True
        try:
            return self.read(offset, len(data)) == data
        except CorruptError:  # it was cut short
            return False

    def revalidate(self) -> None:
        """Opening a file makes a network file system drop the pages that are out of date."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.close(open_descriptor(str(self.path), os.O_RDONLY))

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        # Without pwrite, reads and writes share the descriptor's position, and so the lock.
        write_fully(self.fileno(), offset, data, self._lock)

    def write_runs(self, offsets: Iterable[int], data: memoryview, run: int) -> None:
        """Write successive pieces of `data`, each `run` bytes long, at `offsets`."""
        descriptor, lock = self.fileno(), self._lock
        pwrite = getattr(os, "pwrite", lambda *_: 0)
        for at, offset in zip(range(0, len(data), run), offsets, strict=True):
            done = pwrite(descriptor, data[at : at + run], offset)
            if done < run:
                write_fully(descriptor, offset + done, data[at + done : at + run], lock)

    def begin_sync(self, start: int, stop: int) -> None:
        """Have the system start on writing out some bytes, so that `sync` has less to wait for."""
        # Linux takes this advice by writing dirty pages, and keeps those that are on their way.
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        sync_data(self.fileno())

    def _reopen(self) -> int:
        try:
            descriptor = open_descriptor(
                str(self.path), os.O_RDWR if self.writable else os.O_RDONLY
            )
        except FileNotFoundError as error:
            hint = "no such file; do all workers see it at this path?"
            raise FileNotFoundError(error.errno, hint, self.path) from None
        status = os.fstat(descriptor)
        if self._fingerprint_of(status) != self._fingerprint:
            os.close(descriptor)
            raise written_anew(self.name)
        return descriptor

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "writable": self.writable}


def local_path(f: object) -> str:
    """The path in `f`, which must name a regular file or nothing yet."""
    path = path_of(f)
    if path is not None and (not os.path.basename(path) or os.path.isdir(path)):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if path is None or "://" in path or not is_replaceable(path):
        raise UnsupportedError(
            "a skeleton is filled in place, so it needs the path of a local file",
            advice=Advice("for a stream or a URL, use ptfmt.Writer", "copy it when it is sealed"),
        )
    return path


def has_content(path: str) -> bool:
    """Whether there is a file at `path` that is not empty."""
    return os.path.exists(path) and os.path.getsize(path) > 0


def written_anew(name: str) -> CorruptError:
    return CorruptError(
        "the skeleton was finalized, replaced or written anew after it was opened; open it again",
        file=name,
    )


def call_at_end(owner: object, action: Callable[[], None]) -> None:
    """Call `action` when `owner` is collected, or else when this process ends in good order."""
    from multiprocessing.util import Finalize  # a pool's workers run these, but not atexit's

    Finalize(owner, action, exitpriority=0)


def sync_data(descriptor: int) -> None:
    sync_file(descriptor, times=False)


def claim_space(descriptor: int, size: int) -> None:
    """Give a new, empty file `size` bytes of disk, so that later writes cannot run out."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in _NO_ALLOCATION:
                raise
    lock = threading.Lock()
    for start, stop in ranges(0, size, PIECE):
        write_fully(descriptor, start, bytes(stop - start), lock)
