"""A job of four gloo ranks on loopback, for test_ranks.py. It runs in the current folder.

torch is imported once, and the ranks are forked. In the first run rank 2 is killed part way.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch._dynamo  # DTensors need it, and each rank would take seconds to import it.
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ptfmt

RANKS, PATH = 4, "archive.pt"
CASES = {
    "even": ((8, 3), "line", [Shard(0)]),
    "uneven": ((7, 3), "line", [Shard(0)]),
    "empty shards": ((2, 3), "line", [Shard(0)]),
    "columns": ((3, 5, 2), "line", [Shard(1)]),
    "replicated": ((3, 3), "line", [Replicate()]),
    "scalar": ((), "line", [Replicate()]),
    "nothing": ((0, 3), "line", [Shard(0)]),
    "tiles": ((5, 7), "grid", [Shard(0), Shard(1)]),
    "hybrid": ((5, 3), "grid", [Replicate(), Shard(0)]),
    "twice": ((9, 2), "grid", [Shard(0), Shard(0)]),
    "over tensor parallel": ((8, 2), "grid", [_StridedShard(0, split_factor=2), Shard(0)]),
    "uneven over tensor parallel": ((11, 2), "grid", [_StridedShard(0, split_factor=2), Shard(0)]),
    "several runs": ((2, 24), "line", [_StridedShard(1, split_factor=3)]),
    "some ranks": ((5, 2), "pair", [Shard(0)]),
}


def whole_state():
    generator = torch.Generator().manual_seed(0)
    shapes = {name: case[0] for name, case in CASES.items()} | {"moved": (6, 6)}
    state = {n: torch.randn(shape, generator=generator).bfloat16() for n, shape in shapes.items()}
    return state | {"tied": state["uneven"].detach()}


def sharded_state():
    meshes = {
        "line": init_device_mesh("cpu", (RANKS,)),
        "grid": init_device_mesh("cpu", (2, 2)),
        "pair": DeviceMesh("cpu", [0, 3]),
    }
    whole, state = whole_state(), {}
    for name, (_, mesh, placements) in CASES.items():
        state[name] = distribute_tensor(whole[name], meshes[mesh], placements, src_data_rank=None)
    rows = distribute_tensor(whole["moved"], meshes["line"], [Shard(0)])
    state["moved"] = rows.redistribute(placements=[Replicate()], async_op=True)
    return state | {"tied": state["uneven"].detach()}


def refusal(action, *arguments):
    try:
        action(*arguments)
    except ptfmt.Error as error:
        return str(error)
    return None


def refusals(ck, even):
    mesh, local = even.device_mesh, even.to_local()
    partial = DTensor.from_local(torch.ones(8, 3).bfloat16(), mesh, [Partial()])
    misshapen = DTensor.from_local(local[:1], mesh, [Shard(0)], shape=(8, 3), stride=(3, 1))
    return {
        "partial": refusal(ck.__setitem__, "even", partial),
        "misshapen": refusal(ck.__setitem__, "even", misshapen),
        "shape": refusal(ck.__setitem__, "uneven", even),
        "dtype": refusal(ck.__setitem__, "even", even.float()),
        "save": refusal(ptfmt.save, {"even": even}, "refused.pt"),
    }


def work(rank, run):
    rendezvous = Path(f"rendezvous-{run}").resolve().as_uri()
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    state = sharded_state()
    if rank == 0:
        ptfmt.create(state, PATH, resume=True)
    dist.barrier()
    with ptfmt.open(PATH, "r+") as ck:
        names = list(state) if run == 0 else ck.missing()
        if run == 0 and rank == 0:
            Path("refusals.json").write_text(json.dumps(refusals(ck, state["even"])))
        dist.barrier()
        # From here on there is no group, so any communication would fail.
        state["moved"].to_local().sum()
        dist.destroy_process_group()
        for name in names:
            if run == 0 and rank == 2 and name == "hybrid":
                os.kill(os.getpid(), signal.SIGKILL)
            ck[name] = state[name]
            if name == "columns":
                ck.flush()


def start(run):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=work, args=(rank, run), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    return [process.exitcode for process in ranks]


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    report = {"first": start(0), "unfinished": refusal(ptfmt.finalize, PATH)}
    with ptfmt.open(PATH) as ck:
        report["missing"] = ck.missing()
    report["second"] = start(1)
    ptfmt.finalize(PATH)
    torch.save(whole_state(), "expected.pt")
    print(json.dumps(report | json.loads(Path("refusals.json").read_text())))
