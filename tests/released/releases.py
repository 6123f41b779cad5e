"""Where the records of each release are, and how to run a command."""

import contextlib
import io
from pathlib import Path

from ptfmt._cli import main

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/checkpoint.pt"))


def run(*words):
    """Run one command line, and give its exit status and its standard output."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output):
        status = main([str(word) for word in words])
    return status, output.getvalue()


def output_of(*words):
    """Run a command line that must succeed."""
    status, output = run(*words)
    assert status == 0, output
    return output
