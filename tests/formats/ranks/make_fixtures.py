"""Make fixtures.tar.xz: folders of ranks, written by the real tools on CPU processes.

    python tests/formats/ranks/make_fixtures.py

It needs torch, safetensors and deepspeed. expected.json in the archive has the digest of each
whole tensor, as torch or DeepSpeed's own consolidation gives it.
"""

import hashlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

ARCHIVE = Path(__file__).resolve().with_name("fixtures.tar.xz")
SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(
    DS_ACCELERATOR="cpu",
    MASTER_ADDR="127.0.0.1",
    MASTER_PORT="29741",
    GLOO_SOCKET_IFNAME="lo",
    TORCH_EXTENSIONS_DIR=SCRATCH.name,
    TRITON_CACHE_DIR=SCRATCH.name,
    TORCHDYNAMO_DISABLE="1",
)
sys.modules["transformers"] = sys.modules["torchao"] = None  # deepspeed imports them if it can.

import deepspeed  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed._shard import _shard_tensor, sharding_spec  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
    parallel,
)
from torch.distributed.tensor.placement_types import _StridedShard  # noqa: E402

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

BF16 = {"bf16": {"enabled": True}}
ZERO_RUNS = {
    "zero1": ({"stage": 1}, BF16),
    "zero2": ({"stage": 2}, BF16),
    "zero2_float32": ({"stage": 2}, {}),
    "zero3": ({"stage": 3}, BF16),
    "zero3_subgroups": ({"stage": 3, "sub_group_size": 20}, {}),
}


def model():
    torch.manual_seed(0)
    layers = nn.Embedding(11, 8), nn.Linear(8, 7), nn.LayerNorm(7), nn.Linear(7, 8)
    net = nn.Sequential(*layers, nn.Linear(8, 11), nn.Linear(11, 1))
    net[4].weight = net[0].weight
    net[1].bias.requires_grad_(False)
    net.register_buffer("scale", torch.rand(3))
    net.register_buffer("count", torch.arange(4))
    return net


def expect(folder, state):
    def digest(tensor):
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return [str(tensor.dtype)[6:], list(tensor.shape), hashlib.sha256(data).hexdigest()[:12]]

    dist.barrier()
    if dist.get_rank() == 0:
        path = Path("expected.json")
        expected = json.loads(path.read_text()) if path.exists() else {}
        expected[folder] = {name: digest(tensor) for name, tensor in state.items()}
        path.write_text(json.dumps(expected))


def save(state, path):
    Path(path).parent.mkdir(exist_ok=True)
    torch.save(state, path)


def zero(rank):
    for folder, (stage, precision) in ZERO_RUNS.items():
        net = model()
        trained = [p for p in net.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim == ndim]} for ndim in (2, 1)]
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": stage | buckets}
        optimizer = torch.optim.AdamW(groups)
        engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config | precision)
        engine.backward(engine(torch.arange(5)).sum())
        engine.step()
        engine.save_checkpoint(folder)
        dist.barrier()
        state = get_fp32_state_dict_from_zero_checkpoint(folder) if rank == 0 else {}
        if stage["stage"] == 1:  # DeepSpeed's consolidation loses what is frozen in this stage.
            state["1.bias"] = net[1].bias
        expect(folder, state)


def dtensors(rank):
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    cuts = {
        "rows": ((11, 3), line, [Shard(0)]),
        "columns": ((3, 5), line, [Shard(1)]),
        "short": ((2,), line, [Shard(0)]),
        "scalar": ((), line, [Replicate()]),
        "replicated": ((3, 2), line, [Replicate()]),
        "blocks": ((5, 7), grid, [Shard(0), Shard(1)]),
        "twice": ((7, 2), grid, [Shard(0), Shard(0)]),
        "hybrid": ((5, 2), grid, [Replicate(), Shard(0)]),
        "submesh": ((3, 4), grid["tp"], [Shard(1)]),
        "empty": ((0, 3), line, [Shard(0)]),
        "strided": ((11, 2), grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        "interleaved": ((2, 23), line, [_StridedShard(1, split_factor=3)]),
    }
    torch.manual_seed(1)
    whole = {name: torch.rand(shape) for name, (shape, _, _) in cuts.items()}
    state = {
        name: distribute_tensor(whole[name], mesh, placements, src_data_rank=None)
        for name, (_, mesh, placements) in cuts.items()
    }
    whole["plain"] = state["plain"] = torch.arange(3)
    save({"model": state, "mesh": grid, "step": 7}, f"dtensor/rank{rank}.pt")
    expect("dtensor", {f"model.{name}": tensor for name, tensor in whole.items()})

    for name in ("strided", "interleaved", "empty"):
        del whole[name], state[name]
    files = {name: 1 + number % 2 for number, name in enumerate(state)}
    writer = dcp.HuggingFaceStorageWriter("safetensors", files, save_distributed=True)
    dcp.save(state, storage_writer=writer)
    expect("safetensors", whole)

    own = {"rng": torch.full((3,), float(rank)), "seen": torch.arange(rank + 1), "at": 10 + rank}
    local = {"rows": state["rows"], "plain": state["plain"], "step": 7, "loader": own}
    dcp.save(local, checkpoint_id="rank_local", use_collectives=False)
    local["stage"] = DTensor.from_local(torch.full((2,), float(rank)), grid["tp"], [Shard(0)])
    local["sum"] = DTensor.from_local(torch.full((2,), float(rank)), line, [Partial()])
    local[f"layer{rank // 2}"] = state["submesh"]
    save(local, f"differing/rank{rank}.pt")
    expect("rank_local", {name: whole[name] for name in ("rows", "plain", "submesh")})

    places = [f"rank:{number}/cpu" for number in (2, 0, 3, 1)]
    state = {"plain": whole["plain"]}
    for dim, name in enumerate(["rows", "blocks"]):
        state[name] = _shard_tensor(whole[name], sharding_spec.ChunkShardingSpec(dim, places))
    save(state, f"sharded_tensor/model-{rank}.pt")
    expect("sharded_tensor", {name: whole[name] for name in state})

    net = model()
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(net, grid["tp"], plan)
    fully_shard(net, mesh=grid["dp"])
    save(net.state_dict(), f"fsdp2/model_world_size_4_rank_{rank}.pt")
    save({"rng": torch.tensor(rank)}, f"fsdp2/extra_state_world_size_4_rank_{rank}.pt")
    expect("fsdp2", model().state_dict())


def run(rank, ranks, job):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    meeting = f"file://{SCRATCH.name}/{job.__name__}"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    job(rank)
    dist.barrier()


def main():
    output = Path(SCRATCH.name, "output")
    output.mkdir()
    os.chdir(output)
    for ranks, job in [(4, dtensors), (3, zero)]:
        torch.multiprocessing.start_processes(run, (ranks, job), ranks, start_method="fork")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path.suffix != ".py":  # deepspeed copies its own code there.
                member = tarfile.TarInfo(path.as_posix())
                member.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(member, file)


if __name__ == "__main__":
    main()
