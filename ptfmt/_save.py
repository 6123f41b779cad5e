"""`save` and `plan`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ._bridge import from_torch
from ._checkpoint import Checkpoint
from ._errors import Advice, Error, LimitError, RequestError, UnsupportedError, located
from ._io.background import BACKGROUND
from ._io.opening import Output, display_name, is_url, open_sink, path_of
from ._io.sink import Sink
from ._io.threads import Meter, Progress
from ._layout import Layout, Places, part_name
from ._limits import Budget
from ._pickling.write.emitter import Emitter
from ._pickling.write.keys import StorageKeys
from ._storage.storage import Storage
from ._storage.transfer import read_all
from ._tensors.base import BaseTensor
from ._tensors.compaction import Compaction, compact
from ._text import MAX_NAMES, quote_all
from ._tree.names import name_at_fault, name_tensors
from ._tree.survey import Survey
from ._zip.planner import CLOSING, DEFAULT_NAME, Plan, default_name, leading_records
from ._zip.writer import ArchiveWriter, Payload

_STRUCTURES = (dict, list, tuple, np.ndarray, BaseTensor)
_OTHER_FORMATS = (".safetensors", ".npz", ".npy", ".json", ".gz", ".bz2", ".xz")


def save(
    obj: Any,
    f: Output,
    *,
    drop_foreign: bool = False,
    skip_data: bool = False,
    whole_storages: bool = False,
    name: str | None = None,
    alignment: int = 64,
    allow_globals: Iterable[str] = (),
    fsync: bool | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Layout:
    """Write `obj` as `torch.save` would, from torch's tensors, ptfmt's, or arrays.

    Whatever `torch.load(weights_only=True)` would refuse raises before a byte is written, unless
    its global is in `allow_globals`. A path is replaced atomically; `fsync=None` syncs only if
    there was a file to lose. `skip_data=True` reserves each storage's space and reads no data.
    `name` is the archive's top folder. `drop_foreign=True` writes configs, paths, enums and other
    objects as the plain data that they hold, and warns of any that holds none.

    Bytes that no saved tensor shows are left out, and views that share an element still do.
    `whole_storages=True`, which `skip_data` implies, saves all that lies behind a view, as torch
    does.
    """
    with located(file=display_name(f)):
        draft = draft_for(
            obj,
            f,
            name,
            alignment,
            allow_globals,
            drop_foreign=drop_foreign,
            skip_data=skip_data,
            whole_storages=whole_storages,
        )
        BACKGROUND.wait_for(f)
        return save_draft(draft, f, fsync, progress, storage_options, skip_data=skip_data)


def draft_for(
    obj: Any,
    f: Output,
    name: str | None,
    alignment: int,
    allow_globals: Iterable[str],
    *,
    drop_foreign: bool,
    skip_data: bool,
    whole_storages: bool,
) -> Draft:
    """The first half of `save` and `save_async`, which touches no file."""
    if isinstance(f, _STRUCTURES) and path_of(obj) is not None:
        raise UnsupportedError("the object comes first and the file second: save(obj, path)")
    check_pt_name(f)
    draft = Draft(
        obj,
        top_folder(f) if name is None else name,
        alignment,
        allow_globals,
        allow_reserved=skip_data,
        whole_storages=whole_storages or skip_data,
        drop_foreign=drop_foreign,
    )
    warn_of_dropped(draft.dropped, stacklevel=3)
    return draft


def save_draft(
    draft: Draft,
    f: Output,
    fsync: bool | None,
    progress: Progress | None,
    storage_options: dict[str, Any] | None,
    *,
    skip_data: bool,
) -> Layout:
    with open_sink(f, fsync, storage_options) as sink:
        draft.write(sink, progress, skip_data=skip_data)
    path = path_of(f)
    if skip_data and path is not None and not is_url(path):
        from ._io.partial import forget_skeleton

        return draft.layout._at(forget_skeleton(path))  # Its fills were another file's.
    return draft.layout


def plan(
    obj: Any,
    *,
    drop_foreign: bool = False,
    whole_storages: bool = False,
    name: str = DEFAULT_NAME,
    alignment: int = 64,
    allow_globals: Iterable[str] = (),
) -> Layout:
    """The layout that `save` would give `obj`, with no I/O.

    `name` moves every offset, so it must be the one that the file is saved with. By default,
    that is the file's name without its extension, or "archive" for a file object. For the layout
    of `skip_data=True`, pass `whole_storages=True`.
    """
    draft = Draft(
        obj,
        name,
        alignment,
        allow_globals,
        allow_reserved=True,
        whole_storages=whole_storages,
        drop_foreign=drop_foreign,
    )
    return draft.layout


class Draft:
    """An object that has been pickled and laid out, and so can no longer be refused.

    `freed` counts the bytes of its storages that no tensor shows, and that are left out. `dropped`
    names the values that `drop_foreign` leaves out.
    """

    def __init__(
        self,
        obj: Any,
        name: str,
        alignment: int,
        allow_globals: Iterable[str],
        *,
        allow_reserved: bool,
        reserve_meta: bool = False,
        whole_storages: bool = False,
        drop_foreign: bool = False,
    ) -> None:
        if isinstance(obj, Checkpoint):
            raise UnsupportedError("save a checkpoint's .tree, or dict() of it for flat names")
        self.plan = Plan(name, alignment)
        self.keys = StorageKeys(allow_reserved=allow_reserved)
        allowed = allowed_names(allow_globals)
        survey, (replacements, self.freed), self.dropped = prepared(
            obj,
            allowed,
            allow_reserved=allow_reserved,
            reserve_meta=reserve_meta,
            whole_storages=whole_storages,
            drop_foreign=drop_foreign,
        )
        with _no_limits_to_raise():
            pickle = Emitter(self.keys, allowed, None, replacements).dump(survey.root)
            named = name_tensors(survey, Budget(input_bytes=len(pickle)), (BaseTensor, np.ndarray))
        self.leading = leading_records(pickle, self.plan.alignment)
        storages = [f"data/{key}" for key in range(len(self.keys.sizes))]
        self.plan.add(
            [*self.leading, *storages, *CLOSING],
            [*map(len, self.leading.values()), *self.keys.sizes, *CLOSING.values()],
        )
        if replacements:
            named = {name: replacements.get(id(value), value) for name, value in named.items()}
        self.named = named
        self.layout = Layout(self.plan, len(self.leading), _places(named, self.keys), named)

    def take_snapshot(self) -> None:
        """From now on write copies of the values, and keep none of the caller's alive."""
        storages = [
            p if isinstance(p, Storage) else Storage.from_array(p) for p in self.keys.payloads
        ]
        try:
            placed = read_all([storage for storage in storages if storage.has_data])
        except Error as error:
            raise error.at(tensor=name_at_fault(error, self.named)) from None
        copies = {s: buffer[start : start + s.nbytes] for s, (buffer, start) in placed.items()}
        keys = StorageKeys(allow_reserved=False)
        keys.payloads = [copies.get(storage, storage) for storage in storages]
        keys.any_without_data = self.keys.any_without_data
        self.keys, self.named = keys, {}

    def write(self, sink: Sink, progress: Progress | None, *, skip_data: bool) -> None:
        """Write the archive. A storage that has no data gets reserved space."""
        storages: list[Payload] = list(self.keys.payloads)
        if skip_data:
            storages = [None] * len(storages)
        elif self.keys.any_without_data:
            storages = [None if type(p) is Storage and not p.has_data else p for p in storages]
        payloads = [*self.leading.values(), *storages]
        meter = None
        if progress is not None:
            sizes = zip(self.plan.sizes, payloads, strict=False)
            meter = Meter(progress, sum(size for size, payload in sizes if payload is not None))
        sink.expect(self.plan.size)
        writer = ArchiveWriter(sink, self.plan, meter)
        try:
            writer.write(payloads)
        except Error as error:
            raise error.at(tensor=name_at_fault(error, self.named)) from None
        writer.finish()


def prepared(
    obj: Any,
    allowed: frozenset[str],
    *,
    allow_reserved: bool = False,
    reserve_meta: bool = False,
    whole_storages: bool,
    drop_foreign: bool,
) -> tuple[Survey, Compaction, list[str]]:
    """What is to be pickled, what takes the place of partly shown storages, and what is dropped."""
    dropped: list[str] = []
    with _no_limits_to_raise():
        if drop_foreign:
            from ._plain.live import as_plain_data  # An ordinary save needs none of it.

            obj, dropped = as_plain_data(obj, allowed, allow_reserved=allow_reserved)
        survey = Survey(obj, unfold=False)  # This refuses what is too deep to load.
        obj = from_torch(obj, survey, allow_reserved=allow_reserved, reserve_meta=reserve_meta)
        if obj is not survey.root:  # The attributes of torch's tensors show only now.
            survey = Survey(obj, unfold=False)
        return survey, compact(()) if whole_storages else _compacted(survey), dropped


@contextmanager
def _no_limits_to_raise() -> Iterator[None]:
    """Saving takes no `limits=`, so it must not advise one."""
    try:
        yield
    except LimitError as error:
        advice = "nest the containers less deeply, or refer to the same ones less often"
        raise error._advising(advice) from None


def warn_of_dropped(names: list[str], stacklevel: int) -> None:
    if names:
        message = f"left out, as they have no plain form: {quote_all(names, MAX_NAMES)}"
        warnings.warn(message, stacklevel=stacklevel + 1)


def _compacted(survey: Survey) -> Compaction:
    try:
        return compact(survey.tensor_likes)
    except Error as error:
        raise error.at(tensor=name_at_fault(error, name_tensors(survey, Budget()))) from None


def check_pt_name(f: object) -> None:
    """Refuse to give a .pt the name of another format, whose file it might replace."""
    name = "" if path_of(f) is None else display_name(f)
    if name.lower().endswith(_OTHER_FORMATS):
        raise RequestError(
            "this writes torch's zip format, which the name's extension denies",
            file=name,
            advice=Advice.naming(
                "end the name in .pt, or use {} to write .safetensors or .npz",
                ("ptfmt.convert", "'ptfmt convert'"),
            ),
        )


def top_folder(f: object) -> str:
    """What torch would call the archive that it saves to `f`. A URL's secrets are no part of it."""
    return default_name(None if path_of(f) is None else display_name(f))


def allowed_names(allow_globals: Iterable[str]) -> frozenset[str]:
    if type(allow_globals) is tuple and not allow_globals:  # the default
        return frozenset()
    is_single = isinstance(allow_globals, str) or not isinstance(allow_globals, Iterable)
    names: list[Any] = [allow_globals] if is_single else list(allow_globals)
    if not all(isinstance(name, str) for name in names):
        raise UnsupportedError("allow_globals takes dotted names, such as 'argparse.Namespace'")
    return frozenset(names)


def _places(named: dict[str, Any], keys: StorageKeys) -> Places:
    """Those of each dense tensor, and of each part of the other kinds."""
    ids = list(map(id, named.values()))
    try:
        return _places_of(list(named), ids, keys)
    except KeyError:  # Some are not dense.
        dense = _dense_ids(named, keys)
        return _places_of(list(dense), list(dense.values()), keys)


def _places_of(names: list[str], ids: list[int], keys: StorageKeys) -> Places:
    return Places(names, [keys.key_of[at] for at in ids], [keys.view_of[at] for at in ids])


def _dense_ids(named: dict[str, Any], keys: StorageKeys) -> dict[str, int]:
    dense = {}
    for name, tensor in named.items():
        if id(tensor) in keys.key_of:
            dense[name] = id(tensor)
        if not isinstance(tensor, BaseTensor):
            continue
        for label, part in tensor._parts().items():
            if id(part) in keys.key_of:
                dense.setdefault(part_name(name, label), id(part))
    return dense
