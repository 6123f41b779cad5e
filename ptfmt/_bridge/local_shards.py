"""Where the values of a torch tensor belong in the whole, which for a DTensor is this rank's part.

It is worked out from the mesh and the placements alone, so no rank waits for another.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._errors import NoDataError, UnsupportedError
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.placements import (
    CHECKPOINTABLE_FIELDS,
    Cut,
    Runs,
    Slices,
    checkpointable_boxes,
    held_boxes,
    held_indices,
    in_cutting_order,
    local_shape,
)
from .._text import quote
from . import loaded_torch
from .incoming import Importer, is_checkpointable, is_dtensor, is_fake, subclass_refusal
from .translating import torch_errors


class Shard(NamedTuple):
    box: tuple[slice, ...]  # an index into the whole
    values: Tensor


def plain_values(tensor: Any) -> BaseTensor:
    """The values of a torch tensor that is not a DTensor, with no copy."""
    torch = loaded_torch()
    with torch_errors():
        if is_fake(tensor) or tensor.is_meta:
            raise NoDataError("the values are a meta or fake tensor, which has no data")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise subclass_refusal(tensor)
            tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
        return Importer(torch)._values(tensor)


def shards_of(tensor: Any) -> list[Shard]:
    """The boxes of a torch tensor that this process has. An ordinary tensor is one box."""
    if is_checkpointable(tensor):
        buffer = _dense(tensor)
        fields = {name: getattr(tensor, name) for name in CHECKPOINTABLE_FIELDS}
        return _shards(buffer, checkpointable_boxes(fields, buffer.shape))
    if not is_dtensor(tensor):
        return [Shard((), _dense(tensor))]
    with torch_errors():
        axes = _axes_of(tensor)
        if axes is None:
            return []
        with loaded_torch().no_grad():
            local = tensor.to_local()
        if type(local).__name__ == "AsyncCollectiveTensor":  # what redistribute() leaves
            local = local.wait()
    values = _dense(local)
    shape = local_shape(axes)
    if 0 in shape and not values.size:  # torch gives an empty shard various shapes.
        return []
    if values.shape != shape:
        raise UnsupportedError(
            f"this rank's shard has the shape {quote(values.shape)}, but the DTensor's placements "
            f"give it {quote(shape)}; assign its .to_local() to the slice where it belongs"
        )
    return _shards(values, held_boxes(axes))


def _shards(local: Tensor, boxes: Iterable[tuple[Slices, Slices]]) -> list[Shard]:
    return [
        Shard(in_whole, local._with_view(local._view.part((*in_local, ...))))
        for in_whole, in_local in boxes
    ]


def _dense(tensor: Any) -> Tensor:
    values = plain_values(tensor)
    if not isinstance(values, Tensor):
        way = "dequantize()" if tensor.is_quantized else "to_dense()"
        raise UnsupportedError(f"it is dense, but the values are not; pass their .{way}")
    return values


def _axes_of(dtensor: Any) -> list[Runs] | None:
    """This rank's indices along each axis, or None if the rank is not in the mesh."""
    mesh, placements = dtensor.device_mesh, dtensor.placements
    if any(placement.is_partial() for placement in placements):
        raise UnsupportedError(
            "the DTensor is partial, so no rank has its values yet; pass it through "
            ".redistribute() to a Shard or Replicate placement first"
        )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    cuts = {}
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise UnsupportedError(
                f"the placement {quote(repr(placement))} is not known; assign the DTensor's "
                ".to_local() to the slice where it belongs"
            )
        axis, groups = placement.dim % dtensor.ndim, getattr(placement, "split_factor", 1)
        cuts[mesh_dim] = Cut(axis, mesh.size(mesh_dim), coordinate[mesh_dim], groups)
    # Older releases of torch have neither of these fields.
    entries = getattr(dtensor._spec, "shard_order", None) or ()
    strides_give_order = getattr(dtensor._spec, "use_strided_shard_as_shard_order", True)
    shard_order = [mesh_dim for entry in entries for mesh_dim in entry.mesh_dims]
    return held_indices(dtensor.shape, in_cutting_order(cuts, shard_order, strides_give_order))
