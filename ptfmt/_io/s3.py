"""One object on S3, through s3fs.

Its own reads drop the ETag, so they cannot tell one version from the next, and its files send one
part at a time. So this uses `call_s3`. Its event loop moves all bytes on one thread, so it only
signs the bulk requests, which urllib3 then sends. If one of those fails in any way, s3fs makes it
itself, and all later ones: it has the last word on regions, credentials and errors.
"""

from __future__ import annotations

import asyncio
import errno
import os
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .connections import resolve
from .crc import crc32
from .http_client import Client
from .locations import IDLE_TIMEOUT, Location, as_os_errors
from .replies import EMPTY, IncompleteTransfer, Reply, range_header, reader_of, reply_from
from .source import folder_error
from .tasks import check_stopped, woken_by
from .threads import PIECE
from .width import BUSY, Gate, max_requests

_SIGNATURE_LIFE = 60  # seconds; S3 takes it for 15 minutes, less the error of the clock


@dataclass
class _Call:
    """What the client's hooks know of a call. fsspec's loop runs it in its caller's context."""

    gate: Gate
    only_signs: bool = False
    request: Any = None  # as it would have been sent
    tasks: list[Any] = field(default_factory=list)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


class S3Object:
    def __init__(self, location: Location) -> None:
        self._name = location.name
        usual, self._path = resolve(location)
        self._bucket, self._key, self._version = usual.split_path(self._path)
        if not self._key or self._key.endswith("/"):
            raise folder_error(self._name)
        # The pool is otherwise of 10. Parts have a CRC, which is much quicker than a signature.
        config = {"max_pool_connections": max_requests(), **usual.config_kwargs}
        config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
        options = {**location.own_options(), "config_kwargs": config}
        self.filesystem, _ = resolve(replace(location, options=options))
        self._gate = Gate.to(self._bucket)
        self._run(self.filesystem.connect)
        client = self._await(self.filesystem.get_s3, self._bucket).meta
        client.events.register("before-send.s3", _note_request, unique_id="ptfmt-request")
        client.events.register("response-received.s3", _note_status, unique_id="ptfmt-status")
        self._config = client.config
        trusted = self.filesystem.client_kwargs.get("verify")
        if trusted is None:
            trusted = self.filesystem.session.get_config_variable("ca_bundle")
        authorities = None if trusted in (None, True, False) else os.fspath(trusted)
        self._http = Client(self._name, self._gate, IDLE_TIMEOUT, authorities=authorities)
        # urllib3 is not told of these.
        self._is_direct = not (self._config.proxies or self._config.client_cert or trusted is False)
        self._has_answered = False  # Only then does the client know the bucket's region.
        self._signature: tuple[float, Any] = 0, None
        self._lock = threading.Lock()

    def call(self, method: str, **parameters: Any) -> Any:
        reply = self._run(self._bound(method, parameters))
        self._has_answered = True
        return reply

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        extent = range_header(start, stop)
        with ExitStack() as stack:
            if self._is_direct and self._has_answered:
                sent = self._send(stack, self._signed_get(), {"Range": extent})
                if sent is not None:
                    yield reply_from(sent[0].headers, sent[1], self._name)
                    return
            stack.enter_context(self._gate.passing())
            response = self._get(extent)
            if response is None:
                yield EMPTY
                return
            body, headers = response["Body"], response["ResponseMetadata"]["HTTPHeaders"]
            stack.callback(self.filesystem.loop.call_soon_threadsafe, body.close)
            yield reply_from(headers, reader_of(self._chunks(body)), self._name)

    def send_part(self, upload: Any, number: int, data: memoryview) -> dict[str, Any]:
        """Returns what S3 must be told of the part in the end."""
        part = {"PartNumber": number, "ContentLength": len(data), **upload}
        algorithm = self.filesystem.s3_additional_kwargs.get("ChecksumAlgorithm")
        policy = getattr(self._config, "request_checksum_calculation", None)
        if policy == "when_supported" and not algorithm:  # as botocore would, more slowly
            part["ChecksumCRC32"] = b64encode(crc32(data).to_bytes(4, "big")).decode()
        # Otherwise botocore must see the bytes.
        if (
            self._is_direct
            and policy
            and not (algorithm or self._config.s3["payload_signing_enabled"])
        ):
            with ExitStack() as stack:
                sent = self._send(stack, self._signed("upload_part", Body=b"", **part), {}, data)
                if sent is not None:
                    return {"PartNumber": number, "ETag": sent[0].headers["ETag"]}
        with self._gate.passing():
            reply = self.call("upload_part", Body=bytes(data), **part)
        kept = reply.keys() & {"ETag", f"Checksum{algorithm}"}
        return {"PartNumber": number, **{key: reply[key] for key in kept}}

    def _send(self, stack: ExitStack, signed: Any, extra: dict[str, str], body: Any = None) -> Any:
        """The `Exchange` if all went well, which is open as long as `stack`."""
        headers = {key: text for key, text in signed.headers.items() if key != "Expect"}
        options = {"headers": headers | extra, "body": body, "redirect": False}
        with suppress(OSError):
            sent = stack.enter_context(self._http.exchange(signed.method, signed.url, **options))
            if sent[0].status in (200, 206):
                return sent
        stack.close()
        self._is_direct = False
        return None

    def _signed_get(self) -> Any:
        """A signature need not cover the range, so one serves many requests."""
        with self._lock:
            if not 0 <= time.time() - self._signature[0] < _SIGNATURE_LIFE:
                self._signature = time.time(), self._signed("get_object", **self._reading())
            return self._signature[1]

    def _signed(self, method: str, **parameters: Any) -> Any:
        call = _Call(self._gate, only_signs=True)
        self._run(self._bound(method, parameters), call)
        return call.request

    def _bound(self, method: str, parameters: dict[str, Any]) -> Callable[[], Any]:
        call_s3 = self.filesystem.call_s3
        return partial(call_s3, method, Bucket=self._bucket, Key=self._key, **parameters)

    def _reading(self) -> dict[str, str]:
        return {**({"VersionId": self._version} if self._version else {}), **self.filesystem.req_kw}

    def _get(self, extent: str) -> Any:
        """None if the range is past the end."""
        try:
            return self.call("get_object", Range=extent, **self._reading())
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
        async def read() -> Any:
            _note_task()
            return await body.read(PIECE)

        try:
            while chunk := self._await(read):
                yield chunk
        except OSError as error:
            cause = f"the transfer broke off ({error.strerror})"
            raise IncompleteTransfer(errno.EIO, cause, self._name) from None

    def _await(self, function: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return self._run(lambda: sync(self.filesystem.loop, function, *arguments))

    def _run(self, function: Callable[[], Any], call: _Call | None = None) -> Any:
        call = call or _Call(self._gate)

        def cancel() -> None:
            self.filesystem.loop.call_soon_threadsafe(lambda: [t.cancel() for t in call.tasks])

        token = _call.set(call)
        try:
            with woken_by(cancel), as_os_errors(self._name):
                return function()
        except KeyboardInterrupt:
            cancel()
            raise
        finally:
            _call.reset(token)


def _note_task() -> None:
    if call := _call.get():
        call.tasks.append(asyncio.current_task())
        check_stopped()


def _note_request(request: Any, **event: Any) -> None:
    _note_task()
    # The client may first make other requests, as for a session with a directory bucket.
    is_bulk = event["event_name"].endswith((".GetObject", ".UploadPart"))
    if (call := _call.get()) and call.only_signs and is_bulk:
        call.request = request
        raise asyncio.CancelledError


def _note_status(response_dict: dict[str, Any] | None, **event: Any) -> None:
    if (call := _call.get()) and response_dict and response_dict["status_code"] in BUSY:
        call.gate.narrow()
