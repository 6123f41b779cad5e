"""Saving to a URL, so that the old object is there until the new one is whole."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable
from typing import Any

from .._errors import UnsupportedError
from .._limits import GiB, MiB
from .connections import S3, WEB, Location, as_os_errors, forget
from .sink import AtomicFileSink, Sink, StreamSink

# Stores whose `mv` replaces a file in one step, and those whose `put_file` does.
_RENAMING = ("ftp", "sftp", "ssh", "memory", "local")
_ATOMIC = ("gs", "gcs", "az", "abfs", "abfss")

_MAX_PARTS = 10_000
_MAX_PART_SIZE = 5 * GiB
_PLANNED_PARTS = 9_000  # the rest are for a file that turns out longer than was said
_GROWTH = 1_000  # with no plan, a part is this fraction of what came before: 5 TiB in 8,000 parts


def open_upload(location: Location, committed: Callable[[], None]) -> Sink:
    """`committed` is called once the store may have the new object."""
    if location.scheme in WEB:
        raise UnsupportedError("HTTP can only be read; save to a path or an object store")
    if location.scheme in S3:
        return _PartsUpload(location, committed)
    if location.scheme == "hf":  # its file object collects the bytes, and commits them on closing
        return _StreamedUpload(location, committed)
    if location.scheme in _RENAMING:
        return _RenamedUpload(location, committed)
    if location.scheme in _ATOMIC:
        return _StagedUpload(location, committed)
    return _DirectUpload(location, committed)


def check_replaceable(location: Location) -> None:
    """Refuse to write over an object where a failed upload could lose it."""
    if location.scheme not in (*S3, "hf", *_RENAMING, *_ATOMIC):
        raise UnsupportedError(
            "this store is not known to replace a file in one step, so a failure could lose it",
            file=location.name,
            advice="write to a new name, or remove the old file first",
        )


def is_file(filesystem: Any, path: str) -> bool:
    """fsspec's own `isfile` and `exists` answer False for any failure."""
    forget(filesystem, path)
    try:
        return bool(filesystem.info(path)["type"] != "directory")
    except FileNotFoundError:
        return False


class _StreamedUpload(StreamSink):
    """For a store that shows an object only once its file is closed."""

    def __init__(self, location: Location, committed: Callable[[], None]) -> None:
        filesystem, path = location.resolve()
        with as_os_errors(location.name):
            file = filesystem.open(path, "wb")
            file.autocommit = False  # or collecting the object would publish what it holds
        super().__init__(file, location.name)
        self._committed = committed
        self._done = False

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        with as_os_errors(self.name):
            super().write_at(offset, data)

    def commit(self) -> None:
        try:
            with as_os_errors(self.name):
                self._file.autocommit = True
                self._file.close()
            self._done = True
        finally:
            self._committed()

    def discard(self) -> None:
        if not self._done:
            self._file.closed = True
            with contextlib.suppress(OSError), as_os_errors(self.name):
                self._file.discard()


class _PartsUpload(_StreamedUpload):
    """S3 takes only so many parts, and each is held in memory, so they are as small as may be."""

    _expected = 0

    def expect(self, size: int) -> None:
        if size > _MAX_PARTS * _MAX_PART_SIZE:
            raise UnsupportedError(
                f"{size:,} bytes are more than S3 takes in one object; write shards", file=self.name
            )
        self._expected = size
        self._raise_part_size(size // _PLANNED_PARTS)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        # Some stores, such as R2, want all parts of one size.
        if offset > self._expected and not getattr(self._file.fs, "fixed_upload_size", False):
            self._raise_part_size(offset // _GROWTH)
        super().write_at(offset, data)

    def _raise_part_size(self, size: int) -> None:
        if size > self._file.blocksize:
            self._file.blocksize = min(-(-size // MiB) * MiB, _MAX_PART_SIZE)


class _StagedUpload(AtomicFileSink):
    """For any other store, where merely opening a path may empty it: a local copy comes first."""

    def __init__(self, location: Location, committed: Callable[[], None]) -> None:
        self._location, self._committed = location, committed
        self._filesystem, self._path = location.resolve(fresh=True)  # no reader shares it
        self._folder = tempfile.TemporaryDirectory(prefix="ptfmt-")
        self._copy = os.path.join(self._folder.name, "upload")
        super().__init__(self._copy, fsync=False)
        self.name = location.name

    def commit(self) -> None:
        super().commit()
        try:
            with as_os_errors(self.name):
                self._send()
        finally:
            self._committed()

    def _send(self) -> None:
        self._filesystem.put_file(self._copy, self._path)

    def discard(self) -> None:
        try:
            super().discard()
        finally:
            self._folder.cleanup()


class _RenamedUpload(_StagedUpload):
    """The copy is sent under another name, since `put_file` keeps whatever it had sent."""

    def _send(self) -> None:
        filesystem = self._filesystem
        if filesystem.isdir(self._path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
        folder, slash, _ = self._path.rpartition("/")
        temporary = f"{folder}{slash}.{os.urandom(8).hex()}.tmp"
        try:
            filesystem.put_file(self._copy, temporary)
            forget(filesystem, temporary)
            sent, size = filesystem.size(temporary), os.path.getsize(self._copy)
            if sent != size:
                cause = f"the server kept {sent:,} of the {size:,} bytes that it was sent"
                raise OSError(errno.EIO, cause, self.name)
            if self._location.scheme == "memory":  # Its `mv` takes brackets for a pattern.
                filesystem.cp_file(temporary, self._path)
                filesystem.rm_file(temporary)
            else:
                filesystem.mv(temporary, self._path)
        except BaseException:
            # The old connection may be in the middle of a transfer.
            with contextlib.suppress(Exception):
                self._location.resolve(fresh=True)[0].rm_file(temporary)
            raise


class _DirectUpload(_StagedUpload):
    """For a store of which nothing is known. It only takes new names."""

    def __init__(self, location: Location, committed: Callable[[], None]) -> None:
        super().__init__(location, committed)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._folder.cleanup)
            with as_os_errors(self.name):
                if is_file(self._filesystem, self._path):
                    check_replaceable(location)
            on_error.pop_all()

    def _send(self) -> None:
        try:
            super()._send()
        except BaseException:
            with contextlib.suppress(Exception):
                self._filesystem.rm_file(self._path)
            raise
