"""Files that did not arrive: those that are cut short, and the pointers that git-lfs leaves."""

from __future__ import annotations

import re

from .._errors import FETCH_AGAIN, CorruptError, NotACheckpointError
from .._io.source import Source
from .._text import format_bytes

_MAX_POINTER_BYTES = 1024


def as_text(head: bytes) -> str:
    """The start of a text file, whichever way an editor has saved it."""
    utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return head.decode("utf-16" if utf16 else "utf-8-sig", "replace").lstrip()


def not_a_checkpoint(what: str, advice: str | None) -> NotACheckpointError:
    return NotACheckpointError(f"this is not a checkpoint but {what}", advice=advice)


def pointer_error(text: str) -> NotACheckpointError | None:
    """The error for a file that begins with `text`, if it is a git-lfs pointer."""
    if not re.match(r"version https://(git-lfs|hawser)\.", text):
        return None
    size = re.search(r"^size (\d{1,19})\s*$", text, re.MULTILINE | re.ASCII)
    target = f" to a file of {_amount(int(size[1]))}" if size else ""
    return not_a_checkpoint(
        f"a git-lfs pointer{target}", "run `git lfs pull` in its repository to fetch that"
    )


def refuse_pointer(source: Source) -> None:
    """For one of the files of a checkpoint, which git-lfs may have left unfetched."""
    if source.size <= _MAX_POINTER_BYTES:
        error = pointer_error(as_text(source.read(0, source.size)))
        if error is not None:
            raise error.at(file=source.name)


def shortfall(size: int, needed: int, roughly: str = "") -> str:
    """Says that a file has `size` bytes, but should have `needed`."""
    share = "" if roughly == "at least " else f" ({100 * size // needed}%)"
    return f"the file is cut short: it has {_amount(size)} of {roughly}{_amount(needed)}{share}"


def cut_short(size: int, needed: int, roughly: str = "") -> CorruptError:
    return CorruptError(shortfall(size, needed, roughly), advice=FETCH_AGAIN)


def _amount(count: int) -> str:
    if count < 1024:
        return f"{count:,} bytes"
    return f"{count:,} bytes ({format_bytes(count)})"
