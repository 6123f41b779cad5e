"""An FSDP job checkpoints into one ordinary .pt file, which plain torch.load reads.

No rank gathers the model: each writes its own shards into their places. This runs two ranks on
the CPU. Under torchrun, `checkpoint` is all that a job needs.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ptfmt

RANKS, STEPS = 2, 3
PATH = Path(f"step-{STEPS}.pt")


def checkpoint(model, path):
    state = model.state_dict()
    if dist.get_rank() == 0:
        # It starts afresh. To resume would mix a killed job's weights with this one's.
        ptfmt.create(state, path)
    dist.barrier()
    with ptfmt.open(path, "r+") as ck:
        for name, tensor in state.items():
            if isinstance(tensor, DTensor):  # `create` has written the buffers
                ck[name] = tensor
    dist.barrier()
    if dist.get_rank() == 0:
        ptfmt.finalize(path)
    dist.barrier()  # or another rank could go on to read what had the name before


def make_model():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(101, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 101)
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    return model


def train(rank, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tokens = torch.arange(8) + rank
    for _ in range(STEPS):
        torch.nn.functional.cross_entropy(model(tokens), tokens + 1).backward()
        optimizer.step()
        optimizer.zero_grad()

    checkpoint(model, PATH)

    gathered = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if rank == 0:
        loaded = torch.load(PATH, weights_only=True)
        make_model().load_state_dict(loaded)
        print("still tied:", loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr())
        same = all(torch.equal(loaded[name], tensor) for name, tensor in gathered.items())
        print("equal to the gathered model:", same, flush=True)
    dist.destroy_process_group()


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rendezvous = Path(f"rendezvous-{os.getpid()}").resolve().as_uri()
    ranks = [multiprocessing.Process(target=train, args=(n, rendezvous)) for n in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
