"""Byte sources: anything of a known size that can be read at any offset, from any thread."""

from __future__ import annotations

import copy
import errno
import io
import itertools
import os
import stat
import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import IO, TYPE_CHECKING, Any

from .._errors import CorruptError, UnsupportedError
from .._limits import KiB
from .forks import call_after_fork
from .maps import map_privately
from .replacing import note_reader
from .threads import PIECE, Progress

if TYPE_CHECKING:
    from .._dtypes import Array
    from .read_ahead import Stretch

_TINY = 32 * KiB  # One read of such a file costs less than one for each of its records.
_TAIL = 256 * KiB  # the directory of a zip with a few thousand records
# Objects that only pass their calls on to a file, and the attribute in which each keeps it.
_WRAPPERS = {
    ("tempfile", "_TemporaryFileWrapper"): "file",
    ("tempfile", "SpooledTemporaryFile"): "_file",
    ("fsspec.implementations.local", "LocalFileOpener"): "f",
}
# Members of archives, and the attributes that lead to the archive's own file object.
_MEMBERS = {
    ("tarfile", "ExFileObject"): "raw.fileobj",
    ("zipfile", "ZipExtFile"): "_fileobj._file",
}

Maps = dict[Any, memoryview | None]
"""The maps that one caller has for itself, so that nobody else sees what it writes to them."""


class Source:
    """The base of all sources. A subclass supplies `_fill`."""

    name: str  # for messages
    size: int
    path: str | None = None  # absolute; set only if this source is that whole local file
    start = 0  # where byte 0 lies in the outermost file
    placed = True  # whether the bytes lie there as they are, and were not decompressed
    parallel = False  # whether reading on several threads is faster
    remote = False  # whether each read is a request, to be made sparingly
    reads_ahead = False  # whether a step back may make it fetch megabytes again
    commits: dict[str, str] | None = None  # on the hub, those that its revision stood for
    pinned = True  # whether the bytes are sure to be those that were there when it was opened
    piece = PIECE  # the best size for one read
    gap = 1 * KiB  # unwanted bytes that cost less to read than a second call does
    consumed = 0  # the length of the checkpoint at its start, in a format that others may follow
    record: Any = None  # the storage in an outer archive whose checksum covers these bytes
    closed = False

    # Only those of the `outermost` source count.
    progress: Progress | None = None  # for the check that comes before a partial read
    shared = 0  # how many callers have allowed its path or URL to be pickled

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes. Nothing is allocated for bytes that are not there."""
        self.check_range(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out`, a flat view of bytes, completely."""
        size = len(out)
        self.check_range(offset, size)
        done = 0
        while done < size:
            count = self._fill(offset + done, out[done:] if done else out)
            if not count:
                raise CorruptError(
                    f"the file ends at byte {offset + done:,}, but had {self.size:,} bytes when "
                    "it was opened; it was cut short or rewritten while in use",
                    file=self.name,
                )
            done += count

    def read_rows(self, offset: int, step: int, rows: Array) -> None:
        """Fill each row of a matrix of bytes: the first from `offset`, and each `step` further."""
        for number, row in enumerate(rows):
            self.read_into(offset + number * step, row.data)

    def prefetch(self, start: int, stop: int) -> None:
        """Say that `read` is about to ask for parts of this stretch."""

    def expecting(self, start: int, stop: int, *, gap: int = 0) -> AbstractContextManager[None]:
        """Say that this thread is about to read all of a stretch, in order.

        If it begins within `gap` of where the last one ended, more are likely to follow.
        """
        return nullcontext()

    def stretch(self, start: int, stop: int, step: int = 0) -> Stretch:
        """What a `FetchPlan` must fetch for these bytes of a source that is `remote`."""
        raise NotImplementedError

    def expect_full_read(self) -> None:
        """Say that all the bytes are about to be read, and the source then closed."""

    def pin(self) -> Source:
        """The same bytes from a source that is `pinned`, which may take copying them all."""
        return self

    def map(self, own: Maps | None) -> memoryview | None:
        """All the bytes as one copy-on-write map, or None if they cannot be mapped."""
        return None

    def close(self) -> None:
        self.closed = True

    def check_open(self) -> None:
        if self.closed:
            raise closed_error()

    @property
    def outermost(self) -> Source:
        """The source that this one is a stretch of, or else itself."""
        return self

    def expect_writes(self) -> None:
        """Say that the file is a skeleton, so that writes to it are not a change."""

    def stamp(self) -> Hashable:
        """None until the file's size or modification time moves, and then new at each move.

        It raises if the source is closed. Reads do not ask it themselves.
        """
        self.check_open()
        return None

    def check_unchanged(self) -> None:
        if self.stamp() is not None:
            raise changed_error(self.name)

    def check_not_replaced(self) -> None:
        """Raise if a local file's path has come to lead to other bytes than it was opened on."""

    def _fill(self, offset: int, out: memoryview) -> int:
        """Read at least one byte into `out` unless the data has ended; return the count."""
        raise NotImplementedError

    def check_range(self, offset: int, size: int) -> None:
        self.check_open()
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CorruptError(
                f"{size:,} bytes are needed at offset {offset:,}, but there are only "
                f"{self.size:,} in all; the file is cut short or damaged",
                file=self.name,
            )


class BytesSource(Source):
    """Bytes in memory, which are not copied."""

    parallel = True
    shared = 1  # It is pickled as its bytes, which give nothing away.

    def __init__(self, data: bytes | bytearray | memoryview, name: str = "<bytes>") -> None:
        view = memoryview(data)
        self._data = view.cast("B") if view.c_contiguous and view else memoryview(bytes(view))
        self.name = name
        self.size = len(self._data)

    def _fill(self, offset: int, out: memoryview) -> int:
        out[:] = self._data[offset : offset + len(out)]
        return len(out)

    def __reduce__(self) -> tuple[Any, ...]:
        return BytesSource, (bytes(self._data), self.name), {"placed": self.placed}


class ObjectSource(Source):
    """A seekable binary file object, which stays the caller's to close.

    Unless it is in memory, only the process that opened it may read it: a forked child would share
    its position or its connection, and no lock reaches across processes.
    """

    shared = 1  # It cannot be pickled at all, and says why.
    _is_inherited = False
    _tail = b""

    def __init__(self, file: IO[bytes], name: str) -> None:
        # A copy shares the bytes of a BytesIO until the caller writes to the original.
        self._file: IO[bytes] = io.BytesIO(file.getvalue()) if type(file) is io.BytesIO else file
        self._lock = threading.Lock()
        self.name = name
        file.seek(0, io.SEEK_END)
        self.size = file.tell()
        self._beneath = _file_beneath(file, name)
        call_after_fork(self)
        self.reads_ahead = self._beneath is None and not isinstance(unwrapped(file), io.BytesIO)
        if self.reads_ahead and hasattr(file, "blocksize"):  # as those of fsspec have
            # Otherwise it would fetch its first block twice: before a zip's directory, and after.
            self._tail = self.read(max(self.size - _TAIL, 0), min(self.size, _TAIL))

    def read(self, offset: int, size: int) -> bytes:
        self.check_range(offset, size)
        start = offset - (self.size - len(self._tail))
        return self._tail[start : start + size] if start >= 0 else super().read(offset, size)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._is_inherited = not isinstance(unwrapped(self._file), io.BytesIO)

    def expect_writes(self) -> None:
        if self._beneath is not None:
            self._beneath.expect_writes()

    def stamp(self) -> Hashable:
        self.check_open()
        return None if self._beneath is None else self._beneath.stamp()

    def close(self) -> None:
        self.closed = True
        if self._beneath is not None:
            self._beneath.close()

    def _fill(self, offset: int, out: memoryview) -> int:
        if self._is_inherited:
            raise UnsupportedError(
                "a forked process cannot read through its parent's file object, as the two would "
                "share one position",
                advice="open the checkpoint by its path or URL, or open it anew in each worker",
                file=self.name,
            )
        with self._lock:
            self._file.seek(offset)
            if isinstance(self._file, (io.BytesIO, io.BufferedReader, io.FileIO)):
                return self._file.readinto(out) or 0
            data = self._file.read(min(len(out), self.piece))
        out[: len(data)] = data
        return len(data)

    def __reduce__(self) -> tuple[Any, ...]:
        raise _not_picklable(self.name)


class FileSource(Source):
    """A regular file, through a descriptor that this object owns.

    Only its size and modification time say whether it has changed. Inode numbers would not do,
    since machines that mount one file system through FUSE differ in them.
    """

    parallel = hasattr(os, "preadv")
    writable = False
    _descriptor: int | None = None
    _map: memoryview | None = None
    _copy = b""  # of a tiny file, for `read` to use until the file changes
    _moves = 0  # how often its size or time was seen to have moved
    _expects_writes = False
    _is_unread = False  # whether it was only seen in its folder, and has yet to be opened

    def __init__(
        self,
        descriptor: int,
        name: str,
        path: str | None = None,
        status: os.stat_result | None = None,
    ) -> None:
        self._descriptor = descriptor
        self._lock = threading.RLock()
        self.name = name
        self.path = path
        status = status or os.fstat(descriptor)
        self.size = status.st_size
        self._inode = status.st_ino  # by which `replacing` finds the readers of a file
        self._seen = _marks_of(status)
        call_after_fork(self)
        note_reader(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    @classmethod
    def unopened(cls, path: str, name: str, status: os.stat_result) -> FileSource:
        """The file that had `status`, to be opened at the first read if it still has."""
        source = cls.__new__(cls)
        state = {"name": name, "path": path, "size": status.st_size, "_is_unread": True}
        state |= {"_inode": status.st_ino, "_seen": _marks_of(status)}
        source.__setstate__(state)
        return source

    def fileno(self) -> int:
        """The descriptor. A copy sent to another process opens its own at the first read."""
        descriptor = self._descriptor
        if descriptor is None:
            with self._lock:
                self.check_open()
                if self._descriptor is None:
                    self._descriptor = self._reopen()
                descriptor = self._descriptor
        return descriptor

    def _reopen(self) -> int:
        descriptor = open_descriptor(str(self.path), os.O_RDONLY)
        # No checksum of it is known yet, so nothing else could tell it from a newer file.
        if self._is_unread and _marks_of(os.fstat(descriptor)) != self._seen:
            os.close(descriptor)
            raise changed_error(self.name)
        return descriptor

    def expect_full_read(self) -> None:
        if self.size <= _TINY:
            self._copy = self.read(0, self.size)

    def expect_writes(self) -> None:
        self._copy = b""
        self._expects_writes = True

    def stamp(self) -> Hashable:
        try:
            with self._lock:  # On Windows, another thread may be replacing the file.
                marks = _marks_of(self._status())
                if self._expects_writes:
                    return None if marks[0] == self.size else marks
                if marks != self._seen:
                    self._seen, self._copy = marks, b""
                    self._moves += 1
                return (self._moves, marks) if self._moves else None
        finally:
            self.check_open()

    def _status(self) -> os.stat_result:
        return os.fstat(self.fileno())

    def check_not_replaced(self) -> None:
        if self.path is not None and _marks_of(os.stat(self.path)) != self._seen:
            raise changed_error(self.name)

    def read(self, offset: int, size: int) -> bytes:
        # Every record has a header to read, so the usual case takes the shortest way.
        whole = self._copy
        if 0 <= offset < offset + size <= len(whole):
            return whole[offset : offset + size]
        descriptor = self._descriptor
        is_short = 0 <= size <= PIECE and 0 <= offset <= self.size - size
        if is_short and descriptor is not None and hasattr(os, "pread"):
            try:
                data = os.pread(descriptor, size, offset)
            finally:
                self.check_open()
            if len(data) == size:
                return data
        return super().read(offset, size)

    def read_rows(self, offset: int, step: int, rows: Array) -> None:
        # A map of the file would spare the system calls, but kills the process if it is cut short.
        count, length = rows.shape
        self.check_range(offset, (count - 1) * step + length)
        if hasattr(os, "preadv"):
            offsets = itertools.count(offset, step)
            try:
                done = sum(map(os.preadv, itertools.repeat(self.fileno()), zip(rows), offsets))
            finally:
                self.check_open()
            if done == rows.size:
                return
        super().read_rows(offset, step, rows)

    def _fill(self, offset: int, out: memoryview) -> int:
        try:
            if hasattr(os, "preadv"):
                return os.preadv(self.fileno(), (out,), offset)
            if hasattr(os, "pread"):  # It leaves alone the position, which a fork shares.
                data = os.pread(self.fileno(), min(len(out), PIECE), offset)
                out[: len(data)] = data
                return len(data)
            with self._lock, io.FileIO(self.fileno(), closefd=False) as file:
                file.seek(offset)
                return file.readinto(out) or 0
        finally:
            # If another thread closed it meanwhile, the number may have been another file's.
            self.check_open()

    def map(self, own: Maps | None) -> memoryview | None:
        with self._lock:
            descriptor = self.fileno()
            if own is not None:
                if self not in own:
                    own[self] = map_privately(descriptor, self.size)
                return own[self]
            if self._map is None:
                self._map = map_privately(descriptor, self.size)
            return self._map

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._copy = b""
            self._map = None  # arrays that use the map keep it alive
            descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)

    def __getstate__(self) -> dict[str, Any]:
        self.check_open()
        if self.path is None:
            raise _not_picklable(self.name)
        keys = ("name", "path", "size", "shared", "_inode", "_seen", "_moves", "_expects_writes")
        return {key: getattr(self, key) for key in keys}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        call_after_fork(self)
        note_reader(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> FileSource:
        """It has the same file, whatever takes the path later."""
        twin = copy.copy(self)
        with self._lock:
            if self._descriptor is not None:
                twin._descriptor = os.dup(self._descriptor)
        return twin


class Window(Source):
    """A range of another source. Closing it leaves that source open."""

    def __init__(self, outer: Source, offset: int, size: int, name: str | None = None) -> None:
        outer.check_range(offset, size)
        self._outer = outer
        self._offset = offset
        self.name = name or outer.name
        self.size = size
        self.start = outer.start + offset
        self.parallel, self.remote = outer.parallel, outer.remote
        self.reads_ahead = outer.reads_ahead
        self.placed, self.pinned = outer.placed, outer.pinned
        self.piece, self.gap = outer.piece, outer.gap
        self.record = outer.record

    @property
    def outermost(self) -> Source:
        return self._outer.outermost

    def read(self, offset: int, size: int) -> bytes:
        self.check_range(offset, size)
        return self._outer.read(self._offset + offset, size)

    def read_rows(self, offset: int, step: int, rows: Array) -> None:
        self.check_range(offset, (len(rows) - 1) * step + rows.shape[1])
        self._outer.read_rows(self._offset + offset, step, rows)

    def prefetch(self, start: int, stop: int) -> None:
        self._outer.prefetch(self._offset + max(start, 0), self._offset + min(stop, self.size))

    def expecting(self, start: int, stop: int, *, gap: int = 0) -> AbstractContextManager[None]:
        return self._outer.expecting(self._offset + start, self._offset + stop, gap=gap)

    def stretch(self, start: int, stop: int, step: int = 0) -> Stretch:
        return self._outer.stretch(self._offset + start, self._offset + stop, step)

    def _fill(self, offset: int, out: memoryview) -> int:
        self._outer.read_into(self._offset + offset, out)
        return len(out)

    def map(self, own: Maps | None) -> memoryview | None:
        whole = self._outer.map(own)
        return None if whole is None else whole[self._offset : self._offset + self.size]

    def check_open(self) -> None:
        self._outer.check_open()

    def expect_writes(self) -> None:
        if self.size == self._outer.size - self._offset:  # A member of an archive is never filled.
            self._outer.expect_writes()

    def stamp(self) -> Hashable:
        return self._outer.stamp()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.placed:
            return (
                Window,
                (self._outer, self._offset, self.size, self.name),
                {"record": self.record},
            )
        # Decompressed bytes are in no file that another process could open.
        return BytesSource, (self.read(0, self.size), self.name), {"placed": False}


class OwningWindow(Window):
    """All of another source from `start` on, which it closes when it is closed."""

    def __init__(self, outer: Source, start: int = 0) -> None:
        super().__init__(outer, start, outer.size - start)

    def close(self) -> None:
        self._outer.close()


def _marks_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _class_of(file: Any) -> tuple[str, str]:
    return type(file).__module__, type(file).__name__


def unwrapped(file: Any) -> Any:
    """The file object that does the work of `file`, which is nearly always `file` itself."""
    attribute = _WRAPPERS.get(_class_of(file))
    return file if attribute is None else getattr(file, attribute, file)


def _file_beneath(file: Any, name: str) -> FileSource | None:
    """The regular file from which an object takes its bytes, if it tells of one."""
    try:
        while _class_of(file) in _MEMBERS:
            file = attrgetter(_MEMBERS[_class_of(file)])(file)
        descriptor = unwrapped(file).fileno()
        is_regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return None
    return FileSource(os.dup(descriptor), name) if is_regular else None


def open_descriptor(path: str, flags: int, mode: int = 0o666) -> int:
    return os.open(path, flags | getattr(os, "O_BINARY", 0), mode)


def changed_error(name: str | None) -> CorruptError:
    return CorruptError(
        "the file was changed after it was opened, going by its size and modification time",
        advice="open it again; to keep its readers going, write a new file and rename it over "
        "the old one, as ptfmt.save does",
        file=name,
    )


def folder_error(name: str) -> OSError:
    return IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)


def closed_error() -> ValueError:
    return ValueError(
        "the checkpoint is closed; before closing it, finish with its tensors, and wait for any "
        "pool or lazy computation that has them"
    )


def _not_picklable(name: str) -> UnsupportedError:
    return UnsupportedError(
        "a tensor can be pickled only if its checkpoint was opened by path or URL, and was not "
        "copied to a temporary file; open it that way, or send tensor.numpy()",
        file=name,
    )
