"""Jobs of gloo ranks on loopback that load, for test_resuming.py. It runs in the current folder.

torch is imported once, and the ranks are forked. Each leaves what it found in a JSON file.
"""

import json
import multiprocessing
import os
import re
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import RANKS, sharded_state, whole_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ptfmt
from ptfmt._io.source import FileSource
from tests.support.http_server import Server

torch.set_num_threads(1)  # A pool of threads would not survive the forks.

TABLE = torch.arange(9001 * 1024, dtype=torch.float32).view(9001, 1024)  # over a span for each
CUTS = {
    "rows": [Shard(0), Shard(0)],
    "columns": [Shard(1), Shard(1)],
    "replicated rows": [Replicate(), Shard(0)],
}
manual = {}


def wrong_shards(source, expected, **options):
    """The names whose shards are not those that torch cut."""
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    state["tied"] = state["uneven"].detach()
    ptfmt.load_into(state, source, **options)
    return [n for n in state if not torch.equal(state[n].to_local(), expected[n].to_local())]


def table_shard(mesh, cut, whole):
    return distribute_tensor(whole, mesh, CUTS[cut], src_data_rank=None)


def load_table(mesh, cut, path, group, rows=None, dtype=torch.float32):
    """The bytes that were read, or else the error."""
    whole, counts, found = TABLE[:rows], [], {}
    target = {"table": table_shard(mesh, cut, torch.zeros(whole.shape, dtype=dtype))}
    read_into, read_rows = FileSource.read_into, FileSource.read_rows
    FileSource.read_into = lambda *args: counts.append(len(args[-1])) or read_into(*args)
    FileSource.read_rows = lambda *args: counts.append(args[-1].nbytes) or read_rows(*args)
    try:
        ptfmt.load_into(target, path, group=group)
    except (ptfmt.Error, OSError) as error:
        found["error"] = f"{type(error).__name__}: {error}"
    finally:
        FileSource.read_into, FileSource.read_rows = read_into, read_rows
    local, expected = target["table"].to_local(), table_shard(mesh, cut, whole.to(dtype)).to_local()
    found |= {"right": torch.equal(local, expected), "changed": bool(local.any())}
    return found | {"read": sum(counts) / TABLE.nbytes}


def load_on_four(rank):
    world, found = dist.group.WORLD, {}
    state = sharded_state()
    del state["moved"], state["some ranks"]
    line, grid = state["even"].device_mesh, state["tiles"].device_mesh
    whole = {name: tensor for name, tensor in whole_state().items() if name in state}
    other = {}  # These are cut otherwise than what is loaded.
    for name, tensor in whole.items():
        placement = Shard(tensor.ndim - 1) if tensor.ndim else Replicate()
        other[name] = distribute_tensor(tensor, line, [placement], src_data_rank=None)
    dcp.save(other, checkpoint_id="distributed")
    torch.save(other, f"ranks/rank{rank}.pt")
    dist.barrier()
    for source in ("whole.pt", "whole.safetensors", "distributed", "ranks"):
        options = {"exclude": ["moved", "some ranks"]} if source.startswith("whole") else {}
        found[source] = wrong_shards(source, state, group=world, **options)
        found[source] += wrong_shards(source, state, **options)
    outside = sharded_state()["some ranks"]
    target = {"some ranks": torch.zeros_like(outside)}
    ptfmt.load_into(target, "whole.pt", include="some ranks", group=world)
    found["some ranks"] = torch.equal(target["some ranks"].to_local(), outside.to_local())

    for cut in CUTS:
        found[cut] = load_table(grid, cut, "table.pt", world)
        found[f"damaged {cut}"] = load_table(grid, cut, "damaged.pt", world)
    found["served"] = load_table(grid, "rows", os.environ["TABLE_URL"], world)
    found["rounded"] = load_table(grid, "rows", "table.pt", world, dtype=torch.bfloat16)
    found["alone"] = load_table(grid, "rows", "table.pt", None)
    found["damaged alone"] = load_table(grid, "rows", "damaged.pt", None)
    found["damaged unshown"] = load_table(grid, "rows", "unshown.pt", world, rows=100)
    found["overflow"] = load_table(grid, "rows", "head.pt", world, rows=70, dtype=torch.float16)
    found["one lacks it"] = load_table(
        grid, "rows", "absent.pt" if rank == 2 else "table.pt", world
    )
    if rank == 1:
        os.mkdir("stale")
        torch.save({"table": TABLE + 1}, "stale/table.pt")
    os.chdir("stale" if rank == 1 else ".")
    found["stale"] = load_table(grid, "rows", "table.pt", world)
    os.chdir(".." if rank == 1 else ".")
    os.chdir("bad copy" if rank == 3 else ".")
    found["damaged replica"] = load_table(grid, "replicated rows", "table.pt", world)
    return found


def sharded_model():
    model, _ = manual["start"]()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


def next_losses(model, optimizer):
    """Every rank sees the same batches, so their number changes only how gradients are rounded."""
    torch.manual_seed(1)
    return [manual["train"](model, optimizer, 1) for _ in range(4)]


def gathered(model, optimizer):
    tensors = {**model.state_dict()}
    for number, parameter in enumerate(model.parameters()):
        tensors |= {f"{number}.{field}": t for field, t in optimizer.state[parameter].items()}
    return {n: (t.full_tensor() if t.ndim else t).tolist() for n, t in tensors.items()}


def save_on_two(rank):
    torch.manual_seed(0)
    job = sharded_model()
    manual["train"](*job, 5)
    manual["save_sharded"](*job, "fsdp.pt")
    return {"state": gathered(*job), "losses": next_losses(*job)}


def resume_on_three(rank):
    job = sharded_model()
    manual["resume"](*job, "fsdp.pt")
    return {"state": gathered(*job), "losses": next_losses(*job)}


def work(job, rank, ranks):
    rendezvous = Path(f"rendezvous-{ranks}").resolve().as_uri()
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    report = Path(f"{job.__name__}-{rank}.json").resolve()
    report.write_text(json.dumps(job(rank)))
    dist.barrier()


def start(job, ranks):
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=work, args=(job, rank, ranks), daemon=True) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        assert process.exitcode == 0


def damage(path):
    """Change one of the last elements of the table."""
    with ptfmt.open(path) as checkpoint:
        offset = checkpoint["table"].file_offset + TABLE.nbytes - 100
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\1")


def write_files():
    os.mkdir("ranks")
    os.mkdir("bad copy")
    torch.save(whole_state(), "whole.pt")
    untied = {name: tensor for name, tensor in whole_state().items() if name != "tied"}
    ptfmt.convert(untied, "whole.safetensors")
    torch.save({"table": TABLE}, "table.pt")
    torch.save({"table": TABLE[:100]}, "unshown.pt")
    torch.save({"table": TABLE[:70].clone()}, "head.pt")
    damage("unshown.pt")
    damage(shutil.copy("table.pt", "damaged.pt"))
    shutil.copy("damaged.pt", "bad copy/table.pt")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    for block in re.findall(r"needs: torch -->\n```python\n(.*?)^```", page, re.M | re.S):
        exec(block, manual)
    write_files()
    with Server() as server:
        os.environ["no_proxy"] = "127.0.0.1"
        os.environ["TABLE_URL"] = server.url("table.pt", Path("table.pt").read_bytes())
        start(load_on_four, RANKS)
        server.shutdown()
    Path("served.json").write_text(json.dumps(server.drain()[1] / TABLE.nbytes))
    start(save_on_two, 2)
    start(resume_on_three, 3)
