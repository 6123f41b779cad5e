"""Putting objects right in a forked child.

The child has none of its parent's other threads. A lock that one of them held would never be
released there, and whatever it guarded may be half changed.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol

process_id = os.getpid


class _Inheritable(Protocol):
    def after_fork(self) -> None: ...


_registered: weakref.WeakSet[_Inheritable] = weakref.WeakSet()


def new_token() -> str:
    """A name that no other process makes, not even a fork, which inherits `random`'s state."""
    return os.urandom(8).hex()


def call_after_fork(owner: _Inheritable) -> None:
    """Have `owner.after_fork()` called in every child that is forked while `owner` lives."""
    _registered.add(owner)


def lock_between_forks() -> threading.Lock:
    """A module's lock, which is only ever held briefly. A fork waits until it is free."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


def _call_all() -> None:
    for owner in list(_registered):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_call_all)
