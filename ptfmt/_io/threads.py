"""Sharing bulk transfers among a few threads, and reporting their progress."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from .._errors import UnsupportedError
from .._limits import MiB

Progress = Callable[[int, int], object]
"""Called with (bytes done, bytes in all), always on the caller's thread."""

Job = Callable[[], int]
"""A piece of work that returns how many bytes it moved."""

PIECE = 1 * MiB  # still in the processor's cache when its CRC is computed
SPAN = 8 * MiB  # one job: long enough to repay its set-up, short enough to share out evenly
_MAX_THREADS = 4  # more only queue for the memory bus or the file's lock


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
        while self._unreported and threading.get_ident() == self._thread:
            self.done += self._unreported.popleft()
            self._progress(self.done, self.total)


def ranges(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut [start, stop) into (start, stop) pairs at most `step` long."""
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def run_jobs(jobs: Sequence[Job], meter: Meter | None = None, *, parallel: bool = True) -> None:
    """Run every job, in order unless `parallel`. No thread outlives the call."""
    meter = meter or Meter()
    waiting = list(reversed(jobs))
    moved: list[int] = []
    failures: list[BaseException] = []

    def run_next() -> bool:
        try:
            job = waiting.pop()
        except IndexError:
            return False
        moved.append(job())
        return True

    def assist(done: threading.Event) -> None:
        try:
            while run_next():
                pass
        except BaseException as failure:
            failures.append(failure)
            waiting.clear()
        finally:
            done.set()

    def report() -> None:
        if moved:
            meter.advance(sum(moved.pop() for _ in range(len(moved))))

    helpers: list[tuple[threading.Thread, threading.Event]] = []
    threads = min(len(jobs), _thread_count()) if parallel else 1
    try:
        for _ in range(threads - 1):  # the caller's thread works too
            done = threading.Event()
            helpers.append((threading.Thread(target=assist, args=(done,), name="ptfmt"), done))
            try:
                helpers[-1][0].start()
            except RuntimeError:  # no threads on this platform, or none left
                break
        while run_next():
            report()
    finally:
        waiting.clear()
        _join(helpers)
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # Their tracebacks lead back to this list, and hold the caller's data.
    report()


def _join(helpers: list[tuple[threading.Thread, threading.Event]]) -> None:
    """Wait even through Ctrl-C: the caller is about to close the files that they use."""
    interruption = None
    for thread, done in helpers:
        while thread.is_alive():
            try:
                done.wait()  # before Python 3.13, an interrupted join marks a live thread as ended
                thread.join()
            except BaseException as error:  # whatever a signal's handler raised
                interruption = error
    if interruption is not None:
        raise interruption


def _thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MAX_THREADS)
