"""Where the values of a torch tensor belong in the whole, which for a DTensor is this rank's part.

It is worked out from the mesh and the placements alone, so no rank waits for another.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._errors import NoDataError, UnsupportedError
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.placements import (
    CHECKPOINTABLE_FIELDS,
    MeshSplit,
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
from .incoming import Importer, is_checkpointable, is_dtensor, is_fake, is_wrapper, subclass_refusal
from .translating import torch_errors


class Shard(NamedTuple):
    box: tuple[slice, ...]  # an index into the whole
    values: Tensor


def plain_tensor(tensor: Any) -> Any:
    """A tensor without its subclass, which is refused unless the values lie in its own storage."""
    torch = loaded_torch()
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor):
        raise subclass_refusal(tensor)
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def plain_values(tensor: Any) -> BaseTensor:
    """The values of a torch tensor that is not a DTensor, with no copy."""
    with torch_errors():
        if is_fake(tensor) or tensor.is_meta:
            raise NoDataError("the values are a meta or fake tensor, which has no data")
        return Importer(loaded_torch())._values(plain_tensor(tensor))


def local_boxes(tensor: Any) -> tuple[Any, list[tuple[Slices, Slices]]]:
    """What this process has of a torch tensor, and the boxes of it. An ordinary tensor is one box.

    Each box is an index into the whole, and one into the local tensor.
    """
    if is_checkpointable(tensor):
        fields = {name: getattr(tensor, name) for name in CHECKPOINTABLE_FIELDS}
        return tensor, list(checkpointable_boxes(fields, tuple(tensor.shape)))
    if not is_dtensor(tensor):
        return tensor, [((), ())]
    with torch_errors():
        axes = _axes_of(tensor)
        with loaded_torch().no_grad():
            local = tensor.to_local()
        if type(local).__name__ == "AsyncCollectiveTensor":  # what redistribute() leaves
            local = local.wait()
    if axes is None:
        return local, []
    shape = local_shape(axes)
    if 0 in shape and not local.numel():  # torch gives an empty shard various shapes.
        return local, []
    if local.shape != shape:
        raise UnsupportedError(
            f"this rank's shard has the shape {quote(tuple(local.shape))}, but the DTensor's "
            f"placements give it {quote(shape)}; pair its .to_local() with the slice where it "
            "belongs"
        )
    return local, list(held_boxes(axes))


def shards_of(tensor: Any) -> list[Shard]:
    """The values of each of `local_boxes`, with no copy."""
    local, boxes = local_boxes(tensor)
    values = _dense(local)
    return [
        Shard(in_whole, values._with_view(values._view.part((*in_local, ...))))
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
                f"the placement {quote(repr(placement))} is not known; pair the DTensor's "
                ".to_local() with the slice where it belongs"
            )
        axis, groups = placement.dim % dtensor.ndim, getattr(placement, "split_factor", 1)
        cuts[mesh_dim] = MeshSplit(axis, mesh.size(mesh_dim), coordinate[mesh_dim], groups)
    # Older releases of torch have neither of these fields.
    entries = getattr(dtensor._spec, "shard_order", None) or ()
    strides_give_order = getattr(dtensor._spec, "use_strided_shard_as_shard_order", True)
    shard_order = [mesh_dim for entry in entries for mesh_dim in entry.mesh_dims]
    return held_indices(dtensor.shape, in_cutting_order(cuts, shard_order, strides_give_order))
