"""`create`, and turning an existing structure into one that only reserves space."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from .._errors import RequestError, located
from .._io.crc import crc32
from .._io.in_place import SharedFile, claim_space, has_content, local_path
from .._io.journal_folder import JournalFolder, remove_journal
from .._io.opening import display_name
from .._io.sink import AtomicFileSink
from .._io.threads import Progress
from .._layout import Layout
from .._save import Draft, check_pt_name, top_folder
from .._storage.storage import Storage
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor, storages_of
from .._tensors.quantized import QuantizedTensor
from .._tensors.sparse import SparseTensor
from .._tree.survey import Survey
from .._zip.records import PICKLE
from .journal import make_frame, start_journal
from .resuming import resume_from


def create(
    obj: Any,
    path: str | os.PathLike[str],
    *,
    resume: bool = False,
    preallocate: bool = False,
    whole_storages: bool = False,
    name: str | None = None,
    alignment: int = 64,
    allow_globals: Iterable[str] = (),
    progress: Progress | None = None,
) -> Layout:
    """Write a skeleton of `obj`: data is written, and tensors with none get reserved space.

    Those are `empty` tensors, and torch's meta tensors, fake tensors and DTensors.
    Fill it through `ptfmt.open(path, "r+")`, and seal it with `finalize`. What was at `path` is
    replaced atomically, and its journal is void. Reserved space takes no disk until it is
    filled, unless `preallocate` claims it now. The other keywords are those of `save`.

    With `resume=True`, a file that an earlier call made of the same object is kept as it is,
    whether it is partly filled or sealed. Any other file at `path` raises, and is kept too.
    """
    with located(file=display_name(path)):
        target = local_path(path)
        check_pt_name(target)
        draft = Draft(
            obj,
            top_folder(target) if name is None else name,
            alignment,
            allow_globals,
            allow_reserved=True,
            reserve_meta=True,
            whole_storages=whole_storages,
        )
        if resume and has_content(target):
            resume_from(target, draft)
            return draft.layout
        plan = draft.plan
        reserves = any(map(_is_reserved, draft.keys.payloads))
        with AtomicFileSink(target, fsync=True) as sink:
            if preallocate:
                claim_space(sink.fileno(), plan.size)
            draft.write(sink, progress, skip_data=False)
        with contextlib.closing(SharedFile.open(target)) as file:
            if reserves:
                pickle_crc = crc32(draft.leading[PICKLE])
                frame = make_frame(plan.size, plan.headers, plan.sizes, pickle_crc)
                start_journal(JournalFolder.latest(str(file.path)), file, frame)
            else:
                remove_journal(str(file.path))
    return draft.layout


def _is_reserved(payload: object) -> bool:
    return type(payload) is Storage and payload.nbytes > 0 and not payload.has_data


def reserve(survey: Survey, device: str | None = None) -> None:
    """Turn every storage in a structure into reserved space. Views and ties stay as they are.

    With `device`, all get that tag, and so those on the meta device get space too.
    """
    if device is not None:
        for value in survey.tensor_likes:
            _move(value, device)
    storages = {s for value in survey.tensor_likes for s in storages_of(value)}
    reserved = {s._identity: Storage._without_data(s.nbytes, s.dtype, s.device) for s in storages}
    # Every identity is taken first, since redirecting a storage changes its own.
    pairs = [(storage, reserved[storage._identity]) for storage in storages]
    for storage, space in pairs:
        storage._redirect(space)


def _move(value: Any, device: str) -> None:
    if isinstance(value, Storage):
        value.device = device
    elif isinstance(value, Tensor):
        value.storage.device, value._host_copy_of = device, None
    elif isinstance(value, (SparseTensor, QuantizedTensor)):
        for part in value._parts().values():
            _move(part, device)
    elif isinstance(value, BaseTensor) and value.device != device:
        raise RequestError(
            f"a {kind_of(value)} tensor records more of its device than a tag, so it cannot be "
            "moved; leave out --device",
            tensor=value._name,
        )
