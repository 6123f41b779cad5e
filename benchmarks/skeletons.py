"""Making a huge skeleton beside torch, and filling and sealing one beside plain system calls.

    python benchmarks/skeletons.py [--folder DIR] [--count 20000] [--mib 256] [--rounds 3]

The folder must be on a file system that has holes.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import MiB, describe_machine, interleave, print_table, run_python

import ptfmt
from ptfmt._io.crc import crc_function

# 20,000 of these in bfloat16 are a little over 1 TiB.
SHAPE = (4096, 6720)
WIDTH = 8192  # of the float32 matrix that is filled

OURS = f"""
import ptfmt
def skeleton(path, count):
    blank = {{f"layers.{{n}}.weight": ptfmt.empty({SHAPE}, "bfloat16") for n in range(count)}}
    ptfmt.save(blank, path, skip_data=True)
"""
TORCHS = f"""
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
def skeleton(path, count):
    with FakeTensorMode():
        empty = lambda: torch.empty({SHAPE}, dtype=torch.bfloat16)
        blank = {{f"layers.{{n}}.weight": empty() for n in range(count)}}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(blank, path)
"""
FILL_AND_SEAL = f"""
import sys, numpy as np, ptfmt
path, rows = sys.argv[1], int(sys.argv[2])
ptfmt.create({{"w": ptfmt.empty((rows, {WIDTH}), "float32")}}, path)
block = np.ones((32, {WIDTH}), np.float32)
with ptfmt.open(path, "r+") as ck:
    for row in range(0, rows, 32):
        ck["w"][row : row + 32] = block
ptfmt.finalize(path)
"""


def making(path: Path, count: int, rounds: int) -> None:
    sources = {"ptfmt": OURS, "torch": TORCHS}
    makers, processes = {}, {}
    for name, source in sources.items():
        scope: dict[str, object] = {}
        exec(source, scope)
        makers[name] = partial(scope["skeleton"], str(path), count)
        path.unlink(missing_ok=True)
        processes[name] = run_python(f"{source}\nskeleton({str(path)!r}, {count})")
    size = path.stat().st_size
    timings = interleave(makers, rounds, before=lambda: path.unlink(missing_ok=True))
    print(f"A skeleton of {count:,} tensors, {size / (1 << 40):.2f} TiB:\n")
    print_table(
        ["", "after the import", "times ptfmt's", "whole process", "peak memory"],
        (
            [name, timing, f"{timing.median / timings['ptfmt'].median:.1f}", *usage_of(usage)]
            for (name, timing), usage in zip(timings.items(), processes.values(), strict=True)
        ),
    )


def usage_of(usage) -> list[str]:
    return [f"{usage.seconds:.2f} s", f"{usage.peak_mib:.0f} MiB"]


def fill(path: Path, block: np.ndarray, corners: list[tuple[int, int]], each: bool) -> None:
    height, width = block.shape
    with ptfmt.open(path, "r+") as ck:
        for row, column in corners:
            ck["w"][row : row + height, column : column + width] = block
            if each:
                ck.flush()


def fill_plainly(
    path: Path, start: int, block: np.ndarray, corners: list[tuple[int, int]], each: bool
) -> None:
    """The same writes and the same syncs of the data, with no journal and no checks."""
    sync = getattr(os, "fdatasync", os.fsync)
    runs = [block.data] if block.shape[1] == WIDTH else [row.data for row in block]
    descriptor = os.open(path, os.O_RDWR)
    for row, column in corners:
        for number, run in enumerate(runs, row):
            os.pwrite(descriptor, run, start + 4 * (number * WIDTH + column))
        if each:
            sync(descriptor)
    sync(descriptor)
    os.close(descriptor)


def filling(path: Path, rows: int, rounds: int) -> None:
    blank = {"w": ptfmt.empty((rows, WIDTH), "float32")}
    start = ptfmt.plan(blank, name=path.stem).tensors["w"].offset
    patterns = {
        "rows, 16 MiB at a time": ((512, WIDTH), False),
        "rows, 16 MiB at a time, each flushed": ((512, WIDTH), True),
        "rows, 1 MiB at a time": ((32, WIDTH), False),
        "single rows, 32 KiB": ((1, WIDTH), False),
        "4 column shards, each flushed": ((rows, WIDTH // 4), True),
        "blocks of 1024 x 1024": ((1024, 1024), False),
    }
    table = []
    for label, (shape, each) in patterns.items():
        block = np.random.default_rng(0).random(shape, np.float32)
        corners = [(r, c) for r in range(0, rows, shape[0]) for c in range(0, WIDTH, shape[1])]
        contenders = {
            "ptfmt": partial(fill, path, block, corners, each),
            "pwrite": partial(fill_plainly, path, start, block, corners, each),
        }
        ours, plain = interleave(contenders, rounds, partial(ptfmt.create, blank, path)).values()
        table.append([label, ours, plain, f"{plain.median / ours.median:.0%}"])
    print(f"Filling {4 * rows * WIDTH // MiB:,} MiB:\n")
    print_table(["", "ptfmt", "pwrite", "ptfmt's speed"], table)


def sealing(path: Path, rows: int, rounds: int) -> None:
    block = np.ones((512, WIDTH), np.float32)

    def prepare() -> None:
        ptfmt.create({"w": ptfmt.empty((rows, WIDTH), "float32")}, path)
        fill(path, block, [(row, 0) for row in range(0, rows, 512)], each=False)

    def hash_plainly() -> None:
        buffer, crc = bytearray(MiB), 0
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                crc = crc_function()(memoryview(buffer)[:count], crc)

    contenders = {"finalize": partial(ptfmt.finalize, path), "one thread's CRC": hash_plainly}
    print("Sealing it, from the page cache:\n")
    print_table(["", "time"], interleave(contenders, rounds, prepare).items())


def memory(path: Path, rows: int) -> None:
    sizes = (rows // 8, rows * 2)
    usages = [run_python(FILL_AND_SEAL, path, str(size)) for size in sizes]
    print("One process that creates, fills 1 MiB at a time, and finalizes:\n")
    print_table(
        ["file", "time", "peak memory"],
        (
            [f"{4 * size * WIDTH // MiB:,} MiB", *usage_of(usage)]
            for size, usage in zip(sizes, usages, strict=True)
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--count", type=int, default=20_000, help="of the skeleton's tensors")
    parser.add_argument("--mib", type=int, default=256, help="to fill: a multiple of 128")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    count, rows, rounds = options.count, options.mib * MiB // (4 * WIDTH), options.rounds
    print(describe_machine("torch"), end="\n\n")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "model.pt")
        making(path, count, rounds)
        filling(path, rows, rounds)
        sealing(path, rows, rounds)
        memory(path, rows)


if __name__ == "__main__":
    main()
