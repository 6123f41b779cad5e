"""`verify`: reading all of a checkpoint, in bounded memory, to find what is damaged."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from .archive.stores import record_store
from .checkpoint import Checkpoint
from .errors import (
    FINALIZE,
    Advice,
    CorruptError,
    Error,
    LimitError,
    NoDataError,
)
from .files.opening import Input, display_name
from .files.transfer import SPAN, Job, Meter, Progress, run_jobs
from .filling import Fills, attach_fills
from .formats.detect import read
from .formats.reading import Contents, Reading
from .limits import KiB, Limits
from .listing import survey_of
from .storage.storage import EmptyStore, Storage, Store
from .tensors.base import BaseTensor
from .tensors.dense import storages_of
from .tree.names import name_tensors

if TYPE_CHECKING:
    from .formats.shards import ShardIndex

_SMALL = 128 * KiB  # storages up to this size are read together with their neighbours


@dataclass
class Report:
    """What `verify` found.

    `problems` are the errors that reading would raise, one for each damaged or unfilled tensor.
    An error's `tensor` is the name, or None if the fault lies in no tensor. `verified` names the
    tensors whose bytes match a checksum, and `unverified` those for which none is recorded:
    damage to these cannot be seen.
    """

    problems: list[Error] = field(default_factory=list)
    verified: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no problem was found. Some tensors may still be `unverified`."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(names):,} {label}" for label, names in vars(self).items())
        return f"<Report: {'ok' if self.ok else 'not ok'}, {counts}>"


def verify(
    f: Input,
    *,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Report:
    """Check every checksum and index in a checkpoint, and go on past each fault.

    Damage is reported, not raised, even if it keeps the file from opening. An input that cannot
    be judged raises: one that is no checkpoint, is unsupported or passes a limit.
    """
    name = display_name(f)
    reading = Reading(lossless=False, limits=limits, storage_options=storage_options)
    with closing(reading):
        try:
            return _report(name, read(f, reading), reading, None, progress)
        except CorruptError as error:
            return Report([error.at(file=name)])
        except Error as error:
            raise error.at(file=name) from None


def examine(checkpoint: Checkpoint, progress: Progress | None = None) -> Report:
    """`verify` for a checkpoint that is already open."""
    parts = checkpoint._name, checkpoint._contents, checkpoint._reading, checkpoint._fills
    return _report(*parts, progress)


def _report(
    name: str, contents: Contents, reading: Reading, fills: Fills | None, progress: Progress | None
) -> Report:
    report = Report()
    if contents.shards is None:
        files = [_File(name, contents, reading, fills)]
    else:
        files = list(_shards(contents.shards, reading, report))
    faults = _read_through([storage for file in files for storage in file.storages()], progress)
    for file in files:
        file.judge(faults, report)
    return report


class _File:
    """A whole checkpoint, or one shard."""

    def __init__(
        self, name: str, contents: Contents, reading: Reading, fills: Fills | None
    ) -> None:
        self._name = name
        self._contents = contents
        self._budget = reading.budget
        survey = survey_of(contents.tree, reading)
        if fills is None:  # the report takes the place of a skeleton's warning
            fills = attach_fills(contents, name, writable=False, warn=False)
            reading._resources.callback(fills.close)
        self.named = name_tensors(survey, reading.budget, (BaseTensor, Storage))
        self._missing = set(fills.missing(self.named))
        self._needs = {name: _stored_parts(holder) for name, holder in self.named.items()}
        self._used = {s._identity: s for group in self._needs.values() for s in group}
        self._others = _other_records(contents, self._used.values())

    def storages(self) -> list[Storage]:
        return [*self._used.values(), *self._others]

    def judge(self, faults: dict[Hashable, Error], report: Report) -> None:
        """Put each tensor into one of the report's lists."""
        archive, unsealed = self._contents.archive, self._contents.unsealed
        has_crcs = archive is not None and bool(archive.directory.crcs.any())
        invalid: dict[int, Error | None] = {}  # by id, since one tensor may have many names
        blamed = set()  # places, since a tensor's bytes may also be part of another record
        for name, holder in self.named.items():
            needs = self._needs[name]
            fault = next((faults[s._identity] for s in needs if s._identity in faults), None)
            if name in self._missing:
                fault = NoDataError("it is not known to be wholly filled")
            if fault is None and isinstance(holder, BaseTensor) and not unsealed:
                if id(holder) not in invalid:
                    invalid[id(holder)] = _fault_in(partial(holder._validate, self._budget))
                fault = invalid[id(holder)]
            if fault is not None:
                report.problems.append(_about(name, fault, self._name))
                blamed.add(fault.place)
            elif all([s._store.is_checked(s) for s in needs if s.nbytes] or [has_crcs]):
                report.verified.append(name)
            else:
                report.unverified.append(name)
        others = (faults.get(storage._identity) for storage in self._others)
        if not (blamed and self._contents.format == "distributed"):  # its records hold chunks
            report.problems += [fault for fault in others if fault and fault.place not in blamed]
        if unsealed and not self._missing:
            cause, advice = "this skeleton was never finalized", Advice.naming("run {}", FINALIZE)
            report.problems.append(NoDataError(cause, file=self._name, advice=advice))


def _shards(index: ShardIndex, reading: Reading, report: Report) -> Iterator[_File]:
    """The shards that open. The tensors that the index expects in vain are reported."""
    expected: dict[str, list[str]] = {}
    for name, shard in index.files.items():
        expected.setdefault(shard, []).append(name)
    for shard, names in expected.items():
        try:
            file = _File(*index.read(shard), reading, None)
        except LimitError:
            raise
        except Error as error:
            report.problems += [_about(name, error, shard) for name in names]
            continue
        absent = CorruptError("the index puts it in this shard, which has no such tensor")
        report.problems += [_about(name, absent, shard) for name in names if name not in file.named]
        yield file


def _about(tensor: str, fault: Error, file: str) -> Error:
    """A copy of `fault` for one of the tensors that it touches."""
    problem = copy.copy(fault).at(file=file)
    problem.tensor = tensor
    return problem


def _stored_parts(holder: BaseTensor | Storage) -> list[Storage]:
    return [storage for storage in storages_of(holder) if type(storage._store) is not EmptyStore]


def _archive_of(storage: Storage) -> object:
    """The zip archive of which a storage is a whole record, if it is one."""
    return getattr(storage._store, "archive", None)


def _other_records(contents: Contents, used: Iterable[Storage]) -> list[Storage]:
    """The records of a zip that are not a tensor's storage, each as a storage."""
    archive = contents.archive
    if archive is None:
        return []
    taken = {storage._slot for storage in used if _archive_of(storage) is archive}
    store = record_store(archive, verify=True, mmap=False)
    sizes = enumerate(archive.directory.sizes.tolist())
    return [Storage(store, index, size) for index, size in sizes if index not in taken]


def _read_through(storages: list[Storage], progress: Progress | None) -> dict[Hashable, Error]:
    """What is wrong with each storage that cannot be read back as it was written."""
    faults: dict[Hashable, Error] = {}

    def read_alone(storage: Storage) -> int:
        fault = _fault_in(partial(_read_one, storage))
        if fault is not None:
            faults[storage._identity] = fault
        return storage.nbytes

    def read_together(batch: list[Storage]) -> int:
        if _fault_in(partial(batch[0]._store.read_many, batch, Meter())) is None:
            return sum(storage.nbytes for storage in batch)
        return sum(map(read_alone, batch))

    meter = Meter(progress, sum(storage.nbytes for storage in storages))
    small = [storage for storage in storages if storage.nbytes <= _SMALL]
    batches = _batches(storage for storage in small if _archive_of(storage))
    run_jobs([partial(read_together, batch) for batch in batches], meter, parallel=False)
    run_jobs([partial(read_alone, s) for s in small if not _archive_of(s)], meter, parallel=False)
    large = [storage for storage in storages if storage.nbytes > _SMALL]
    jobs: list[Job] = [partial(read_alone, storage) for storage in large]
    run_jobs(jobs, meter, parallel=all(storage._store.parallel for storage in large))
    return faults


def _read_one(storage: Storage) -> None:
    store = storage._store
    store.check_readable(storage, 0)
    if store.is_checked(storage) or storage.file_offset is None:
        for _ in storage._stream():
            pass
    else:  # with no checksum, all that can be learnt is that the bytes are there
        storage._read(max(storage.nbytes - 1, 0), storage.nbytes)


def _batches(storages: Iterable[Storage]) -> Iterator[list[Storage]]:
    """Groups from one store that are at most a span in size."""
    by_store: dict[Store, list[Storage]] = {}
    for storage in storages:
        by_store.setdefault(storage._store, []).append(storage)
    for group in by_store.values():
        start = size = 0
        for end, storage in enumerate(group, 1):
            size += storage.nbytes
            if size >= SPAN or end == len(group):
                yield group[start:end]
                start, size = end, 0


def _fault_in(attempt: partial[Any]) -> Error | None:
    try:
        attempt()
    except LimitError:  # says nothing of whether the file is damaged
        raise
    except Error as error:
        return error.with_traceback(None)  # its frames hold buffers
    return None
