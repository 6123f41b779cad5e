"""From a table to the files that will hold it. Whatever would refuse them does so here.

Nothing is read or written: `outputs` does that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

from .._errors import Advice, RequestError, UnsupportedError, option
from .._formats.flat import FlatEntry, is_unicode
from .._formats.ranks.partial_file import part_advice
from .._formats.table import EXTENSIONS, Format, format_of_name
from .._io.names import INDEX
from .._io.opening import display_name
from .._opaque import Opaque
from .._plain.lost_data import refuse_lost_data
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor
from .._tensors.devices import storage_tag
from .._tensors.streaming import check_expansion
from .._tensors.tensor_like import is_numeric_array
from .._tensors.ties import sharing, ties
from .._text import quote, quote_all
from .._tree.children import is_empty
from .._tree.rebuild import DROP, rebuild
from .._tree.walk import Path, is_spelt, name_of
from .._values import Device
from . import sharding
from .outputs import FlatOutput, IndexFile, OutputFile, PtOutput
from .rows import Note, Row, Table, build, changes_in
from .select import is_metadata, is_module_versions
from .sources import BOOKKEEPING, METADATA_PREFIX, TREE


class OutputForm(NamedTuple):
    """Where a table is to go, and in what form."""

    path: str
    format: Format
    extension: str  # as it is written in `path`
    max_bytes: int | None  # of a shard
    drop_tied: bool
    whole_storages: bool
    device: str | None = None
    metadata: Mapping[str, str] = {}
    reserves: bool = False  # whether a tensor that has no data gets space, as in a skeleton

    @property
    def is_pt(self) -> bool:
        return self.format.name == "zip"


def target_at(
    path: str, max_shard_size: int | str | None, *, drop_tied: bool, whole_storages: bool
) -> OutputForm:
    """The format is the one that the extension asks for."""
    found = format_of_name(path)
    if found is None:
        raise RequestError(
            f"the extension says which format to write, so end the name in {quote_all(EXTENSIONS)}",
            file=display_name(path),
        )
    format, extension = found
    if drop_tied and format.name != "safetensors":
        raise RequestError("only safetensors can record the names of tied weights that it drops")
    if whole_storages and format.name != "zip":
        raise RequestError("only a .pt file has storages, and so can have them whole")
    max_bytes = None if max_shard_size is None else sharding.checked_size(max_shard_size)
    return OutputForm(path, format, extension, max_bytes, drop_tied, whole_storages)


def with_labels(
    target: OutputForm, device: str | Device | None, metadata: Mapping[str, str] | None
) -> OutputForm:
    """The target with a device tag and metadata, if its format has a place for them."""
    tag = None if device is None else storage_tag(device)
    if tag not in (None, "cpu") and not target.is_pt:
        raise RequestError("only a .pt file has device tags; the other formats load on the CPU")
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping):
        raise RequestError(f"metadata takes a dict of strings, not {quote(metadata)}")
    if metadata and target.format.name != "safetensors":
        raise RequestError("only safetensors has metadata")
    for key, value in metadata.items():
        if not all(isinstance(text, str) and is_unicode(text) for text in (key, value)):
            raise RequestError(f"metadata holds only text, not {quote(key)}: {quote(value)}")
    return target._replace(device=tag, metadata=dict(metadata))


@dataclass
class PlannedFiles:
    """One planned file, or shards and their index."""

    outputs: list[OutputFile]
    index: IndexFile | None
    tensors: int


def plan_files(table: Table, target: OutputForm, *, is_renamed: bool) -> PlannedFiles:
    """What the files cannot keep is noted on the rows."""
    make: Callable[[Any, str], OutputFile] = partial(
        PtOutput, whole_storages=target.whole_storages, reserves=target.reserves
    )
    if not target.is_pt:
        tensors, metadata = _flat_tensors(table, target)
        make = partial(FlatOutput, format=target.format, metadata=metadata)
    elif is_renamed or target.max_bytes is not None or _has_orphans(table):
        tensors = _flat_pt(table)
    else:
        return PlannedFiles([make(pt_structure(table), target.path)], None, len(table.tensors()))
    if target.max_bytes is None:
        return PlannedFiles([make(tensors, target.path)], None, len(tensors))
    groups = sharding.split(tensors, target.max_bytes, tie=target.is_pt)
    _note(table, sharding.parted(groups), Note.COPIED)
    paths = sharding.paths(target.path, target.extension, len(groups))
    outputs = list(map(make, groups, paths))
    text = sharding.index(groups, paths, sum(output.nbytes for output in outputs))
    return PlannedFiles(outputs, IndexFile(target.path + INDEX, text), len(tensors))


def _note(table: Table, names: Iterable[str], note: Note) -> None:
    if chosen := set(names):
        for row in table.tensors():
            if row.name in chosen:
                row.notes += (note,)


def pt_structure(table: Table) -> Any:
    """What a whole .pt file is to hold."""
    _drop_plain_values(filter(is_metadata, table.aside), table)
    _note_arrays(table)
    return build(table)


def _note_arrays(table: Table) -> None:
    """In a tree, an array is the usual way to give a tensor."""
    if table.checkpoint.format == TREE:
        return
    for row in filter(is_saved_as_tensor, table.rows):
        row.notes += (Note.ARRAY,)


def is_saved_as_tensor(row: Row) -> bool:
    """Whether it is an array that a .pt is to hold as a tensor."""
    is_array = row.value is not DROP and is_numeric_array(row.path.value)
    return is_array and not _is_in_object(row.path)


def _is_in_object(path: Path) -> bool:
    """An array in a foreign object that is kept stays one, since the class expects that."""
    return any(step.parent and type(step.parent.value) is Opaque for step in path.steps())


def _has_orphans(table: Table) -> bool:
    """Whether a chosen tensor lies in one that is left out, and so has no place to stand."""
    entered = [row.path for row in table.rows if row.value is DROP and row.path.is_entered]
    owners = {path for path in entered if isinstance(path.value, BaseTensor)}
    return bool(owners) and any(_owner(row.path, owners) for row in table.tensors())


def _owner(path: Path, owners: set[Path]) -> Path | None:
    """The outermost of those paths that `path` goes on from."""
    steps = path.steps() if owners else []
    return next((step.parent for step in steps if step.parent in owners), None)


def _flat_pt(table: Table) -> dict[str, BaseTensor]:
    """The tensors of a .pt file by name. Each takes its attributes along, and those in them."""
    owners = {row.path for row in table.tensors() if row.path.is_entered}
    outer = [row for row in table.rows if _owner(row.path, owners) is None]
    _drop_plain_values([*filter(is_metadata, table.aside), *outer], table)
    _note_arrays(table)
    _note_hidden_keys(outer)
    changes: dict[Path, dict[Path, Any]] = {owner: {} for owner in owners}
    for path, value in changes_in(table).items() if owners else ():
        changes.get(_owner(path, owners) or path, {})[path] = value
    tensors = {}
    for row in outer:
        if row.path in owners:
            tensors[row.name] = rebuild(table.survey, changes[row.path], table.budget, row.path)
        elif row.value is not DROP:
            tensors[row.name] = row.value
    return tensors


def _flat_tensors(table: Table, target: OutputForm) -> tuple[dict[str, BaseTensor], dict[str, str]]:
    """The tensors and the metadata of safetensors or npz. It raises if those cannot hold them."""
    kept = []
    if target.format.name == "safetensors":
        kept = [row for row in table.aside if is_metadata(row) and type(row.value) is str]
    _drop_plain_values([*filterfalse(set(kept).__contains__, table.aside), *table.rows], table)
    metadata = {"format": "pt"}  # transformers refuses a file without it.
    if table.checkpoint.format == "safetensors":
        given = table.checkpoint.details["metadata"]
        metadata |= {name: given[name] for name in BOOKKEEPING if name in given}
    metadata |= {row.name.removeprefix(METADATA_PREFIX): row.value for row in kept}
    metadata |= target.metadata
    rows = table.tensors()
    if target.drop_tied:
        aliases = ties({row.name: row.value for row in rows})
        if taken := [name for name in aliases if name in target.metadata]:
            raise RequestError(f"the metadata needs {quote_all(taken)} for tied weights")
        metadata |= aliases  # The safetensors library's save_model puts them there.
        rows = [row for row in rows if row.name not in aliases]
    tensors = {row.name: row.value for row in rows}
    _check_holdable(tensors, target.format, target.reserves)
    check_expansion(tensors.values(), table.budget.limits, "the converted data")
    _note_flags(rows)
    _note_hidden_keys(rows)
    _note(table, sharing(tensors), Note.COPIED)
    return tensors, metadata


def _drop_plain_values(rows: Iterable[Row], table: Table) -> None:
    """Leave out all but the tensors. Nothing is lost with an empty value, or a link to tensors."""
    for row in rows:
        value = row.value
        if value is DROP or isinstance(value, BaseTensor):
            continue
        if is_empty(value) or (row.path.is_link and id(value) in table.survey.with_tensors):
            row.leave_out()
        else:
            row.leave_out(Note.VERSIONS if is_module_versions(row.path) else Note.DROPPED)
    dropped = [(row.name, row.path.value) for row in table if Note.DROPPED in row.notes]
    refuse_lost_data(dropped, table.checkpoint, table.budget)


def _note_flags(rows: list[Row]) -> None:
    """What only a .pt file can say of a tensor."""
    for row in rows:
        tensor = row.value
        if tensor.is_parameter or tensor.requires_grad:
            row.notes += (Note.PARAMETER if tensor.is_parameter else Note.REQUIRES_GRAD,)
        if tensor.device != "cpu":
            row.notes += (Note.DEVICE,)
        if tensor.subclass is not None:
            row.notes += (Note.SUBCLASS,)


def _note_hidden_keys(rows: list[Row]) -> None:
    """Where a name is all that is left of some keys, it may not say them, or may say others too."""
    rows = [row for row in rows if isinstance(row.value, BaseTensor)]
    names = [name_of(row.path) for row in rows]
    counts = Counter(names)
    for row, name in zip(rows, names, strict=True):
        if counts[name] > 1 or not is_spelt(row.path):
            row.notes += (Note.KEY,)


def _check_holdable(tensors: Mapping[str, BaseTensor], format: Format, reserves: bool) -> None:
    """Raise, naming every tensor that the format cannot hold."""
    if not tensors:
        raise UnsupportedError(f"there are no tensors in it, and {format.name} holds nothing else")
    refused: dict[str, list[str]] = {}
    floats: set[str] = set()  # the dtypes that are refused
    writer = format.flat_writer()
    reason: str | None
    for name, tensor in tensors.items():
        dtype = tensor._dtype
        if not isinstance(tensor, Tensor):
            reason = f"{kind_of(tensor)} tensors"
        elif tensor.storage._is_empty and (not reserves or tensor.device == "meta"):
            reason = "tensors with no data"
        else:
            reason = writer.objection(FlatEntry(name, dtype, tensor.shape), tensors)
            if reason == dtype.name and dtype.kind == "float":
                floats.add(dtype.name)
        if reason is not None:
            refused.setdefault(reason, []).append(name)
    if refused:
        found = " or ".join(
            f"{reason} ({quote_all(names, 4)})" for reason, names in refused.items()
        )
        is_any_left = sum(map(len, refused.values())) < len(tensors)
        advice = _advice(floats, "quantized tensors" in refused, is_any_left)
        part = next((t for t in tensors.values() if kind_of(t) == "dtensor" and t._file), None)
        if part is not None:
            advice = part_advice(str(part._file))
        raise UnsupportedError(f"{format.name} cannot hold {found}", advice=advice)


def _advice(floats: set[str], quantized: bool, is_any_left: bool) -> Advice | str:
    ways = {}
    if quantized:
        ways["make them floats with {}, "] = "dequantize=True", "--dequantize"
    if any(name.startswith("float8") for name in floats):
        flags = "dtype=... and force_dtype=True", "--dtype and --force-dtype"
        ways["widen them, without their scales, with {}, "] = flags
    elif floats:
        ways["widen them with {}, "] = option("dtype")
    if is_any_left:
        ways["leave them out with {}, "] = option("exclude")
    if not ways:
        return "write a .pt"
    return Advice.naming("".join(ways) + "or write a .pt", *ways.values())
