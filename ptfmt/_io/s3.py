"""One object on S3, through s3fs, which signs the requests and retries them.

Its own reads drop the ETag, so they cannot tell one version from the next, and its files send one
part at a time. So this uses `call_s3`.
"""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from .connections import resolve
from .locations import Location, as_os_errors
from .replies import CHUNK, EMPTY, IncompleteTransfer, Reply, range_header, reply_from
from .tasks import check_stopped, woken_by
from .width import BUSY, Gate, max_requests

# fsspec's loop runs a call in the context of the thread that made it.
_call: ContextVar[tuple[Gate, list[Any]] | None] = ContextVar("call", default=None)


class S3Object:
    def __init__(self, location: Location) -> None:
        self._name = location.name
        usual, self._path = resolve(location)
        self._bucket, self._key, self._version = usual.split_path(self._path)
        if not self._key or self._key.endswith("/"):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), self._name)
        config = {"max_pool_connections": max_requests(), **usual.config_kwargs}  # and not 10
        options = {**location.own_options(), "config_kwargs": config}
        self.filesystem, _ = resolve(replace(location, options=options))
        self.gate = Gate.to(self._bucket)
        self._run(self.filesystem.connect)
        events = self._await(self.filesystem.get_s3, self._bucket).meta.events
        events.register("before-send.s3", _note_task, unique_id="ptfmt-task")
        events.register("response-received.s3", _note_status, unique_id="ptfmt-status")

    def call(self, method: str, **parameters: Any) -> Any:
        parameters = {"Bucket": self._bucket, "Key": self._key, **parameters}
        return self._run(lambda: self.filesystem.call_s3(method, **parameters))

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        with self.gate.passing():
            response = self._get(range_header(start, stop))
            if response is None:
                yield EMPTY
                return
            try:
                headers = response["ResponseMetadata"]["HTTPHeaders"]
                yield reply_from(headers, self._chunks(response["Body"]), self._name)
            finally:
                self.filesystem.loop.call_soon_threadsafe(response["Body"].close)

    def _get(self, extent: str) -> Any:
        """None if the range is past the end."""
        version = {"VersionId": self._version} if self._version else {}
        try:
            return self.call("get_object", Range=extent, **version, **self.filesystem.req_kw)
        except FileNotFoundError:
            self.filesystem.invalidate_cache(self._path)
            is_folder = self._run(lambda: self.filesystem.isdir(self._path))
            code = errno.EISDIR if is_folder else errno.ENOENT
            raise OSError(code, os.strerror(code), self._name) from None
        except OSError as error:
            botos = getattr(error.__context__, "__cause__", None)
            if getattr(botos, "response", {}).get("Error", {}).get("Code") != "InvalidRange":
                raise
            return None

    def _chunks(self, body: Any) -> Iterator[bytes]:
        async def read_some() -> list[bytes]:
            _note_task()
            chunks, size = [], 0
            while size < 2 * CHUNK and (chunk := await body.read(CHUNK)):
                chunks.append(chunk)
                size += len(chunk)
            return chunks

        try:
            while chunks := self._await(read_some):
                yield from chunks
        except OSError as error:  # s3fs gives up on a silent server after only 15 seconds.
            cause = f"the transfer broke off ({error.strerror})"
            raise IncompleteTransfer(errno.EIO, cause, self._name) from None

    def _await(self, function: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return self._run(lambda: sync(self.filesystem.loop, function, *arguments))

    def _run(self, call: Callable[[], Any]) -> Any:
        tasks: list[Any] = []

        def cancel() -> None:
            self.filesystem.loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])

        token = _call.set((self.gate, tasks))
        try:
            with woken_by(cancel), as_os_errors(self._name):
                return call()
        except KeyboardInterrupt:
            cancel()
            raise
        finally:
            _call.reset(token)


def _note_task(**event: Any) -> None:
    if call := _call.get():
        call[1].append(asyncio.current_task())
        check_stopped()


def _note_status(response_dict: dict[str, Any] | None, **event: Any) -> None:
    if (call := _call.get()) and response_dict and response_dict["status_code"] in BUSY:
        call[0].narrow()
