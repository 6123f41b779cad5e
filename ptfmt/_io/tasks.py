"""Work on other threads that can be stopped at once, even while it waits for a server."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_current: ContextVar[Stop | None] = ContextVar("stop", default=None)


class Stopped(BaseException):
    """Ends work that is no longer wanted. It is no `Exception`, so that no library retries it."""


class Stop:
    """The signal that ends some threads' work."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.RLock()
        self._wakers: list[Callable[[], object]] = []

    def run(self, job: Callable[[], object]) -> None:
        """Run a job, which this signal may cut short."""
        token = _current.set(self)
        try:
            with suppress(Stopped):
                job()
        finally:
            _current.reset(token)

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            for wake in self._wakers:
                with suppress(OSError, RuntimeError, ValueError):  # Its wait was over already.
                    wake()


def check_stopped() -> None:
    stop = _current.get()
    if stop is not None and stop.is_set:
        raise Stopped


@contextmanager
def woken_by(wake: Callable[[], object]) -> Iterator[None]:
    """A wait that another thread can end by calling `wake`. It then raises `Stopped`."""
    stop = _current.get() or Stop()
    with stop._lock:
        stop._wakers.append(wake)
    try:
        check_stopped()
        yield
    finally:
        with stop._lock:
            stop._wakers.remove(wake)
        check_stopped()


def sleep(seconds: float) -> None:
    if _current.get() is None:  # On Windows, only this kind of wait yields to Ctrl-C.
        time.sleep(seconds)
        return
    alarm = threading.Event()
    with woken_by(alarm.set):
        alarm.wait(seconds)


class Task:
    """One job on a thread of its own. Whoever starts it must pass it to `finish` in the end."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self._job: Any = job
        self._result: Any = None
        self._error: BaseException | None = None
        self._stop = Stop()
        self._done = threading.Event()
        # A checkpoint that is never closed must not keep its process from ending.
        self._thread = threading.Thread(target=self._run, name="ptfmt", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:  # The platform has no threads, or Python is exiting.
            self._run()

    def result(self) -> Any:
        """What the job returned or raised, once it has. It is None if the job was stopped."""
        while not self._done.wait(0.1):
            check_stopped()
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self) -> None:
        try:
            self._stop.run(self._work)
        except BaseException as error:
            self._error = error
        finally:
            self._job = None
            self._done.set()

    def _work(self) -> None:
        check_stopped()
        self._result = self._job()

    def _wait(self) -> None:
        if self._thread.ident is not None:
            self._done.wait()  # Before Python 3.13, an interrupted join never waits again.
            self._thread.join()


def finish(tasks: Collection[Task]) -> None:
    """Stop those that still run, and wait until their threads are gone."""

    def stop_and_wait() -> None:
        for task in tasks:
            task._stop.set()
        for task in tasks:
            task._wait()

    despite_interrupts(stop_and_wait)


def run_to_its_end(job: Callable[[], object]) -> None:
    """For a step whose outcome must be known before anything is cleaned up, Ctrl-C or not."""
    task = Task(job)
    try:
        task.start()
    finally:
        despite_interrupts(task._wait)
    task.result()


def despite_interrupts(wait: Callable[[], object]) -> None:
    """Call `wait` until it returns, and only then raise what a signal's handler raised."""
    interruption = None
    while True:
        try:
            wait()
            break
        except BaseException as error:
            interruption = error
    if interruption is not None:
        raise interruption
