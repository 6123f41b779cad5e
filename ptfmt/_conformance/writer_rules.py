"""Holding a written file to each MUST that the specification has for writers.

Reading the file back shows whether its values are right. These rules are what a reader lets by,
since readers accept far more than writers may emit.
"""

from __future__ import annotations

import pickletools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._dtypes import DType
from .._errors import Error
from .._io.crc import crc32
from .._io.source import BytesSource
from .._limits import Budget
from .._opaque import Making
from .._pickling.globals import known
from .._pickling.read.context import Context
from .._pickling.read.persistent import StorageTable
from .._pickling.read.unpickler import unpickle
from .._storage.storage import Storage
from .._torch_check import check
from .._zip.planner import Plan
from .._zip.reader import Archive
from .._zip.records import (
    DESCRIPTOR_SIGNATURE,
    HAS_DESCRIPTOR,
    LOCAL,
    LOCAL_SIGNATURE,
    PICKLE,
    STORED,
)
from .cases import Case

OPCODES = frozenset(
    """
    PROTO STOP MARK NONE NEWTRUE NEWFALSE BININT1 BININT2 BININT LONG1 BINFLOAT BINUNICODE
    SHORT_BINSTRING EMPTY_TUPLE TUPLE1 TUPLE2 TUPLE3 TUPLE EMPTY_LIST APPEND APPENDS EMPTY_DICT
    SETITEM SETITEMS EMPTY_SET BINPUT LONG_BINPUT BINGET LONG_BINGET GLOBAL REDUCE NEWOBJ BUILD
    BINPERSID
    """.split()  # noqa: SIM905
)
# Each of these has a safe form that means the same, so no value needs it.
_REPLACEABLE = {
    str(name)
    for name in (known.BYTES, known.SPARSE_CSR_TENSOR, known.XLA_TENSOR, known.FROM_TYPE_V1)
} | {"torch.UntypedStorage"}
_FLAGS_ARGUMENT = {known.TENSOR_V2: 6, known.TENSOR_V3: 7}


def broken_rule(case: Case, path: Path) -> str | None:
    """The first rule that a writer's copy of a case breaks, in words. The copy must be readable."""
    data = path.read_bytes()
    if not data.startswith(LOCAL_SIGNATURE):
        return "the file is not a zip archive, and a writer may produce no other container"
    try:
        return next(_archive_faults(data), None) or next(_safe_loading_faults(case, path), None)
    except Error as error:
        return f"wrote an invalid file: {error.cause}"


def _archive_faults(data: bytes) -> Iterator[str]:
    archive = Archive(BytesSource(data), Budget(input_bytes=len(data)))
    entries = archive.directory
    top = entries.top_folder
    if not top or "\\" in top:
        yield "the entries are not all under one prefix that has no backslash"
    records = {name[len(top) :].lower(): index for index, name in enumerate(entries.names)}
    for name, index in records.items():
        if entries.methods[index] != STORED:
            yield f"the record {name!a} is compressed"
        if not _crcs_of(archive, index) <= {0, crc32(archive.read(index, "pickle_bytes"))}:
            yield f"the record {name!a} has a wrong CRC in its local header or its descriptor"
    if PICKLE not in records:
        yield f"there is no {PICKLE} directly under the prefix"
    if records.keys().isdisjoint(("version", ".data/version")):
        yield "there is no version record, so weights_only would refuse the file"
    pickle = archive.read(records[PICKLE], "pickle_bytes")
    for opcode, _, position in pickletools.genops(pickle):
        if opcode.name not in OPCODES:
            yield f"byte {position} of the pickle is {opcode.name}, which weights_only lacks"
    calls, storages = _Calls(archive.budget), _Storages()
    unpickle(pickle, calls, storages, fast=False)
    yield from calls.faults
    if ".format_version" in records and not _has_exact_layout(archive, records, storages):
        yield "there is a .format_version record, but the storages are not laid out as it promises"


def _crcs_of(archive: Archive, index: int) -> set[int]:
    """The CRCs that stand beside a record. Some tools go by these, and not the directory's."""
    entries, source = archive.directory, archive.source
    _, flags, _, crc, *_ = LOCAL.unpack(source.read(int(entries.headers[index]), LOCAL.size))
    if not flags & HAS_DESCRIPTOR:
        return {crc}
    descriptor = source.read(archive.locate(index) + int(entries.packed_sizes[index]), 8)
    return {crc, int.from_bytes(descriptor.removeprefix(DESCRIPTOR_SIGNATURE)[:4], "little")}


def _has_exact_layout(archive: Archive, records: dict[str, int], storages: _Storages) -> bool:
    """Whether the storages lie where torch computes them to be, from the place of the first."""
    keys = list(storages.by_key)
    if keys != [str(number) for number in range(len(keys))]:
        return False
    names = [f"data/{key}" for key in keys]
    if not names or not records.keys() >= set(names):
        return not names
    alignment = b"64"
    if ".storage_alignment" in records:
        alignment = archive.read(records[".storage_alignment"], "small_record_bytes")
    if not alignment.isdigit():
        return False
    plan = Plan(archive.directory.top_folder[:-1], int(alignment))
    plan.end = int(archive.directory.headers[records[names[0]]])
    plan.add(names, [storage.nbytes for storage in storages.by_key.values()])
    return plan.offsets == [archive.locate(records[name]) for name in names]


def _safe_loading_faults(case: Case, path: Path) -> Iterator[str]:
    """`weights_only` must take the copy, unless the case's value needs a global that it refuses."""
    release = case.torch["release"]
    imports = [f"import {module}" for module in case.torch["imports"]]
    needs_unsafe = not case.torch["weights_only"] and any(
        problem.kind == "global" and problem.name not in _REPLACEABLE
        for problem in check(case.path, torch_version=release).problems
    )
    for problem in check(path, torch_version=release).problems:
        if problem.name in _REPLACEABLE or not (needs_unsafe or problem.cure in imports):
            yield f"weights_only would refuse the file: {problem}"


class _Storages(StorageTable):
    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        return Storage._without_data(nbytes, dtype, device)


class _Calls(Context):
    """Notes each call that rebuilds a dense tensor in a form that a writer may not use."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, weights_only=False, lossless=False)
        self.faults: list[str] = []

    def call(self, callee: Any, args: Any, making: Making = "call") -> Any:
        result = super().call(callee, args, making)
        name = known.named_by(callee)
        if name == known.TENSOR_V1 or name in _FLAGS_ARGUMENT:
            dtype = result._dtype
            wanted = known.TENSOR_V2 if dtype._storage_class else known.TENSOR_V3
            if name != wanted:
                self.faults.append(f"a tensor of {dtype.name} is made by {name}, not by {wanted}")
        if name in _FLAGS_ARGUMENT:
            for flags in args[_FLAGS_ARGUMENT[name] :]:
                if flags and not all(flags.values()):
                    self.faults.append("a tensor's flags name one that is not set")
        return result
