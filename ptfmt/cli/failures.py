"""Exit statuses, and errors in the words of the command line."""

from __future__ import annotations

import errno
import re

from ..errors import NoDataError, RequestError
from ..text import escape

FINE = 0
FOUND = 1  # a difference, damage or an unfinished skeleton
USAGE = 2
FAILED = 3  # the input is unreadable or the output unwritable
INTERRUPTED = 130  # these two are what a shell reports for the signal
CLOSED_PIPE = 141

# The library's advice names Python arguments. Each has a flag that does the same.
_FLAGS = {
    r"limits=ptfmt\.Limits\((\w+)=\.\.\.\)": r"--limit \1=N",
    r"verify=False": "--no-verify",
    r"allow_globals=\[('[^']*')\]": r"--allow-global \1 or --drop-foreign",
    r"assume_filled=True": "--assume-filled",
    r"\bptfmt\.finalize\b": "'ptfmt finalize'",
    r"\bptfmt\.create\b": "'ptfmt skeleton'",
    r"with mode 'r\+',": "with 'ptfmt fill',",
    r"opened with mode 'r\+'(; to change it, .*)?": "filled",
    r"missing\(\) and is_filled\(\) show": "'ptfmt verify' shows",
    r"with ptfmt\.empty or skip_data=True, ": "as by 'ptfmt skeleton', ",
    r"; for a stream or a URL, use ptfmt\.Writer": "",
    r"\bmax_shard_size=\.\.\.": "--max-shard-size",
    r"\b(include|exclude|key|dtype)=\.\.\.": r"--\1",
    r"\bstrip_prefix=\.\.\.": "--strip-prefix",
}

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
    return FOUND if isinstance(error, NoDataError) else FAILED


def explain(problem: BaseException | str) -> str:
    """One inert line for an error or a warning."""
    if isinstance(problem, MemoryError):
        return "out of memory"
    if isinstance(problem, OSError):
        return escape(_explain_system(problem), None)
    text = str(problem)
    for pattern, flag in _FLAGS.items():
        text = re.sub(pattern, flag, text)
    return escape(text, None)


def _explain_system(error: OSError) -> str:
    if error.strerror is None:  # fsspec gives only the path
        absent = isinstance(error, FileNotFoundError)
        return f"{error}: not found; check the address" if absent else str(error) or repr(error)
    where = "" if error.filename is None else f"{error.filename}: "
    step = _NEXT_STEPS.get(error.errno or 0)
    return f"{where}{error.strerror}" + (f"; {step}" if step else "")
