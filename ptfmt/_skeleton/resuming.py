"""Taking up what an earlier `create` of the same object left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._checkpoint import Opened, OpenFile
from .._errors import RequestError
from .._filling.archives import is_as_saved, structure_of
from .._filling.stores import store_of
from .._io.crc import crc32
from .._layout import Layout
from .._tensors.dense import Tensor
from .._text import quote
from .blanks import Blank, pieces_of
from .finalizing import opened_to_change

_ADVICE = "to start again, leave out resume=True"


def resume_from(path: str, blanks: list[Blank], is_set: bool, layout: Layout) -> str | None:
    """Raise unless `path` is `blanks`, at any stage from blank to sealed.

    No data is changed, though a journal may be started. Gives the file of an unfinished skeleton
    that has only one.
    """
    with opened_to_change(path, None, "r+") as opened:
        files = opened.every_file()
        frames = [(blank.size, blank.structure) for blank in blanks]
        if is_set != (opened.contents.shards is not None) or list(map(_frame_of, files)) != frames:
            cause = f"it cannot be resumed, as its layout differs: {_difference(opened, layout)}"
            raise RequestError(cause, advice=_ADVICE)
        for file, blank in zip(files, blanks, strict=True):
            _check_given(file, blank)
            _check_reserved(file, blank)
        guard = opened.contents.guard
        return None if guard is None or guard.source is None else guard.source.path


def _frame_of(file: OpenFile) -> tuple[int, int] | None:
    source, archive = file.contents.source, file.archive
    if source is None or (archive is not None and not is_as_saved(archive)):
        return None
    return source.size, structure_of(source, archive)


def _difference(opened: Opened, layout: Layout) -> str:
    """The first thing to tell someone whose object does not have the file's layout."""
    found: Mapping[str, Any] = opened.tensors()
    for name, place in layout.tensors.items():
        tensor = found.get(name)
        if tensor is None and name.rpartition(".")[0] not in found:
            return f"it has no tensor {quote(name)}"
        if isinstance(tensor, Tensor):
            has = f"{tensor.torch_dtype} {quote(tensor.shape)}"
            needs = f"{place.dtype} {quote(tuple(place.shape))}"
            if has != needs:
                return f"its {quote(name)} is {has}, not {needs}"
    for name, tensor in found.items():
        if isinstance(tensor, Tensor) and tensor.device != "meta" and name not in layout.tensors:
            return f"it also has a tensor {quote(name)}"
    archive = opened.contents.archive
    top = archive and archive.directory.names[0].partition("/")[0]
    if top and layout.name and top != layout.name:
        return f"it was made with name={quote(top)}, not {quote(layout.name)}"
    return (
        "it has another alignment, size of shards, order of tensors, or value that is not a tensor"
    )


def _check_given(file: OpenFile, blank: Blank) -> None:
    """Keeping the file would silently drop an array that differs from the one written before."""
    guard = store_of(file.contents)
    for slot, value in blank.given.items():
        if file.archive is not None:
            recorded: int | None = int(file.archive.directory.crcs[slot])
        elif guard is not None:
            recorded = guard.crcs.get(slot)
        else:
            recorded = _crc_of(file.tensors()[str(blank.tensor_at(slot))])
        if value.nbytes and _crc_of(value) != recorded:
            raise RequestError(
                "it cannot be resumed, as the file does not hold the values given for this tensor",
                tensor=blank.tensor_at(slot),
                advice=f"reserve a tensor that may change, and fill it; {_ADVICE}",
            )


def _check_reserved(file: OpenFile, blank: Blank) -> None:
    """What an earlier call wrote counts as filled, so a job would never be asked to fill it."""
    guard = store_of(file.contents)
    if guard is None or guard.session.journal.header.is_patch:
        return  # These have CRCs for what was reserved and then filled.
    for slot in filter(guard.crcs.__contains__, blank.reserved):
        raise RequestError(
            "it cannot be resumed, as this tensor is now reserved, but the file has its values",
            tensor=blank.tensor_at(slot),
            advice=f"pass those values again, or unseal the tensor; {_ADVICE}",
        )


def _crc_of(value: Any) -> int:
    crc = 0
    for piece in pieces_of(value):
        crc = crc32(piece, crc)
    return crc
