"""`verify`: reading all of a checkpoint, in bounded memory, to find what is damaged."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ._checkpoint import Checkpoint, Opened, OpenFile, opened_of
from ._errors import FINALIZE, Advice, CorruptError, Error, LimitError, NoDataError, located
from ._formats.reading import Reading
from ._io.opening import Input, display_name
from ._io.threads import Progress
from ._limits import Limits
from ._load import Shards, not_in_shard, open_input
from ._storage.storage import Storage
from ._storage.transfer import fault_in, find_faults
from ._tensors.base import BaseTensor
from ._tensors.dense import storages_of
from ._tree.names import name_tensors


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
    assume_complete: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Report:
    """Check every checksum and index in a checkpoint, and go on past each fault.

    Damage is reported, not raised, even if it keeps the file from opening. An input that cannot
    be judged raises: one that is no checkpoint, is unsupported or passes a limit.
    """
    reading = Reading(
        lossless=False,
        reads_all=True,
        assume_complete=assume_complete,
        limits=limits,
        storage_options=storage_options,
    )
    try:
        with closing(reading), located(file=display_name(f)):
            opened = open_input(f, reading)
            with closing(opened.fills):
                return _report(opened, progress)
    except CorruptError as error:
        return Report([error])


def examine(checkpoint: Checkpoint, progress: Progress | None = None) -> Report:
    """`verify` for a checkpoint that is already open, and whose tree is as it was read."""
    return _report(opened_of(checkpoint), progress)


def _report(opened: Opened, progress: Progress | None) -> Report:
    report = Report()
    if isinstance(opened, Shards):
        audits = list(_audit_shards(opened, report))
    else:
        audits = [_Audit(opened.whole())]
    faults = find_faults([storage for audit in audits for storage in audit.storages()], progress)
    for audit in audits:
        audit.add_to(report, faults)
    return report


class _Audit:
    """The storages that one file needs read, and what their faults mean for its tensors."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self.named = name_tensors(file.survey(), file.reading.budget, (BaseTensor, Storage))
        self._missing = set(file.fills.missing(self.named))
        self._needs = {name: _stored_parts(value) for name, value in self.named.items()}
        self._used = {s._identity: s for needs in self._needs.values() for s in needs}
        records = file.contents.records
        self._unused = records.unused(self._used.values()) if records else []
        self._invalid: dict[int, Error | None] = {}  # by id, since a tensor may have many names

    def storages(self) -> list[Storage]:
        return [*self._used.values(), *self._unused]

    def add_to(self, report: Report, faults: dict[Hashable, Error]) -> None:
        """Put each tensor into one of the report's lists, and add the faults that lie in none."""
        file, contents = self._file.name, self._file.contents
        has_crcs = contents.archive is not None and bool(contents.archive.directory.crcs.any())
        reported = set()  # places, since a tensor's bytes may also be part of another record
        for name in self.named:
            fault = self._fault_of(name, faults)
            if fault is not None:
                report.problems.append(_about(name, fault, file))
                reported.add(fault.place)
                continue
            checksums = [storage._has_checksum for storage in self._needs[name] if storage.nbytes]
            # A tensor with no bytes is all in the pickle, so it is as well checked as that is.
            is_checked = all(checksums) if checksums else has_crcs
            if is_checked:
                report.verified.append(name)
            else:
                report.unverified.append(name)
        # The records of a distributed checkpoint hold the chunks of its tensors.
        if not (reported and contents.format == "distributed"):
            for storage in self._unused:
                fault = faults.get(storage._identity)
                if fault is not None and fault.place not in reported:
                    report.problems.append(fault)
        if contents.unsealed and not self._missing:
            cause = "this skeleton was never finalized"
            advice = Advice.naming("run {}", FINALIZE)
            report.problems.append(NoDataError(cause, file=file, advice=advice))

    def _fault_of(self, name: str, faults: dict[Hashable, Error]) -> Error | None:
        if name in self._missing:
            return NoDataError("it is not known to be wholly filled")
        for storage in self._needs[name]:
            if storage._identity in faults:
                return faults[storage._identity]
        value = self.named[name]
        if not isinstance(value, BaseTensor) or self._file.contents.unsealed:
            return None
        if id(value) not in self._invalid:
            self._invalid[id(value)] = fault_in(partial(value._validate, self._file.reading.budget))
        return self._invalid[id(value)]


def _audit_shards(shards: Shards, report: Report) -> Iterator[_Audit]:
    """One for each shard that opens. Tensors that are not where the index says are reported."""
    for shard, names in shards.names_by_shard().items():
        try:
            audit = _Audit(shards.file(shard))
        except LimitError:
            raise
        except Error as error:
            report.problems += [_about(name, error, shard) for name in names]
            continue
        report.problems += [not_in_shard(name, shard) for name in names if name not in audit.named]
        unlisted = fault_in(partial(shards.check_listed, shard))
        if unlisted is not None:
            report.problems.append(unlisted)
        yield audit


def _about(tensor: str, fault: Error, file: str) -> Error:
    """A copy of `fault` for one of the tensors that it touches."""
    # Once Dask is imported, `copy.copy` of an exception shares the attributes of the original.
    problem = type(fault).__new__(type(fault), *fault.args)
    vars(problem).update(vars(fault), tensor=tensor)
    return problem.at(file=file)


def _stored_parts(value: BaseTensor | Storage) -> list[Storage]:
    return [storage for storage in storages_of(value) if not storage._is_empty]
