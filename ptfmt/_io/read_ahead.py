"""Fetching parts of remote files before a thread reads them.

A plan is told which stretches will be read, in order. It merges neighbours, cuts the whole into
requests of one size, and keeps a window of those in flight. The reader goes on as it would with a
local file, and finds its bytes, headers included, waiting. A read that the plan did not foresee
makes a request of its own, so a plan can cost time, but never changes a result.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from .tasks import Task, Workers, cancel
from .width import GAP, REQUEST, max_requests

_STREAK = 3  # reads in a row that show an order. Two may be just a weight and its bias.
_LEAD = 8  # how many times as far ahead to fetch as a streak has come


class Fetchable(Protocol):
    size: int
    parallel: bool

    def fetch(self, offset: int, out: memoryview) -> None: ...


class Stretch(NamedTuple):
    file: Fetchable
    start: int
    stop: int
    step: int = 0  # the last step of the reader's work that needs it


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.plans: list[FetchPlan] = []


_this_thread = _ThisThread()


def is_planned(file: Fetchable, offset: int) -> bool:
    return any(plan.holds(file, offset) for plan in _this_thread.plans)


def planned_bytes(file: Fetchable, offset: int) -> memoryview | None:
    """Some bytes from `offset` on, if this thread planned them. They last until its next read."""
    return next(filter(None, (plan.take(file, offset) for plan in _this_thread.plans)), None)


class FetchPlan:
    """It holds `width` requests and the one before them, for one thread. Any may close it."""

    def __init__(self, stretches: Iterable[Stretch], width: int) -> None:
        self.width = width
        self._waiting = _as_requests(stretches)
        self._window: deque[tuple[Stretch, Task, memoryview]] = deque()
        self._workers = Workers()
        self._step = 0
        self._lock = threading.RLock()
        self._process, self._thread = os.getpid(), threading.get_ident()

    @contextmanager
    def step(self, number: int = 0) -> Iterator[None]:
        """Serve this thread's reads for a while. What earlier steps left unread is dropped."""
        plans = _this_thread.plans
        try:
            plans.append(self)
            with self._lock:
                self._step = number
                self._slide(sum(stretch.step < number for stretch, _, _ in self._window), 0)
            yield
        finally:
            plans.remove(self)

    def holds(self, file: Fetchable, offset: int) -> bool:
        return self._is_ours() and self._find(file, offset) is not None

    def take(self, file: Fetchable, offset: int) -> memoryview | None:
        if not self._is_ours():
            return None
        with self._lock:
            at = self._find(file, offset)
            if at is None:
                return None
            stretch, task, _ = self._window[at]
            # The one before is kept, for a reader that goes over a run of small records twice.
            self._slide(max(at - 1, 0), min(at, 1))
        data: memoryview | None = task.result()
        return data and data[offset - stretch.start :]

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._waiting = iter(())
                try:
                    self._slide(len(self._window), 0)
                finally:
                    self._workers.close()

    def _is_ours(self) -> bool:
        """A fork has none of the threads that fetch, and another reader would lose its buffer."""
        return self._thread == threading.get_ident() and self._process == os.getpid()

    def _find(self, file: Fetchable, offset: int) -> int | None:
        with self._lock:
            for at, (stretch, _, _) in enumerate(self._window):
                if stretch.file is file and stretch.start <= offset < stretch.stop:
                    return at
        return None

    def _slide(self, dropped: int, behind: int) -> None:
        """Drop the first requests, and make new ones. `behind` of the rest have been read."""
        window = self._window
        if dropped:
            cancel([window[at][1] for at in range(dropped)])
        spare = [window.popleft()[2] for _ in range(dropped)]
        while len(window) < behind + max(self.width, 2):
            stretch = next((each for each in self._waiting if each.step >= self._step), None)
            if stretch is None:
                return
            size = stretch.stop - stretch.start
            # New memory costs more than the copy into it.
            buffer = spare.pop() if spare and len(spare[-1]) >= size else np.empty(size, "B").data
            window.append((stretch, Task(partial(_fetch, stretch, buffer[:size])), buffer))
            self._workers.start(window[-1][1])


def _fetch(stretch: Stretch, buffer: memoryview) -> memoryview:
    stretch.file.fetch(stretch.start, buffer)
    return buffer


def _as_requests(stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    last = None
    for file, start, stop, step in stretches:
        if start >= stop:
            continue
        if last and last.file is file and last.start <= start <= last.stop + GAP:
            start, stop, last = last.start, max(stop, last.stop), None
        for at in range(start, stop, REQUEST):
            if last:
                yield last
            last = Stretch(file, at, min(at + REQUEST, stop), step)
    if last:
        yield last


class Follower:
    """Plans for a caller who reads one file tensor by tensor, and does not say what comes next.

    Each read is a plan by itself. Once one thread has made some in a row, the plan is the rest of
    the file, in a window that widens as the streak goes on.
    """

    def __init__(self, file: Fetchable) -> None:
        self._file = file
        self._streak = _Streak(0, 0, 0, 0)
        self._rest: FetchPlan | None = None

    @contextmanager
    def reading(self, start: int, stop: int, *, gap: int) -> Iterator[None]:
        """`gap` is how many bytes may lie between two reads of a streak."""
        file, thread, most = self._file, threading.get_ident(), max_requests()
        streak, rest = self._streak, self._rest
        is_held = rest is not None and rest.holds(file, start)
        if is_held or (streak.thread == thread and 0 <= start - streak.stop <= gap):
            streak = streak._replace(stop=stop, reads=streak.reads + 1)
        else:
            streak = _Streak(thread, start, stop, 1)
        self._streak = streak
        if not is_held and (streak.reads < _STREAK or not file.parallel):
            with closing(FetchPlan([Stretch(file, start, stop)], most)) as plan, plan.step():
                yield
            return
        if rest is None or not is_held:
            self.close()
            rest = self._rest = FetchPlan([Stretch(file, start, file.size)], 0)
        _following.add(self)
        # Files that are read side by side share the width, and so the memory.
        ahead = min(_LEAD * (stop - streak.start) // REQUEST, most // len(_following))
        rest.width = min(max(ahead, (stop - start) // REQUEST + 1), most)
        try:
            with rest.step():
                yield
        except BaseException:
            self.close()
            raise
        if file.size - stop <= GAP and stop - start > GAP:  # Keep nothing of a finished shard.
            self.close()

    def close(self) -> None:
        rest, self._rest = self._rest, None
        _following.discard(self)
        if rest is not None:
            rest.close()


class _Streak(NamedTuple):
    thread: int
    start: int
    stop: int
    reads: int


_following: weakref.WeakSet[Follower] = weakref.WeakSet()
