"""`Writer`."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from ._errors import Error, UnsupportedError, located
from ._io.background import BACKGROUND
from ._io.forks import process_id
from ._io.opening import Output, display_name, open_sink
from ._io.sink import Sink
from ._pickling.write.appending import GrowingDict
from ._save import allowed_names, check_pt_name, prepared, top_folder, warn_of_dropped
from ._text import escape, quote
from ._zip.planner import CLOSING, Plan, leading_records
from ._zip.records import PICKLE
from ._zip.writer import ArchiveWriter, Payload

_ONE_PROCESS = (
    "a Writer works only in the process that made it; to write from several, make a skeleton "
    "with ptfmt.create"
)


class Writer:
    """Saves a dict one entry at a time, so that only one need ever be in memory.

    Each `writer[name] = value` is written at once, and the value may then be changed or dropped.
    It may be anything that `save` takes, and the keywords are those of `save`. The file is
    finished by `close`, or at the end of a `with` block; an exception there discards it.

    Later entries cannot be seen, so a tensor that shows part of its storage is written by itself,
    unless `whole_storages`.
    """

    def __init__(
        self,
        f: Output,
        *,
        drop_foreign: bool = False,
        whole_storages: bool = False,
        name: str | None = None,
        alignment: int = 64,
        allow_globals: Iterable[str] = (),
        fsync: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._name = display_name(f)
        self._lock = threading.RLock()
        self._names: set[str] = set()
        self._failed = False
        with located(file=self._name):
            check_pt_name(f)
            self._plan = Plan(top_folder(f) if name is None else name, alignment)
            allowed = allowed_names(allow_globals)
            self._pickle = GrowingDict(allowed)
            BACKGROUND.wait_for(f)
            self._sink = open_sink(f, fsync, storage_options).__enter__()
        self._prepared = partial(
            prepared, allowed=allowed, whole_storages=whole_storages, drop_foreign=drop_foreign
        )
        self._process = process_id()
        self._unclosed = weakref.finalize(self, _abandon, self._sink, self._name, self._process)
        self._archive = ArchiveWriter(self._sink, self._plan)
        leading = leading_records(b"", self._plan.alignment)
        del leading[PICKLE]  # it is known only at the end
        self._write(leading, map(len, leading.values()), [*leading.values()])

    def __setitem__(self, name: str, value: Any) -> None:
        """Write one entry. If it is refused, nothing was written and the writer can go on."""
        self._check_process()
        with self._lock:
            self._check_open()
            if not isinstance(name, str):
                raise UnsupportedError(f"a name must be a str, not {quote(name)}", file=self._name)
            try:
                if name in self._names:
                    raise UnsupportedError("this name was already written, and cannot be again")
                survey, (replacements, _), dropped = self._prepared({name: value})
                warn_of_dropped(dropped, stacklevel=2)
                if name not in survey.root:
                    return
                new = self._pickle.add(name, survey.root[name], replacements)
                self._names.add(name)
                self._write(map("data/{}".format, new.keys), new.sizes, [*new.payloads])
            except Error as error:
                raise error.at(file=self._name, tensor=name) from None

    def close(self) -> None:
        """Finish the file. A path gets it only now."""
        self._check_process()
        with self._lock:
            if self._unclosed.alive or self._failed:
                self._check_open()
                pickle = self._pickle.finish()
                self._write([PICKLE], [len(pickle)], [pickle], last=True)
                self._discard()

    def __enter__(self) -> Writer:
        self._check_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._process != process_id():  # a forked child is leaving its parent's block
            return
        with self._lock:
            try:
                if kind is None:
                    self.close()
            finally:
                self._discard()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(_ONE_PROCESS, file=self._name)

    def __repr__(self) -> str:
        return f"<Writer {quote(self._name)}: {len(self._names):,} entries>"

    def _write(
        self,
        names: Iterable[str],
        sizes: Iterable[int],
        payloads: list[Payload],
        *,
        last: bool = False,
    ) -> None:
        try:
            self._plan.add(names, sizes)
            self._archive.write(payloads)
            if last:
                self._plan.add(CLOSING, CLOSING.values())
                self._archive.finish()
                self._sink.commit()
        except BaseException:
            self._failed = True
            self._discard()
            raise

    def _discard(self) -> None:
        if self._unclosed.detach():
            self._sink.discard()

    def _check_process(self) -> None:
        if self._process != process_id():
            raise UnsupportedError(_ONE_PROCESS, file=self._name)

    def _check_open(self) -> None:
        if self._failed:
            raise UnsupportedError("a write failed, so the file was discarded", file=self._name)
        if not self._unclosed.alive:
            raise ValueError("the writer is closed")


def _abandon(sink: Sink, name: str, process: int) -> None:
    if process == process_id():
        sink.discard()
        advice = "call close(), or use a with block"
        message = f"the Writer of {escape(name)} was never closed, so nothing was saved; {advice}"
        warnings.warn(message, stacklevel=1)
