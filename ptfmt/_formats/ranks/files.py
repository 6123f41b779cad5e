"""Opening the file of a rank, and refusing a set of files that is not a whole model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

from ..._containers.bundle import Bundle
from ..._errors import ASSUME_COMPLETE, Advice, ChoiceError, CorruptError, NoDataError
from ..._text import quote, quote_all, quote_path
from ..._tree.children import label_text
from ..._tree.walk import Names
from ..reading import Contents, Reading

_MAX_SHOWN = 64


def read_rank(
    bundle: Bundle, name: str, reading: Reading, opened: Contents | None = None
) -> Contents:
    """One file of a set, unless that has been `opened` already."""
    contents = opened or reading.read_member(bundle, name)
    if contents.unsealed:  # No journal is read for a rank, so its gaps would pass for zeros.
        raise NoDataError(f"{quote(name)} is a skeleton that was never finalized")
    return contents


def add_values(tree: dict[Any, Any], values: Mapping[Any, Any]) -> None:
    """Put a trainer's other values after the weights, which keep their names."""
    names = Names(tree)
    for key, value in values.items():
        names.unique(key if type(key) is str else label_text(key), value)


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
        advice="gather all the files of the save into this folder",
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


def refuse_uncounted(found: int, reading: Reading) -> None:
    """Files that do not record how many ranks wrote them look the same without the last ones."""
    if not reading.assume_complete:
        raise CorruptError(
            f"these files do not record how many ranks wrote them. {found:,} "
            f"{'was' if found == 1 else 'were'} found here: if the run had more, tensors are "
            "missing or lack their last parts",
            advice=Advice.naming("if that is all of them, pass {}", ASSUME_COMPLETE),
        )


def path_of_member(bundle: Bundle, name: str) -> str:
    return quote_path(f"{bundle.name.rstrip('/')}/{bundle.root}{name}")


def unrecorded_cuts(bundle: Bundle, files: list[str]) -> ChoiceError:
    """`files` may be patterns, each of which opens the files of one part of the model."""
    example = path_of_member(bundle, min(files, key=lambda name: "optim_states" in name))
    return ChoiceError(
        f"{quote_all(files, 50)} look like the files of ranks, but do not record how the tensors "
        "were cut, so only the model's code knows how to join them. Open each by adding its name "
        f"to the path, as in {example}, and join the tensors with ptfmt.lazy.concatenate: "
        "docs/editing.md has the recipe"
    )
