"""Copy-on-write maps that may be larger than memory and keep no descriptor open; huge pages."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any

# Python names neither flag before 3.13. Linux gives them other values on other processors.
_USUAL_PROCESSORS = ("x86_64", "aarch64", "riscv64", "s390x")
_LINUX_NORESERVE = 0x4000
_MAP_FIXED = 0x10
HUGE_PAGE = 2 << 20

_files_of_maps: weakref.WeakKeyDictionary[Any, os.stat_result] = weakref.WeakKeyDictionary()


def map_privately(descriptor: int, size: int) -> memoryview | None:
    """The first `size` bytes of a file, or None if they cannot be mapped."""
    if size > sys.maxsize or sys.platform == "emscripten":  # Pyodide's map reads the whole file.
        return None
    try:
        import mmap

        if not hasattr(mmap, "MAP_PRIVATE"):  # Windows
            pages = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
            _files_of_maps[pages] = os.fstat(descriptor)
            return memoryview(pages)
        # Without this flag, Linux refuses a map unless memory and swap could hold a copy of it all.
        no_reserve = getattr(mmap, "MAP_NORESERVE", _LINUX_NORESERVE if _is_usual_linux() else 0)
        flags = mmap.MAP_PRIVATE | no_reserve
        if sys.version_info >= (3, 13):
            return memoryview(mmap.mmap(descriptor, size, flags, trackfd=False))
        pages = mmap.mmap(descriptor, size, flags)
    except (ImportError, OSError, ValueError):
        return None
    untracked = _map_untracked(descriptor, size, flags)
    return memoryview(pages if untracked is None else untracked)


def is_mapped(path: str) -> bool:
    """Whether a map of the file is alive. Only Windows, where it locks the file, keeps count."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    return any(os.path.samestat(other, status) for other in _files_of_maps.copy().values())


def huge_pages(size: int) -> Any:
    """New memory in whole huge pages, or None if numpy's would do as well.

    numpy's arrays begin anywhere, so each takes 512 faults of small pages at its ends, which is a
    fifth of the time to load 16 MiB. Linux aligns a map that is made of whole huge pages.
    """
    is_wanted = sys.platform == "linux" and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"
    if not is_wanted or size < 2 * HUGE_PAGE or size % HUGE_PAGE:
        return None
    try:
        import mmap

        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, ImportError, OSError, OverflowError):
        return None
    return pages


def _map_untracked(descriptor: int, size: int, flags: int) -> Any:
    """Do what `trackfd=False` does, for a file that is known to allow the map.

    Python keeps a descriptor for each map of a file, but none for an anonymous map. So the file is
    mapped over the pages of an anonymous one, which unmaps them when it is freed.
    """
    if not (_is_usual_linux() or sys.platform == "darwin"):
        return None
    try:
        import ctypes
        import mmap

        system_mmap = _system_mmap()
        pages = mmap.mmap(-1, size, flags)
    except (ImportError, OSError):
        return None
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    placed = system_mmap(address, size, protection, flags | _MAP_FIXED, descriptor, 0)
    return pages if placed == address else None


@functools.cache
def _system_mmap() -> Any:
    from ctypes import CDLL, c_int, c_long, c_size_t, c_void_p

    function = CDLL(None).mmap
    function.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    function.restype = c_void_p
    return function


def _is_usual_linux() -> bool:
    return sys.platform == "linux" and os.uname().machine in _USUAL_PROCESSORS
