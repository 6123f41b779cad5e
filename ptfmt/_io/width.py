"""How long requests are, and how many a server gets at once."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import UnsupportedError
from .._limits import KiB, MiB
from .._text import quote
from .tasks import check_stopped

REQUEST = 4 * MiB  # long enough to repay the wait for a reply, and short enough to hold 32
GAP = 256 * KiB  # unwanted bytes that cost less than a second request does
BUSY = (429, 503)  # how a server asks for fewer requests

_gates: weakref.WeakValueDictionary[tuple[int, str], Gate] = weakref.WeakValueDictionary()


def max_requests() -> int:
    """It does not depend on the cores, since each request waits for the network."""
    text = os.environ.get("PTFMT_REQUESTS", "").strip() or "32"
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= 1024:
        raise UnsupportedError(f"PTFMT_REQUESTS must be from 1 to 1024, not {quote(text)}")
    return int(text)


class Gate:
    """Lets requests through to one server: quickly fewer while it is busy, and slowly more."""

    def __init__(self) -> None:
        self._share = 1.0  # of `max_requests`
        self._inside: set[int] = set()  # threads
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    @staticmethod
    def to(server: str) -> Gate:
        """The one that all of this process's open files on a server share."""
        return _gates.setdefault((os.getpid(), server), Gate())

    @contextmanager
    def passing(self) -> Iterator[None]:
        try:
            self.enter()
            yield
            # One more request at once, after about four rounds that went well.
            self._share = min(self._share + 1 / (4 * self._width() * max_requests()), 1)
        finally:
            self.leave()

    def enter(self) -> None:
        with self._lock:
            while len(self._inside) >= self._width():
                self._changed.wait(0.1)
                check_stopped()
            self._inside.add(threading.get_ident())

    def leave(self) -> None:
        with self._lock:
            self._inside.discard(threading.get_ident())
            self._changed.notify()

    def narrow(self) -> None:
        self._share = max(0.75 * self._share, 1 / max_requests())

    def _width(self) -> int:
        return max(int(self._share * max_requests()), 1)
