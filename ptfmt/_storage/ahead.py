"""Telling remote files which of their storages are about to be read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from .._dtypes import Array
from .._io.threads import has_job
from .._io.width import GAP
from .store import DerivedStore, Store

if TYPE_CHECKING:
    from .._io.read_ahead import FetchPlan, Stretch
    from .storage import Storage

_PADDING = 64  # the most that aligning puts between two tensors of one storage


def stored_as(storage: Storage) -> Storage | None:
    """The one storage in a remote file that is read, from end to end, when this one is."""
    store = storage._store
    while isinstance(store, DerivedStore) and store.original is not None:
        storage = store.original
        store = storage._store
    return storage if store.source is not None and store.source.remote else None


def plan_for(steps: Iterable[Iterable[Storage | None]], width: int) -> FetchPlan:
    """For whole reads of these, step by step. Those that are assembled are left out."""
    return _plan(_stretches(steps), width)


def _plan(stretches: Iterable[Stretch], width: int) -> FetchPlan:
    from .._io.read_ahead import FetchPlan  # A local file needs none of it.

    return FetchPlan(stretches, width)


def expecting(storage: Storage, start: int, stop: int) -> AbstractContextManager[None] | None:
    """A context in which one thread reads these bytes at full speed, if there can be one."""
    stored = None if has_job() else stored_as(storage)
    if stored is None or stored._store.source is None:
        return None
    store, source = stored._store, stored._store.source
    if stop - start == storage.nbytes:
        extents = store.extents([stored])
        if extents is None:
            return nullcontext()
        return source.expecting(int(extents[0][0]), int(extents[1][0]), gap=GAP)
    # A part is read ahead only once the check has fetched all of its storage. So with
    # `verify=False` a slice fetches only its own bytes.
    position = store.locate(stored) if stored is storage else None
    if position is None or stored._slot not in store.checked:
        return None
    return source.outermost.expecting(position + start, position + stop, gap=_PADDING)


@contextmanager
def with_header(storage: Storage, stop: int) -> Iterator[None]:
    """Read the first bytes of a storage in the same request as what lies before them."""
    store = storage._store
    stretches = [
        store.source.stretch(start, end - storage.nbytes + stop)
        for start, end in _runs(store, [storage])
        if store.source is not None
    ]
    with closing(_plan(stretches, 1)) as plan, plan.step():
        yield


def neighbours(starts: Array, ends: Array, gap: int) -> Iterator[Array]:
    """The indices of extents in runs that one read takes. A wide gap or an overlap ends a run."""
    order = np.argsort(starts, kind="stable")
    between = starts[order[1:]] - ends[order[:-1]]
    return iter(np.split(order, np.flatnonzero((between > gap) | (between < 0)) + 1))


def _stretches(steps: Iterable[Iterable[Storage | None]]) -> Iterator[Stretch]:
    for step, storages in enumerate(steps):
        groups: dict[Store, list[Storage]] = {}
        for stored in map(stored_as, dict.fromkeys(filter(None, storages))):
            if stored is not None and stored.nbytes:
                groups.setdefault(stored._store, []).append(stored)
        for store, group in groups.items():
            for start, stop in _runs(store, group):
                assert store.source is not None
                yield store.source.stretch(start & -64, stop, step)  # as `read_many` aligns


def _runs(store: Store, storages: Sequence[Storage]) -> list[tuple[int, int]]:
    extents = store.extents(storages)
    if extents is None:
        return []
    starts, ends = extents
    runs = neighbours(starts, ends, GAP) if len(storages) > 1 else [[0]]
    return [(int(starts[run[0]]), int(ends[run[-1]])) for run in runs]
