"""The store of a skeleton's storages, which keeps unfilled bytes from passing as data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._dtypes import Array, Bytes
from .._errors import ASSUME_FILLED, FINALIZE, Advice, Error, NoDataError, UnsupportedError
from .._formats.reading import Contents
from .._io.in_place import written_anew
from .._io.journal_folder import State
from .._io.source import Maps, Source
from .._limits import Limits
from .._storage.arrays import is_flat
from .._storage.file_stores import SourceStore, sizes_of
from .._storage.storage import Storage
from .._storage.store import Fillable, Store
from .._storage.view import View, select
from .assignment import checked_parts
from .gaps import find_gaps
from .regions import Region, regions_of
from .scatter import in_file_order, start_of_run
from .session import MAX_SHORT_WRITE, Session, Space


class SkeletonStore(SourceStore, Fillable):
    """The storages in one file of a skeleton that has a journal.

    A slot is the index of a zip record, or in safetensors an offset. `crcs` has those that are not
    reserved. `shown` has the views that the file saves of the others: once those are filled a
    storage is complete, even if some bytes between them belong to no tensor.
    """

    def __init__(
        self,
        session: Session,
        number: int,
        source: Source,
        limits: Limits,
        *,
        locate: Callable[[int], int],
        crcs: Mapping[int, int],
        identity: tuple[int, bytes] | None,
        verify: bool,
        mmap: bool,
    ) -> None:
        super().__init__(source, limits, mmap=mmap and not session.writable)
        self.hints = self.hints._replace(may_lack_data=True)
        self.verify = verify
        self.session = session
        self.crcs = crcs
        self.shown: dict[int, dict[View, None]] | None = None  # until the structure has been read
        self.number = number
        self._locate = locate
        self._identity = identity
        self._spaces: dict[int, Space] = {}

    def position(self, storage: Storage) -> int:
        try:
            return self._locate(storage._slot)
        except Error as error:
            raise storage._blame(error) from None

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array]:
        starts = np.array([self.position(storage) for storage in storages], np.int64)
        return starts, starts + sizes_of(storages)

    def checksum(self, storage: Storage) -> int | None:
        return self.crcs.get(storage._slot)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        slot, store = storage._slot, copy.copy(self)
        store._locate = {slot: self.position(storage)}.__getitem__  # a lambda could not be pickled
        store.crcs = {slot: self.crcs[slot]} if slot in self.crcs else {}
        store.shown = {slot: (self.shown or {}).get(slot, {})}
        store._spaces, store.checked, store.mmap = {}, {}, False
        return store, slot

    def slot_of(self, storage: Storage) -> int | None:
        """None unless it is one of this store's."""
        return storage._slot if storage._store is self else None

    def reserves(self, storage: Storage) -> bool:
        return storage._store is self and storage._slot not in self.crcs and storage.nbytes > 0

    def note_views(self, views: Iterable[tuple[Storage, View]]) -> None:
        self.shown = {}
        for storage, view in views:
            self.shown.setdefault(storage._slot, {})[view] = None

    def space(self, storage: Storage) -> Space:
        slot = storage._slot
        if slot not in self._spaces:
            key, start = (self.number, slot), self.position(storage)
            self._spaces[slot] = Space(key, storage.nbytes, self.source, start, self._identity)
        return self._spaces[slot]

    # What is filled, as of the session's last look.

    def covers(self, storage: Storage, views: Iterable[View]) -> bool:
        return self._is_all(storage, views, filled=True)

    def is_complete(self, storage: Storage) -> bool:
        if self.shown is None:
            return not self.reserves(storage) or self._count(storage) == storage.nbytes
        return self.covers(storage, self.shown.get(storage._slot, ()))

    def filled_bytes(self, storage: Storage) -> int:
        return storage.nbytes if self.is_complete(storage) else self._count(storage)

    def missing(self, storage: Storage, view: View) -> list[tuple[Any, ...]]:
        return find_gaps(
            view,
            lambda part: self._is_all(storage, [part], filled=True),
            lambda part: self._is_all(storage, [part], filled=False),
        )

    def _count(self, storage: Storage) -> int:
        with self.session.ledger(self.space(storage)) as ledger:
            return ledger.filled

    def _is_all(self, storage: Storage, views: Iterable[View], *, filled: bool) -> bool:
        if not self.reserves(storage):
            return filled
        if not self.session.has_entries((self.number, storage._slot)):  # It need not be located.
            return not (filled and any(view.size for view in views))
        with self.session.ledger(self.space(storage)) as ledger:
            regions = (region for view in views for region in regions_of(view))
            return all(ledger.is_all(region, filled=filled) for region in regions)

    # Reading.

    def has_data(self, storage: Storage, view: View | None) -> bool:
        if view is not None:
            return self._settle(lambda: self.covers(storage, [view]))
        if self.session.closed:  # a repr must not raise
            return not self.reserves(storage)
        self.session.look()
        return self.is_complete(storage)

    def require(self, storage: Storage, view: View | None) -> None:
        def is_filled() -> bool:
            return (view is not None and self.covers(storage, [view])) or self.is_complete(storage)

        self.source.check_open()
        if not self.reserves(storage) or (view is not None and not view.size):
            return
        if not self._settle(is_filled):
            raise storage._blame(_unfilled())
        if self.verify:
            regions = [Region(0, storage.nbytes)] if view is None else regions_of(view)
            is_sound = self.session.check(self.space(storage), regions)
            if not is_filled():
                raise storage._blame(_unfilled() if is_sound else _changed())

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes | None:
        if not (self.mmap and storage.has_data):
            return None
        self.require(storage, None)
        return super().map(storage, own)

    def _settle(self, is_filled: Callable[[], bool]) -> bool:
        """Ask `is_filled`, and before taking no for an answer, read every log."""
        session = self.session
        if session.look() is State.GONE and session.is_copy:  # The path is no longer its file's.
            raise written_anew(self.source.name)
        if is_filled():
            return True
        if session.look(everywhere=True) is State.GONE:
            raise written_anew(self.source.name)
        return is_filled()

    # Writing.

    def assign(self, storage: Storage, view: View, index: Any, value: Any) -> None:
        session = self.session
        self.source.check_open()
        if not session.writable:
            raise UnsupportedError("the skeleton is open for reading; open it with mode 'r+'")
        is_short = type(value) is np.ndarray and value.nbytes <= MAX_SHORT_WRITE
        start = start_of_run(view, index, value) if is_short and self.reserves(storage) else None
        try:
            if start is None:
                self._assign(storage, _picked(view, index), value)
            else:
                session.write_short(self.space(storage), start, _bytes_of(value))
        finally:
            if session.is_copy:
                session.flush()

    def _assign(self, storage: Storage, view: View, value: Any) -> None:
        if view.size and not self.reserves(storage):
            raise UnsupportedError(
                "it already has its data and its checksum",
                advice=Advice.naming(
                    "only a tensor that was reserved, {}, can be filled",
                    ("with ptfmt.empty or skip_data=True", "as by 'ptfmt skeleton'"),
                ),
            )
        for part, values in checked_parts(view, value, storage):
            for region, ordered in in_file_order(part, values):
                space = self.space(storage)
                if region.run <= MAX_SHORT_WRITE and not region.axes and is_flat(ordered):
                    self.session.write_short(space, region.offset, _bytes_of(ordered))
                else:
                    self.session.write(space, region, ordered)


def store_of(contents: Contents) -> SkeletonStore | None:
    return contents.guard if isinstance(contents.guard, SkeletonStore) else None


def _bytes_of(flat: Array) -> memoryview:
    return np.frombuffer(flat, np.uint8).data


def _picked(view: View, index: Any) -> View:
    picked = select(view, index)
    if picked is None:
        raise UnsupportedError(
            "a skeleton takes integers, slices and ... as indices; assign listed rows one by one"
        )
    return picked


def _unfilled() -> NoDataError:
    return NoDataError(
        "it is not wholly filled, or its writer has not flushed",
        advice=Advice.naming(
            "{} what is left. If another program filled it through its offsets, run {} with {}",
            ("missing() and is_filled() show", "'ptfmt verify' shows"),
            FINALIZE,
            ASSUME_FILLED,
        ),
    )


def _changed() -> NoDataError:
    return NoDataError(
        "some of its bytes have changed since they were filled, going by their CRC",
        advice=Advice.naming("{} counts all such as missing; fill those again", FINALIZE),
    )
