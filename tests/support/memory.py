"""How much memory a block of code takes."""

import contextlib
import os
import tracemalloc
from types import SimpleNamespace
from unittest import mock


@contextlib.contextmanager
def traced():
    """Give an object that has, after the block, the bytes still `held` and their `peak`."""
    memory = SimpleNamespace()
    # Huge pages come from mmap, where tracemalloc would not see a copy of a whole storage.
    with mock.patch.dict(os.environ, NUMPY_MADVISE_HUGEPAGE="0"):
        tracemalloc.start()
        try:
            yield memory
            memory.held, memory.peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
