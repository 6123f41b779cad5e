"""Taking up the file that an earlier `create` of the same object left."""

from __future__ import annotations

from .._checkpoint import OpenFile
from .._dtypes import Array
from .._errors import RequestError
from .._io.crc import crc32
from .._io.journal_folder import JournalFolder
from .._save import Draft
from .._storage.arrays import bytes_of
from .._storage.storage import Storage
from .._tensors.dense import Tensor
from .._text import quote
from .._zip.reader import Archive
from .._zip.records import PICKLE
from .attaching import archive_of, attach_fills, local_source, not_fillable, open_archive
from .finalizing import was_cut_short
from .patch import read_patch

_ADVICE = "to start again, delete it or leave out resume=True"


def resume_from(path: str, draft: Draft) -> None:
    """Raise unless the file is `draft`, at any stage from blank to sealed. It is not changed."""
    with open_archive(path, None) as file:
        archive = archive_of(file)
        if not _has_layout(archive, draft):
            cause = f"it cannot be resumed, as its layout differs: {_difference(file, draft)}"
            raise RequestError(cause, advice=_ADVICE)
        _check_arrays(archive, draft)
        if file.contents.unsealed:
            _check_reserved(archive, draft)
            _ensure_journal(file)


def _has_layout(archive: Archive, draft: Draft) -> bool:
    entries, plan = archive.directory, draft.plan
    return (
        archive.source.size == plan.size
        and entries.headers.tolist() == plan.headers
        and entries.sizes.tolist() == plan.sizes
        and all(entries.raw_name(index) == name for index, name in enumerate(plan.names))
        and archive.read(0, "pickle_bytes") == draft.leading[PICKLE]
    )


def _difference(file: OpenFile, draft: Draft) -> str:
    """The first thing to tell someone whose object does not have the file's layout."""
    found, wanted = file.tensors(), draft.layout.tensors
    for name, place in wanted.items():
        tensor = found.get(name)
        if tensor is None and name.rpartition(".")[0] not in found:
            return f"it has no tensor {quote(name)}"
        if isinstance(tensor, Tensor):
            has = f"{tensor.torch_dtype} {quote(tensor.shape)}"
            needs = f"{place.dtype} {quote(tuple(place.shape))}"
            if has != needs:
                return f"its {quote(name)} is {has}, not {needs}"
    for name, tensor in found.items():
        if isinstance(tensor, Tensor) and tensor.device != "meta" and name not in wanted:
            return f"it also has a tensor {quote(name)}"
    top = archive_of(file).directory.names[0].partition("/")[0]
    if top != draft.plan.name:
        return f"it was made with name={quote(top)}, not {quote(draft.plan.name)}"
    return "it has another alignment, order of tensors, or value that is not a tensor"


def _check_arrays(archive: Archive, draft: Draft) -> None:
    """Keeping the file would silently drop an array that differs from the one written before."""
    recorded = archive.directory.crcs.tolist()
    for index, payload in enumerate(draft.keys.payloads, len(draft.leading)):
        if type(payload) is Storage and not payload.has_data:
            continue
        if _crc_of(payload) != recorded[index]:
            raise RequestError(
                "it cannot be resumed, as the file does not hold the values given for this tensor",
                tensor=_tensor_in(archive, draft, index),
                advice=f"reserve a tensor that may change, and fill it; {_ADVICE}",
            )


def _check_reserved(archive: Archive, draft: Draft) -> None:
    """What an earlier call wrote counts as filled, so a job would never be asked to fill it."""
    source = local_source(archive)
    if source is None:
        raise not_fillable()
    folder = JournalFolder.latest(str(source.path))
    if was_cut_short(archive, folder) or read_patch(folder, archive) is not None:
        return  # These have CRCs for what was reserved and then filled.
    recorded = archive.directory.crcs.tolist()
    for index, payload in enumerate(draft.keys.payloads, len(draft.leading)):
        if type(payload) is Storage and not payload.has_data and recorded[index]:
            raise RequestError(
                "it cannot be resumed, as this tensor is now reserved, but the file has its values",
                tensor=_tensor_in(archive, draft, index),
                advice=f"pass those values again, or unseal the tensor; {_ADVICE}",
            )


def _tensor_in(archive: Archive, draft: Draft, index: int) -> str | None:
    record = archive.directory.names[index].partition("/")[2]
    places = draft.layout.tensors.items()
    return next((name for name, place in places if place.record == record), None)


def _crc_of(payload: Array | Storage) -> int:
    if not isinstance(payload, Storage):
        return crc32(bytes_of(payload).data)
    crc = 0
    for piece in payload._stream():
        crc = crc32(piece, crc)
    return crc


def _ensure_journal(file: OpenFile) -> None:
    """A `create` that was killed may have left the skeleton without one."""
    attach_fills(file, writable=True)
    file.fills.close()
