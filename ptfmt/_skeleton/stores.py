"""The store of a skeleton's storages, which keeps unfilled bytes from passing as data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._dtypes import Array, Bytes
from .._errors import ASSUME_FILLED, FINALIZE, Advice, Error, NoDataError, UnsupportedError
from .._io.in_place import written_anew
from .._io.source import Maps
from .._limits import Limits
from .._storage.file_stores import SourceStore, sizes_of
from .._storage.storage import Storage
from .._storage.store import Fillable, Store
from .._storage.view import View, select
from .assignment import checked_parts
from .gaps import find_gaps
from .regions import Region, regions_of
from .scatter import in_file_order, start_of_run
from .session import MAX_SHORT_WRITE, Session


class SkeletonStore(SourceStore, Fillable):
    """Storages in a skeleton that has a journal. A slot is the index of a record.

    `reserved` gives each reserved record the views of it that the file saves. Once those are
    filled the storage is complete, even if some bytes between them belong to no tensor.
    """

    def __init__(
        self,
        session: Session,
        limits: Limits,
        locate: Callable[[int], int],
        reserved: Mapping[int, Sequence[View]],
        crcs: Mapping[int, int],
        *,
        mmap: bool = False,
    ) -> None:
        super().__init__(session.file, limits, mmap=mmap and not session.file.writable)
        self.session = session
        self.hints = self.hints._replace(may_lack_data=True)
        self._locate = locate
        self._reserved = reserved
        self._crcs = crcs

    def position(self, storage: Storage) -> int:
        try:
            return self._locate(storage._slot)
        except Error as error:
            raise storage._blame(error) from None

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array]:
        starts = np.array([self.position(storage) for storage in storages], np.int64)
        return starts, starts + sizes_of(storages)

    def checksum(self, storage: Storage) -> int | None:
        return self._crcs.get(storage._slot)

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        record = storage._slot
        locate = {record: self.position(storage)}.__getitem__  # a lambda could not be pickled
        reserved = {record: self._reserved[record]} if record in self._reserved else {}
        crcs = {record: self._crcs[record]} if record in self._crcs else {}
        return SkeletonStore(self.session, self.limits, locate, reserved, crcs), record

    def covers(self, storage: Storage, views: Iterable[View]) -> bool:
        """Whether `views` were filled when the journal was last looked at."""
        if storage._slot not in self._reserved:
            return True
        if self.session.is_untouched(storage._slot):
            return not any(view.size for view in views)
        base = self.position(storage)
        regions = (region for view in views for region in regions_of(view, base))
        return all(self._holds(storage, region) for region in regions)

    def filled_bytes(self, storage: Storage) -> int:
        if self.session.is_untouched(storage._slot):
            return 0
        if self._is_complete(storage):
            return storage.nbytes
        return self.session.count(storage._slot, Region(self.position(storage), storage.nbytes))

    def missing(self, storage: Storage, view: View) -> list[tuple[Any, ...]]:
        record, base = storage._slot, self.position(storage)

        def is_blank(part: View) -> bool:
            regions = regions_of(part, base)
            return all(self.session.is_all(record, region, filled=False) for region in regions)

        return find_gaps(view, lambda part: self.covers(storage, [part]), is_blank)

    def has_data(self, storage: Storage, view: View | None) -> bool:
        if view is not None:
            return self._settle(lambda: self.covers(storage, [view]), force=True)
        if self.source.closed:  # a repr must not raise
            return storage._slot not in self._reserved
        self.session.look(force=False)
        return self._is_complete(storage)

    def require(self, storage: Storage, view: View | None) -> None:
        def is_filled() -> bool:
            return (view is not None and self.covers(storage, [view])) or self._is_complete(storage)

        self.source.check_open()
        if (view is None or view.size) and not self._settle(is_filled, force=False):
            cause = "it is not wholly filled, or its writer has not flushed"
            advice = Advice.naming(
                "{} what is left. If another program filled it through its offsets, run {} with {}",
                ("missing() and is_filled() show", "'ptfmt verify' shows"),
                FINALIZE,
                ASSUME_FILLED,
            )
            raise storage._blame(NoDataError(cause, advice=advice))

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes | None:
        return super().map(storage, own) if self.mmap and storage.has_data else None

    def assign(self, storage: Storage, view: View, index: Any, value: Any) -> None:
        session, record = self.session, storage._slot
        is_open = session.file.writable and not session.file.closed and record in self._reserved
        is_short = type(value) is np.ndarray and value.nbytes <= MAX_SHORT_WRITE
        start = start_of_run(view, index, value) if is_open and is_short else None
        try:
            if start is None:
                self._assign(storage, view, index, value)
            else:
                session.write_short(record, self.position(storage) + start, value, view)
        finally:
            if session.eager and is_open:
                session.flush()

    def _assign(self, storage: Storage, view: View, index: Any, value: Any) -> None:
        self.source.check_open()
        if not self.session.file.writable:
            raise UnsupportedError("the skeleton is open for reading; open it with mode 'r+'")
        picked, base = _picked(view, index), self.position(storage)
        if storage._slot not in self._reserved and picked.size:
            raise UnsupportedError(
                "it already has its data and its checksum",
                advice=Advice.naming(
                    "only a tensor that was reserved, {}, can be filled",
                    ("with ptfmt.empty or skip_data=True", "as by 'ptfmt skeleton'"),
                ),
            )
        for part, values in checked_parts(picked, value, storage):
            for region, ordered in in_file_order(part, values, base):
                self.session.write(storage._slot, region, ordered, view)

    def _holds(self, storage: Storage, region: Region) -> bool:
        return self.session.is_all(storage._slot, region, filled=True)

    def _is_complete(self, storage: Storage) -> bool:
        return self.covers(storage, self._reserved.get(storage._slot, ()))

    def _settle(self, filled: Callable[[], bool], *, force: bool) -> bool:
        """Ask `filled`, and before taking no for an answer, catch up with the logs."""
        current = self.session.look(force=force)
        if filled():
            return True
        if not force:
            current = self.session.look()
        if not current:
            raise written_anew(self.source.name)
        return not force and filled()


def _picked(view: View, index: Any) -> View:
    picked = select(view, index)
    if picked is None:
        raise UnsupportedError(
            "a skeleton takes integers, slices and ... as indices; assign listed rows one by one"
        )
    return picked
