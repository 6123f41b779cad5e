"""What a saved DTensor, ShardedTensor or CheckpointableTensor says of its rank and its place."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..._errors import CorruptError, UnsupportedError
from ..._limits import Budget, Steps
from ..._opaque import SHARDED_TENSOR, Opaque, fields_of
from ..._storage.view import Shape, checked_counts
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._tensors.dtensor import DTensor
from ..._tensors.placements import (
    CHECKPOINTABLE_FIELDS,
    MeshSplit,
    Slices,
    checkpointable_boxes,
    held_boxes,
    held_indices,
    in_cutting_order,
    is_inside,
    local_shape,
)
from ..._tensors.wrapper import WrapperTensor
from ..._text import quote
from .assembler import Piece, not_dense


class Membership(NamedTuple):
    """What a distributed tensor records of the processes that held it."""

    rank: int | None
    ranks: Sequence[int]  # These held it between them, as far as it says.
    world_size: int  # how many processes it knows of


def is_distributed(value: Any) -> bool:
    return type(value) is DTensor or is_sharded(value) or _is_checkpointable(value)


def _is_checkpointable(value: Any) -> bool:
    attrs = value._attrs if type(value) is Tensor else None
    return attrs is not None and all(name in attrs for name in CHECKPOINTABLE_FIELDS)


def whole_shape(tensor: Any) -> Shape:
    if _is_checkpointable(tensor):
        return checked_counts(tensor.attrs["global_shape"], "global_shape")
    return tuple(tensor.shape)


def is_sharded(value: Any) -> bool:
    return type(value) is WrapperTensor and value.subclass == SHARDED_TENSOR


def is_unreduced(value: Any) -> bool:
    """Whether it is a DTensor that the ranks had yet to sum, or to combine in some other way."""
    if type(value) is not DTensor:
        return False
    spread = zip(value.placements, _mesh_shape(value), strict=False)
    return any(placement.kind == "partial" and count > 1 for placement, count in spread)


def pieces_of(tensor: Any, rank: int, budget: Budget) -> list[Piece]:
    """The parts of a distributed tensor that its file has, without the empty ones."""
    if type(tensor) is DTensor:
        parts = _dtensor_parts(tensor, budget)
    elif is_sharded(tensor):
        parts = _shards(tensor, budget)
    else:
        parts = _checkpointable_parts(tensor, budget)
    return [Piece(rank, offsets, part.shape, part) for offsets, part in parts if part.size]


def membership(tensor: Any) -> Membership:
    if type(tensor) is DTensor:
        return _mesh_membership(tensor)
    return _group_membership(tensor) if is_sharded(tensor) else Membership(None, (), 0)


def _parts_at(local: Tensor, boxes: Iterable[tuple[Slices, Slices]]) -> list[tuple[Shape, Tensor]]:
    parts = []
    for in_whole, in_local in boxes:
        offsets = tuple(span.start for span in in_whole)
        parts.append((offsets, local._with_view(local._view.part((*in_local, ...)))))
    return parts


def _dense(value: Any) -> Tensor:
    if type(value) is Tensor:
        return value
    if isinstance(value, BaseTensor):
        raise not_dense(value)
    raise UnsupportedError(f"its part is {quote(value)}, and only dense ones can be joined")


def _checkpointable_parts(tensor: Tensor, budget: Budget) -> list[tuple[Shape, Tensor]]:
    boxes = checkpointable_boxes(tensor.attrs, tensor.shape)
    budget.work(Steps.RANK_PIECE * len(boxes), "assembling the tensors")
    buffer = tensor._copy()
    buffer._attrs = None  # They would be untrue of a part.
    return _parts_at(buffer, boxes)


# ShardedTensor, whose state is its shards, the whole's metadata, its process group and more.


def _state(tensor: WrapperTensor) -> tuple[Any, ...]:
    state = tensor.state
    if type(state) is not tuple or len(state) < 3 or type(state[0]) is not list:
        raise CorruptError(f"this ShardedTensor has {quote(state)} as its state")
    return state


def _shards(tensor: WrapperTensor, budget: Budget) -> list[tuple[Shape, Tensor]]:
    parts = []
    for shard in map(fields_of, _state(tensor)[0]):
        budget.work(Steps.RANK_PIECE, "assembling the tensors")
        place = fields_of(shard.get("metadata"))
        offsets = checked_counts(place.get("shard_offsets"), "list of offsets")
        sizes = checked_counts(place.get("shard_sizes"), "shape")
        local = _dense(shard.get("tensor"))
        if local.shape != sizes and (local.size or math.prod(sizes)):
            raise CorruptError(f"its shard should be {quote(sizes)}, but is {quote(local.shape)}")
        parts.append((offsets, local))
    return parts


def _group_membership(tensor: WrapperTensor) -> Membership:
    group = fields_of(_state(tensor)[2])
    counts = [group.get(key) for key in ("global_rank", "local_world_size", "global_world_size")]
    rank, group_size, world_size = checked_counts(counts, "process group")
    return Membership(rank, range(world_size if group_size == world_size else 0), world_size)


# DTensor


def _spec(tensor: DTensor) -> Any:
    return fields_of(tensor.attrs.get("_spec"))


def _mesh_shape(tensor: DTensor) -> Shape:
    """torch has kept a mesh as a tensor of ranks, as one layout, and as a layout for each axis."""
    mesh = fields_of(_spec(tensor).get("mesh"))
    if type(mesh.get("mesh")) is Tensor:
        return tuple(mesh["mesh"].shape)
    layout = fields_of(mesh.get("_layout"))
    axes = layout.get("axes", layout.get("shape"))
    if type(axes) is not tuple or len(axes) > 64:
        raise UnsupportedError("its device mesh is of a form that ptfmt does not know")
    sizes = [fields_of(axis).get("shape", axis) for axis in axes]
    factors = [size if type(size) is tuple else (size,) for size in sizes]
    return tuple(math.prod(checked_counts(each, "mesh's shape")) for each in factors)


def _mesh_membership(tensor: DTensor) -> Membership:
    mesh = fields_of(_spec(tensor).get("mesh"))
    ranks = mesh.get("_flatten_rank_map", mesh.get("_flatten_mesh_list"))
    if type(ranks) is not tuple or not {int}.issuperset(map(type, ranks)):
        ranks = ()
    if ranks and not 0 <= min(ranks) <= max(ranks) < 1 << 63:
        raise CorruptError("its device mesh has a rank that no process has")
    if "_rank" in mesh:
        return Membership(checked_counts([mesh["_rank"]], "rank")[0], ranks, len(ranks))
    shape = _mesh_shape(tensor)
    if tensor.coordinate is None or len(ranks) != math.prod(shape):
        return Membership(None, ranks, len(ranks))
    position = 0
    for count, index in zip(shape, _coordinate(tensor, shape), strict=True):
        position = position * count + index
    return Membership(ranks[position], ranks, len(ranks))


def _coordinate(tensor: DTensor, shape: Shape) -> Shape:
    place = checked_counts(tensor.coordinate, "place in the mesh")
    if len(tensor.placements) != len(shape) or not is_inside(place, (1,) * len(place), shape):
        raise CorruptError(f"its place or placements do not fit a mesh of {quote(shape)}")
    return place


def _dtensor_parts(tensor: DTensor, budget: Budget) -> list[tuple[Shape, Tensor]]:
    if tensor.coordinate is None:
        return []
    cuts = _cuts(tensor)
    runs = math.prod(cut.groups for cut in cuts)  # There can be no more than this.
    budget.work(Steps.RANK_PIECE * runs * (1 + len(cuts)), "assembling the tensors")
    held = held_indices(tensor.shape, cuts)
    shape, local = local_shape(held), _dense(tensor.local)
    if not (local.size or math.prod(shape)):
        return []
    if local.shape != shape:
        raise CorruptError(
            f"its placements give this rank a part of {quote(shape)}, but it has one of "
            f"{quote(local.shape)}"
        )
    return _parts_at(local, held_boxes(held))


def _cuts(tensor: DTensor) -> list[MeshSplit]:
    spec, counts = _spec(tensor), _mesh_shape(tensor)
    place = _coordinate(tensor, counts)
    cuts = {}
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.kind in ("replicate", "partial"):
            continue
        if placement.kind not in ("shard", "strided_shard"):
            raise UnsupportedError(f"ptfmt does not know its placement {quote(placement.kind)}")
        dim = placement.dim
        if dim is None or not -tensor.ndim <= dim < tensor.ndim:
            raise CorruptError(f"it is cut along {quote(dim)}, which is not one of its dimensions")
        groups = 1 if placement.kind == "shard" else _split_factor(spec["placements"][mesh_dim])
        cuts[mesh_dim] = MeshSplit(dim % tensor.ndim, counts[mesh_dim], place[mesh_dim], groups)
    # Before torch had this field, only FSDP2 made strided shards.
    strides_give_order = spec.get("use_strided_shard_as_shard_order") is not False
    return in_cutting_order(cuts, _shard_order(tensor), strides_give_order)


def _split_factor(placement: Any) -> int:
    fields = fields_of(placement)
    groups = fields.get("split_factor", fields.get("_split_factor"))
    if type(groups) is not int or not 0 < groups < 1 << 63:
        raise CorruptError(f"its split factor is {quote(groups)}")
    return groups


def _shard_order(tensor: DTensor) -> list[int]:
    entries = _spec(tensor).get("shard_order")
    order: list[int] = []
    for entry in entries[: tensor.ndim] if type(entries) is tuple else ():
        if type(entry) is Opaque and len(Opaque.args(entry)) == 2:
            order += checked_counts(Opaque.args(entry)[1], "order of shards")
    return order
