"""`create`, and turning an existing structure into one that only reserves space."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._convert.planning import target_at
from .._errors import FINALIZE, Advice, Error, RequestError, located
from .._filling.journal import Header, Member, read_header, start_journal
from .._io.in_place import claim_space, local_path
from .._io.journal_folder import JournalFolder
from .._io.opening import display_name
from .._io.partial import PartialFolder, file_named, has_content
from .._io.sink import AtomicFileSink, make_folder_for
from .._io.threads import Meter, Progress
from .._layout import Layout, SetLayout
from .._save import Draft, allowed_names, check_pt_name, top_folder
from .._storage.storage import Storage
from .._tensors.dense import storages_of
from .._tensors.devices import retag
from .._text import quote_path
from .._tree.survey import Survey
from .blanks import Blanks, PtBlank, plan_set
from .resuming import resume_from


def create(
    obj: Any,
    path: str | os.PathLike[str],
    *,
    max_shard_size: int | str | None = None,
    drop_tied: bool = False,
    resume: bool = False,
    preallocate: bool = False,
    whole_storages: bool = False,
    name: str | None = None,
    alignment: int = 64,
    allow_globals: Iterable[str] = (),
    progress: Progress | None = None,
) -> Layout:
    """Write a skeleton of `obj`: data is written, and tensors with none get reserved space.

    Those are `empty` tensors, and torch's meta tensors, fake tensors and DTensors. The files lie
    in the folder `path` + ".partial", where they replace any earlier skeleton. Fill them through
    `ptfmt.open(path, "r+")`. `finalize` gives them the name, and until then whatever has it stays.

    A `path` that ends in ".safetensors" asks for that format. It, `max_shard_size` and `drop_tied`
    give the files that `convert` would write. Reserved space takes no disk until it is filled,
    unless `preallocate` claims it now. The other keywords are those of `save`.

    With `resume=True`, what an earlier call made of the same object is kept as it is, whether it
    is partly filled or sealed. Anything else of that name raises, and is kept too.
    """
    with located(file=display_name(path)):
        target = local_path(path)
        is_safetensors = target.lower().endswith(".safetensors")
        if max_shard_size is None and not (drop_tied or is_safetensors):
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
            blanks = Blanks([PtBlank("", draft)], None, [])
        else:
            if name is not None or alignment != 64 or allowed_names(allow_globals):
                raise RequestError("only one .pt file takes name, alignment or allow_globals")
            form = target_at(
                target, max_shard_size, drop_tied=drop_tied, whole_storages=whole_storages
            )
            blanks = plan_set(obj, form._replace(reserves=True))
        is_set = blanks.index_text is not None
        partial = PartialFolder.for_shards(target) if is_set else PartialFolder.for_file(target)
        paths = [partial.path_of(blank.shard) for blank in blanks.files]
        make_folder_for(partial.name)
        with partial.turn():
            if resume and has_content(file_named(target, unfinished_first=True)):
                found = resume_from(target, blanks.files, is_set, _layout_of(blanks, paths))
                return _layout_of(blanks, paths if found is None else [found])
            _refuse_unsealed(target)
            _build(blanks, partial, target, preallocate, progress)
            if not any(blank.reserved for blank in blanks.files):  # So it is a plain save.
                paths = partial.publish([blank.shard for blank in blanks.files if blank.shard])
                partial.clear()
    for note in blanks.notes:
        warnings.warn(note, stacklevel=2)
    return _layout_of(blanks, paths)


def _refuse_unsealed(target: str) -> None:
    """An earlier skeleton may be replaced, but one from `unseal` is the checkpoint itself."""
    old, header = PartialFolder.of(target), None
    with suppress(Error):  # A damaged journal tells of nothing that could be kept.
        header = read_header(JournalFolder.latest(old.file))
    if isinstance(header, Header) and header.is_patch and old.main() and not has_content(target):
        raise RequestError(
            f"it was unsealed, so {quote_path(old.path)} has the only copy of its other tensors",
            advice=Advice.naming("fill it and run {}, or remove that folder", FINALIZE),
        )


def _build(
    blanks: Blanks,
    partial: PartialFolder,
    target: str,
    preallocate: bool,
    progress: Progress | None,
) -> None:
    """An earlier skeleton is given up only once all the new files are written."""
    meter = Meter(progress, sum(blank.nbytes for blank in blanks.files))
    members = []
    with partial.staging() as staging:
        written = []

        def sink_for(path: str) -> AtomicFileSink:
            name = os.path.basename(path)
            written.append(os.path.join(staging, name))
            sink = AtomicFileSink(written[-1], fsync=False, like=partial.old_file(name))
            sink.name = target
            return sink

        for blank in blanks.files:
            with sink_for(partial.path_of(blank.shard)) as sink:
                if preallocate:
                    claim_space(sink.fileno(), blank.size)
                crcs = blank.write(sink, meter)
            members.append(Member(blank.shard, blank.size, blank.structure, crcs))
        if blanks.index_text is not None:
            with sink_for(partial.index) as sink:
                sink.write_at(0, blanks.index_text)
        PartialFolder.of(target).discard(keep=staging)
        partial.discard(keep=staging)
        start_journal(JournalFolder(partial.file, 0), members, written[0])
        partial.take(written)


def _layout_of(blanks: Blanks, paths: list[str]) -> Layout:
    first = blanks.files[0]
    if blanks.index_text is None and isinstance(first, PtBlank):
        return first.layout._at(paths[0])
    pairs = list(zip(blanks.files, paths, strict=True))
    size = sum(blank.size for blank in blanks.files)
    return SetLayout(size, lambda: [blank.places(path) for blank, path in pairs])


def reserve(survey: Survey, device: str | None = None) -> None:
    """Turn every storage in a structure into reserved space. Views and ties stay as they are.

    With `device`, all get that tag, and so those on the meta device get space too.
    """
    if device is not None:
        retag(survey.tensor_likes, device, meta=True)
    storages = {s for value in survey.tensor_likes for s in storages_of(value)}
    reserved = {s._identity: Storage._without_data(s.nbytes, s.dtype, s.device) for s in storages}
    # Every identity is taken first, since redirecting a storage changes its own.
    pairs = [(storage, reserved[storage._identity]) for storage in storages]
    for storage, space in pairs:
        storage._redirect(space)
