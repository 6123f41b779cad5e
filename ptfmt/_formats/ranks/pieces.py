"""Where the data that one rank saved lies in the whole tensor, and putting such pieces together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._containers.bundle import Bundle
from ..._errors import CorruptError, UnsupportedError
from ..._limits import Budget, Steps
from ..._opaque import SHARDED_TENSOR, Opaque
from ..._storage.storage import Storage
from ..._storage.view import Shape, View, checked_counts
from ..._tensors.chunks import Chunk, covers_exactly_once, join_tensors
from ..._tensors.dense import Tensor
from ..._tensors.dtensor import DTensor
from ..._tensors.wrapper import WrapperTensor
from ..._text import quote


class Piece(NamedTuple):
    offsets: Shape
    tensor: Tensor


class Membership(NamedTuple):
    """What a distributed tensor records of the processes that held it."""

    rank: int | None
    ranks: Sequence[int]


def is_distributed(value: Any) -> bool:
    return type(value) is DTensor or is_sharded(value)


def is_sharded(value: Any) -> bool:
    return type(value) is WrapperTensor and value.subclass == SHARDED_TENSOR


def is_unreduced(value: Any) -> bool:
    """Whether it is a DTensor that the ranks had yet to sum, or to combine in some other way."""
    if type(value) is not DTensor:
        return False
    spread = zip(value.placements, _mesh_shape(value), strict=False)
    return any(placement.kind == "partial" and count > 1 for placement, count in spread)


def assemble(bundle: Bundle, whole: View, pieces: Sequence[Piece]) -> Storage:
    """A storage of `whole`, which the pieces must cover exactly once."""
    budget = bundle.inputs.budget
    budget.work(Steps.RANK_PIECE * (1 + len(pieces)), "assembling the tensors")
    budget.expand(whole.nbytes, "assembling the tensors")
    for offsets, tensor in pieces:
        if tensor._dtype is not whole.dtype:
            raise CorruptError(f"it is {whole.dtype.name}, but a part is {tensor.torch_dtype}")
        if not is_inside(offsets, tensor.shape, whole.shape):
            raise CorruptError(f"its part at {quote(offsets)} lies outside {quote(whole.shape)}")
    chunks = [Chunk(offsets, t.shape, t._copy) for offsets, t in pieces if t.size]
    if not covers_exactly_once(whole.shape, chunks):
        held = sum(tensor.size for _, tensor in pieces)
        fault = "leave a gap in" if held < whole.size else "overlap in"
        raise CorruptError(
            f"the ranks' parts {fault} its shape {quote(whole.shape)}: they have {held:,} "
            f"elements for its {whole.size:,}",
            advice="check that the folder has every file of one save, and none of another",
        )
    return join_tensors(whole, pieces, bundle.name, budget.limits)


def is_inside(offsets: Shape, sizes: Shape, shape: Shape) -> bool:
    if not len(offsets) == len(sizes) == len(shape):
        return False
    return all(low + size <= end for low, size, end in zip(offsets, sizes, shape, strict=True))


def pieces_of(tensor: Any, budget: Budget) -> list[Piece]:
    """The parts of a distributed tensor that its file has, without the empty ones."""
    pieces = _dtensor_pieces(tensor, budget) if type(tensor) is DTensor else _shards(tensor, budget)
    return [piece for piece in pieces if piece.tensor.size]


def membership(tensor: Any) -> Membership:
    return _mesh_membership(tensor) if type(tensor) is DTensor else _group_membership(tensor)


def _fields(value: Any) -> Any:
    return value._fields() if type(value) is Opaque else {}


def _dense(value: Any) -> Tensor:
    if type(value) is not Tensor:
        raise UnsupportedError(f"its part is {quote(value)}, and only dense ones can be joined")
    return value


# ShardedTensor, whose state is its shards, the whole's metadata, its process group and more.


def _state(tensor: WrapperTensor) -> tuple[Any, ...]:
    state = tensor.state
    if type(state) is not tuple or len(state) < 3 or type(state[0]) is not list:
        raise CorruptError(f"this ShardedTensor has {quote(state)} as its state")
    return state


def _shards(tensor: WrapperTensor, budget: Budget) -> list[Piece]:
    pieces = []
    for shard in map(_fields, _state(tensor)[0]):
        budget.work(Steps.RANK_PIECE, "assembling the tensors")
        place = _fields(shard.get("metadata"))
        offsets = checked_counts(place.get("shard_offsets"), "list of offsets")
        sizes = checked_counts(place.get("shard_sizes"), "shape")
        local = _dense(shard.get("tensor"))
        if local.shape != sizes and (local.size or math.prod(sizes)):
            raise CorruptError(f"its shard should be {quote(sizes)}, but is {quote(local.shape)}")
        pieces.append(Piece(offsets, local))
    return pieces


def _group_membership(tensor: WrapperTensor) -> Membership:
    group = _fields(_state(tensor)[2])
    counts = [group.get(key) for key in ("global_rank", "local_world_size", "global_world_size")]
    rank, group_size, world_size = checked_counts(counts, "process group")
    return Membership(rank, range(world_size if group_size == world_size else 0))


# DTensor


def _spec(tensor: DTensor) -> Any:
    return _fields(tensor.attrs.get("_spec"))


def _mesh_shape(tensor: DTensor) -> Shape:
    """torch has kept a mesh as a tensor of ranks, as one layout, and as a layout for each axis."""
    mesh = _fields(_spec(tensor).get("mesh"))
    if type(mesh.get("mesh")) is Tensor:
        return tuple(mesh["mesh"].shape)
    layout = _fields(mesh.get("_layout"))
    axes = layout.get("axes", layout.get("shape"))
    if type(axes) is not tuple or len(axes) > 64:
        raise UnsupportedError("its device mesh is of a form that ptfmt does not know")
    sizes = [_fields(axis).get("shape", axis) for axis in axes]
    factors = [size if type(size) is tuple else (size,) for size in sizes]
    return tuple(math.prod(checked_counts(each, "mesh's shape")) for each in factors)


def _mesh_membership(tensor: DTensor) -> Membership:
    mesh = _fields(_spec(tensor).get("mesh"))
    ranks = mesh.get("_flatten_rank_map", mesh.get("_flatten_mesh_list"))
    if type(ranks) is not tuple or not {int}.issuperset(map(type, ranks)):
        ranks = ()
    if ranks and not 0 <= min(ranks) <= max(ranks) < 1 << 63:
        raise CorruptError("its device mesh has a rank that no process has")
    if "_rank" in mesh:
        return Membership(checked_counts([mesh["_rank"]], "rank")[0], ranks)
    shape = _mesh_shape(tensor)
    if tensor.coordinate is None or len(ranks) != math.prod(shape):
        return Membership(None, ranks)
    position = 0
    for count, index in zip(shape, _coordinate(tensor, shape), strict=True):
        position = position * count + index
    return Membership(ranks[position], ranks)


def _coordinate(tensor: DTensor, shape: Shape) -> Shape:
    place = checked_counts(tensor.coordinate, "place in the mesh")
    if len(tensor.placements) != len(shape) or not is_inside(place, (1,) * len(place), shape):
        raise CorruptError(f"its place or placements do not fit a mesh of {quote(shape)}")
    return place


def _dtensor_pieces(tensor: DTensor, budget: Budget) -> list[Piece]:
    if tensor.coordinate is None:
        return []
    held = _held_indices(tensor, budget)
    shape = tuple(sum(map(len, runs)) for runs in held)
    local = _dense(tensor.local)
    if not (local.size or math.prod(shape)):
        return []
    if local.shape != shape:
        raise CorruptError(
            f"its placements give this rank a part of {quote(shape)}, but it has one of "
            f"{quote(local.shape)}"
        )
    budget.work(Steps.RANK_PIECE * math.prod(map(len, held)), "assembling the tensors")
    pieces = []
    for corner in itertools.product(*map(_with_local_slices, held)):
        view = local._view.part((*(in_local for _, in_local in corner), ...))
        pieces.append(Piece(tuple(start for start, _ in corner), local._with_view(view)))
    return pieces


def _with_local_slices(runs: list[range]) -> list[tuple[int, slice]]:
    """Where each run starts in the whole, and where it lies in the rank's own tensor."""
    ends = itertools.accumulate(map(len, runs))
    return [(run.start, slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)]


def _held_indices(tensor: DTensor, budget: Budget) -> list[list[range]]:
    """For each axis, the runs of indices that the rank has. Each placement cuts what is left."""
    counts = _mesh_shape(tensor)
    place = _coordinate(tensor, counts)
    _check_shard_order(tensor)
    held = [[range(size)] for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.kind in ("replicate", "partial"):
            continue
        if placement.kind not in ("shard", "strided_shard"):
            raise UnsupportedError(f"ptfmt does not know its placement {quote(placement.kind)}")
        dim = placement.dim
        if dim is None or not -tensor.ndim <= dim < tensor.ndim:
            raise CorruptError(f"it is cut along {quote(dim)}, which is not one of its dimensions")
        fields = _fields(_spec(tensor)["placements"][axis])
        groups = fields.get("split_factor", fields.get("_split_factor"))
        if placement.kind == "shard":
            groups = 1
        if type(groups) is not int or not 0 < groups < 1 << 63:
            raise CorruptError(f"its split factor is {quote(groups)}")
        budget.work(Steps.RANK_PIECE * groups * (1 + len(held[dim])), "assembling the tensors")
        # A strided shard is a share of each of several groups, where a plain one has one group.
        runs = []
        for group in range(groups):
            runs += _chunk(_chunk(held[dim], groups, group), counts[axis], place[axis])
        held[dim] = runs
    return held


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """One of `count` chunks, cut as `torch.chunk` does, so that the last may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, stop = index * size, (index + 1) * size
    kept = []
    for run in runs:
        kept.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in kept if run]


def _check_shard_order(tensor: DTensor) -> None:
    order = _spec(tensor).get("shard_order")
    if type(order) is not tuple:
        return
    for entry in order[: tensor.ndim]:
        if type(entry) is Opaque and len(entry.args) == 2:
            axes = checked_counts(entry.args[1], "order of shards")
            if list(axes) != sorted(axes):
                raise UnsupportedError("it was not cut in the order of its mesh's dimensions")
