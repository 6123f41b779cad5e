"""Marks for parameters, and for tests that need what some platforms lack."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

_IS_PYODIDE = sys.platform == "emscripten"


def _works(attempt):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return attempt(Path(folder, "probe"))
        except (AttributeError, NotImplementedError, OSError):
            return False


def _leaves_holes(path):
    path.touch()
    os.truncate(path, 1 << 24)
    return path.stat().st_blocks * 512 < 1 << 20


def _makes_links(path):
    path.symlink_to("elsewhere")
    return path.is_symlink()


def _needs(what, is_there):
    return pytest.mark.skipif(not is_there, reason=f"needs {what}")


HAS_ML_DTYPES = importlib.util.find_spec("ml_dtypes") is not None

sparse_files = _needs("sparse files", _works(_leaves_holes))
symlinks = _needs("symbolic links", _works(_makes_links))
posix = _needs("POSIX", os.name == "posix" and not _IS_PYODIDE)
threads = _needs("threads", not _IS_PYODIDE)
memory_maps = _needs("memory maps", not _IS_PYODIDE)
processes = _needs("processes", not _IS_PYODIDE)
wide_addresses = _needs("64-bit addresses", sys.maxsize > 1 << 32)


def slow_unless(quick, cases):
    """`cases` as parameters, of which only the `quick` ones run without --slow."""
    return [c if c in quick else pytest.param(c, marks=pytest.mark.slow) for c in cases]
