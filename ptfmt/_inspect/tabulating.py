"""The statistics of many tensors. Each kind is measured by the values that it stands for."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._checkpoint import Checkpoint, budget_of, opened_of, survey_of
from .._convert.cast import as_floats
from .._convert.rows import Note, Table, read_table, wrap_arrays
from .._convert.sources import unfilled_names
from .._errors import Error
from .._io.threads import Meter, Progress
from .._limits import Budget, MiB
from .._lookup import unknown_name, unpacked
from .._opaque import is_pickled_array
from .._plain.lost_data import unread_data
from .._storage.storage import Storage
from .._storage.view import View
from .._tensors.base import BaseTensor
from .._tensors.composite import PART_COST, Part, in_blocks, read, window
from .._tensors.dense import Tensor, dense_parts, tensor
from .._tensors.jagged import JaggedTensor
from .._tensors.nested import NestedTensor
from .._tensors.quantized import QuantizedTensor
from .._tensors.sparse import COO, SparseTensor
from .._tensors.streaming import check_expansion
from .._tensors.tensor_like import is_tensor_like
from .._tensors.wrapper import WrapperTensor
from .._text import matches
from .._tree.survey import Survey
from .._tree.walk import Names
from .moments import Moments, has_values
from .statistics import Statistics, distinct, scan

UNFILLED = "not known to be filled"
WRAPPER = "its data is in the tensors inside it"
_MAGNITUDES = "magnitudes"
_NO_FLOATS = (str, bytes, int, bool, type(None))
_MAX_COALESCED = 24 * MiB  # of indices and values; adding up repeats takes a few times that


@dataclass
class Measurement:
    """`found` is None for a tensor that has no values to measure, and then `note` says why."""

    name: str
    tensor: BaseTensor
    note: str | None = None
    found: Statistics | None = None
    pieces: list[Tensor] = field(default_factory=list)  # between them, they have its values
    zeros: int = 0  # values that are in no piece


def choose(checkpoint: Checkpoint, glob: str | None) -> tuple[dict[str, BaseTensor], list[str]]:
    """The tensors, arrays and bare storages whose names fit, and the other numbers in bulk that do.

    The tensors of a checkpoint inside a field are named under that field.
    """
    patterns = ["*" if glob is None else glob]
    every = _bulk_data(checkpoint)
    if opened_of(checkpoint).contents.shards is not None:
        # Only the shards of the chosen tensors are opened.
        every = ((n, checkpoint[n] if matches(n, patterns) else None) for n in checkpoint)
    tensors, others = {}, []
    names = Names()
    for name, value in every:
        name = names.unique(name)
        if not matches(name, patterns):
            continue
        if isinstance(value, BaseTensor):
            tensors[name] = value
        else:
            others.append(name)
    if glob is not None and not (tensors or others):
        raise unknown_name(glob, names.values, checkpoint)
    return tensors, others


def _bulk_data(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    """A value is a tensor if one can stand for its numbers."""
    budget = budget_of(checkpoint)
    waiting = deque([("", survey_of(checkpoint))])
    while waiting:
        prefix, survey = waiting.popleft()
        loose = {id(node): node for node in survey.containers if _has_loose_numbers(node)}
        table = _table_with(loose.values(), checkpoint, survey)
        unmeasured = {*loose, *map(id, unread_data(survey))}
        for row in table.rows:
            name, source = prefix + row.name, row.path.value
            if Note.EMBEDDED in row.notes:
                try:
                    inner = Survey(unpacked(source, checkpoint), budget.limits, budget=budget)
                except Error:
                    yield name, source
                else:
                    waiting.append((name + "." if name else "", inner))
            elif isinstance(source, Storage) and row.value._dtype is not source.dtype:
                yield name, source  # Its bytes may be floats.
            elif isinstance(row.value, BaseTensor) or id(source) in unmeasured:
                yield name, row.value


def _table_with(values: Iterable[Any], checkpoint: Checkpoint, survey: Survey) -> Table:
    """A table in which each of `values` has a row of its own."""
    holders = survey.holders_of(values)
    table = read_table(
        checkpoint, survey, budget_of(checkpoint), [], lambda p: id(p.value) in holders
    )
    wrap_arrays(table)
    return table


def _has_loose_numbers(node: Any) -> bool:
    """Whether it is a numpy array of objects, of which some may be or hold floats."""
    if not is_pickled_array(node) or not isinstance(node._wrapped(), list):
        return False
    return not all(type(item) in _NO_FLOATS or is_tensor_like(item) for item in node._wrapped())


def tabulate(
    checkpoint: Checkpoint, tensors: Mapping[str, BaseTensor], progress: Progress | None = None
) -> list[Measurement]:
    budget = budget_of(checkpoint)
    unfilled = {id(checkpoint[name]) for name in unfilled_names(checkpoint)}
    rows = [Measurement(name, value) for name, value in tensors.items()]
    measured = []
    for row in rows:
        row.note = UNFILLED if id(row.tensor) in unfilled else _why_no_values(row.tensor, budget)
        if row.note is None:
            with row.tensor._named_in_errors():
                row.tensor._validate(budget)
                row.note = _find_pieces(row, budget)
        if row.note in (None, _MAGNITUDES):
            measured.append(row)
    pieces = [piece for row in measured for piece in row.pieces]
    check_expansion(map(distinct, pieces), budget.limits, "the data to measure")
    results = iter(scan(pieces, Meter(progress, sum(piece.nbytes for piece in pieces))))
    for row in measured:
        whole = Moments()
        for _ in row.pieces:
            whole.add(next(results))
        if row.zeros:
            zero = 0.0 if row.tensor._dtype.kind in ("float", "complex") else 0
            whole.add(Moments(finite=1, zeros=1, low=zero, high=zero), row.zeros)
        row.found = Statistics.of(whole)
    return rows


def _why_no_values(whole: BaseTensor, budget: Budget) -> str | None:
    if isinstance(whole, WrapperTensor):
        holds_data = Survey(whole._contents(), budget.limits, budget=budget).tensor_likes
        return WRAPPER if holds_data else "only its class knows its values"
    if any(part.storage._is_empty for part in dense_parts(whole)):
        return "no data"
    if not (isinstance(whole, QuantizedTensor) or has_values(whole._dtype)):
        return "bits with no values"
    return None


def _find_pieces(row: Measurement, budget: Budget) -> str | None:
    """Gives the row's note."""
    whole = row.tensor
    if isinstance(whole, Tensor):
        row.pieces = [whole]
    elif isinstance(whole, QuantizedTensor):
        row.pieces = [as_floats(whole)]
    elif isinstance(whole, SparseTensor):
        values = _entries(whole)
        if values is None:
            return "its entries are out of order, and too many to coalesce"
        row.zeros = whole.size - values.size
        row.pieces = [_lazy(values, whole)]
    elif isinstance(whole, JaggedTensor):
        row.pieces = _charged(_jagged_runs(whole), budget)
    elif isinstance(whole, NestedTensor):
        row.pieces = _charged(_nested_runs(whole), budget)
    return _MAGNITUDES if whole._dtype.kind == "complex" else None


def _lazy(part: Part, whole: BaseTensor) -> Tensor:
    piece = part._copy() if isinstance(part, Tensor) else tensor(part)
    piece._name, piece._file = whole._name, whole._file
    return piece


def _charged(pieces: Iterator[Tensor], budget: Budget) -> list[Tensor]:
    kept = []
    for piece in pieces:
        budget.repeat(PART_COST // 8, "listing the items")
        kept.append(piece)
    return kept


def _entries(sparse: SparseTensor) -> Part | None:
    """Its values, with those at one position added up. None if that would take too much memory."""
    if sparse.layout != COO or sparse.is_coalesced or sparse.nnz < 2 or not sparse.size:
        return sparse.values
    if len(sparse.indices) and _is_ascending(sparse):
        return sparse.values
    if sparse.nbytes > _MAX_COALESCED or not sparse._dtype._has_numpy:
        return None
    index = sparse._index()
    positions = np.ravel_multi_index(index, sparse.shape[: len(sparse.indices)] or (1,))
    places, owners = np.unique(positions, return_inverse=True)
    values = read(sparse.values)
    sums = np.zeros((len(places), *values.shape[1:]), values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(sums, owners, values)
    return sums


def _is_ascending(sparse: SparseTensor) -> bool:
    rows = [window(sparse.indices, dim) for dim in range(len(sparse.indices))]
    last = -1
    for index in in_blocks(*rows):
        positions = np.ravel_multi_index(tuple(index), sparse.shape[: len(rows)])
        if (np.diff(positions, prepend=last) <= 0).any():
            return False
        last = int(positions[-1])
    return True


def _joined(spans: Iterator[tuple[int, int]]) -> Iterator[slice]:
    """(start, length) pairs as slices, with neighbours made one."""
    start = stop = 0
    for at, length in spans:
        if at != stop and length:
            yield slice(start, stop)
            start = stop = at
        stop += length
    yield slice(start, stop)


def _jagged_runs(jagged: JaggedTensor) -> Iterator[Tensor]:
    """What lies between the items is left out."""
    values, before = _lazy(jagged.values, jagged), (slice(None),) * jagged._axis
    starts = window(jagged.offsets, np.s_[:-1])
    ends = window(jagged.offsets, np.s_[1:]) if jagged.lengths is None else jagged.lengths

    def spans() -> Iterator[tuple[int, int]]:
        for start, end in in_blocks(starts, ends):
            lengths = end - start if jagged.lengths is None else end
            yield from zip(start.tolist(), lengths.tolist(), strict=True)

    for run in _joined(spans()):
        yield values._with_view(values._view.part((*before, run)))


def _nested_runs(nested: NestedTensor) -> Iterator[Tensor]:
    buffer = _lazy(nested.buffer, nested)

    def views() -> Iterator[View]:
        for block in in_blocks(nested.offsets, nested.sizes, nested.strides):
            for offset, shape, stride in zip(*(part.tolist() for part in block), strict=True):
                yield View(buffer._dtype, tuple(shape), tuple(stride), offset)

    for run in _joined((view.offset, view.size) for view in views() if view.is_contiguous):
        yield buffer._with_view(buffer._view.part(run))
    yield from (buffer._with_view(view) for view in views() if not view.is_contiguous)
