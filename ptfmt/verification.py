"""`verify`: reading all of a checkpoint, in bounded memory, to find what is damaged."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .archive.store import RecordStore
from .checkpoint import Checkpoint
from .errors import CorruptError, Error, LimitError, NoDataError, UnsealedWarning
from .files.opening import Input, display_name
from .files.transfer import SPAN, Job, Meter, Progress, run_jobs
from .limits import KiB, Limits
from .loading import open
from .model.base import BaseTensor
from .model.materialize import storages_of
from .model.naming import name_tensors
from .model.storage import EmptyStore, Storage, Store
from .model.walk import Survey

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
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnsealedWarning)  # the report says it instead
            checkpoint = open(f, limits=limits, storage_options=storage_options)
    except CorruptError as error:
        return Report([error])
    with checkpoint:
        try:
            return _examine(checkpoint, progress)
        except Error as error:
            raise error.at(file=display_name(f)) from None


def _examine(checkpoint: Checkpoint, progress: Progress | None) -> Report:
    budget = checkpoint._reading.budget
    survey = Survey(checkpoint.tree, budget.limits)
    named: dict[str, Any] = dict(checkpoint)
    if any(isinstance(holder, Storage) for holder in survey.holders):
        named = name_tensors(survey, budget, (BaseTensor, Storage))
    needs = {name: _stored_parts(holder) for name, holder in named.items()}
    used = {storage._identity: storage for group in needs.values() for storage in group}
    others = _other_records(checkpoint, used.values())
    faults = _read_through([*used.values(), *others], progress)
    missing, unsealed = set(checkpoint.missing()), checkpoint._contents.unsealed

    report = Report()
    invalid: dict[int, Error | None] = {}  # by id, since one tensor may have many names
    for name, holder in named.items():
        fault = next((faults[s._identity] for s in needs[name] if s._identity in faults), None)
        if name in missing:
            fault = NoDataError("it is not wholly filled")
        if fault is None and isinstance(holder, BaseTensor) and not unsealed:
            if id(holder) not in invalid:
                invalid[id(holder)] = _fault_in(partial(holder._validate, budget))
            fault = invalid[id(holder)]
        if fault is not None:
            file = fault.file or checkpoint._name
            report.problems.append(
                type(fault)(fault.cause, file=file, tensor=name, place=fault.place)
            )
        elif all(s._store.is_checked(s) or not s.nbytes for s in needs[name]):
            report.verified.append(name)
        else:
            report.unverified.append(name)
    report.problems += [faults[s._identity] for s in others if s._identity in faults]
    if unsealed and not missing:
        cause = "this skeleton was never finalized; once it is filled, run ptfmt.finalize"
        report.problems.append(NoDataError(cause, file=checkpoint._name))
    return report


def _stored_parts(holder: BaseTensor | Storage) -> list[Storage]:
    return [storage for storage in storages_of(holder) if type(storage._store) is not EmptyStore]


def _other_records(checkpoint: Checkpoint, used: Iterable[Storage]) -> list[Storage]:
    """The records of a zip that no tensor uses, each as a storage."""
    archive = checkpoint._contents.archive
    if archive is None:
        return []
    taken = {s._slot for s in used if getattr(s._store, "archive", None) is archive}
    store = RecordStore(archive, verify=True, mmap=False)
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
    batches = _batches(storage for storage in storages if storage.nbytes <= _SMALL)
    run_jobs([partial(read_together, batch) for batch in batches], meter, parallel=False)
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
