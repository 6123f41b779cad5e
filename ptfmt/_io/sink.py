"""Byte sinks: a path that is replaced atomically, or a stream."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, TypeVar

from .._limits import GiB
from .names import temporary_name
from .replacing import replace_file
from .source import open_descriptor
from .threads import PIECE, ranges

_S = TypeVar("_S", bound="Sink")
_MAX_WRITE = 1 * GiB  # macOS and Windows refuse a write of 2 GiB, where Linux shortens it
_ACL = "system.posix_acl_access"
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_MOUNT_ADVICE = (
    "if this is a mount that takes only writes in order and no renaming, as those of object stores "
    "do, save to a file object from open(path, 'wb'), or save elsewhere and copy the file"
)


class Sink:
    """Somewhere to write. As a context manager it commits on success and discards otherwise."""

    name: str  # for messages
    positional = False  # whether writes may come in any order, from several threads

    def expect(self, size: int) -> None:
        """Say, before the first write, about how long the file will be. A `Writer` cannot."""

    def buffer_at(self, offset: int, size: int) -> memoryview | None:
        """Memory from which `write_at` takes these bytes without a copy, if there is any."""
        return None

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of `data`. Bytes that are passed over read as zeros."""
        raise NotImplementedError

    def write_parts(self, offset: int, parts: Sequence[Any]) -> None:
        """Write up to 1,024 buffers of bytes end to end, without joining them if there is a way."""
        self.write_at(offset, b"".join(parts))

    def commit(self) -> None:
        raise NotImplementedError

    def discard(self) -> None:
        raise NotImplementedError

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if kind is None:
                self.commit()
        finally:
            self.discard()  # nothing is left to discard after a commit that worked


class AtomicFileSink(Sink):
    """Writes beside the target and renames over it, so the path never holds part of a file.

    The old file is never truncated, which keeps its readers and memory maps valid. The new
    one gets its permissions, or those of the file `like`.
    """

    positional = True
    _descriptor: int | None = None
    _temporary: str | None = None

    def __init__(self, path: str, fsync: bool | None, like: str | None = None) -> None:
        self.name = path
        self._target = os.path.realpath(path)  # a symlink stays; what it points to is replaced
        self._like = like
        self._fsync = fsync
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __del__(self) -> None:
        # For a sink that was never left: dropped, or interrupted on the way out of its `with`.
        if self._temporary is not None and self._process == os.getpid():
            self.discard()

    def __enter__(self) -> AtomicFileSink:
        try:
            with self._named_in_errors():
                self._create()
        except BaseException:
            self.discard()
            raise
        return self

    def _create(self) -> None:
        old = _status_or_none(self._target)
        if old is not None:
            check_writable(self._target, self.name)
        if self._fsync is None:
            self._fsync = old is not None
        if self._like is not None:
            old = os.stat(self._like)
        folder, base = os.path.split(self._target)
        self._temporary = os.path.join(folder, temporary_name(base))
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        try:
            self._descriptor = open_descriptor(self._temporary, flags, 0o600 if old else 0o666)
        except FileExistsError:
            self._temporary = None  # someone else made it, so it must not be removed
            raise
        if old is not None:
            _copy_permissions(self._like or self._target, old, self._temporary)

    @contextlib.contextmanager
    def _named_in_errors(self, *refusals: int) -> Iterator[None]:
        """The caller knows the target's name, not a descriptor or the temporary file's.

        `refusals` are further error numbers by which a mount may say that it lacks the call.
        """
        try:
            yield
        except OSError as error:
            if error.errno is not None:
                error.filename = self.name
                del error.filename2
            if error.errno in _NOT_OFFERED or error.errno in refusals:
                error.strerror = f"{error.strerror} ({_MOUNT_ADVICE})"
            raise

    def fileno(self) -> int:
        if self._descriptor is None:
            raise ValueError("the file is not open for writing")
        return self._descriptor

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        with self._named_in_errors(errno.ESPIPE):
            write_fully(self.fileno(), offset, data, self._lock)

    def write_parts(self, offset: int, parts: Sequence[Any]) -> None:
        count = 0
        if hasattr(os, "pwritev"):
            with self._named_in_errors(errno.ESPIPE):
                count = os.pwritev(self.fileno(), parts, offset)
        if count < sum(map(len, parts)):
            self.write_at(offset + count, memoryview(b"".join(parts))[count:])

    def commit(self) -> None:
        descriptor = self.fileno()
        with self._named_in_errors():
            if self._fsync:
                sync_file(descriptor)
            self._descriptor = None
            os.close(descriptor)  # a network file system may report a full disk only here
        with self._named_in_errors(errno.EPERM, errno.EXDEV):
            replace_file(str(self._temporary), self._target)
        self._temporary = None
        if self._fsync:
            sync_folder(os.path.dirname(self._target))

    def discard(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        try:
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        finally:
            if self._temporary is not None:
                with contextlib.suppress(OSError):
                    os.unlink(self._temporary)
                self._temporary = None


class StreamSink(Sink):
    """An object with `write`, filled from where it stands."""

    def __init__(self, file: Any, name: str, *, fsync: bool = False, own: bool = False) -> None:
        self.name = name
        self._file = file
        self._fsync = fsync
        self._own = own
        self._position = 0
        # Other objects may keep what they are given, and our buffers are used again.
        self._takes_views = type(file) in (io.FileIO, io.BufferedWriter, io.BytesIO)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        if offset > self._position:
            self._skip(offset - self._position)
        self._write(data)
        self._position = offset + len(data)

    def _write(self, data: bytes | memoryview) -> None:
        while data:
            count = self._file.write(data if self._takes_views else bytes(data))
            if count is None and not isinstance(self._file, io.RawIOBase):
                return  # a home-made `write` that returns nothing
            if not count:
                raise BlockingIOError(errno.EAGAIN, "the stream took no bytes", self.name)
            data = memoryview(data)[count:]

    def _skip(self, count: int) -> None:
        if self._can_leave_holes():
            self._file.seek(count, io.SEEK_CUR)
        else:
            for start, stop in ranges(0, count, PIECE):
                self._write(bytes(stop - start))

    def _can_leave_holes(self) -> bool:
        """Seeking leaves zeros only past the end of a file that is not in append mode."""
        file = self._file
        if type(file) is io.BytesIO:
            return file.tell() >= file.getbuffer().nbytes
        if not isinstance(getattr(file, "raw", file), io.FileIO) or not file.seekable():
            return False
        file.flush()
        status = os.fstat(file.fileno())
        at_end = stat.S_ISREG(status.st_mode) and file.tell() >= status.st_size
        return at_end and not _appends(file)

    def commit(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
        if self._fsync:
            try:
                descriptor = self._file.fileno()
            except (AttributeError, io.UnsupportedOperation):
                return
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                sync_file(descriptor)

    def discard(self) -> None:
        if self._own:
            self._file.close()


def is_replaceable(path: str) -> bool:
    """False for a device, a pipe, or a file with no name that `/dev/fd` leads to.

    Those are written in place, so any doubt raises: `os.path.isfile` would answer it with False.
    """
    status = _status_or_none(path)
    if status is None:
        return True
    if not stat.S_ISREG(status.st_mode):
        return False
    return status.st_nlink > 0 or _status_or_none(os.path.realpath(path)) is not None


def write_fully(
    descriptor: int,
    offset: int,
    data: bytes | memoryview,
    lock: contextlib.AbstractContextManager[Any],
) -> None:
    """A positioned write that goes on after short writes. `lock` stands in for `os.pwrite`."""
    while data:
        part = data if len(data) <= _MAX_WRITE else memoryview(data)[:_MAX_WRITE]
        if hasattr(os, "pwrite"):
            count = os.pwrite(descriptor, part, offset)
        else:
            with lock:
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, part)
        if not count:
            raise OSError(errno.EIO, "the file took no bytes")
        offset += count
        data = memoryview(data)[count:]


def sync_file(descriptor: int, *, times: bool = True) -> None:
    """Wait until the bytes, and with `times` the timestamps too, would survive a loss of power."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's cache.
            return
        except OSError as error:
            if error.errno not in _NOT_OFFERED:  # Network file systems lack it.
                raise
    if times or not hasattr(os, "fdatasync"):
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)


def check_writable(path: str, shown: str) -> None:
    """Refuse to replace an existing file that is read-only. The error calls it `shown`."""
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), shown)


def make_folder_for(path: str) -> None:
    folder = os.path.dirname(path)
    if folder and not os.path.lexists(folder):
        os.makedirs(folder, exist_ok=True)


def sync_folder(folder: str) -> None:
    """Make a new name, or a removal, durable where the platform has a way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows, or a folder that may be written but not listed
        return
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _appends(file: Any) -> bool:
    try:
        import fcntl
    except ImportError:
        return "a" in file.mode
    # A shell's >> sets the flag without Python's knowledge.
    return bool(fcntl.fcntl(file.fileno(), fcntl.F_GETFL) & os.O_APPEND)


def _status_or_none(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _copy_permissions(target: str, old: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    try:
        os.chmod(path, stat.S_IMODE(old.st_mode))
    except OSError as error:  # some file systems have no modes
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS):
            raise
    if hasattr(os, "getxattr"):
        # Without its list, the mode would give the whole group what only some users had.
        with contextlib.suppress(OSError):  # most files have none
            os.setxattr(path, _ACL, os.getxattr(target, _ACL))
