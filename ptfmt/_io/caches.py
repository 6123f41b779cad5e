"""fsspec's caches of whole files, as in simplecache::s3://bucket/model.pt."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import IO, Any

from .connections import Connection, import_fsspec
from .locations import WEB, Location, protocols_of, without_secrets
from .source import FileSource, OwningWindow, Source
from .threads import ranges
from .width import REQUEST

WHOLE_FILES = ("filecache", "simplecache")
CACHES = (*WHOLE_FILES, "blockcache", "cached")


class CachedFile:
    """`store` is the address of the same file without the cache."""

    def __init__(self, location: Location, store: Any) -> None:
        self._name, self._store = location.name, store
        self._path = None
        if store.scheme in (*WEB, "hf"):
            # The cache is given ptfmt's own client to fetch with.
            self._path = store.url.removeprefix("hf://")
            options = {**location.own_options(), "fs": _adapter()(type(store), store.options)}
            location = replace(location, url=f"{protocols_of(location.url)[0]}://", options=options)
        self._connection = Connection(location)

    def exists(self) -> bool:
        with self._connection.use() as (cache, path):
            return any(map(os.path.exists, self._copies(cache, path)))

    def open(self) -> Source:
        """The copy that the cache has, or now fetches. A warm cache asks the store nothing."""
        if self._path is None and not self.exists():
            with self._store.requester()(0, 1):  # fsspec would call a folder a missing file.
                self._store.forget()
        with self._connection.use() as (cache, path):
            try:
                file = cache.open(self._path or path, "rb")
            except BaseException:
                self.drop()  # fsspec would take half a download for the file, ever after.
                raise
        with file:
            copy = FileSource(os.dup(file.fileno()), self._name, os.path.realpath(file.name))
        # It must not pass for a local file, or a skeleton would be filled in the cache.
        return OwningWindow(copy)

    def drop(self) -> None:
        with self._connection.use() as (cache, path), suppress(FileNotFoundError):
            os.unlink(self._copies(cache, path)[-1])  # Only the last folder is written to.

    def _copies(self, cache: Any, path: str) -> list[str]:
        name = cache.hash_name(self._path or path)
        return [os.path.join(folder, name) for folder in cache.storage]


@functools.cache
def _adapter() -> Callable[..., Any]:
    class Adapter(import_fsspec().AbstractFileSystem):  # type: ignore[misc]
        """As much of a file system as a cache calls."""

        def __init__(self, address_type: Any, options: dict[str, Any]) -> None:
            super().__init__()
            self._type, self._options = address_type, options

        def _address(self, path: str) -> Any:
            url = path if "://" in path else f"hf://{path}"
            return self._type(url, without_secrets(url), self._options)

        def exists(self, path: str, **options: Any) -> bool:
            return True  # Fetching it says why not.

        def ukey(self, path: str) -> str:
            with self._address(path).requester()(0, 1) as reply:
                return str((reply.size, reply.version))

        def get_file(self, path: str, local: str, **options: Any) -> None:
            with open(local, "wb") as file:
                _download(self._address(path), file)

        def _open(self, path: str, **options: Any) -> IO[bytes]:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            _download(self._address(path), file)
            file.seek(0)
            return file

    return Adapter


def _download(address: Any, file: IO[bytes]) -> None:
    with (
        closing(address.open()) as opened,
        closing(opened.pin()) as source,
        source.expecting(0, source.size),
    ):
        for start, stop in ranges(0, source.size, REQUEST):
            file.write(source.read(start, stop - start))
