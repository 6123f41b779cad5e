"""What the files beside one that does not open say of it.

It may be one of the byte ranges in which a large file was published, or an index that was left
behind when its model was saved again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice, pairwise, takewhile

from .._containers.bundle import Bundle, is_litter
from .._errors import CorruptError, Error, NotACheckpointError, UnsupportedError
from .._text import quote, quote_all, shell_word
from .._zip.directory import split_zip
from .candidates import CHECKPOINT_NAME, MAX_LISTED, example_of, is_named_as_state
from .ranks.folder import choices
from .ranks.names import base_of, folder_of
from .reading import Reading
from .shards import MissingShards
from .table import HEAD, format_of_head

_MAX_COUNTERS = 4
_COUNTER = re.compile(r"(?<!\d)\d{1,9}(?!\d)|[a-z]{2}$", re.ASCII)  # `split` counts aa, ab, ac
_PART_WORD = re.compile(r"[._-]*(split|part|chunk)?[._-]*$", re.IGNORECASE)
_PART_NAME = re.compile(r"(split|part|chunk)[._-]?(\d+|[a-z]{2})$|\.\d{2,3}$", re.IGNORECASE)


def explain(error: Error, folder: Bundle, name: str, reading: Reading) -> Error:
    """A better error for a file of the folder, or else the one that it gave."""
    if isinstance(error, MissingShards):
        return _explain_index(error, folder, reading)
    stem, _, extension = name.rpartition(".")
    if re.fullmatch(r"zip|z\d\d+", extension) and f"{stem}.z01" in _files_in(folder):
        return split_zip(_shell_path(folder, f"{stem}.zip"))
    if parts := byte_ranges(folder, name, reading):
        return join_error(folder, parts)
    if _PART_NAME.search(name):
        advice = "by its name it is one part of a file, so fetch them all and join them with `cat`"
        return error._advising(advice)
    return error


def _files_in(folder: Bundle) -> list[str]:
    """Those directly in it, which a folder lists first. Not every one can be listed."""
    with suppress(UnsupportedError, OSError):
        names = folder.names()
        if folder.part == "file":
            names = takewhile(lambda name: "/" not in name, names)
        return sorted(n for n in islice(names, MAX_LISTED) if not ("/" in n or is_litter(n)))
    return []


def _explain_index(error: MissingShards, folder: Bundle, reading: Reading) -> Error:
    names = _files_in(folder)
    first = next((name for name in names if name.startswith(error.shards[0])), None)
    if first and (parts := byte_ranges(folder, first, reading)):
        return join_error(folder, parts)
    others = [name for name in names if CHECKPOINT_NAME.search(name)]
    others = [name for name in others if not is_named_as_state(name)]
    example = None if error.has_others else example_of(folder, choices(others), reading)
    if example is None:
        return error
    return CorruptError(
        f"the index names other files than the folder has: {quote_all(error.shards, 3)}",
        advice=f"fetch those, or if it is left from another save, open {example}",
    )


def byte_ranges(bundle: Bundle, name: str, reading: Reading) -> dict[str, int]:
    """The parts of the file that a member is one of, each with its number, or nothing.

    Their names differ in a counter. The first begins as a format does but does not open, and the
    next does not begin so.
    """
    start = folder_of(name)
    folder = bundle.within(start)
    for numbers in _series(folder, base_of(name)):
        first, second, *_ = numbers
        with suppress(Error, OSError):  # What cannot be looked at explains nothing.
            if _goes_on(folder, first, second) and _is_cut_short(folder, first, reading):
                return {start + part: number for part, number in numbers.items()}
    return {}


def _series(folder: Bundle, name: str) -> Iterator[dict[str, int]]:
    """For each counter that the name may have, the files that differ only in it, in its order."""
    extension = CHECKPOINT_NAME.search(name)  # Its letters count nothing.
    counters = list(_COUNTER.finditer(name[: extension.start() + 1] if extension else name))
    counters = counters[-_MAX_COUNTERS:]
    names = _files_in(folder) if counters else []
    for counter in reversed(counters):
        kind = "[0-9]{1,9}" if counter[0].isdigit() else "[a-z]{2}"
        before, after = re.escape(name[: counter.start()]), re.escape(name[counter.end() :])
        matches = filter(None, map(re.compile(f"{before}({kind}){after}").fullmatch, names))
        numbers = sorted((_number(match[1]), match[0]) for match in matches)
        if len(numbers) > 1 and numbers[0][0] <= 1:
            yield {part: number for number, part in numbers}


def _number(counter: str) -> int:
    if counter.isdigit():
        return int(counter)
    high, low = (ord(letter) - ord("a") for letter in counter)
    return 26 * high + low


def _goes_on(folder: Bundle, first: str, second: str) -> bool:
    if not 0 < folder.size(second) <= folder.size(first) + 1:
        return False
    format, following = (format_of_head(folder.head(name, HEAD)) for name in (first, second))
    return format is not None and following is not format


def _is_cut_short(folder: Bundle, name: str, reading: Reading) -> bool:
    with closing(reading.trial()) as trial:
        try:
            trial.read_member(folder, name)
        except Error as error:
            return isinstance(error, CorruptError)
    return False


def join_error(bundle: Bundle, parts: dict[str, int]) -> NotACheckpointError:
    problem = f"{quote(next(iter(parts)))} is the first byte range of a file in parts"
    for before, after in pairwise(parts):
        if parts[after] != parts[before] + 1:
            advice = f"fetch those between {quote(before)} and {quote(after)}, and join them all"
            return NotACheckpointError(problem, advice=advice)
    *words, whole = (shell_word(_shell_path(bundle, n)) for n in (*parts, _whole(bundle, *parts)))
    advice = f"join them with `cat {' '.join(words)} > {whole}`, and then remove the parts"
    if not _is_on_disk(bundle):
        advice = f"copy them into one folder, and there {advice}"
    return NotACheckpointError(problem, advice=advice)


def _whole(bundle: Bundle, first: str, second: str, *others: str) -> str:
    """A name for the joined file that no file has."""
    folder, first, second = folder_of(first), base_of(first), base_of(second)
    counter = next(c for c in _COUNTER.finditer(first) if not second.startswith(first[: c.end()]))
    name = _PART_WORD.sub("", first[: counter.start()], 1) or "joined"
    if extension := CHECKPOINT_NAME.search(first, counter.end()):
        name += extension[0]
    while folder + name in bundle:
        name = "joined-" + name
    return folder + name


def _is_on_disk(bundle: Bundle) -> bool:
    return bundle.part == "file" and not bundle.remote


def _shell_path(bundle: Bundle, name: str) -> str:
    """Where a command finds a member: in place, or in the folder that it was copied to."""
    if _is_on_disk(bundle):
        return f"{bundle.name.rstrip('/')}/{bundle.root}{name}"
    return f"./{base_of(name)}"
