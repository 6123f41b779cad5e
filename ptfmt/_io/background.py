"""Writing a file on a thread of its own: one at a time, and so that no failure goes unseen."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

from .forks import call_after_fork
from .opening import absolute, is_url, path_of

_T = TypeVar("_T")


def made_absolute(f: Any) -> Any:
    """`f` as it is meant now, wherever the working folder is later."""
    path = path_of(f)
    return f if path is None or is_url(path) else absolute(path)


def _place_of(f: Any) -> object:
    path = path_of(f)
    if path is None:
        return id(f)
    return path if is_url(path) else os.path.realpath(path)


class _Write(Future[_T]):
    """A future that knows whether anyone was told of its failure."""

    def __init__(self, f: Any, work: Callable[[], _T]) -> None:
        super().__init__()
        self.place = _place_of(f)
        self.unseen: BaseException | None = None
        self._has_ended = threading.Event()  # Its callbacks have run, too.
        self._thread = threading.Thread(target=self._run, name="ptfmt-save", daemon=False)
        self._work = [work]

    def start(self) -> None:
        self.set_running_or_notify_cancel()
        self._thread.start()

    def wait(self) -> None:
        if threading.current_thread() is not self._thread:  # A callback may save again.
            self._has_ended.wait()

    def result(self, timeout: float | None = None) -> _T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen = None
        return error

    def _run(self) -> None:
        """All that the work holds is let go before anyone hears that it has ended."""
        try:
            result = self._work.pop()()
        except BaseException as error:
            _clear_frames(error)
            self.unseen = error
            self.set_exception(error)
        else:
            self.set_result(result)
        finally:
            self._has_ended.set()


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Background:
    """The write that a process has under way, or made last."""

    def __init__(self) -> None:
        self._is_waited_for = False
        self.after_fork()
        call_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._last: _Write[Any] | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the last write, and raise a failure that nobody has seen. Then `start` one."""
        with self._lock:
            try:
                self._collect()
            except Exception as error:
                note = "This is from the save_async before this one, which saved nothing either."
                vars(error).setdefault("__notes__", []).append(note)  # shown from Python 3.11 on
                raise
            yield

    def start(self, f: Any, work: Callable[[], _T]) -> Future[_T]:
        write = _Write(f, work)
        if not threading.main_thread().is_alive():  # Python is exiting, and would not wait.
            write.set_result(work())
            return write
        if not self._is_waited_for:
            # The last hook runs first, and that of the pools would stop the threads of an upload.
            import_module("concurrent.futures.thread")
            # Unlike those of `atexit`, they run in the processes of `multiprocessing` too.
            threading._register_atexit(self._wait_at_exit)  # type: ignore[attr-defined]
            self._is_waited_for = True
        write.start()
        self._last = write
        return write

    def wait_for(self, f: Any) -> None:
        """Let a write to `f` end, so that it cannot replace a later one."""
        last = self._last
        if last is not None and not last.done() and last.place == _place_of(f):
            last.wait()

    def _collect(self) -> None:
        last = self._last
        if last is not None:
            last.wait()
            self._last = None
            if last.unseen is not None:
                raise last.unseen

    def _wait_at_exit(self) -> None:
        try:
            while self._last is not None:
                self._collect()
        except BaseException:
            _fail_at_the_end()
            print("ptfmt.save_async did not save its file:", file=sys.stderr)
            traceback.print_exc()
            if import_module("multiprocessing").parent_process() is not None:
                sys.stdout.flush()  # Such a process may end without clearing anything.
                os._exit(1)


def _fail_at_the_end() -> None:
    """Python lets no exit hook set the status, and to exit from one would skip the others.

    `sys` is the last module to be cleared, after every hook has run and every file is closed.
    """

    class Failure:
        def __del__(self, end: Callable[[int], None] = os._exit) -> None:
            end(1)

    vars(sys)["ptfmt_failure"] = Failure()


BACKGROUND = Background()
