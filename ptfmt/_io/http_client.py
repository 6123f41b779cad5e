"""urllib3, set up for ptfmt. It follows the redirects, retries and backs off.

The subclasses here add what it lacks: a proxy for each host, URLs that are sent as they were
signed, the RateLimit header, reading in place, and waits that can be stopped.
"""

from __future__ import annotations

import errno
import functools
import http.client
import logging
import os
import random
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from .._errors import UnsupportedError
from .locations import WEB, without_secrets
from .replies import IncompleteTransfer, ReadInto
from .tasks import check_stopped, sleep, woken_by
from .width import BUSY, Gate, max_requests

Exchange = tuple[BaseHTTPResponse, ReadInto]

TRIES = 6
TRANSIENT = frozenset({408, 429, *range(500, 600)})
_FIRST_PAUSE = 0.5  # seconds; each later pause is twice the last
_MAX_RETRY_AFTER = 120
_MAX_RATE_LIMIT = 600  # The hub counts requests in windows of five minutes.
_NEEDS_QUOTING = re.compile(r"[^!-~]|%(?![0-9A-Fa-f]{2})")

_call = threading.local()  # the request that a thread is making: its `client`, `target` and `body`
_managers: dict[tuple[object, ...], _Manager] = {}


class Client:
    """Makes the requests for one file, from any threads of one process."""

    def __init__(
        self,
        name: str,
        gate: Gate,
        timeout: float,
        proxy: str | None = None,
        authorities: str | None = None,
    ) -> None:
        """`authorities` is a file of the certificates to trust, in the place of the system's."""
        self._authorities = authorities
        self.gate = gate
        self._name, self._timeout, self._proxy = name, timeout, proxy
        self._managers: dict[tuple[str | None, str | None], _Manager] = {}  # by server

    @contextmanager
    def exchange(self, method: str, url: str, **options: Any) -> Iterator[Exchange]:
        """The response, whatever its status, and the way to read its body."""
        options.update(retries=_RETRY, timeout=self._timeout, preload_content=False)
        with self.gate.passing():
            try:
                _call.client = self
                response = self.manager_for(url).urlopen(method, url, **options)
                body = _call.body
            except exceptions.HTTPError as error:  # It quotes the URL.
                check_stopped()
                raise _translated(error, self._name, self._timeout) from None
            finally:
                _call.client = _call.body = None
            is_reusable = False
            try:
                with woken_by(response.shutdown):
                    yield response, functools.partial(self._read_into, body)
                is_reusable = body.length == 0
            finally:
                body.close()
                if not is_reusable:
                    response.close()
                response.release_conn()

    def _read_into(self, body: http.client.HTTPResponse, out: memoryview) -> int:
        """urllib3's own `readinto` makes a copy, which costs as much as receiving does."""
        try:
            count = body.readinto(out)
            if body.length and not count:
                raise http.client.IncompleteRead(b"")
        except TimeoutError:
            raise _timed_out(self._name, self._timeout) from None
        except (OSError, http.client.HTTPException):
            raise IncompleteTransfer(errno.EIO, "the transfer broke off", self._name) from None
        finally:
            check_stopped()
        return count

    def manager_for(self, url: str) -> _Manager:
        parts = urllib3.util.parse_url(url)
        if parts.scheme not in WEB:
            raise exceptions.LocationValueError
        server = parts.scheme, parts.netloc
        if server not in self._managers:
            proxy, is_secure = self._proxy or _proxy_for(url), parts.scheme == "https"
            settings = proxy, is_secure, self._authorities, max_requests()
            key = os.getpid(), *settings  # A connection does not survive a fork.
            if key not in _managers:
                _managers[key] = _new_manager(*settings)
            self._managers[server] = _managers[key]
        return self._managers[server]


def basic_auth(url: str) -> str | None:
    """The header for the user and password in a URL."""
    parts = urlsplit(url)
    if parts.username is None:
        return None
    login = f"{unquote(parts.username, 'latin-1')}:{unquote(parts.password or '', 'latin-1')}"
    return urllib3.make_headers(basic_auth=login)["authorization"]


def _translated(error: Any, name: str, timeout: float) -> OSError:
    gave_up = isinstance(error, exceptions.MaxRetryError)
    error = error.reason if gave_up else error
    beneath = error.__cause__
    if isinstance(error, exceptions.NewConnectionError) and isinstance(beneath, OSError):
        return OSError(beneath.errno, f"cannot connect: {beneath.strerror}", name)
    if isinstance(error, exceptions.TimeoutError):
        return _timed_out(name, timeout)
    if isinstance(error, exceptions.ProtocolError) and gave_up:
        cause = f"the server closed the connection; gave up after {TRIES} tries"
        return ConnectionResetError(errno.ECONNRESET, cause, name)
    if isinstance(error, exceptions.ResponseError):
        return OSError(errno.ELOOP, "the server's redirects do not end", name)
    if isinstance(error, exceptions.LocationValueError):
        cause = "the server redirects to something other than an HTTP URL"
        return OSError(errno.EPROTO, cause, name)
    cause = without_secrets(f"{type(error).__name__}: {error}")
    return OSError(errno.EIO, cause, name)


def _timed_out(name: str, timeout: float) -> OSError:
    return TimeoutError(errno.ETIMEDOUT, f"the request timed out after {timeout:.1f} seconds", name)


def wait_asked(response: BaseHTTPResponse) -> tuple[float, float]:
    """The seconds that a server asks for, and the most that it is given."""
    limit = re.search(
        r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", response.headers.get("ratelimit", "")
    )
    if limit:
        return int(limit[1]) + 1, _MAX_RATE_LIMIT  # It has rounded down.
    with suppress(exceptions.InvalidHeader, ValueError, OverflowError):
        return _RETRY.get_retry_after(response) or 0, _MAX_RETRY_AFTER
    return 0, _MAX_RETRY_AFTER


class _Retry(urllib3.Retry):
    def increment(self, *arguments: Any, **keywords: Any) -> Any:
        check_stopped()
        response, error = keywords.get("response"), keywords.get("error")
        if isinstance(error, exceptions.ReadTimeoutError):  # The caller has waited long enough.
            raise error
        if isinstance(getattr(error, "original_error", None), ConnectionResetError):
            keywords["error"] = exceptions.ProtocolError()  # A proxy may hang up too.
        if response is not None and response.status in BUSY:
            _call.client.gate.narrow()
        if response is not None and response.status in TRANSIENT:
            asked, most = wait_asked(response)
            if asked > most:
                raise exceptions.MaxRetryError(keywords["_pool"], "")
        return super().increment(*arguments, **keywords)

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        # urllib3's own jitter would disturb a program's seeded generator.
        pause = max(self.get_backoff_time(), _FIRST_PAUSE) * random.SystemRandom().uniform(0.6, 1)
        _call.client.gate.leave()
        sleep(max(pause, 0 if response is None else wait_asked(response)[0]))
        _call.client.gate.enter()

    def sleep_for_retry(self, response: BaseHTTPResponse) -> bool:
        return False  # A redirect is followed at once.


_RETRY = _Retry(
    total=None,
    connect=False,
    other=0,
    read=TRIES - 1,
    status=TRIES - 1,
    redirect=10,
    status_forcelist=TRANSIENT,
    backoff_factor=_FIRST_PAUSE,
    raise_on_status=False,
)


class _Response(http.client.HTTPResponse):
    def begin(self) -> None:
        _call.body = self
        super().begin()


class _Connection(urllib3.connection.HTTPConnection):
    response_class = _Response

    def request(self, method: str, url: str, *arguments: Any, **keywords: Any) -> None:
        """A signature may cover a URL's very bytes, and urllib3 has normalized them."""
        parts = urlsplit(url)
        origin = "" if url[0] == "/" else f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        with woken_by(self._hang_up):
            super().request(method, origin + _call.target, *arguments, **keywords)

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        with woken_by(self._hang_up):
            return super().getresponse()

    def _hang_up(self) -> None:
        if sock := self.sock:
            socket.socket.shutdown(sock, socket.SHUT_RDWR)  # TLS's own would go on in plain text.


class _SecureConnection(_Connection, urllib3.connection.HTTPSConnection):
    pass


class _Manager(urllib3.PoolManager):
    """urllib3 calls `urlopen` again for each redirect."""

    def urlopen(self, method: str, url: str, redirect: bool = True, **options: Any) -> Any:  # type: ignore[override]
        manager = _call.client.manager_for(url)
        if manager is not self:
            return manager.urlopen(method, url, redirect, **options)
        target = re.sub(r"(?s)^[^/]*//[^/?#]*/?|#.*", "", url)
        _call.target = "/" + _NEEDS_QUOTING.sub(_quoted, target)
        # A proxy's manager adds the host to what it hands on, where it would outlive a redirect.
        if len(options["retries"].history):
            options["headers"] = {k: v for k, v in options["headers"].items() if k != "Host"}
        return super().urlopen(method, url, redirect, **options)

    def connection_from_host(self, *arguments: Any, **keywords: Any) -> Any:
        pool: Any = super().connection_from_host(*arguments, **keywords)
        pool.ConnectionCls = _SecureConnection if pool.scheme == "https" else _Connection
        return pool


class _ProxyManager(_Manager, urllib3.ProxyManager):
    pass


def _quoted(odd: re.Match[str]) -> str:
    return quote(odd[0], errors="surrogateescape")


def _new_manager(
    proxy: str | None, is_secure: bool, authorities: str | None, size: int
) -> _Manager:
    options: dict[str, Any] = {"maxsize": size}
    if is_secure:  # Otherwise each connection would load the system's certificates anew.
        options["ssl_context"] = ssl.create_default_context(cafile=authorities)
    if proxy is None:
        return _Manager(**options)
    login = basic_auth(proxy)
    headers = {} if login is None else {"Proxy-Authorization": login}
    return _ProxyManager(re.sub("(?<=://).*@", "", proxy), proxy_headers=headers, **options)


def _proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme)
    if proxy is None and proxies.get("all", "").startswith("http"):
        proxy = proxies["all"]
    if proxy is None or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UnsupportedError(
            f"{parts.scheme}_proxy must name an HTTP proxy; to do without, add the host to no_proxy"
        )
    return proxy


def _hide_secrets(record: logging.LogRecord) -> bool:
    """urllib3 logs whole URLs, even in warnings."""
    if getattr(_call, "client", None) is not None:
        record.msg, record.args, record.exc_info = without_secrets(record.getMessage()), (), None
    return True


for _module in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(_hide_secrets)
