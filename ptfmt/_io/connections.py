"""The fsspec file system behind a URL: making one, sharing it, and reading ranges from it."""

from __future__ import annotations

import errno
import io
import os
import posixpath
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from typing import Any, NamedTuple

from .._errors import UnsupportedError
from .._limits import MiB
from .locations import IDLE_TIMEOUT, Location, as_os_errors, protocols_of, without_secrets
from .replies import IncompleteTransfer, Reply, is_strong, reader_of
from .source import folder_error
from .threads import PIECE, ranges

# These are synchronous, but keep no position or conversation from one call to the next.
_STATELESS = ("memory", "file", "local", "hf", "hdfs", "arrow_hdfs", "webhdfs")
_WRAPPING_OPTIONS = {"fo", "fs", "target_protocol"}
_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, TimeoutError)
_MAX_READ = 256 * MiB  # for stores that give a range as one bytes object
# What the stores of fsspec call the things that change with the bytes.
_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "sha", "CRC")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")
_HINT_KEYS = ("modify", "unique")  # FTP's, whose times may count whole minutes
_SETTLING_TIME = 3  # seconds

_locks: dict[tuple[int, str], threading.RLock] = {}


def import_fsspec() -> Any:
    try:
        import fsspec.core
    except ImportError:
        step = "pip install 'ptfmt[remote]'"
        raise UnsupportedError(f"this URL needs another package: {step}") from None
    return fsspec


def resolve(location: Location, *, fresh: bool = False) -> tuple[Any, str]:
    """The file system and the path in it. fsspec reuses a file system unless `fresh`."""
    if location.process != os.getpid() and _has_connection(location.options):
        raise UnsupportedError(
            "a forked process cannot share the open file or file system in storage_options; "
            "open the checkpoint in each process, or name everything in the URL",
            file=location.name,
        )
    url_to_fs, options = import_fsspec().core.url_to_fs, location.own_options()
    for protocol in location.options.keys() & protocols_of(location.url)[1:]:
        options[protocol] = dict(location.options[protocol])  # fsspec writes into these.
    if fresh:
        options["skip_instance_cache"] = True
    try:
        with as_os_errors(location.name):
            filesystem, path = url_to_fs(location.url, **options)
    except ImportError as error:
        raise UnsupportedError(f"this URL needs another package: {error}") from None
    except ValueError as error:
        # Its words may quote any piece of a URL that it could not take apart.
        cause = f": {without_secrets(str(error))}" if location.url == location.name else ""
        raise UnsupportedError(
            f"fsspec cannot use this URL{cause}",
            file=location.name,
            advice=None if cause else "check its scheme, and percent-encode its password",
        ) from None
    if location.scheme in ("sftp", "ssh"):
        channel = filesystem.ftp.get_channel()
        if channel.closed and not fresh:  # fsspec keeps even a connection that has ended
            return resolve(location, fresh=True)
        channel.settimeout(options.get("timeout", IDLE_TIMEOUT))  # paramiko sets no limit
    return filesystem, path


class Connection:
    """A file system that any thread of one process may use.

    Most synchronous ones have a single socket or file position, so threads take turns. fsspec
    hands the same instance to many callers, and hides it inside chains, so the lock belongs to
    the protocol at the end of the chain and not to the instance.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._resolved: tuple[Any, str] | None = None
        protocols = protocols_of(location.url)
        key = os.getpid(), protocols[-1].replace("ssh", "sftp")
        self._lock: AbstractContextManager[Any] = _locks.setdefault(key, threading.RLock())
        is_plain = len(protocols) == 1 and not location.options.keys() & _WRAPPING_OPTIONS
        with nullcontext() if is_plain else self._lock:  # making a wrapper reads what it wraps
            self._resolved = resolve(location)
        is_safe = self._resolved[0].async_impl or protocols[0] in _STATELESS
        self.parallel = bool(is_plain and is_safe)
        if self.parallel:
            self._lock = nullcontext()

    @contextmanager
    def use(self) -> Iterator[tuple[Any, str]]:
        """The file system and the path, with errors turned into `OSError`."""
        with self._lock, as_os_errors(self._location.name):
            if self._resolved is None:
                self._resolved = resolve(self._location, fresh=True)
            try:
                yield self._resolved
            except BaseException:
                # The next caller might get the rest of this one's answer. An archive that was
                # given as an open file has no such state, and cannot be opened a second time.
                if not self.parallel and "fo" not in self._location.options:
                    self._resolved = None
                raise

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        """The store is asked what it has before the first read, and after each."""
        name = self._location.name
        try:
            with self.use() as (filesystem, path):
                before = _describe(filesystem, path, name) if not start else None
                if before is not None and (stop is None or not before.size):
                    with filesystem.open(path, "rb") as file:
                        chunks = _whole_file(file, filesystem, path, name, before)
                        yield Reply(0, before.size, *before, reader_of(chunks), self.parallel)
                    return
                end = min(stop or 0, start + _MAX_READ)
                if before is not None:
                    end = min(end, before.size or 0)
                data = _read_range(filesystem, path, start, end)
                after = _describe(filesystem, path, name)
        except OSError as error:
            if self.parallel or isinstance(error, _LASTING):
                raise
            # A server may have dropped an idle client, and the next try connects anew.
            raise IncompleteTransfer(error.errno, error.strerror, name) from error
        if before is not None:
            _check_same(before, after, name)
        if len(data) == after.size:  # all that there is, whatever was asked for
            start, end = 0, len(data)
        length = min(end, after.size or 0) - start
        yield Reply(start, length, *(before or after), reader_of(iter([data])), self.parallel)


def _has_connection(options: Mapping[str, Any]) -> bool:
    """Whether options hold an object whose descriptor a fork would share."""
    for value in options.values():
        if isinstance(value, Mapping):
            found = _has_connection(value)
        elif hasattr(value, "cat_file"):
            protocol = value.protocol if isinstance(value.protocol, str) else value.protocol[0]
            found = protocol not in _STATELESS
        else:
            found = hasattr(value, "read") and not isinstance(value, io.BytesIO)
        if found:
            return True
    return False


def forget(filesystem: Any, path: str) -> None:
    """Make the next question about `path` go to the store."""
    filesystem.invalidate_cache(path)
    # adlfs and FTP answer from the parent's listing, and drop only the name that they are given.
    # The Hub drops the parents itself, and would take a repository's owner for a bad path.
    if filesystem.protocol != "hf":
        filesystem.invalidate_cache(path.rstrip("/"))
        filesystem.invalidate_cache(posixpath.dirname(path.rstrip("/")))


def is_file(filesystem: Any, path: str) -> bool:
    """fsspec's own `isfile` and `exists` answer False for any failure."""
    forget(filesystem, path)
    try:
        return bool(filesystem.info(path)["type"] != "directory")
    except FileNotFoundError:
        return False
    except NotImplementedError:
        if type(filesystem).exists is import_fsspec().AbstractFileSystem.exists:
            raise UnsupportedError("this store cannot say whether a file exists") from None
        return bool(filesystem.exists(path))


class _Description(NamedTuple):
    size: int | None
    version: tuple[str, ...]
    pinned: bool


def _describe(filesystem: Any, path: str, name: str) -> _Description:
    forget(filesystem, path)
    entry = filesystem.info(path)
    if entry["type"] == "directory":
        raise folder_error(name)
    return _Description(entry["size"], version_of(entry), _pins(entry))


def _check_same(before: _Description, after: _Description, name: str) -> None:
    if (before.size, before.version) != (after.size, after.version):
        raise OSError(errno.EBUSY, "the file is being changed; try again", name)


def _whole_file(
    file: Any, filesystem: Any, path: str, name: str, before: _Description
) -> Iterator[bytes]:
    """fsspec makes a request for each piece, so they could be of two versions."""
    yield from iter(lambda: file.read(32 * PIECE), b"")
    _check_same(before, _describe(filesystem, path, name), name)


def version_of(entry: Mapping[str, Any]) -> tuple[str, ...]:
    """The fields of a store's entry that change with the file's bytes, most reliable first."""
    keys = (*_TAG_KEYS, *_TIME_KEYS, *_HINT_KEYS)
    return tuple(str(entry[key]) for key in keys if entry.get(key))


def _pins(entry: Mapping[str, Any]) -> bool:
    """Whether an entry's version is sure to differ once the bytes do."""
    if any(is_strong(entry.get(key)) for key in _TAG_KEYS):
        return True
    times = [entry[key] for key in _TIME_KEYS if entry.get(key)]
    return bool(times) and not _may_recur(times[0])


def _may_recur(moment: object) -> bool:
    """Whether a time counts whole seconds, as SFTP's does, and its second may not be over."""
    if isinstance(moment, datetime):
        moment = moment.timestamp()
    if not isinstance(moment, (int, float)):
        return False
    return moment == int(moment) and moment > time.time() - _SETTLING_TIME


def _read_range(filesystem: Any, path: str, start: int, stop: int) -> Any:
    from fsspec import AbstractFileSystem

    if type(filesystem).cat_file is not AbstractFileSystem.cat_file or filesystem.async_impl:
        return filesystem.cat_file(path, start=start, end=stop)
    with filesystem.open(path, "rb", cache_type="none") as file:  # or it reads megabytes ahead
        if hasattr(file, "readv"):  # SFTP, whose `read` waits for each 32 KiB in turn
            return b"".join(file.readv([(a, b - a) for a, b in ranges(start, stop, PIECE)]))
        file.seek(start)
        return file.read(stop - start)
