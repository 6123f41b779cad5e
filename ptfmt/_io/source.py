"""Byte sources: anything of a known size that can be read at any offset, from any thread."""

from __future__ import annotations

import io
import itertools
import os
import stat
import threading
from operator import attrgetter
from typing import IO, TYPE_CHECKING, Any

from .._errors import CorruptError, UnsupportedError
from .._limits import KiB
from .changes import Excerpt, Stamp, rewritten, shows_a_write
from .forks import call_after_fork
from .maps import map_privately
from .replacing import note_reader
from .threads import PIECE

if TYPE_CHECKING:
    from .._dtypes import Array

_TINY = 32 * KiB  # One read of such a file costs less than one for each of its records.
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


class Source:
    """The base of all sources. A subclass supplies `_fill`."""

    name: str  # for messages
    size: int
    path: str | None = None  # absolute; set only if this source is that whole local file
    start = 0  # where byte 0 lies in the outermost file
    placed = True  # whether the bytes lie there as they are, and were not decompressed
    parallel = False  # whether reading on several threads is faster
    remote = False  # whether each read is a request, to be made sparingly
    pinned = True  # whether the bytes are sure to be those that were there when it was opened
    can_grow = False  # whether `expect_appends` has any effect
    piece = PIECE  # the best size for one read
    gap = 1 * KiB  # unwanted bytes that cost less to read than a second call does
    consumed = 0  # the length of the checkpoint at its start, in a format that others may follow
    writes_seen = 0  # possible writes by others, after which only a record's CRC can vouch for it
    was_written = False  # whether one of them was sure to be a write, and not a `touch`
    closed = False

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes. Nothing is allocated for bytes that are not there."""
        self._check_range(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out`, a flat view of bytes, completely."""
        size = len(out)
        self._check_range(offset, size)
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

    def expect_full_read(self) -> None:
        """Say that all the bytes are about to be read, and the source then closed."""

    def pin(self) -> Source:
        """The same bytes from a source that is `pinned`, which may take copying them all."""
        return self

    def map(self) -> memoryview | None:
        """All the bytes as one copy-on-write map, or None if they cannot be mapped."""
        return None

    def close(self) -> None:
        self.closed = True

    def check_open(self) -> None:
        if self.closed:
            raise closed_error()

    def watch(self, excerpt: Excerpt | None = None) -> None:
        """Note what the bytes are now, so that `check_unchanged` can tell a `touch` from a write.

        `excerpt` is a part that any rewrite would change. Only the first call counts.
        """

    def expect_appends(self, layout: Excerpt) -> None:
        """Say that more saves may follow. `layout` is the part that says where the data lies."""

    def expect_writes(self) -> None:
        """Say that the file is a skeleton, so that writes to it are not a change."""

    def check_unchanged(self) -> None:
        """Raise if the source is closed, or no longer has the bytes that it was opened with.

        Reads from a local file do not ask this themselves. Ask before and after a series of them.
        """
        self.check_open()

    def _fill(self, offset: int, out: memoryview) -> int:
        """Read at least one byte into `out` unless the data has ended; return the count."""
        raise NotImplementedError

    def _check_range(self, offset: int, size: int) -> None:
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

    _is_inherited = False
    _is_settled = False  # whether it has been told to watch the bytes, or to expect writes

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._lock = threading.Lock()
        self.name = name
        file.seek(0, io.SEEK_END)
        self.size = file.tell()
        self._beneath = _file_beneath(file, name)
        call_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._is_inherited = not isinstance(unwrapped(self._file), io.BytesIO)

    def watch(self, excerpt: Excerpt | None = None) -> None:
        if self._beneath is not None:
            self._beneath.watch()
        elif type(self._file) is io.BytesIO and not self._is_settled:
            # The two share their bytes until the caller writes to the original.
            self._file = io.BytesIO(self._file.getvalue())
        self._is_settled = True

    def expect_writes(self) -> None:
        self._is_settled = True
        if self._beneath is not None:
            self._beneath.close()
            self._beneath = None

    def check_unchanged(self) -> None:
        self.check_open()
        if self._beneath is not None:
            self._beneath.check_unchanged()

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
    """A regular file, through a descriptor that this object owns."""

    parallel = hasattr(os, "preadv")
    can_grow = True
    writable = False
    _descriptor: int | None = None
    _map: memoryview | None = None
    _copy = b""  # of a tiny file, for `read` to use until the file may have changed
    _stamp = Stamp(0, 0, 0)  # of the file when it was opened, or last found unchanged
    _excerpt: Excerpt | None = None
    _layouts: frozenset[Excerpt] = frozenset()
    _expects_writes = False
    _was_rewritten = False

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
        self._fingerprint = self._fingerprint_of(status)
        self._stamp = Stamp.of(status)
        call_after_fork(self)
        note_reader(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    @classmethod
    def unopened(cls, path: str, name: str, status: os.stat_result) -> FileSource:
        """The file that had `status`, to be opened at the first read if it still has."""
        source = cls.__new__(cls)
        state = {"name": name, "path": path, "size": status.st_size}
        source.__setstate__({**state, "_fingerprint": cls._fingerprint_of(status)})
        return source

    @staticmethod
    def _fingerprint_of(status: os.stat_result) -> tuple[int, ...]:
        # No device number: it differs between machines that mount one file system.
        return status.st_ino, status.st_size, status.st_mtime_ns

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
        status = os.fstat(descriptor)
        if self._fingerprint_of(status) != self._fingerprint:
            os.close(descriptor)
            raise CorruptError(
                "the file was changed or replaced after this tensor was opened; open it again",
                file=self.name,
            )
        self._stamp = Stamp.of(status)
        return descriptor

    def watch(self, excerpt: Excerpt | None = None) -> None:
        if self._excerpt is None and excerpt is not None:
            self._excerpt = excerpt
        elif self._excerpt is None and not self._expects_writes:
            samples = Excerpt.sampled(self.read, self.size)
            self.check_unchanged()  # Otherwise the samples may be of the new bytes.
            self._excerpt = samples

    def expect_appends(self, layout: Excerpt) -> None:
        self._layouts |= {layout}

    def expect_full_read(self) -> None:
        if self.size <= _TINY:
            self._copy = self.read(0, self.size)

    def expect_writes(self) -> None:
        self._copy = b""
        if not self._expects_writes:
            self._expects_writes, self._excerpt = True, None

    def check_unchanged(self) -> None:
        try:
            with self._lock:  # On Windows, another thread may be replacing the file.
                status = os.fstat(self.fileno())
        finally:
            self.check_open()
        if (status.st_size, status.st_mtime_ns, status.st_ctime_ns) != self._stamp:
            self._examine(status)
        if self._was_rewritten:
            raise rewritten(self.name)

    def _examine(self, status: os.stat_result) -> None:
        """Find out what became of a file whose size or times have moved."""
        self._copy = b""
        before, excerpt = self._stamp, self._excerpt
        if status.st_size < before.size or (excerpt and not excerpt.matches(self.read)):
            self._was_rewritten = True
        elif os.fstat(self.fileno()).st_size > before.size:  # An append moves the times first.
            self._was_rewritten |= not self._keeps_its_layout()
        elif self._expects_writes:
            pass
        elif excerpt is None:
            self._was_rewritten |= status.st_mtime_ns != before.modified
        elif shows_a_write(status, before):
            self._was_rewritten |= not excerpt.lists_crcs
            self.was_written = True
            self.writes_seen += 1
        elif excerpt.lists_crcs and status.st_mtime_ns != before.modified:
            self.writes_seen += 1
        if not self._was_rewritten:
            self._stamp = Stamp.of(status)
            self._fingerprint = self._fingerprint_of(status)

    def _keeps_its_layout(self) -> bool:
        """Samples alone cannot tell, since data that has moved may look the same, as zeros do."""
        excerpt = self._excerpt
        if excerpt is None or self._expects_writes:
            return False
        if excerpt.length == self.size:
            return True
        return bool(self._layouts) and all(part.matches(self.read) for part in self._layouts)

    def read(self, offset: int, size: int) -> bytes:
        # Every record has a header to read, so the usual case takes the shortest way.
        copy = self._copy
        if 0 <= offset < offset + size <= len(copy):
            return copy[offset : offset + size]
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
        self._check_range(offset, (count - 1) * step + length)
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

    def map(self) -> memoryview | None:
        with self._lock:
            descriptor = self.fileno()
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
        if self._descriptor is not None:
            self.check_unchanged()  # After a `touch`, the copy must look for the new times.
        keys = "name", "path", "size", "_fingerprint", "_excerpt", "_expects_writes", "writes_seen"
        return {key: getattr(self, key) for key in (*keys, "_layouts", "was_written")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        call_after_fork(self)
        note_reader(self)


class Window(Source):
    """A stretch of another source. Closing it leaves that source open."""

    def __init__(self, outer: Source, offset: int, size: int, name: str | None = None) -> None:
        outer._check_range(offset, size)
        self._outer = outer
        self._offset = offset
        self.name = name or outer.name
        self.size = size
        self.start = outer.start + offset
        self.parallel, self.remote = outer.parallel, outer.remote
        self.placed, self.pinned = outer.placed, outer.pinned
        self.piece, self.gap = outer.piece, outer.gap
        self.can_grow = outer.can_grow

    def read(self, offset: int, size: int) -> bytes:
        self._check_range(offset, size)
        return self._outer.read(self._offset + offset, size)

    def read_rows(self, offset: int, step: int, rows: Array) -> None:
        self._check_range(offset, (len(rows) - 1) * step + rows.shape[1])
        self._outer.read_rows(self._offset + offset, step, rows)

    def prefetch(self, start: int, stop: int) -> None:
        self._outer.prefetch(self._offset + max(start, 0), self._offset + min(stop, self.size))

    def _fill(self, offset: int, out: memoryview) -> int:
        self._outer.read_into(self._offset + offset, out)
        return len(out)

    def map(self) -> memoryview | None:
        whole = self._outer.map()
        return None if whole is None else whole[self._offset : self._offset + self.size]

    def check_open(self) -> None:
        self._outer.check_open()

    def watch(self, excerpt: Excerpt | None = None) -> None:
        self._outer.watch()  # An excerpt of this stretch says nothing of the others.

    def expect_appends(self, layout: Excerpt) -> None:
        self._outer.expect_appends(layout.shifted(self._offset))

    def expect_writes(self) -> None:
        if self.size == self._outer.size - self._offset:  # A member of an archive is never filled.
            self._outer.expect_writes()

    def check_unchanged(self) -> None:
        self._outer.check_unchanged()
        if self._outer.was_written:
            raise rewritten(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.placed:
            return Window, (self._outer, self._offset, self.size, self.name)
        # Decompressed bytes are in no file that another process could open.
        return BytesSource, (self.read(0, self.size), self.name), {"placed": False}


def _kind_of(file: Any) -> tuple[str, str]:
    return type(file).__module__, type(file).__name__


def unwrapped(file: Any) -> Any:
    """The file object that does the work of `file`, which is nearly always `file` itself."""
    attribute = _WRAPPERS.get(_kind_of(file))
    return file if attribute is None else getattr(file, attribute, file)


def _file_beneath(file: Any, name: str) -> FileSource | None:
    """The regular file from which an object takes its bytes, if it tells of one."""
    if not hasattr(os, "pread"):  # Any other way of reading would move the object's position.
        return None
    try:
        while _kind_of(file) in _MEMBERS:
            file = attrgetter(_MEMBERS[_kind_of(file)])(file)
        descriptor = unwrapped(file).fileno()
        is_regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return None
    return FileSource(os.dup(descriptor), name) if is_regular else None


def open_descriptor(path: str, flags: int, mode: int = 0o666) -> int:
    return os.open(path, flags | getattr(os, "O_BINARY", 0), mode)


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
