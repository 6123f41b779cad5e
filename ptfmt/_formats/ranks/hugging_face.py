"""Files in Hugging Face's layout that have no index.

torch's `HuggingFaceStorageWriter` has each rank write safetensors files of its own pieces, with
their offsets in the metadata. The shape of a whole tensor is only what its pieces come to.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from ..._containers.bundle import Bundle
from ..._containers.training_folders import MODEL_SHARD, SAFETENSORS_RANK, FileSet, base_of
from ..._errors import CorruptError, located
from ..._limits import Budget
from ..._storage.view import Shape, View, checked_counts, contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._text import quote
from ..json_text import field, parse_json
from ..reading import Contents, Reading
from .agreement import same_tensor
from .files import check_last_ranks, check_present, read_rank, unrecorded_cuts
from .pieces import Piece, assemble

_OFFSETS = "DCP_SHARDING_INFO"
_NUMBERING = " (the files of rank 0 are called shard-00001-*)"


def saved_offsets(contents: Contents, budget: Budget) -> dict[str, Shape] | None:
    """Where each tensor of a file lies in its whole, or None if the file does not say."""
    if contents.format != "safetensors" or _OFFSETS not in contents.details["metadata"]:
        return None
    table = parse_json(contents.details["metadata"][_OFFSETS], _OFFSETS, budget)
    offsets = {}
    for name, tensor in contents.tree.items():
        with located(tensor=name):
            listed = field(field(table, name, dict), "saved_offsets", list)
            offsets[name] = checked_counts(listed, "list of offsets", budget.limits)
            if len(listed) != tensor.ndim:
                raise CorruptError(f"its offsets {quote(listed)} do not fit its shape")
    return offsets


def read_safetensors_ranks(bundle: Bundle, found: FileSet, reading: Reading) -> Contents:
    files = sorted(found.files)
    shards, parts, totals = zip(*_numbers(SAFETENSORS_RANK, files), strict=True)
    if len(set(totals)) > 1:
        raise CorruptError(
            f"its files say that the model is in {min(totals):,} and in {max(totals):,} parts, "
            "so they are from different saves"
        )
    last_shard = max(shards)
    pieces: dict[str, list[Piece]] = {}
    last_pieces: dict[str, Piece] = {}
    part_of: dict[str, int] = {}
    for file, shard, part in zip(files, shards, parts, strict=True):
        contents = read_rank(bundle, file, reading)
        with located(file=bundle.source(file).name):
            offsets = saved_offsets(contents, reading.budget)
        if offsets is None:
            if len(files) == 1:
                return contents
            raise unrecorded_cuts(bundle, files)
        for name, tensor in contents.tree.items():
            pieces.setdefault(name, []).append(Piece(offsets[name], tensor))
            part_of[name] = part
            if shard == last_shard:
                last_pieces[name] = pieces[name][-1]

    check_present({shard - 1 for shard in shards}, range(last_shard), _NUMBERING)
    check_present(set(parts), range(1, max(totals) + 1), " from every rank", "model file")
    writers: dict[int, set[int]] = {}  # the ranks that have each file of the model
    for shard, part in zip(shards, parts, strict=True):
        writers.setdefault(part, set()).add(shard - 1)
    tree = {}
    for name, its_pieces in pieces.items():
        with located(tensor=name):
            whole, distinct = _layout(bundle, its_pieces)
            _check_ranks(whole, distinct, last_shard, writers[part_of[name]], part_of[name])
            tree[name] = Tensor(assemble(bundle, whole, distinct), whole)
    if len(files) > 1:
        contents = Contents(tree, "ranks", details={"files": files})
    doubt = (
        f"these files record neither the number of ranks nor the whole shapes. {last_shard:,} "
        f"{'was' if last_shard == 1 else 'were'} found here: if the run had more, tensors are "
        "missing or lack their last parts"
    )
    if any(_is_last_cut(piece, last_shard) for piece in last_pieces.values()):
        contents.remarks.append(doubt)
    else:
        contents.warnings.append(doubt)
    absent = _first_absent(set(zip(shards, parts, strict=True)), last_shard, totals[0])
    if absent is not None:
        contents.warnings.append(
            f"there is no {quote(absent)}. Unless that rank had nothing to write there, tensors "
            "are missing or lack their last parts"
        )
    return contents


def _is_last_cut(piece: Piece, ranks: int) -> bool:
    """Whether the last rank's piece is short in a way that no larger number of ranks gives.

    An axis is cut as `torch.chunk` does. A full piece might be followed by any number of others.
    """
    for offset, size in zip(piece.offsets, piece.tensor.shape, strict=True):
        if offset and size and ranks > 1:
            length = offset + size
            step, next_step = -(-length // ranks), -(-length // (ranks + 1))
            if offset == step * (ranks - 1) and next_step < step and size < step:
                return True
    return False


def _first_absent(present: set[tuple[int, int]], shards: int, parts: int) -> str | None:
    """A rank writes no file for a part of which it has nothing, so an absence proves no loss."""
    for shard, part in itertools.product(range(1, shards + 1), range(1, parts + 1)):
        if (shard, part) not in present:
            return f"shard-{shard:05}-model-{part:05}-of-{parts:05}.safetensors"
    return None


def _numbers(pattern: re.Pattern[str], files: Iterable[str]) -> list[tuple[int, ...]]:
    matches = (pattern.fullmatch(base_of(file)) for file in files)
    return [tuple(map(int, match.groups())) for match in matches if match]


def _layout(bundle: Bundle, pieces: list[Piece]) -> tuple[View, list[Piece]]:
    """The least whole that holds the pieces, and one of each that is not empty."""
    first = pieces[0].tensor
    if any(tensor.ndim != first.ndim for _, tensor in pieces):
        raise CorruptError("the ranks disagree about its number of dimensions")
    shape = tuple(
        max(offsets[axis] + tensor.shape[axis] for offsets, tensor in pieces)
        for axis in range(first.ndim)
    )
    # torch writes a replicated piece once, unless its planner was told otherwise.
    distinct: dict[str, Piece] = {}
    for piece in pieces:
        if not piece.tensor.size:
            continue
        known = distinct.setdefault(str(piece.offsets), piece)
        if known is not piece and not same_tensor(known.tensor, piece.tensor, bundle.inputs.budget):
            raise CorruptError(f"two ranks' parts overlap at {quote(piece.offsets)}, and differ")
    return contiguous_view(first._dtype, shape, bundle.inputs.limits), list(distinct.values())


def _check_ranks(
    whole: View, pieces: list[Piece], ranks: int, writers: set[int], part: int
) -> None:
    """Name the ranks that a tensor's pieces show to be missing. `writers` have its file."""
    shares = [piece.tensor.size for piece in pieces]
    if sum(shares) < whole.size or _awaits_last(pieces, ranks):
        why = f" model file {part:,}, and the others leave a gap in this tensor{_NUMBERING}"
        check_present(writers, range(ranks), why)
    check_last_ranks(ranks, whole.size, shares, _NUMBERING)


def _awaits_last(pieces: list[Piece], ranks: int) -> bool:
    """Whether all ranks but one have equal pieces, too long to leave nothing for the last."""
    if ranks < 3 or len(pieces) != ranks - 1 or len({p.tensor.shape for p in pieces}) > 1:
        return False
    offsets, tensor = max(pieces, key=lambda piece: piece.offsets)
    cuts = zip(offsets, tensor.shape, strict=True)
    return any(size >= ranks and offset == size * (ranks - 2) for offset, size in cuts)


def read_shards(bundle: Bundle, found: FileSet, reading: Reading) -> Contents:
    """A Trainer's model whose index is not there. The names say how many shards it has."""
    numbers, totals = zip(*_numbers(MODEL_SHARD, found.files), strict=True)
    check_present(set(numbers), range(1, max(totals) + 1), noun="shard")
    if len(found.files) == 1:
        return read_rank(bundle, found.files[0], reading)
    tensors: dict[str, BaseTensor] = {}
    for file in found.files:
        tree = read_rank(bundle, file, reading).tree
        if not isinstance(tree, dict):
            raise CorruptError(f"the shard {quote(file)} is not a table of tensors")
        for name, tensor in tree.items():
            if name in tensors:
                raise CorruptError(f"{quote(name)} is in two shards, and there is no index")
            tensors[name] = tensor
    return Contents(tensors, "ranks", details={"files": found.files})
