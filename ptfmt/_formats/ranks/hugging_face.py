"""The files that each rank writes through torch's `HuggingFaceStorageWriter`.

They are safetensors files of the rank's own pieces, with the offsets of those in the metadata. The
shape of a whole tensor is only what its pieces come to, and the number of ranks is not recorded.
"""

from __future__ import annotations

from ..._containers.bundle import Bundle
from ..._errors import CorruptError, located
from ..._limits import Budget
from ..._storage.view import Shape, View, checked_counts, contiguous_view
from ..._text import quote
from ..json_text import field, parse_json
from ..reading import Contents, Reading
from .agreement import name_at_rank, refuse_disagreement
from .assembler import Piece, assemble
from .files import check_last_ranks, check_present, read_rank, refuse_uncounted, unrecorded_cuts
from .names import SAFETENSORS_RANK, base_of

_OFFSETS = "DCP_SHARDING_INFO"
_NUMBERING = " (the files of rank 0 are called shard-00001-*)"


def read_safetensors_ranks(bundle: Bundle, files: list[str], reading: Reading) -> Contents:
    places = _places(files)
    count = 1 + max(rank for rank, _ in places.values())
    pieces: dict[str, list[Piece]] = {}
    part_of: dict[str, int] = {}
    writers: dict[int, set[int]] = {}  # the ranks that have each file of the model
    for file, (rank, part) in places.items():
        contents = read_rank(bundle, file, reading)
        with located(file=bundle.source(file).name):
            offsets = _saved_offsets(contents, reading.budget)
        if offsets is None:
            if len(files) == 1:
                return contents
            raise unrecorded_cuts(bundle, files)
        writers.setdefault(part, set()).add(rank)
        for name, tensor in contents.tree.items():
            pieces.setdefault(name, []).append(Piece(rank, offsets[name], tensor.shape, tensor))
            part_of[name] = part

    tree, differing = {}, {}
    for name, its_pieces in pieces.items():
        with located(tensor=name):
            whole = _least_whole(its_pieces, reading)
            _check_gaps(whole, its_pieces, count, writers[part_of[name]], part_of[name])
            versions = assemble(bundle, {piece.rank: whole for piece in its_pieces}, its_pieces)
        tree[name] = next(iter(versions.values()))
        if len(versions) > 1:
            differing[name] = versions
    refuse_uncounted(count, reading)
    refuse_disagreement(differing, reading)
    for name, versions in differing.items():
        for rank, version in versions.items():
            if tree.setdefault(name_at_rank(name, rank), version) is not version:
                raise CorruptError(f"the ranks have two values called {quote(name)}")
    return Contents(tree, "ranks", details={"files": list(places)})


def _places(files: list[str]) -> dict[str, tuple[int, int]]:
    """Each file's rank and part of the model, in that order. Neither numbering may have a gap."""
    places, totals = {}, set()
    for file in files:
        match = SAFETENSORS_RANK.fullmatch(base_of(file))
        assert match is not None
        places[file] = int(match[1]) - 1, int(match[2])
        totals.add(int(match[3]))
    if len(totals) > 1:
        raise CorruptError(
            f"its files say that the model is in {min(totals):,} and in {max(totals):,} parts, "
            "so they are from different saves"
        )
    ranks, parts = map(set, zip(*places.values(), strict=True))
    check_present(ranks, range(max(ranks) + 1), _NUMBERING)
    check_present(parts, range(1, totals.pop() + 1), " from every rank", "model file")
    return dict(sorted(places.items(), key=lambda item: item[1]))


def _saved_offsets(contents: Contents, budget: Budget) -> dict[str, Shape] | None:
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


def _least_whole(pieces: list[Piece], reading: Reading) -> View:
    first = pieces[0].open()
    if any(len(piece.sizes) != first.ndim for piece in pieces):
        raise CorruptError("the ranks disagree about its number of dimensions")
    shape = tuple(
        max(piece.offsets[axis] + piece.sizes[axis] for piece in pieces)
        for axis in range(first.ndim)
    )
    return contiguous_view(first._dtype, shape, reading.limits)


def _check_gaps(whole: View, pieces: list[Piece], count: int, writers: set[int], part: int) -> None:
    """Name the ranks that a tensor's pieces show to be missing. `writers` have its file."""
    shares = {str(piece.offsets): piece.open().size for piece in pieces if 0 not in piece.sizes}
    if sum(shares.values()) < whole.size:
        why = f" model file {part:,}, and the others leave a gap in this tensor{_NUMBERING}"
        check_present(writers, range(count), why)
        check_last_ranks(count, whole.size, shares.values(), _NUMBERING)
