"""Range requests for one URL over HTTP."""

from __future__ import annotations

import errno
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from urllib.parse import urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from .._errors import UnsupportedError
from .._text import escape, quote_all
from .http_client import TRANSIENT, TRIES, Client, Exchange, basic_auth, wait_asked
from .hub import at_commit, is_resolver, note_commit
from .locations import IDLE_TIMEOUT, Location
from .replies import EMPTY, Reply, range_header, reply_from
from .threads import PIECE
from .width import Gate


class WebFile:
    """A redirect is followed once, and again only when its target fails, as a signed one will."""

    def __init__(self, location: Location) -> None:
        options = location.own_options()
        unknown = sorted(options.keys() - {"headers", "proxy", "timeout"})
        if unknown or not isinstance(options.get("timeout", 0), (int, float)):
            raise UnsupportedError(
                f"HTTP cannot use {quote_all(unknown or ['timeout'])} in storage_options",
                advice="it takes 'headers', 'proxy', and a 'timeout' in seconds",
                file=location.name,
            )
        self._name, self._commits = location.name, location.commits
        self._url = location.url
        self._origin = _origin_of(location.url)
        if self._origin is None:
            raise UnsupportedError("this is not a valid URL", file=self._name)
        self._headers = {key.title(): text for key, text in (options.get("headers") or {}).items()}
        if any(re.search(r"[\r\n]", str(text)) for text in self._headers.values()):
            raise UnsupportedError("a header or token has a line break in it", file=self._name)
        login = basic_auth(location.url)
        if login and self._headers.setdefault("Authorization", login) != login:
            cause = "the URL has a password, and storage_options an Authorization header; give one"
            raise UnsupportedError(cause, file=self._name)
        gate, timeout = Gate.to(str(self._origin)), options.get("timeout", IDLE_TIMEOUT)
        self._client = Client(self._name, gate, timeout, options.get("proxy"))
        self._target: str | None = None  # where the URL last led
        self._lock = threading.Lock()

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        known = self._target
        for url in (known, None) if known else (None,):
            target = url or self._resolve(known)
            with self._response("GET", target, Range=range_header(start, stop)) as (
                response,
                read_into,
            ):
                if response.status == 416:
                    yield EMPTY
                    return
                if response.status in (200, 206):
                    self._remember(target, response)
                    yield reply_from(response.headers, read_into, self._name)
                    return
                if response.status in TRANSIENT or target == at_commit(self._url, self._commits):
                    break
        raise self._refusal(response)

    def pages(self) -> Iterator[bytearray]:
        """The whole body, and those that each Link header calls the next."""
        url = self._url
        while url:
            with self._response("GET", url) as (response, read_into):
                if response.status != 200:
                    raise self._refusal(response)
                body, buffer = bytearray(), memoryview(bytearray(PIECE))
                while count := read_into(buffer):
                    body += buffer[:count]
            yield body
            link = re.search(r'<([^>]*)>\s*;\s*rel="?next', response.headers.get("link", ""))
            url = urljoin(url, link[1]) if link else ""

    def _resolve(self, expired: str | None) -> str:
        """The hub may sign its redirect for just the range that was asked, so it is asked none."""
        with self._lock:  # Of the threads that find a target expired, one asks for the next.
            if self._target is not None and self._target != expired:
                return self._target
            url = at_commit(self._url, self._commits)
            if not is_resolver(url):
                return url
            with self._response("HEAD", url, redirect=False) as (response, _):
                if response.status in (404, 429):
                    raise self._refusal(response)
                note_commit(url, response.headers, self._commits)
                location = response.get_redirect_location()
            self._target = urljoin(url, location) if location else at_commit(url, self._commits)
            return self._target

    def _remember(self, target: str, response: BaseHTTPResponse) -> None:
        history = response.retries.history if response.retries else ()
        hops = [hop for hop in history if hop.redirect_location]
        if hops and is_resolver(str(hops[-1].url)):  # as from a short link, or a former name
            self._url, self._target = str(hops[-1].url), None
        elif hops:
            self._target = urljoin(str(hops[-1].url), hops[-1].redirect_location)

    def _response(
        self, method: str, url: str, *, redirect: bool = True, **extra: str
    ) -> AbstractContextManager[Exchange]:
        headers = {**self._headers, **extra, "Accept-Encoding": "identity"}
        if _origin_of(url) != self._origin:
            private = urllib3.Retry.DEFAULT_REMOVE_HEADERS_ON_REDIRECT
            headers = {key: text for key, text in headers.items() if key not in private}
        return self._client.exchange(method, url, headers=headers, redirect=redirect)

    def _refusal(self, response: BaseHTTPResponse) -> OSError:
        status = response.status
        answer = f"the server answered {status} {escape(response.reason or '')}".strip()
        if status in (401, 403):
            step = "log in, or pass a token or headers in storage_options"
            return OSError(errno.EACCES, f"{answer}; {step}", self._name)
        if status in TRANSIENT:
            asked, most = wait_asked(response)
            too_long = f", and asks for a wait of {asked:,.0f} seconds"
            answer += too_long if asked > most else f"; gave up after {TRIES} tries"
        return OSError(errno.ENOENT if status in (404, 410) else errno.EIO, answer, self._name)


def _origin_of(url: str) -> tuple[str, str, int | None] | None:
    try:
        parts = urlsplit(url)
        return (parts.scheme, parts.hostname, parts.port) if parts.hostname else None
    except ValueError:
        return None
