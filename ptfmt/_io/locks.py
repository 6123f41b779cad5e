"""A lock between processes, which ends with its holder and leaves no file behind."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator

from .in_place import AbsentIsFine, remove_if_empty
from .source import open_descriptor

_NO_LOCKS = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_PAUSE = 0.02  # seconds between attempts at the lock
_MAX_RETRIES = 100  # at opening its file


@contextlib.contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Hold a lock on this name. Its folder is made if need be, and removed if it is left empty.

    Where the folder cannot be written to there is no lock, and nothing for one to protect.
    """
    descriptor = None
    with AbsentIsFine(*_READ_ONLY):
        while (descriptor := _take(path)) is None:
            time.sleep(_PAUSE)
    try:
        yield
    finally:
        if descriptor is not None:
            _release(path, descriptor)


def _take(path: str) -> int | None:
    """The descriptor that holds the lock, or None if another has it or is just giving it up."""
    descriptor = _open(path)
    with contextlib.ExitStack() as unless_held, AbsentIsFine():
        unless_held.callback(os.close, descriptor)
        if _try_lock(descriptor) and _is_at(descriptor, path):
            unless_held.pop_all()
            return descriptor
    return None


def _open(path: str) -> int:
    """The last holder may be removing the file and its folder, which fails one attempt only.

    The same errors can last, as for a broken link, or on Windows for a file in the folder's place.
    """

    def attempt() -> int:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        return open_descriptor(path, os.O_RDWR | os.O_CREAT)

    for _ in range(_MAX_RETRIES):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return attempt()
    return attempt()


def _is_at(descriptor: int, path: str) -> bool:
    """The last holder may have removed the file meanwhile. Some mounts count no links."""
    status = os.fstat(descriptor)
    return status.st_nlink > 0 or os.path.samestat(status, os.stat(path))


def _release(path: str, descriptor: int) -> None:
    """The file goes while it is still locked. Windows removes only one that nobody has open."""
    try:
        if sys.platform != "win32":
            with AbsentIsFine(*_READ_ONLY):
                os.unlink(path)
    finally:
        os.close(descriptor)
    with AbsentIsFine(*_READ_ONLY):
        if sys.platform == "win32":
            os.unlink(path)
        remove_if_empty(os.path.dirname(path))


def _try_lock(descriptor: int) -> bool:
    """False if another has the lock. A file system that has no locks cannot keep anyone out."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        elif sys.platform != "emscripten":
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except ImportError:
        return True
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True
