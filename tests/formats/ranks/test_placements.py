"""Shard arithmetic against torch's, over uneven sizes and meshes.

One process plays each rank in turn, in a group that does not communicate. torch cuts a tensor of
distinct numbers, so a rank's values show which elements it was given.
"""

import contextlib
import math
import random

import numpy as np
import pytest

import ptfmt

pytestmark = pytest.mark.torch


@contextlib.contextmanager
def mesh_at(rank, shape):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        # torch caches by mesh, and would otherwise take this for an earlier rank's.
        names = tuple(f"dim {dim} on rank {rank}" for dim in range(len(shape)))
        yield dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
    finally:
        dist.destroy_process_group()


def fsdp_over_tp(whole, mesh, generator):
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data = whole.clone()
    style = generator.choice([parallel.ColwiseParallel, parallel.RowwiseParallel])
    *data_dims, tensor_dim = mesh.mesh_dim_names
    parallel.parallelize_module(layer, mesh[tensor_dim], style(), src_data_rank=None)
    return fully_shard(layer, mesh=mesh[tuple(data_dims)]).state_dict()["weight"]


def in_any_order(whole, mesh, generator):
    """The mesh's dimensions cut in a shuffled order, which the spec has as a list or as strides."""
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

    axes = [generator.choice([0, 0, 1, None]) for _ in range(mesh.ndim)]
    placements = tuple(Replicate() if axis is None else Shard(axis) for axis in axes)
    dims = [dim for dim in generator.sample(range(mesh.ndim), mesh.ndim) if axes[dim] is not None]
    local = whole
    for dim in dims:
        shards, _ = placements[dim]._split_tensor(local, mesh.size(dim), with_padding=False)
        local = shards[mesh.get_coordinate()[dim]]
    by_axis = {axis: tuple(dim for dim in dims if axes[dim] == axis) for axis in (0, 1)}
    order = tuple(ShardOrderEntry(axis, its) for axis, its in by_axis.items() if its)
    if generator.random() < 0.5:
        placements = DTensorSpec._convert_shard_order_to_StridedShard(order, placements, mesh)
        order = None
    meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
    return DTensor(local.clone(), DTensorSpec(mesh, placements, meta, order), requires_grad=False)


def interleaved(whole, mesh, generator):
    """Strides that are no order of cutting, as a view of a sharded tensor has."""
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    strided = _StridedShard(0, split_factor=generator.choice([2, 3, 5]))
    placements = [strided, *[Shard(1)] * (mesh.ndim - 1)]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


@pytest.mark.parametrize("cut", [fsdp_over_tp, in_any_order, interleaved])
@pytest.mark.parametrize("shape", [(4, 2), (2, 3), (2, 2, 2)], ids=str)
def test_ranks_fill_join_and_load_what_torch_cut(cut, shape, torch, tmp_path):
    sizes = random.Random(str(shape))
    shapes = [(sizes.randint(1, 60), sizes.randint(1, 9)) for _ in range(12)]
    wholes = {f"w{n}": torch.arange(1.0, 1 + math.prod(s)).view(s) for n, s in enumerate(shapes)}
    filled, ranks = tmp_path / "filled.pt", tmp_path / "ranks"
    ranks.mkdir()
    torch.save(wholes, tmp_path / "whole.pt")
    ptfmt.create({name: ptfmt.empty(t.shape, "float32") for name, t in wholes.items()}, filled)
    for rank in range(math.prod(shape)):
        with mesh_at(rank, shape) as mesh, ptfmt.open(filled, "r+") as checkpoint:
            generator = random.Random(str(shape))
            state = {name: cut(whole, mesh, generator) for name, whole in wholes.items()}
            torch.save(state, ranks / f"rank{rank}.pt")
            for name, tensor in state.items():
                checkpoint[name] = tensor
            shards = {name: tensor.to_local().clone() for name, tensor in state.items()}
            for tensor in state.values():
                tensor.to_local().zero_()
            ptfmt.load_into(state, tmp_path / "whole.pt")
            assert all(torch.equal(state[name].to_local(), shards[name]) for name in state)
    ptfmt.finalize(filled)
    for loaded in (ptfmt.load(filled), ptfmt.load(ranks)):
        for name, whole in wholes.items():
            np.testing.assert_array_equal(loaded[name], whole.numpy(), name)
