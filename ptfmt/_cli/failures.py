"""Exit statuses, and errors in the words of the command line."""

from __future__ import annotations

import errno

from .._errors import Error, NoDataError, RequestError
from .._text import escape

SUCCESS = 0
PROBLEM_FOUND = 1  # a difference, a NaN, damage or an unfinished skeleton
USAGE = 2
FAILED = 3  # the input is unreadable or the output unwritable
INTERRUPTED = 130  # these two are what a shell reports for the signal
CLOSED_PIPE = 141

_NEXT_STEPS = {
    errno.ENOENT: "check the path",
    errno.EEXIST: "pass --force to replace it",
    errno.EACCES: "check its permissions, and its folder's",
    errno.EISDIR: "give a file's name",
    errno.ENOSPC: "free some space, or write to another disk",
    errno.EROFS: "write to another disk",
}


class UsageError(Exception):
    """The command line is wrong, whatever the files hold."""


def status_for(error: BaseException) -> int:
    if isinstance(error, RequestError):
        return USAGE
    return PROBLEM_FOUND if isinstance(error, NoDataError) else FAILED


def explain(problem: BaseException | str) -> str:
    """One line, with control characters escaped, for an error or a warning."""
    if isinstance(problem, MemoryError) and not isinstance(problem, Error):
        return "out of memory"
    if isinstance(problem, OSError):
        return escape(_explain_system(problem), None)
    if isinstance(problem, Error):
        return problem._message(problem._command_cause)
    return escape(str(problem), None)


def _explain_system(error: OSError) -> str:
    if error.strerror is None:
        return str(error) or repr(error)
    text = error.strerror
    if error.filename is not None:
        text = f"{error.filename}: {text}"
    if error.errno in _NEXT_STEPS:
        text += f"; {_NEXT_STEPS[error.errno]}"
    return text
