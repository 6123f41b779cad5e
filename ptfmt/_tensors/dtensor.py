"""DTensor: the part of a distributed tensor that one process saved."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import CorruptError, UnsupportedError
from .._opaque import Global, Opaque, fields_of
from .._storage.view import Shape, as_shape, c_strides
from .._text import escape, quote
from .._values import Device, Size
from .composite import Part, as_part, check_shape, device_of, dtype_of
from .placements import MeshSplit, held_indices, local_shape
from .wrapper import WrapperTensor

_KINDS = {
    "Shard": "shard",
    "_StridedShard": "strided_shard",
    "Replicate": "replicate",
    "Partial": "partial",
    "_Partial": "partial",  # up to torch 2.3
}
_AS_TEXT = re.compile(r"shard:(\d{1,2})|replicate|partial:(sum|avg|min|max|product)", re.ASCII)


class Placement(NamedTuple):
    """How a DTensor is spread along one dimension of its device mesh."""

    kind: str  # one of the values of _KINDS, or the name of some other class
    dim: int | None = None  # of the tensor, for a shard
    reduce_op: str | None = None  # for a partial

    def __str__(self) -> str:
        detail = self.reduce_op if self.dim is None else self.dim
        return self.kind if detail is None else f"{self.kind}:{detail}"


class DTensor(WrapperTensor):
    """One process's part of a distributed tensor. `shape` is the whole's, `local` is the part.

    The constructor makes the part of process `rank` in a mesh of `mesh_shape` that has every
    process, in order. It takes a placement for each mesh dimension: "shard:0", "replicate" or
    "partial:sum".
    """

    _ADVICE = (
        "the file has only one process's part of it, which is .local; to save the whole, "
        "use full_tensor() or torch.distributed.checkpoint"
    )

    def __init__(
        self,
        local: Part,
        shape: Any,
        placements: Sequence[str | Placement],
        mesh_shape: Any,
        rank: int,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        requires_grad: bool = False,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        local = as_part(local)
        options: dict[str, Any] = {"requires_grad": requires_grad, "parameter": parameter}
        name, dtype = "torch.distributed.tensor.DTensor", dtype_of(local)
        super().__init__(name, shape, dtype, device=device_of(local), attrs=attrs, **options)
        counts = as_shape(mesh_shape, "mesh shape")
        mesh = _mesh(Device(self.device).type, counts, as_shape(rank, "rank")[0], mesh_dim_names)
        if not isinstance(placements, (list, tuple)) or len(placements) != len(counts):
            raise CorruptError(f"a mesh of shape {quote(counts)} needs {len(counts)} placements")
        spread = [_parsed(placement, self.ndim) for placement in placements]
        expected = _local_shape(self.shape, spread, counts, mesh.state["_coordinate_on_dim"])
        check_shape(local, "local", expected, f"rank {rank}'s part of {quote(self.shape)}")
        self._slots = ("_local_tensor", "_spec")
        self.attrs.update(_local_tensor=local, _spec=self._spec_for(mesh, spread))

    @property
    def local(self) -> Any:
        """The part that the saving process held."""
        return self._required(self.attrs, "_local_tensor")

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One for each dimension of the device mesh."""
        placements = self._required(fields_of(self.attrs.get("_spec")), "placements")
        with self._named_in_errors():
            if type(placements) not in (tuple, list) or not {Opaque} >= set(map(type, placements)):
                raise CorruptError(f"this DTensor has {quote(placements)} as its placements")
        return tuple(map(_placement, placements))

    @property
    def coordinate(self) -> tuple[int, ...] | None:
        """The saving process's place in the device mesh, or None if it was outside it."""
        place = fields_of(fields_of(self.attrs.get("_spec")).get("mesh")).get("_coordinate_on_dim")
        return tuple(place) if type(place) in (tuple, list) else None

    def _required(self, table: Mapping[str, Any], name: str) -> Any:
        with self._named_in_errors():
            if name not in table:
                raise CorruptError(f"this DTensor has no {name}")
        return table[name]

    def _spec_for(self, mesh: Opaque, spread: list[Placement]) -> Opaque:
        dims = [placement.dim for placement in spread]
        order = tuple(
            _new("tensor._dtensor_spec.ShardOrderEntry", dim, _places_of(dim, dims))
            for dim in range(self.ndim)
            if dim in dims
        )
        meta = Size(self.shape), (*self._view.stride,), self._dtype
        return _new(
            "tensor._dtensor_spec.DTensorSpec",
            mesh=mesh,
            placements=tuple(map(_as_opaque, spread)),
            tensor_meta=_new("tensor._dtensor_spec.TensorMeta", *meta),
            shard_order=order,
            use_strided_shard_as_shard_order=False,
            _hash=None,
        )

    def _details(self) -> list[str]:
        try:
            spread = " ".join(map(str, self.placements[:8]))
            held = self.local.shape if hasattr(type(self.local), "shape") else None
        except CorruptError:
            return ["incomplete"]
        return [f"local {held}", escape(spread)]


def _placement(value: Opaque) -> Placement:
    dim, reduce_op = (value._fields().get(name) for name in ("dim", "reduce_op"))
    return Placement(
        _KINDS.get(value._global.qualname, Opaque.name(value)),
        dim if type(dim) is int and dim.bit_length() < 64 else None,
        reduce_op if type(reduce_op) is str else None,
    )


def _parsed(placement: object, ndim: int) -> Placement:
    text = str(placement) if isinstance(placement, Placement) else placement
    match = _AS_TEXT.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise UnsupportedError(
            f"{quote(text)} is not a placement such as 'shard:0', 'replicate' or 'partial:sum'"
        )
    if match[1] and int(match[1]) >= ndim:
        raise CorruptError(f"{quote(text)} names a dimension that a tensor of rank {ndim} lacks")
    return Placement(match[0].partition(":")[0], int(match[1]) if match[1] else None, match[2])


def _local_shape(shape: Shape, spread: list[Placement], counts: Shape, place: Shape) -> Shape:
    along_mesh = zip(spread, counts, place, strict=True)
    cuts = [
        MeshSplit(each.dim, count, at) for each, count, at in along_mesh if each.dim is not None
    ]
    return local_shape(held_indices(shape, cuts))


def _places_of(dim: int, dims: list[int | None]) -> Shape:
    return tuple(place for place, sharded in enumerate(dims) if sharded == dim)


def _new(name: str, /, *args: Any, **state: Any) -> Opaque:
    """An object of one of torch.distributed's classes: a named tuple, or one with attributes."""
    made = Opaque(Global(*f"torch.distributed.{name}".rsplit(".", 1)))._called("new", args)
    made.state = None if args else state
    return made


def _as_opaque(placement: Placement) -> Opaque:
    state = {name: getattr(placement, name) for name in ("dim", "reduce_op")}
    name = f"tensor.placement_types.{placement.kind.capitalize()}"
    return _new(name, **{name: value for name, value in state.items() if value is not None})


def _mesh(device: str, counts: Shape, rank: int, names: Sequence[str] | None) -> Opaque:
    """What `init_device_mesh` gives. These are private fields, which torch 2.13 to 2.16 use."""
    size = math.prod(counts)
    if not counts or min(counts) < 1 or not 0 <= rank < size <= 1 << 24:
        raise CorruptError(f"a mesh of shape {quote(counts)} has no rank {quote(rank)}")
    if names is not None and (isinstance(names, str) or [*map(type, names)] != [str] * len(counts)):
        raise UnsupportedError(f"mesh_dim_names must be {len(counts)} strings")
    axes = tuple(
        _new("_mesh_layout._FlatLayout", shape=(count,) * (count > 1), stride=(step,) * (count > 1))
        for count, step in zip(counts, c_strides(counts), strict=True)
    )
    # Only the group of all processes has a name that can be known beforehand.
    groups = {"_dim_group_names": ["0"]} if len(counts) == 1 else {}
    return _new(
        "device_mesh.DeviceMesh",
        _device_type=device,
        _layout=_new("_mesh_layout._MeshLayout", axes=axes),
        _rank_map=np.arange(size, dtype=np.int32),
        _mesh_dim_names=None if names is None else tuple(names),
        _root_mesh=None,
        _preserve_rank_order=False,
        _flatten_rank_map=tuple(range(size)),
        _thread_id=None,
        _flatten_mapping={},
        **groups,
        _rank=rank,
        _coordinate_on_dim=tuple(map(int, np.unravel_index(rank, counts))),
        _hash=None,
    )
