"""Which elements of a distributed tensor one rank holds, worked out as torch cuts them.

This is the only shard arithmetic in ptfmt. It serves live tensors and saved ones alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import CorruptError
from .._storage.view import Shape, checked_counts
from .._text import quote

Runs = list[range]
"""The indices along one axis that a rank holds, in the order in which it holds them."""

Slices = tuple[slice, ...]

CHECKPOINTABLE_FIELDS = "global_shape", "global_offsets", "local_offsets", "local_sizes"
"""The attributes that make any tensor a `torch.distributed.checkpoint.CheckpointableTensor`."""


class MeshSplit(NamedTuple):
    """How one dimension of a device mesh divides an axis of a tensor."""

    axis: int
    ranks: int  # how many there are along that dimension
    place: int  # which of them this one is
    groups: int = 1  # A strided shard is a share of each of several groups: its split factor.


def in_cutting_order(
    cuts: dict[int, MeshSplit], shard_order: Sequence[int], strides_give_order: bool
) -> list[MeshSplit]:
    """The cuts, which are given by mesh dimension, in the order in which they were made.

    A DTensor's spec may list mesh dimensions in a `shard_order`, or spell the order by strides.
    Otherwise it is left to right.
    """
    if strides_give_order and any(cut.groups > 1 for cut in cuts.values()):
        decoded = _order_of_strides(list(cuts.values()))
        if decoded is not None:
            return decoded
    return [cuts[dim] for dim in dict.fromkeys([*shard_order, *cuts]) if dim in cuts]


def _order_of_strides(cuts: list[MeshSplit]) -> list[MeshSplit] | None:
    """FSDP2 cuts what tensor parallelism has left, though it comes first in the mesh.

    It records that as a stride: a cut in n groups was made after the later ones that make n parts.
    The two readings differ if the sizes are uneven. None means that the strides spell no order.
    """
    orders: dict[int, list[MeshSplit]] = {}
    for cut in reversed(cuts):
        order = orders.setdefault(cut.axis, [])
        parts = list(itertools.accumulate(order, lambda n, made: n * made.ranks, initial=1))
        if cut.groups not in parts:
            return None
        order.insert(parts.index(cut.groups), cut._replace(groups=1))
    return [cut for order in orders.values() for cut in order]


def held_indices(shape: Shape, cuts: Sequence[MeshSplit]) -> list[Runs]:
    """The rank's indices along each axis. Each cut divides what the earlier ones have left."""
    held = [[range(size)] for size in shape]
    for cut in cuts:
        groups = (_chunk(held[cut.axis], cut.groups, group) for group in range(cut.groups))
        held[cut.axis] = [run for runs in groups for run in _chunk(runs, cut.ranks, cut.place)]
    return held


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """One of `count` chunks, cut as by `torch.chunk`: the last ones may be short or empty."""
    length = -(-sum(map(len, runs)) // count)
    start, stop = number * length, (number + 1) * length
    chunk = []
    for run in runs:
        chunk.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in chunk if run]


def local_shape(held: list[Runs]) -> Shape:
    return tuple(sum(map(len, runs)) for runs in held)


def held_boxes(held: list[Runs]) -> Iterator[tuple[Slices, Slices]]:
    """Each box that the rank holds, as an index into the whole and one into its local tensor."""
    for pairs in itertools.product(*map(_slices, held)):
        yield tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def _slices(runs: Runs) -> list[tuple[slice, slice]]:
    pairs, done = [], 0
    for run in runs:
        pairs.append((slice(run.start, run.stop), slice(done, done + len(run))))
        done += len(run)
    return pairs


def checkpointable_boxes(fields: Mapping[str, Any], local: Shape) -> list[tuple[Slices, Slices]]:
    """`held_boxes` for a `CheckpointableTensor`, which lists them. The rest of it is padding."""
    shape, *lists = (fields[name] for name in CHECKPOINTABLE_FIELDS)
    if not all(isinstance(each, (tuple, list)) and len(each) == len(lists[0]) for each in lists):
        raise CorruptError("its global_offsets, local_offsets and local_sizes do not pair up")
    whole = checked_counts(shape, "global_shape")
    return [
        (_box(in_whole, sizes, whole), _box(in_local, sizes, local))
        for in_whole, in_local, sizes in zip(*lists, strict=True)
    ]


def _box(offsets: Any, sizes: Any, shape: Shape) -> Slices:
    offsets = checked_counts(offsets, "offset of a shard")
    sizes = checked_counts(sizes, "size of a shard")
    if not is_inside(offsets, sizes, shape):
        raise CorruptError(
            f"its shard of {quote(sizes)} at {quote(offsets)} is not inside {quote(shape)}"
        )
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def is_inside(offsets: Shape, sizes: Shape, shape: Shape) -> bool:
    if not len(offsets) == len(sizes) == len(shape):
        return False
    return all(low + size <= end for low, size, end in zip(offsets, sizes, shape, strict=True))
