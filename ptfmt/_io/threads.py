"""Sharing bulk transfers among a few threads, and reporting their progress."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .._errors import UnsupportedError
from .._limits import MiB
from .tasks import Stop, Task, Workers, cancel, check_stopped, despite_interrupts

Progress = Callable[[int, int], object]
"""Called with (bytes done, bytes in all), always on the caller's thread."""

Job = Callable[[], object]

PIECE = 1 * MiB  # still in the processor's cache when its CRC is computed
SPAN = 8 * MiB  # one job: long enough to repay its set-up, short enough to share out evenly
_MAX_THREADS = 4  # more only queue for the memory bus or the file's lock

_this_thread = threading.local()


class Meter:
    """Adds up finished work for a `progress` callback."""

    def __init__(self, progress: Progress | None = None, total: int = 0) -> None:
        if progress is not None and not callable(progress):
            raise UnsupportedError("progress must be a function that takes (done, total) in bytes")
        self.total = total
        self.done = 0
        self._progress = progress
        self._thread = threading.get_ident()
        self._unreported: deque[int] = deque()

    def advance(self, nbytes: int) -> None:
        """What other threads add is reported the next time that the meter's own thread adds."""
        if self._progress is None:
            self.done += nbytes
            return
        self._unreported.append(nbytes)
        self.report()

    def report(self) -> None:
        while self._progress and self._unreported and threading.get_ident() == self._thread:
            self.done += self._unreported.popleft()
            self._progress(self.done, self.total)


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut [start, stop) into (start, stop) pairs at most `step` long."""
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def run_jobs(jobs: Sequence[Job], threads: int = 1) -> None:
    """Run every job, on up to `threads` threads. The caller's is one, and takes the first job.

    The first failure stops the rest, and no thread outlives the call. A job that has jobs of its
    own runs them in turn, so that threads do not multiply.
    """
    threads = min(threads, len(jobs))
    if threads <= 1 or has_job():
        for job in jobs:
            check_stopped()
            job()
        return
    waiting, stop, workers = deque(jobs), Stop(), Workers()
    first = waiting.popleft()
    helpers = [Task(partial(_drain, waiting, stop)) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            workers.start(helper)
        _drain(waiting, stop, first)
        for helper in helpers:
            helper.result()
    finally:
        # The caller is about to close the files that the threads use.
        despite_interrupts(partial(_shut_down, workers, helpers, stop))


def has_job() -> bool:
    """Whether this thread is one of several in `run_jobs`."""
    return getattr(_this_thread, "has_job", False)


def _drain(waiting: deque[Job], stop: Stop, first: Job | None = None) -> None:
    def take_jobs() -> None:
        if first is not None:
            first()
        while True:
            check_stopped()
            try:
                job = waiting.popleft()
            except IndexError:
                return
            job()

    try:
        _this_thread.has_job = True
        stop.run(take_jobs)
    except BaseException:
        stop.set()
        raise
    finally:
        _this_thread.has_job = False


def _shut_down(workers: Workers, helpers: list[Task], stop: Stop) -> None:
    stop.set()
    cancel(helpers)
    workers.close()


def local_threads() -> int:
    """How many threads are worth having for a disk, or for memory."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MAX_THREADS)
