"""Standing between ptfmt and its system calls, and the data that is written meanwhile."""

import contextlib
import errno
import os
import signal
import threading
from unittest import mock

import numpy as np

from .saving import saved

CALLS = [
    name
    for name in (
        *("open", "dup", "close", "preadv", "pwrite", "write", "fsync", "fdatasync"),
        *("replace", "rename", "unlink", "mkdir", "rmdir", "listdir", "stat", "fstat"),
        *("chmod", "chown", "posix_fallocate", "pwritev"),
    )
    if hasattr(os, name)
]

CHANGES = [name for name in CALLS if name not in ("dup", "preadv", "listdir", "stat", "fstat")]


@contextlib.contextmanager
def intercepted(handle, names=CALLS):
    """Send each call to `handle(name, real function, *arguments)`."""

    def stand_in(name, real):
        return lambda *args, **keywords: handle(name, lambda *a: real(*a, **keywords), *args)

    with mock.patch.multiple(os, **{name: stand_in(name, getattr(os, name)) for name in names}):
        yield


@contextlib.contextmanager
def at_call(number, fault, names=CALLS):
    """Have `fault` make the call of this number, from 0. Gives the names of the calls so far."""
    made, lock = [], threading.Lock()

    def handle(name, real, *args):
        with lock:
            made.append(name)
            chosen = len(made) == number + 1
        return fault(name, real, *args) if chosen else real(*args)

    with intercepted(handle, names):
        yield made


def _in_part(name, real, *args):
    if name == "close":  # a descriptor is released even when closing it fails
        real(*args)
    if name == "pwrite":
        real(args[0], args[1][: len(args[1]) // 2], args[2])


def full_disk(name, real, *args):
    _in_part(name, real, *args)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt(name, real, *args):
    """Python raises for Ctrl-C once the call has returned."""
    with contextlib.suppress(OSError):
        result = real(*args)
        if name in ("open", "dup"):
            os.close(result)
    raise KeyboardInterrupt


def kill(name, real, *args):
    _in_part(name, real, *args)
    os.kill(os.getpid(), signal.SIGKILL)


DATA = {
    "a": np.arange(1, 13, dtype=np.float32).reshape(4, 3),
    "large": np.arange(1, 300_000, dtype=np.int32),  # enough to be shared among threads
    "b": np.arange(1, 9, dtype=np.int64).reshape(2, 4),
}


OLD = saved({"old": np.ones(3)})


SEALED = saved(DATA, name="model")
