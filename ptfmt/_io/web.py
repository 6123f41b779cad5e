"""Range requests over HTTP, with their redirects, proxies and retries."""

from __future__ import annotations

import errno
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from time import sleep
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from .._errors import UnsupportedError
from .connections import IDLE_TIMEOUT, WEB, Location, protocols_of
from .range_requests import EMPTY, Reply, chunks_from, range_header, reply_from, run_on_loop

_MAX_TRIES = 6
_FIRST_PAUSE = 0.5  # seconds; each later pause is twice the last
_MAX_PAUSE = 120
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_CREDENTIALS = ("authorization", "cookie", "proxy-authorization")
_NEEDS_QUOTING = re.compile(r"[^!-~]|%(?![0-9A-Fa-f]{2})")


class _Target(NamedTuple):
    url: str
    options: dict[str, Any]  # for the request


class WebServer:
    """One URL over HTTP. A redirect is followed once, and again only when its target fails.

    aiohttp does not follow the redirects, because it can choose a proxy for each only if it may
    also send passwords from ~/.netrc.
    """

    def __init__(self, location: Location) -> None:
        options = dict(location.options)
        options = {**options.pop(location.scheme, {}), **options}
        self._filesystem, _ = replace(location, options=_keeping_redirects(options)).resolve()
        self._name = location.name
        wanted = {"headers": {}, **_defaults(options), **self._filesystem.kwargs}
        self._chooses_proxy = not _sets_proxy(options)
        self._first = self._latest = _Target(location.url, {**wanted, "auto_decompress": False})

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        response = self._get_with_retries(range_header(start, stop))
        try:
            if response.status == 416 and not start:
                yield EMPTY
            elif response.status in (200, 206, 416):
                chunks = chunks_from(self._filesystem, self._name, response.content.read)
                yield reply_from(response.headers, chunks, self._name)
            else:
                raise _status_error(response, self._name)
        finally:
            self._release(response)

    def _get_with_retries(self, extent: str) -> Any:
        tries = 0
        while True:
            tries += 1
            pause = _pause_after(tries)
            try:
                response = self._get_anywhere(extent)
            except ConnectionResetError as error:
                if tries == _MAX_TRIES:
                    error.strerror = f"{error.strerror}; gave up after {tries} tries"
                    raise
            else:
                if not _is_transient(response.status):
                    return response
                self._release(response)
                if tries == _MAX_TRIES:
                    raise _status_error(response, self._name, f"; gave up after {tries} tries")
                pause = max(pause, _retry_after(response.headers))
                if pause > _MAX_PAUSE:
                    more = f", and asks for a wait of {pause:,.0f} seconds"
                    raise _status_error(response, self._name, more)
            self._latest = self._first
            sleep(pause)

    def _get_anywhere(self, extent: str) -> Any:
        target = self._latest
        response = self._follow(target, extent)
        if response.ok or target is self._first or _is_transient(response.status):
            return response
        self._release(response)  # a signed target expires
        return self._follow(self._first, extent)

    def _follow(self, target: _Target, extent: str) -> Any:
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._get(target, extent)
            moves = response.status in _REDIRECTS and "location" in response.headers
            if not moves or not target.options.get("allow_redirects", True):
                if response.ok:
                    self._latest = target
                return response
            self._release(response)
            target = self._redirected(target, response.headers["location"])
        raise OSError(errno.ELOOP, "the server's redirects do not end", self._name)

    def _redirected(self, target: _Target, location: str) -> _Target:
        try:
            old, new = _as_given(target.url), _as_given(urljoin(target.url, location))
        except ValueError:
            cause = "the server redirects to something other than an HTTP URL"
            raise OSError(errno.EPROTO, cause, self._name) from None
        options = {key: value for key, value in target.options.items() if key != "params"}
        if (new.scheme, new.host, new.port) != (old.scheme, old.host, old.port):
            options.pop("auth", None)
            options.pop("cookies", None)
            headers = options["headers"].items()
            options["headers"] = {k: v for k, v in headers if k.lower() not in _CREDENTIALS}
        elif old.user and not new.user:
            new = new.with_user(old.user).with_password(old.password)
        return _Target(str(new), options)

    def _get(self, target: _Target, extent: str) -> Any:
        try:
            url = _as_given(target.url)
        except ValueError:
            raise UnsupportedError("this is not a valid URL", file=self._name) from None
        options = dict(target.options)
        options["headers"] = {**options["headers"], "Range": extent, "Accept-Encoding": "identity"}
        if self._chooses_proxy:
            options["proxy"] = _proxy_for(target.url)

        async def get() -> Any:
            session = await self._filesystem.set_session()
            # Only aiohttp can keep a session's own headers from the host that a redirect names.
            if not any(key in session.headers for key in _CREDENTIALS):
                options["allow_redirects"] = False
            return await session.get(url, **options)

        try:
            return run_on_loop(self._filesystem, self._name, get)
        except ValueError as error:  # such as a password in the URL and a token in the headers
            raise UnsupportedError(f"the request is not valid: {error}", file=self._name) from None

    def _release(self, response: Any) -> None:
        self._filesystem.loop.call_soon_threadsafe(response.release)


def wait_to_retry(error: OSError, tries: int, name: str) -> None:
    """Pause after fsspec failed to fetch a file that is known to be there, or else raise."""
    # fsspec calls any failure of its first request a missing file.
    is_vague = isinstance(error, FileNotFoundError)
    status = getattr(error.__context__, "status", 0)
    if not (is_vague or isinstance(error, ConnectionResetError) or _is_transient(status)):
        raise error
    if tries == _MAX_TRIES:
        cause = f"the server has the file, but failed to send it; gave up after {tries} tries"
        raise OSError(errno.EIO, cause, name) from error
    sleep(_pause_after(tries))


def _pause_after(tries: int) -> float:
    # The jitter has its own generator, or it would disturb a program's seeded one.
    return _FIRST_PAUSE * 2.0 ** (tries - 1) * random.SystemRandom().uniform(0.75, 1)


def chain_options(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options for a chain that ends in HTTP, where fsspec makes the requests itself."""
    protocol = protocols_of(url)[-1]
    given = options.get(protocol, {})
    address = url[url.lower().rindex(f"::{protocol}://") + 2 :]
    added = {"encoded": not _NEEDS_QUOTING.search(address), **_defaults(given)}
    if not _sets_proxy(given):
        added["proxy"] = _proxy_for(address)
    return {**options, protocol: _keeping_redirects({**added, **given})}


def _keeping_redirects(options: dict[str, Any]) -> dict[str, Any]:
    session = {"requote_redirect_url": False, **(options.get("client_kwargs") or {})}
    return {**options, "client_kwargs": session}


def _defaults(options: dict[str, Any]) -> dict[str, Any]:
    """aiohttp's own time-out is for a whole request, which a large file would exceed."""
    try:
        from aiohttp import ClientTimeout
    except ImportError:
        step = "pip install 'ptfmt[remote]'"
        raise UnsupportedError(f"this URL needs another package: {step}") from None

    if "timeout" in (options.get("client_kwargs") or {}):
        return {}
    return {"timeout": ClientTimeout(sock_connect=IDLE_TIMEOUT, sock_read=IDLE_TIMEOUT)}


def _as_given(url: str) -> Any:
    """A signature covers a URL's very bytes, so quote only what a request cannot hold."""
    from yarl import URL

    found = re.fullmatch(r"(\w+)(://[^/?#]+)(.*)", url, re.DOTALL)
    if found is None or found[1].lower() not in WEB:
        raise ValueError("not an HTTP URL")
    server = str(URL(found[1].lower() + found[2])).rstrip("/")
    rest = _NEEDS_QUOTING.sub(lambda odd: quote(odd[0], errors="surrogateescape"), found[3])
    return URL(server + rest, encoded=True)


def _sets_proxy(options: dict[str, Any]) -> bool:
    session = options.get("client_kwargs") or {}
    return "proxy" in options or "proxy" in session or "trust_env" in session


def _proxy_for(url: str) -> str | None:
    from urllib.request import getproxies, proxy_bypass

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


def _is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks for, as a number or as a date by its own clock."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch("[0-9]{1,19}", value):
        return int(value)
    try:
        now = datetime.now(timezone.utc)
        if "date" in headers:
            now = parsedate_to_datetime(headers["date"])
        return (parsedate_to_datetime(value) - now).total_seconds()
    except (TypeError, ValueError, OverflowError):
        return 0


def _status_error(response: Any, name: str, more: str = "") -> OSError:
    answer = f"the server answered {response.status} {response.reason or ''}".strip() + more
    if response.status in (401, 403):
        step = "log in, or pass a token or headers in storage_options"
        return OSError(errno.EACCES, f"{answer}; {step}", name)
    return OSError(errno.ENOENT if response.status in (404, 410) else errno.EIO, answer, name)
