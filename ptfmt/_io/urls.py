"""URLs as files, folders and sinks, through the fsspec file systems behind them."""

from __future__ import annotations

import errno
import os
import re
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from .._errors import UnsupportedError
from .connections import S3, WEB, Connection, Location, as_os_errors, forget, protocols_of
from .folders import Files
from .range_requests import RequestRange, request_s3, request_store, version_of
from .remote import open_remote, replaced
from .sink import Sink
from .source import FileSource, Source, Window
from .uploads import check_replaceable, is_file, open_upload
from .web import WebServer, chain_options, wait_to_retry

_FILE_CACHES = ("filecache", "simplecache")  # these keep whole files
_BLOCK_CACHES = ("blockcache", "cached")
_CACHES = (*_FILE_CACHES, *_BLOCK_CACHES)
_COPYING = (*S3, "gs", "gcs", "memory")  # These copy an object by themselves, in one step.


class Address(Location):
    """What can be done with a URL."""

    def resolve(self, *, fresh: bool = False) -> tuple[Any, str]:
        if self.scheme in WEB or protocols_of(self.url)[-1] not in WEB:
            return super().resolve(fresh=fresh)
        options = chain_options(self.url, self.options)
        return Location(self.url, self.name, options, self.process).resolve(fresh=fresh)

    @property
    def _cache(self) -> str | None:
        """The cache that the URL begins with, as in simplecache::s3://bucket/model.pt."""
        first, chained, _ = self.scheme.partition("::")
        return first if chained and first in _CACHES else None

    def uncached(self) -> Address:
        """The same place, without the caches in front of it."""
        if self._cache is None:
            return self
        url = self.url.partition("::")[2]
        options = {key: self.options[key] for key in self.options.keys() & protocols_of(url)}
        return replace(self, url=url, options=options).uncached()

    def requester(self) -> RequestRange:
        if self._cache in _BLOCK_CACHES:  # fsspec would join the blocks of two versions
            return self.uncached().requester()
        if self.scheme == "hf":
            return self._on_the_hub().requester()
        if self.scheme in WEB:
            return WebServer(self).request
        if self.scheme in S3:
            return partial(request_s3, *self.resolve(), self.name)
        return partial(request_store, Connection(self), self.name)

    def _on_the_hub(self) -> Address:
        """The web address of a file at Hugging Face, whose API allows too few calls for reads."""
        hub, path = self.resolve()
        from huggingface_hub.utils import build_hf_headers

        with as_os_errors(self.name):
            if hub.isdir(path):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
            url, headers = hub.url(path), build_hf_headers(token=hub.token)
        return Address(url, self.name, {"headers": headers})

    def open(self) -> Source:
        return self._open_copy() if self._cache in _FILE_CACHES else open_remote(self)

    def _open_copy(self) -> Source:
        """The local file that a cache has or now fetches. A warm cache asks the store nothing."""
        tries = 0
        while True:
            tries += 1
            was_cached = self.is_cached()
            if not was_cached:
                # fsspec would call a folder, or any failure over HTTP, a missing file.
                with self.uncached().requester()(0, 1):
                    pass
            try:
                return self._fetch_copy(was_cached)
            except OSError as error:
                if self.uncached().scheme not in WEB:
                    raise
                wait_to_retry(error, tries, self.name)

    def _fetch_copy(self, was_cached: bool) -> Source:
        with Connection(self).use() as (cache, path):
            if not was_cached:
                forget(cache, path)
            try:
                file = cache.open(path, "rb")
            except BaseException:
                if not was_cached:  # fsspec would take half a download for the file, ever after
                    _drop_copy(cache, path)
                raise
        with file:
            copy = FileSource(os.dup(file.fileno()), self.name, os.path.realpath(file.name))
        return _CachedCopy(copy, 0, copy.size)

    def is_cached(self) -> bool:
        with Connection(self).use() as (cache, path):
            return _copy_in(cache, path) is not None

    def is_file(self) -> bool:
        if self.uncached().scheme in WEB:  # only a writer asks, and it will be refused
            return False
        with Connection(self.uncached()).use() as (filesystem, path):
            return is_file(filesystem, path)

    def files(self) -> Files:
        if self._cache in _FILE_CACHES:
            return _CachedFiles(self)
        return _UnlistedFiles(self) if self.uncached().scheme in WEB else _ListedFiles(self)

    def sink(self) -> Sink:
        return open_upload(self.uncached(), self._drop_copies)

    def remove(self) -> None:
        with Connection(self.uncached()).use() as (filesystem, path):
            filesystem.rm_file(path)
        self._drop_copies()

    def check_replaceable(self) -> None:
        check_replaceable(self.uncached())

    def can_copy(self) -> bool:
        return self.uncached().scheme in _COPYING

    def copy_to(self, target: Address) -> None:
        """Within one store, if it `can_copy`."""
        with Connection(self.uncached()).use() as (filesystem, path):
            filesystem.cp_file(path, filesystem._strip_protocol(target.uncached().url))
        target._drop_copies()

    def _drop_copies(self) -> None:
        """Or the next read through the cache would give the file that was just replaced."""
        if self._cache is not None:
            with Connection(self).use() as (cache, path):
                _drop_copy(cache, path)

    def __truediv__(self, name: str) -> Address:
        """A file in this folder. A query, which may hold a token, is kept."""
        folder, suffix = _without_suffix(self.url)
        part = quote(name, errors="surrogateescape") if self.uncached().scheme in WEB else name
        shown = f"{self.name.rstrip('/')}/{name}"
        if not folder.endswith("/"):
            folder += "/"
        return replace(self, url=folder + part + suffix, name=shown)


class _CachedCopy(Window):
    """It does not pass for a local file, or a skeleton would be filled in the cache."""

    def close(self) -> None:
        self._outer.close()


def _copy_in(cache: Any, path: str) -> str | None:
    """Where a cache has a file. fsspec has no public way to ask without fetching it."""
    found = cache._check_file(cache._strip_protocol(path))
    return found[1] if isinstance(found, tuple) else found or None


def _drop_copy(cache: Any, path: str) -> None:
    """The name is worked out, since `_copy_in` may need the store, and overlooks a stale copy."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(cache.storage[-1], cache.hash_name(cache._strip_protocol(path))))


def split_url(url: str) -> tuple[str, str]:
    """The URL of the folder, and the name in it."""
    path, suffix = _without_suffix(url)
    cut = path.rfind("/") + 1
    return path[:cut] + suffix, path[cut:]


def _without_suffix(url: str) -> tuple[str, str]:
    """Split the path from a query, or from the outer URL in a chain such as zip://a::s3://b."""
    scheme = url.partition("://")[0]
    suffix = r"\?" if scheme.lower().rpartition("::")[2] in WEB else r"::(?=\w+(?:://|::))"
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
        if "::" in name:  # fsspec would chain it to another URL
            return None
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
        with Connection(address).use() as (filesystem, path):
            forget(filesystem, path)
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
        try:
            with Connection(self._folder / folder).use() as (filesystem, path):
                forget(filesystem, path)
                entries = filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        inside = (entry for entry in entries if entry["name"].strip("/") != path.strip("/"))
        named = {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in inside}
        return dict(sorted(named.items()))


class _CachedFiles(Files):
    """A folder behind a cache of whole files. The store is asked only about what is not there."""

    def __init__(self, folder: Address) -> None:
        self.name = folder.name
        self._folder = folder
        self._store = folder.uncached().files()

    def names(self, below: str) -> Iterator[str]:
        return self._store.names(below)

    def size(self, name: str) -> int | None:
        address = self._folder / name
        if "::" in name or not address.is_cached():
            return self._store.size(name)
        with closing(address.open()) as source:
            return source.size

    def open(self, name: str) -> Source:
        return (self._folder / name).open()
