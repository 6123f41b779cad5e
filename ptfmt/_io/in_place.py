"""A file that several processes write into where it lies, and the calls that go with that."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterable

from .._errors import Advice, CorruptError, UnsupportedError
from .opening import path_of
from .sink import is_replaceable, sync_file, write_fully
from .source import FileSource, open_descriptor
from .threads import PIECE, SPAN, ranges

_NO_ALLOCATION = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ESTALE)


class SharedFile(FileSource):
    """A file that is open for writing, here and elsewhere. It closes when it is dropped."""

    writable = True

    def __init__(self, path: str, name: str) -> None:
        super().__init__(open_descriptor(path, os.O_RDWR), name, path)

    def holds(self, offset: int, data: bytes) -> bool:
        """Whether these bytes are at `offset` now."""
        try:
            return self.read(offset, len(data)) == data
        except CorruptError:  # it was cut short
            return False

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

    def write_ahead(self, offset: int, data: memoryview) -> None:
        """`write_at`, which now and then has the disk start on what came before, for `sync`."""
        self.write_at(offset, data)
        stop = (offset + len(data)) // SPAN * SPAN
        # Linux takes this advice by writing dirty pages, and keeps those that are on their way.
        if offset < stop and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.fileno(), stop - SPAN, SPAN, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        sync_data(self.fileno())


class AbsentIsFine:
    """Suppress the errors that say a path is not there, and those with the given numbers.

    It is a class because, on Python 3.13, a generator that swallows an error leaves a cycle
    through its callers' frames, which keeps their arrays alive.
    """

    def __init__(self, *others: int) -> None:
        self._numbers = _ABSENT + others

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and error.errno in self._numbers


def status_of(path: str) -> os.stat_result | None:
    """None if there is no such file."""
    try:
        return os.stat(path)
    except ValueError:  # a name with a null
        return None
    except OSError as error:
        if error.errno in (*_ABSENT, errno.EINVAL):  # Windows calls a name with a "*" invalid.
            return None
        raise


def local_path(f: object) -> str:
    """The path in `f`, which must name a regular file or nothing yet."""
    path = path_of(f)
    if path is not None and (not os.path.basename(path) or os.path.isdir(path)):
        cause = "this is a folder; give the name that the skeleton was made with"
        raise IsADirectoryError(errno.EISDIR, cause, path)
    if path is None or "://" in path or not is_replaceable(path):
        raise UnsupportedError(
            "a skeleton is filled in place, so it needs the path of a local file",
            advice=Advice("for a stream or a URL, use ptfmt.Writer", "copy it when it is sealed"),
        )
    return path


def written_anew(name: str) -> CorruptError:
    return CorruptError(
        "the skeleton was finalized, replaced or written anew after it was opened, or this "
        "machine does not see it at this path; open it again",
        file=name,
    )


def call_at_end(owner: object, action: Callable[[], None]) -> None:
    """Call `action` when `owner` is collected, or else when this process ends in good order."""
    from multiprocessing.util import Finalize  # a pool's workers run these, but not atexit's

    Finalize(owner, action, exitpriority=0)


def revalidate(path: str) -> None:
    """Opening a file makes a network file system drop the pages that are out of date."""
    with AbsentIsFine():
        os.close(open_descriptor(path, os.O_RDONLY))


def names_in(folder: str) -> list[str]:
    with AbsentIsFine(errno.EINVAL):  # as wine says of a file that is no folder
        return os.listdir(folder)
    return []


def remove_if_empty(folder: str) -> None:
    with AbsentIsFine(errno.ENOTEMPTY, errno.EEXIST, errno.EROFS):
        os.rmdir(folder)


def sync_path(path: str) -> None:
    with contextlib.closing(SharedFile(path, path)) as file:
        file.sync()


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
