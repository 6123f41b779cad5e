"""Asking a server for a range of bytes, and learning what it really sent.

fsspec's own reads drop the status and the headers, so they cannot tell a range from the whole
file, or one version from the next. For HTTP and S3 its sessions are used directly instead.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from ..errors import Error
from ..limits import MiB
from .transfer import PIECE

_IDLE_TIMEOUT = 120  # seconds of silence; a whole request may take any time
_MAX_READ = 256 * MiB  # for stores that give a range as one bytes object
_VERSION_KEYS = (  # what the stores of fsspec call the things that change with the bytes
    *("ETag", "etag", "generation", "blob_id", "md5Hash", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "updated", "created"),
)


class IncompleteTransfer(ConnectionError):
    """A transfer that stopped early. The bytes that did arrive are good."""


class Reply(NamedTuple):
    start: int  # where `chunks` begin in the file
    length: int | None  # how many bytes they should add up to
    size: int | None  # of the whole file
    version: Hashable  # differs once the file has changed, if `pinned`
    pinned: bool
    chunks: Iterator[bytes]  # may raise `IncompleteTransfer`


RequestRange = Callable[[int, int | None], AbstractContextManager[Reply]]
"""Asks for the bytes from a start to a stop, or to the end."""


class WebServer:
    """One URL over HTTP. A redirect is followed once, and again only when its target expires."""

    def __init__(self, filesystem: Any, url: str, name: str) -> None:
        from aiohttp import ClientTimeout

        self._filesystem, self._name = filesystem, name
        options = {"headers": {}, **filesystem.kwargs, "auto_decompress": False}
        if "timeout" not in filesystem.client_kwargs:
            timeout = ClientTimeout(sock_connect=_IDLE_TIMEOUT, sock_read=_IDLE_TIMEOUT)
            options.setdefault("timeout", timeout)
        self._first = self._latest = filesystem.encode_url(url), options

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        filesystem, name, target = self._filesystem, self._name, self._latest
        response = self._get(*target, _range(start, stop))
        if not response.ok and target is not self._first:
            filesystem.loop.call_soon_threadsafe(response.release)
            response = self._get(*self._first, _range(start, stop))
        try:
            if response.status == 416 and not start:
                yield _EMPTY
            elif response.status in (200, 206, 416):
                yield _reply(
                    response.headers, _chunks(filesystem, name, response.content.read), name
                )
            else:
                raise _status_error(response.status, response.reason, name)
        finally:
            filesystem.loop.call_soon_threadsafe(response.release)

    def _get(self, url: Any, options: dict[str, Any], extent: str) -> Any:
        headers = {**options["headers"], "Range": extent, "Accept-Encoding": "identity"}

        async def get() -> Any:
            session = await self._filesystem.set_session()
            return await session.get(url, **{**options, "headers": headers})

        response = _wait(self._filesystem, self._name, get)
        # The target may be another host, which must be sent only what aiohttp let through to it.
        session_wide = self._filesystem.client_kwargs.keys() & {"headers", "auth"}
        if response.history and response.ok and not session_wide:
            kept = {key: options[key] for key in options.keys() - {"auth", "cookies", "params"}}
            self._latest = response.url, {**kept, "headers": dict(response.request_info.headers)}
        return response


@contextmanager
def request_s3(
    filesystem: Any, path: str, name: str, start: int, stop: int | None
) -> Iterator[Reply]:
    bucket, key, version = filesystem.split_path(path)
    if not key or key.endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    wanted = {"Bucket": bucket, "Key": key, "Range": _range(start, stop), **filesystem.req_kw}
    if version:
        wanted["VersionId"] = version
    try:
        response = _wait(filesystem, name, lambda: filesystem._call_s3("get_object", **wanted))
    except FileNotFoundError:
        filesystem.invalidate_cache(path)
        with as_os_errors(name):
            code = errno.EISDIR if filesystem.isdir(path) else errno.ENOENT
        raise OSError(code, os.strerror(code), name) from None
    except OSError as error:
        details = getattr(error.__cause__, "response", {}).get("Error", {})
        if details.get("Code") != "InvalidRange":
            raise
        yield _EMPTY
        return
    try:
        headers = response["ResponseMetadata"]["HTTPHeaders"]
        yield _reply(headers, _chunks(filesystem, name, response["Body"].read), name)
    finally:
        filesystem.loop.call_soon_threadsafe(response["Body"].close)


@contextmanager
def request_store(
    filesystem: Any, path: str, name: str, start: int, stop: int | None
) -> Iterator[Reply]:
    """Any other store. It is asked what it has both before the first read and after each."""

    def describe() -> tuple[int | None, tuple[Any, ...]]:
        filesystem.invalidate_cache(path)
        with as_os_errors(name):
            entry = filesystem.info(path)
        if entry["type"] == "directory":
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        return entry["size"], version_of(entry)

    before = describe() if not start else None
    if before is not None and (stop is None or not before[0]):
        with as_os_errors(name), filesystem.open(path, "rb") as file:
            chunks = iter(lambda: file.read(32 * PIECE), b"")
            yield Reply(0, before[0], *before, bool(before[1]), chunks)
        return
    end = min(stop or 0, start + _MAX_READ)
    if before is not None:
        end = min(end, before[0] or 0)
    with as_os_errors(name):
        data = _read_range(filesystem, path, start, end)
    size, version = describe()
    if before not in (None, (size, version)):
        raise OSError(errno.EBUSY, "the file is being changed; try again", name)
    if len(data) == size:  # all that there is, whatever was asked for
        start, end = 0, len(data)
    yield Reply(start, min(end, size or 0) - start, size, version, bool(version), iter([data]))


def version_of(entry: Mapping[str, Any]) -> tuple[str, ...]:
    """The fields of a store's entry that change with the file's bytes, most reliable first."""
    return tuple(str(entry[key]) for key in _VERSION_KEYS if entry.get(key))


def _read_range(filesystem: Any, path: str, start: int, stop: int) -> Any:
    from fsspec import AbstractFileSystem

    if type(filesystem).cat_file is not AbstractFileSystem.cat_file or filesystem.async_impl:
        return filesystem.cat_file(path, start=start, end=stop)
    with filesystem.open(path, "rb", cache_type="none") as file:  # or it reads megabytes ahead
        file.seek(start)
        return file.read(stop - start)


_EMPTY = Reply(0, 0, 0, None, True, iter(()))


def _range(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def _reply(headers: Mapping[str, str], chunks: Iterator[bytes], name: str) -> Reply:
    declared, extent = headers.get("content-length", ""), headers.get("content-range")
    length = int(declared) if re.fullmatch("[0-9]{1,19}", declared) else None
    validator = headers.get("etag") or headers.get("last-modified")
    version = (validator, headers.get("content-encoding"))
    pinned = bool(headers.get("etag")) or _has_settled(headers)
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


def _status_error(status: int, reason: str | None, name: str) -> OSError:
    answer = f"the server answered {status} {reason or ''}".strip()
    if status in (401, 403):
        step = "log in, or pass a token or headers in storage_options"
        return OSError(errno.EACCES, f"{answer}; {step}", name)
    return OSError(errno.ENOENT if status in (404, 410) else errno.EIO, answer, name)


def _chunks(filesystem: Any, name: str, read: Callable[[int], Any]) -> Iterator[bytes]:
    try:
        while chunk := _wait(filesystem, name, lambda: read(PIECE)):
            yield chunk
    except OSError as error:
        raise IncompleteTransfer(
            errno.EIO, f"the transfer broke off ({error.strerror})", name
        ) from error


def _wait(filesystem: Any, name: str, start: Callable[[], Any]) -> Any:
    """Await `start()` on fsspec's loop."""
    from fsspec.asyn import sync

    async def run() -> Any:
        return await start()

    with as_os_errors(name):
        return sync(filesystem.loop, run)


@contextmanager
def as_os_errors(name: str) -> Iterator[None]:
    """Each store's client has errors of its own, which a caller of ptfmt cannot know."""
    try:
        yield
    except Exception as error:
        if type(error).__module__ == "builtins" or isinstance(error, Error):
            raise
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}", name) from error
