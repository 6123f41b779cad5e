"""Loading into a live model, and how long a save stops the loop, beside torch's ways.

    python benchmarks/training.py [--mib 512] [--rounds 21] [--folder DIR]

The floor is a bare `pread` with CRCs, on as many threads, into the same memory. The aims are that
`load_into` takes at most 1.25 times that and under 64 MiB beyond the model, and that `save_async`
stalls for less time than `torch.distributed.checkpoint.async_save`. Memory is measured on Linux.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from harness import MiB, describe_machine, interleave, print_table
from zlib_ng import zlib_ng

import ptfmt
from ptfmt._io.threads import PIECE, SPAN, local_threads, ranges

WIDTH = 1024


def make_model(mib: int) -> torch.nn.Module:
    """Blocks of 32 MiB, with the large and small tensors of a transformer's."""
    layers: list[torch.nn.Module] = []
    for _ in range(mib // 32):
        layers += torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)
        layers.append(torch.nn.LayerNorm(WIDTH))
    return torch.nn.Sequential(*layers)


def floor(model: torch.nn.Module, path: Path, layout: ptfmt.Layout) -> Callable[[], None]:
    """It is told where the tensors are, and neither joins the CRCs nor compares them."""
    spans = []
    for name, tensor in model.state_dict().items():
        memory, offset = tensor.numpy().data.cast("B"), layout.tensors[name].offset
        spans += [(offset + low, memory[low:high]) for low, high in ranges(0, len(memory), SPAN)]

    def run() -> None:
        def read(offset: int, memory: memoryview) -> None:
            crc = 0
            for low, high in ranges(0, len(memory), 2 * PIECE):  # as ptfmt does
                os.preadv(file.fileno(), [memory[low:high]], offset + low)
                crc = zlib_ng.crc32(memory[low:high], crc)

        with open(path, "rb") as file, ThreadPoolExecutor(local_threads()) as pool:
            list(pool.map(read, *zip(*spans, strict=True)))

    return run


def extra_mib(work: Callable[[], object]) -> float:
    """How far the resident memory rises during the work. Mapped pages of a file count."""

    def status(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def loading(model: torch.nn.Module, folder: Path, rounds: int) -> None:
    path = folder / "model.pt"
    layout = ptfmt.save(model.state_dict(), path, fsync=True)
    restore = model.load_state_dict
    contenders = {
        "`load_into`": lambda: ptfmt.load_into(model, path),
        "The floor": floor(model, path, layout),
        "`torch.load(mmap=True)`, unchecked": lambda: restore(torch.load(path, mmap=True)),
        "`torch.load`, unchecked": lambda: restore(torch.load(path)),
        '`load(framework="torch")`': lambda: restore(ptfmt.load(path, framework="torch")),
    }
    # This comes first, before the allocator has freed memory to use again.
    memory = {name: extra_mib(work) for name, work in contenders.items()}
    timings = interleave(contenders, rounds)
    least = timings["The floor"].median
    rows = [[n, t, f"{t.median / least:.2f}", f"{memory[n]:.0f} MiB"] for n, t in timings.items()]
    print_table(["Into the model by", "Time", "Of the floor", "Beyond the model"], rows)


def saving(model: torch.nn.Module, folder: Path, rounds: int) -> None:
    out, pending = folder / "out", list[Future[object]]()

    def settle() -> None:
        while pending:
            pending.pop().result()
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    def theirs() -> None:
        pending.append(dcp.async_save(model.state_dict(), checkpoint_id=out, no_dist=True))

    contenders = {
        "`save_async`": lambda: pending.append(ptfmt.save_async(model.state_dict(), out / "a.pt")),
        "`torch.distributed.checkpoint.async_save`": theirs,
        "`save`": lambda: ptfmt.save(model.state_dict(), out / "a.pt"),
    }
    timings = interleave(contenders, rounds, before=settle)
    settle()
    ours = timings["`save_async`"].median
    rows = [[name, timing, f"{timing.median / ours:.2f}"] for name, timing in timings.items()]
    print_table(["Saving by", "Stops the loop for", "Of `save_async`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=512, help="the size of the model")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--folder", help="where to write")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    model = make_model(options.mib)
    size = sum(tensor.nbytes for tensor in model.state_dict().values()) / MiB
    print(
        f"{size:.0f} MiB, {torch.get_num_threads()} threads for torch;", describe_machine("torch")
    )
    print()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        loading(model, Path(folder), options.rounds)
        saving(model, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
