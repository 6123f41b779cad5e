"""Two gloo ranks on loopback write a sharded model in the current folder, for test_sets.py.

torch is imported once, and the ranks are forked. In the first run rank 1 is killed part way.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import GPT2Config, GPT2LMHeadModel

import ptfmt

PATH, OPTIONS = "out/model.safetensors", {"max_shard_size": 4000, "drop_tied": True}
CONFIG = GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=31, n_positions=8)


def rank_main(rank, run, whole):
    rendezvous = Path(f"rendezvous-{run}").resolve().as_uri()
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 1)], src_data_rank=None)
        for name, tensor in whole.items()
    }
    state["lm_head.weight"] = state["transformer.wte.weight"]
    if rank == 0:
        ptfmt.create(state, PATH, resume=True, **OPTIONS)
    dist.barrier()
    with ptfmt.open(PATH, "r+") as ck:
        left = ck.missing()
        dist.barrier()
        for number, name in enumerate(left):
            ck[name] = state[name]
            if (run, rank, number) == (0, 1, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            ck.flush()
    if run == 1:
        dist.barrier()
        ptfmt.finalize(PATH)
    os._exit(0)


def run_job(run, whole):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=rank_main, args=(rank, run, whole)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    whole = GPT2LMHeadModel(CONFIG).state_dict()
    statuses = [run_job(0, whole)]
    with ptfmt.open(PATH, "r+") as ck:
        report = {"missing": len(ck.missing()), "tensors": len(ck)}
    statuses.append(run_job(1, whole))
    CONFIG.save_pretrained("out")
    loaded = GPT2LMHeadModel.from_pretrained("out", local_files_only=True).state_dict()
    report["equal"] = all(torch.equal(loaded[name], tensor) for name, tensor in whole.items())
    report["shards"] = len(ptfmt.convert(whole, "converted/model.safetensors", **OPTIONS).files) - 1
    print(json.dumps(report | {"statuses": statuses}))


if __name__ == "__main__":
    main()
