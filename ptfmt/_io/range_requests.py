"""Asking a server for a range of bytes, and learning what it really sent.

fsspec's own reads drop the status and the headers, so they cannot tell a range from the whole
file, or one version from the next. For HTTP and S3 its sessions are used directly instead.
"""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from .._limits import MiB
from .connections import Connection, as_os_errors, forget
from .threads import PIECE, ranges

_MAX_READ = 256 * MiB  # for stores that give a range as one bytes object
# What the stores of fsspec call the things that change with the bytes.
_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "sha", "CRC")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")
_HINT_KEYS = ("modify", "unique")  # FTP's, whose times may count whole minutes
_SETTLING_TIME = 3  # seconds


class IncompleteTransfer(ConnectionError):
    """A transfer that stopped early. The bytes that did arrive are good."""


class StalledTransfer(IncompleteTransfer, TimeoutError):
    """A transfer that fell silent."""


class Reply(NamedTuple):
    start: int  # where `chunks` begin in the file
    length: int | None  # how many bytes they should add up to
    size: int | None  # of the whole file
    version: Hashable  # differs once the file has changed, if `pinned`
    pinned: bool
    chunks: Iterator[bytes]  # may raise `IncompleteTransfer`
    parallel: bool = True  # whether other threads can make requests meanwhile


RequestRange = Callable[[int, int | None], AbstractContextManager[Reply]]
"""Asks for the bytes from a start to a stop, or to the end."""


@contextmanager
def request_s3(
    filesystem: Any, path: str, name: str, start: int, stop: int | None
) -> Iterator[Reply]:
    bucket, key, version = filesystem.split_path(path)
    if not key or key.endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    wanted = {"Bucket": bucket, "Key": key, "Range": range_header(start, stop), **filesystem.req_kw}
    if version:
        wanted["VersionId"] = version
    try:
        response = run_on_loop(
            filesystem, name, lambda: filesystem._call_s3("get_object", **wanted)
        )
    except FileNotFoundError:
        filesystem.invalidate_cache(path)
        with as_os_errors(name):
            code = errno.EISDIR if filesystem.isdir(path) else errno.ENOENT
        raise OSError(code, os.strerror(code), name) from None
    except OSError as error:
        botos = getattr(error.__context__, "__cause__", None)
        details = getattr(botos, "response", {}).get("Error", {})
        if details.get("Code") != "InvalidRange":
            raise
        yield EMPTY
        return
    try:
        headers = response["ResponseMetadata"]["HTTPHeaders"]
        yield reply_from(headers, chunks_from(filesystem, name, response["Body"].read), name)
    finally:
        filesystem.loop.call_soon_threadsafe(response["Body"].close)


@contextmanager
def request_store(
    connection: Connection, name: str, start: int, stop: int | None
) -> Iterator[Reply]:
    """Any other store. It is asked what it has both before the first read and after each."""
    try:
        with connection.use() as (filesystem, path):
            before = _describe(filesystem, path, name) if not start else None
            if before is not None and (stop is None or not before.size):
                with filesystem.open(path, "rb") as file:
                    chunks = _whole_file(file, filesystem, path, name, before)
                    yield Reply(0, before.size, *before, chunks, connection.parallel)
                return
            end = min(stop or 0, start + _MAX_READ)
            if before is not None:
                end = min(end, before.size or 0)
            data = _read_range(filesystem, path, start, end)
            after = _describe(filesystem, path, name)
    except ConnectionResetError as error:  # as when a server drops an idle client
        raise IncompleteTransfer(error.errno, error.strerror, name) from error
    if before is not None:
        _check_same(before, after, name)
    if len(data) == after.size:  # all that there is, whatever was asked for
        start, end = 0, len(data)
    length = min(end, after.size or 0) - start
    yield Reply(start, length, *(before or after), iter([data]), connection.parallel)


class _Description(NamedTuple):
    size: int | None
    version: tuple[str, ...]
    pinned: bool


def _describe(filesystem: Any, path: str, name: str) -> _Description:
    forget(filesystem, path)
    entry = filesystem.info(path)
    if entry["type"] == "directory":
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), name)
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
    if any(_is_strong(entry.get(key)) for key in _TAG_KEYS):
        return True
    times = [entry[key] for key in _TIME_KEYS if entry.get(key)]
    return bool(times) and not _may_recur(times[0])


def _is_strong(tag: object) -> bool:
    """A weak ETag promises the same meaning, not the same bytes (RFC 9110, 8.8.1)."""
    return bool(tag) and not str(tag).startswith(("W/", "w/"))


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


EMPTY = Reply(0, 0, 0, None, True, iter(()))


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def reply_from(headers: Mapping[str, str], chunks: Iterator[bytes], name: str) -> Reply:
    declared, extent = headers.get("content-length", ""), headers.get("content-range")
    length = int(declared) if re.fullmatch("[0-9]{1,19}", declared) else None
    tag = headers.get("etag")
    validator = tag if _is_strong(tag) else (tag, headers.get("last-modified"))
    version = (validator, headers.get("content-encoding"))
    pinned = _is_strong(tag) or _has_settled(headers)
    if extent is None:
        return Reply(0, length, length, version, pinned, chunks)
    found = re.fullmatch(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", extent.strip(), re.ASCII)
    if found:
        start = int(found[1])
        range_length = int(found[2]) + 1 - start
        size = None if found[3] == "*" else int(found[3])
        if length in (None, range_length):
            return Reply(start, range_length, size, version, pinned, chunks)
    raise OSError(errno.EPROTO, "the server's reply contradicts its own Content-Range", name)


def _has_settled(headers: Mapping[str, str]) -> bool:
    """A time counts whole seconds, so it tells versions apart only once its second is over."""
    try:
        changed, now = (parsedate_to_datetime(headers[key]) for key in ("last-modified", "date"))
        return changed < now
    except (KeyError, TypeError, ValueError, OverflowError):
        return False


def chunks_from(filesystem: Any, name: str, read: Callable[[int], Any]) -> Iterator[bytes]:
    try:
        while chunk := run_on_loop(filesystem, name, lambda: read(PIECE)):
            yield chunk
    except TimeoutError as error:
        raise StalledTransfer(error.errno, error.strerror, name) from error
    except OSError as error:
        raise IncompleteTransfer(
            errno.EIO, f"the transfer broke off ({error.strerror})", name
        ) from error


def run_on_loop(filesystem: Any, name: str, start: Callable[[], Any]) -> Any:
    """Await `start()` on fsspec's loop."""
    from fsspec.asyn import sync

    async def run() -> Any:
        return await start()

    with as_os_errors(name):
        return sync(filesystem.loop, run)
