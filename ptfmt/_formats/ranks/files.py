"""Opening the file of a rank, and refusing a set of files that is not a whole model."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import islice

from ..._containers.bundle import Bundle
from ..._errors import CorruptError, NoDataError, NotACheckpointError, located
from ..._limits import Steps
from ..._text import quote, quote_all
from ..reading import Contents, Reading

_MAX_SHOWN = 64


def read_file(bundle: Bundle, name: str, reading: Reading) -> Contents:
    with reading.nested():
        source = bundle.source(name, pin=False)
        reading.budget.work(Steps.FILE, "opening ranks")
        with located(file=source.name):
            return reading.read_source(source, reading).whole()


def read_rank(bundle: Bundle, name: str, reading: Reading) -> Contents:
    return sealed(read_file(bundle, name, reading), name)


def sealed(contents: Contents, name: str) -> Contents:
    """No journal is kept for a rank, so the unfilled parts of a skeleton would pass for zeros."""
    if contents.unsealed:
        raise NoDataError(f"{quote(name)} is a skeleton that was never finalized")
    return contents


def check_present(
    present: Collection[int], expected: Sequence[int], what: str = "", noun: str = "rank"
) -> None:
    """`expected` may be a range as long as a file cares to say, so it is never gone through."""
    absent = (rank for rank in expected if rank not in present)
    missing = list(islice(absent, _MAX_SHOWN + 1))
    if not missing:
        return
    shown = ", ".join(map(str, missing[:_MAX_SHOWN]))
    if len(missing) > _MAX_SHOWN:
        shown += " and more"
    subject = f"{noun} {shown} is" if len(missing) == 1 else f"{noun}s {shown} are"
    raise CorruptError(
        f"{subject} missing{what}",
        advice="each rank writes its own files, so gather them all into this folder",
    )


def check_last_ranks(found: int, total: int, shares: Collection[int], what: str = "") -> None:
    """Raise if ranks, whose number is not recorded, hold too few of a tensor's elements.

    `shares` is how many each has. Those that are missing come last, and so have no more.
    """
    lacking = total - sum(shares)
    if lacking > 0 and any(shares):
        needed = found + -(-lacking // max(shares))
        why = f", and perhaps later ones: the others leave a gap in this tensor{what}"
        check_present((), range(found, needed), why)


def unrecorded_cuts(bundle: Bundle, files: list[str]) -> NotACheckpointError:
    example = f"{bundle.name.rstrip('/')}/{bundle.root}{files[0]}"
    return NotACheckpointError(
        f"{quote_all(files, 50)} look like the files of ranks, but do not record how the tensors "
        "were cut, so only the model's code knows how to join them. Open each by adding its name "
        f"to the path, as in {quote(example)}, and join the tensors with ptfmt.lazy.concatenate: "
        "docs/editing.md has the recipe"
    )
