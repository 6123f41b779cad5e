"""`verify`: reading all of a checkpoint, in bounded memory, to find what is damaged."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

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
from .files.transfer import Progress
from .filling import Fills, attach_fills
from .formats.detect import read
from .formats.reading import Contents, Reading
from .limits import Limits
from .listing import survey_of
from .storage.many import fault_in, find_faults
from .storage.storage import Storage
from .tensors.base import BaseTensor
from .tensors.dense import storages_of
from .tree.names import name_tensors

if TYPE_CHECKING:
    from .formats.shards import ShardIndex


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
    faults = find_faults([storage for file in files for storage in file.storages()], progress)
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
        self._others = contents.records.unused(self._used.values()) if contents.records else []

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
                    invalid[id(holder)] = fault_in(partial(holder._validate, self._budget))
                fault = invalid[id(holder)]
            if fault is not None:
                report.problems.append(_about(name, fault, self._name))
                blamed.add(fault.place)
            elif all([s._has_checksum for s in needs if s.nbytes] or [has_crcs]):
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


def _stored_parts(value: BaseTensor | Storage) -> list[Storage]:
    return [storage for storage in storages_of(value) if not storage._is_empty]
