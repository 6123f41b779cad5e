"""From the pieces that ranks hold of a tensor to the whole, for every kind of folder.

A reader says what each rank holds, and where that lies in the whole. Ranks may hold replicas, so
the pieces are first sorted into copies of the tensor. Copies that agree count as one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..._containers.bundle import Bundle
from ..._errors import CorruptError, UnsupportedError
from ..._limits import Budget, Steps
from ..._storage.view import Shape, View
from ..._tensors.base import BaseTensor, kind_of
from ..._tensors.chunks import Chunk, covers_exactly_once, join_chunks, join_tensors
from ..._tensors.dense import Tensor
from ..._tensors.placements import is_inside
from ..._text import quote
from .agreement import same_value

_ONE_SAVE = "check that the folder has every file of one save, and none of another"


class Piece(NamedTuple):
    """A box of a tensor, as one rank holds it."""

    rank: int
    offsets: Shape
    sizes: Shape
    source: Tensor | Callable[[], Any]  # A function opens the tensor, when that is first needed.

    def open(self) -> Any:
        return self.source if isinstance(self.source, Tensor) else self.source()


class _Replica(NamedTuple):
    rank: int  # the first that has a part in it
    whole: View
    pieces: dict[str, Piece]  # by their places as text, whose hashes a file cannot choose


def assemble(
    bundle: Bundle, wholes: Mapping[int, View], pieces: Iterable[Piece], *, lazy: bool = False
) -> dict[int, Tensor]:
    """The tensor under its first rank, or if its copies differ, each under its own first rank.

    `wholes` has the dtype and shape that each rank gives it. That and `pieces` are in rank order.
    With `lazy`, no piece but a replica is opened, and a gap raises only when the tensor is read.
    """
    copies = _copies(wholes, pieces)
    if all(_repeats(copy, copies[0], bundle.inputs.budget) for copy in copies[1:]):
        del copies[1:]
    return _joined(bundle, copies, lazy)


def assemble_terms(
    bundle: Bundle, wholes: Mapping[int, View], pieces: Iterable[Piece]
) -> dict[int, Tensor]:
    """`assemble`, for copies that were yet to be summed, and so all count even if they agree."""
    return _joined(bundle, _copies(wholes, pieces), lazy=False)


def _copies(wholes: Mapping[int, View], pieces: Iterable[Piece]) -> list[_Replica]:
    """The first rank to hold a box gives it to the first copy, and the next to the second."""
    forms = {rank: f"{whole.dtype.name} {whole.shape}" for rank, whole in wholes.items()}
    copies: dict[tuple[str, int], _Replica] = {}
    for rank, form in forms.items():
        copies.setdefault((form, 0), _Replica(rank, wholes[rank], {}))
    holders: Counter[tuple[str, str]] = Counter()
    for piece in pieces:
        if 0 in piece.sizes:
            continue
        form, place = forms[piece.rank], f"{piece.offsets} {piece.sizes}"
        key = form, holders[form, place]
        if key not in copies:
            copies[key] = _Replica(piece.rank, wholes[piece.rank], {})
        copies[key].pieces[place] = piece
        holders[form, place] += 1
    return list(copies.values())


def _repeats(copy: _Replica, first: _Replica, budget: Budget) -> bool:
    """Whether `copy` has nothing but what `first` has."""
    if copy.whole != first.whole:
        return False
    pairs = ((first.pieces[place], piece) for place, piece in copy.pieces.items())
    return all(same_value(ours.open(), theirs.open(), budget) for ours, theirs in pairs)


def _joined(bundle: Bundle, copies: list[_Replica], lazy: bool) -> dict[int, Tensor]:
    if len({copy.rank for copy in copies}) < len(copies):
        raise CorruptError("the ranks' parts of it overlap, and differ", advice=_ONE_SAVE)
    join_copy = _join_lazily if lazy else join
    return {copy.rank: join_copy(bundle, copy.whole, [*copy.pieces.values()]) for copy in copies}


def join(bundle: Bundle, whole: View, pieces: Sequence[Piece]) -> Tensor:
    """One copy of a tensor, from pieces that must cover it exactly once."""
    budget = bundle.inputs.budget
    budget.work(Steps.RANK_PIECE * (1 + len(pieces)), "assembling the tensors")
    budget.expand(whole.nbytes, "assembling the tensors")
    placed = [(piece.offsets, piece.open()) for piece in pieces]
    for _, tensor in placed:
        if tensor._dtype is not whole.dtype:
            raise CorruptError(f"it is {whole.dtype.name}, but a part is {tensor.torch_dtype}")
    if not covers_exactly_once(whole.shape, _chunks(whole, pieces)):
        held = sum(math.prod(piece.sizes) for piece in pieces)
        fault = "leave a gap in" if held < whole.size else "overlap in"
        raise CorruptError(
            f"the ranks' parts {fault} its shape {quote(whole.shape)}: they have {held:,} "
            f"elements for its {whole.size:,}",
            advice=_ONE_SAVE,
        )
    return Tensor(join_tensors(whole, placed, bundle.name, budget.limits), whole)


def _join_lazily(bundle: Bundle, whole: View, pieces: Sequence[Piece]) -> Tensor:
    chunks, limits = _chunks(whole, pieces), bundle.inputs.limits
    return Tensor(join_chunks(whole, chunks, bundle.name, limits, remote=bundle.remote), whole)


def _chunks(whole: View, pieces: Sequence[Piece]) -> list[Chunk]:
    chunks = []
    for piece in pieces:
        if not is_inside(piece.offsets, piece.sizes, whole.shape):
            place = quote(piece.offsets)
            raise CorruptError(f"its part at {place} lies outside {quote(whole.shape)}")
        if 0 not in piece.sizes:
            chunks.append(Chunk(piece.offsets, piece.sizes, partial(_open_dense, piece)))
    return chunks


def _open_dense(piece: Piece) -> Any:
    tensor = piece.open()
    if isinstance(tensor, BaseTensor) and not isinstance(tensor, Tensor):
        raise not_dense(tensor)
    return tensor


def not_dense(part: BaseTensor) -> UnsupportedError:
    what = f"a {kind_of(part)} tensor" if part.subclass is None else f"a {quote(part.subclass)}"
    return UnsupportedError(
        f"it was saved as {what}, and only dense tensors can be joined",
        advice="read the other tensors by name, or load it with torch and save plain tensors",
    )
