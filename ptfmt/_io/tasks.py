"""Work on other threads that can be stopped at once, even while it waits for a server."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_PATIENCE = 1.0  # seconds that an idle thread waits for a task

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


def wait_for(event: threading.Event | None) -> None:
    while event is not None and not event.wait(0.1):
        check_stopped()


class Task:
    """One job for `Workers`."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self.done = threading.Event()
        self._job: Any = job
        self._result: Any = None
        self._error: BaseException | None = None
        self._stop = Stop()
        self._has_begun = False

    def result(self) -> Any:
        """What the job returned or raised, once it has. It is None if the job was stopped."""
        wait_for(self.done)
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self) -> None:
        try:
            self._has_begun = True
            self._stop.run(self._work)
        except BaseException as error:
            self._error = error
        finally:
            self._job = None
            self.done.set()

    def _work(self) -> None:
        check_stopped()
        self._result = self._job()


class Workers:
    """As many threads as there are tasks. To start one for each would cost a reader much time.

    Unlike those of `ThreadPoolExecutor`, they end when idle, and do not keep a process from ending.
    """

    def __init__(self) -> None:
        self._waiting: deque[Task] = deque()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._is_closed = False
        self._lock = threading.RLock()  # Ctrl-C can leave a condition entered, but not a lock.
        self._changed = threading.Condition(self._lock)

    def start(self, task: Task) -> None:
        with self._lock:
            self._waiting.append(task)
            if self._idle >= len(self._waiting):
                self._changed.notify()
                return
        thread = threading.Thread(target=self._serve, name="ptfmt", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        try:
            thread.start()
        except RuntimeError:  # The platform has no threads, or Python is exiting.
            self._threads.remove(thread)
            self._serve(patience=0)

    def close(self) -> None:
        """Wait until the tasks have ended and the threads are gone, Ctrl-C or not."""

        def wait() -> None:
            with self._lock:
                self._is_closed = True
                self._changed.notify_all()
            for thread in self._threads:
                _join(thread)

        despite_interrupts(wait)

    def _serve(self, patience: float = _PATIENCE) -> None:
        while True:
            with self._lock:
                self._idle += 1
                self._changed.wait_for(lambda: self._waiting or self._is_closed, patience)
                self._idle -= 1
                if not self._waiting:
                    return
                task = self._waiting.popleft()
            task._run()
            del task  # Its result may be large.


def _join(thread: threading.Thread) -> None:
    """After Ctrl-C in `start`, a thread may be about to begin, or may never do so."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(RuntimeError):  # It has not begun.
            return thread.join()
        time.sleep(0.001)


def cancel(tasks: Collection[Task]) -> None:
    """Stop those that still run, wait until they have, and forget their failures."""

    def stop_and_wait() -> None:
        for task in tasks:
            task._stop.set()
        for task in tasks:
            if task._has_begun:  # Any other will find that it was stopped.
                task.done.wait()
            task._error = None  # Its traceback leads back to the task, and holds what that used.

    despite_interrupts(stop_and_wait)


def run_to_its_end(job: Callable[[], object]) -> None:
    """For a step whose outcome must be known before anything is cleaned up, Ctrl-C or not."""
    task, workers = Task(job), Workers()
    try:
        workers.start(task)
        despite_interrupts(task.done.wait)
    finally:
        workers.close()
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
