"""URLs as files, folders and sinks, through the fsspec file systems behind them.

No sink here touches the old object unless the new one is complete.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from ..errors import UnsupportedError
from .folders import Files
from .range_requests import (
    RequestRange,
    WebServer,
    as_os_errors,
    request_s3,
    request_store,
    version_of,
)
from .remote import open_remote, replaced
from .sink import AtomicFileSink, Sink, StreamSink
from .source import Source

_WEB = ("http", "https")
_S3 = ("s3", "s3a")


class Address(NamedTuple):
    """A URL and its options. It holds no connection, so it can be sent to another process."""

    url: str
    name: str  # for messages
    options: dict[str, Any]

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0].lower()

    def resolve(self) -> tuple[Any, str]:
        """The file system, which fsspec keeps for each process, and the path in it."""
        try:
            from fsspec.core import url_to_fs

            filesystem, path = url_to_fs(self.url, **self.options)
        except ImportError as error:
            lacking = error.name == "fsspec" or self.scheme in _WEB
            step = "pip install 'ptfmt[remote]'" if lacking else str(error)
            raise UnsupportedError(f"this URL needs another package: {step}") from None
        except ValueError as error:
            raise UnsupportedError(f"fsspec cannot use this URL: {error}") from None
        return filesystem, path

    def requester(self) -> RequestRange:
        if self.scheme == "hf":
            return self._on_the_hub().requester()
        if self.scheme in _WEB:
            return WebServer(*self.resolve(), self.name).request
        request = request_s3 if self.scheme in _S3 else request_store
        return partial(request, *self.resolve(), self.name)

    def _on_the_hub(self) -> Address:
        """The web address of a file at Hugging Face, whose API allows too few calls for reads."""
        from urllib.request import getproxies

        hub, path = self.resolve()
        from huggingface_hub.utils import build_hf_headers

        with as_os_errors(self.name):
            if hub.isdir(path):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
            url, headers = hub.url(path), build_hf_headers(token=hub.token)
        session = {"trust_env": bool(getproxies())}  # as Hugging Face's own client does
        return Address(url, self.name, {"headers": headers, "client_kwargs": session})

    def open(self) -> Source:
        return open_remote(self)

    def files(self) -> Files:
        return _UnlistedFiles(self) if self.scheme in _WEB else _ListedFiles(self)

    def sink(self) -> Sink:
        if self.scheme in _WEB:
            raise UnsupportedError("HTTP can only be read; save to a path or an object store")
        upload = StreamedUpload if self.scheme in _S3 else StagedUpload
        return upload(*self.resolve(), self.name)

    def __truediv__(self, name: str) -> Address:
        """A file in this folder. A query, which may hold a token, is kept."""
        folder, suffix = _without_suffix(self.url)
        part = quote(name, errors="surrogateescape") if self.scheme in _WEB else name
        shown = f"{self.name.rstrip('/')}/{name}"
        if not folder.endswith("/"):
            folder += "/"
        return Address(folder + part + suffix, shown, self.options)


def split_url(url: str) -> tuple[str, str]:
    """The URL of the folder, and the name in it."""
    path, suffix = _without_suffix(url)
    cut = path.rfind("/") + 1
    return path[:cut] + suffix, path[cut:]


def _without_suffix(url: str) -> tuple[str, str]:
    """Split the path from a query, or from the outer URL in a chain such as zip://a::s3://b."""
    scheme = url.partition("://")[0]
    suffix = r"\?" if scheme.lower() in _WEB else r"::(?=\w+(?:://|::))"
    found = re.compile(suffix).search(url, len(scheme))
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


class _UnlistedFiles(Files):
    """A folder that can only be asked for each name, as over HTTP.

    A file that is replaced once `size` has seen it can no longer be opened, or a model could be
    made of the shards of two versions.
    """

    remote = True

    def __init__(self, folder: Address) -> None:
        self.name = folder.name
        self._folder = folder
        self._sizes: dict[str, int | None] = {}
        self._versions: dict[str, Hashable] = {}

    def names(self, below: str) -> Iterator[str]:
        raise UnsupportedError("a folder cannot be listed over HTTP; give the URL of a file")

    def size(self, name: str) -> int | None:
        if name not in self._sizes:
            self._sizes[name] = self._ask_size(name)
        return self._sizes[name]

    def _ask_size(self, name: str) -> int | None:
        try:
            with (self._folder / name).requester()(0, 1) as reply:
                self._versions[name] = reply.version
                return reply.size if reply.size is not None else sum(map(len, reply.chunks))
        except FileNotFoundError:
            return None

    def open(self, name: str) -> Source:
        return open_remote(self._folder / name, self._versions.get(name))


class _ListedFiles(_UnlistedFiles):
    """Each subfolder is listed once, which answers for all of its files."""

    def __init__(self, folder: Address) -> None:
        super().__init__(folder)
        self._lock = threading.Lock()
        self._listings: dict[str, dict[str, dict[str, Any]]] = {}

    def names(self, below: str) -> Iterator[str]:
        folders = deque([below])
        while folders:
            folder = folders.popleft()
            for name, entry in self._listing(folder).items():
                if entry["type"] != "directory":
                    yield folder + name
                elif not name.startswith("."):
                    folders.append(f"{folder}{name}/")

    def size(self, name: str) -> int | None:
        try:
            entry = self._entry(name)
        except PermissionError:  # a bucket may let its objects be read, and yet not listed
            return super().size(name)
        return None if entry is None or entry["type"] == "directory" else int(entry["size"])

    def open(self, name: str) -> Source:
        source = super().open(name)
        if name in self._versions or self._folder.scheme == "hf":  # its API allows too few calls
            return source
        with ExitStack() as on_error:
            on_error.callback(source.close)
            self._check_unchanged(name)
            on_error.pop_all()
        return source

    def _check_unchanged(self, name: str) -> None:
        address, listed = self._folder / name, version_of(self._entry(name) or {})
        filesystem, path = address.resolve()
        filesystem.invalidate_cache(path)
        with as_os_errors(address.name):
            described = version_of(filesystem.info(path))
        # Some stores give a version differently in `ls` and `info`, so
        # only a new listing can prove a change.
        if described[:1] != listed[:1]:
            folder, slash, base = name.rpartition("/")
            if version_of(self._list(folder + slash).get(base, {})) != listed:
                raise replaced(address.name)

    def _entry(self, name: str) -> dict[str, Any] | None:
        """Go down from the top, so as to ask for no subfolder that is not there."""
        *parts, base = name.split("/")
        folder = ""
        for part in parts:
            if self._listing(folder).get(part, {}).get("type") != "directory":
                return None
            folder += part + "/"
        return self._listing(folder).get(base)

    def _listing(self, folder: str) -> dict[str, dict[str, Any]]:
        with self._lock:
            if folder not in self._listings:
                self._listings[folder] = self._list(folder)
            return self._listings[folder]

    def _list(self, folder: str) -> dict[str, dict[str, Any]]:
        filesystem, path = (self._folder / folder).resolve()
        filesystem.invalidate_cache(path)
        try:
            with as_os_errors(self.name):
                entries = filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            entries = []
        inside = (entry for entry in entries if entry["name"].strip("/") != path.strip("/"))
        named = {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in inside}
        return dict(sorted(named.items()))


class StreamedUpload(StreamSink):
    """For a store that takes an object in parts, and shows it only once the last is in."""

    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        super().__init__(filesystem.open(path, "wb"), name)
        self._done = False

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        with as_os_errors(self.name):
            super().write_at(offset, data)

    def commit(self) -> None:
        with as_os_errors(self.name):
            self._file.close()
        self._done = True

    def discard(self) -> None:
        if not self._done:
            self._file.closed = True  # or collecting the object would publish what it holds
            with contextlib.suppress(OSError), as_os_errors(self.name):
                self._file.discard()


class StagedUpload(AtomicFileSink):
    """For any other store, where merely opening a path may empty it: a local copy comes first."""

    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        self._filesystem, self._path = filesystem, path
        self._folder = tempfile.TemporaryDirectory(prefix="ptfmt-")
        self._copy = os.path.join(self._folder.name, "upload")
        super().__init__(self._copy, fsync=False)
        self.name = name

    def commit(self) -> None:
        super().commit()
        with as_os_errors(self.name):
            self._filesystem.put_file(self._copy, self._path)
        self._filesystem.invalidate_cache(self._path)

    def discard(self) -> None:
        try:
            super().discard()
        finally:
            self._folder.cleanup()
