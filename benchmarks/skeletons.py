"""Making a huge skeleton beside torch, and filling and sealing one beside plain system calls.

    python benchmarks/skeletons.py [--folder DIR] [--count 20000] [--mib 256] [--rounds 3]
                                   [PART ...]

The folder must be on a file system that has holes.
"""

from __future__ import annotations

import argparse
import os
import random
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import MiB, describe_machine, interleave, print_table, run_python

import ptfmt
from ptfmt._io.crc import crc_function

# 20,000 of these in bfloat16 are a little over 1 TiB.
SHAPE = (4096, 6720)
SHARDS = 200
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
FINALIZE = "import sys, ptfmt; ptfmt.finalize(sys.argv[1])"


def clear(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()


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


def sharding(path: Path, count: int, rounds: int) -> None:
    blank = {f"layers.{n}.weight": ptfmt.empty(SHAPE, "bfloat16") for n in range(count)}
    size = blank["layers.0.weight"].nbytes * -(-count // SHARDS)
    table = []
    for target in path, path.with_suffix(".safetensors"):
        contenders = {
            "one": partial(ptfmt.create, blank, target),
            "shards": partial(ptfmt.create, blank, target, max_shard_size=size),
        }
        one, shards = interleave(contenders, rounds, partial(clear, path.parent)).values()
        table.append([target.suffix, one, shards, f"{shards.median / one.median:.2f}"])
    print(f"`create` of {count:,} tensors, syncs included:\n")
    print_table(["", "one file", f"{SHARDS} shards", "ratio"], table)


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
    path: str, start: int, block: np.ndarray, corners: list[tuple[int, int]], each: bool
) -> None:
    """The same writes and CRCs, and the same syncs of the data, with no journal."""
    sync = getattr(os, "fdatasync", os.fsync)
    runs = [block.data] if block.shape[1] == WIDTH else [row.data for row in block]
    descriptor, crc32 = os.open(path, os.O_RDWR), crc_function()
    for row, column in corners:
        crc32(block.data)
        for number, run in enumerate(runs, row):
            os.pwrite(descriptor, run, start + 4 * (number * WIDTH + column))
        if each:
            sync(descriptor)
    sync(descriptor)
    os.close(descriptor)


def filling(path: Path, rows: int, rounds: int) -> None:
    blank = {"w": ptfmt.empty((rows, WIDTH), "float32")}
    place = ptfmt.create(blank, path).tensors["w"]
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
            "pwrite": partial(fill_plainly, place.path, place.offset, block, corners, each),
        }
        ours, plain = interleave(contenders, rounds, partial(ptfmt.create, blank, path)).values()
        table.append([label, ours, plain, f"{plain.median / ours.median:.0%}"])
    print(f"Filling {4 * rows * WIDTH // MiB:,} MiB:\n")
    print_table(["", "ptfmt", "pwrite", "ptfmt's speed"], table)


def sealing(path: Path, rows: int, rounds: int) -> None:
    block = np.ones((512, WIDTH), np.float32)

    blank = {"w": ptfmt.empty((rows, WIDTH), "float32")}
    place = ptfmt.create(blank, path).tensors["w"]

    def prepare() -> None:
        clear(path.parent)
        ptfmt.create(blank, path)
        fill(path, block, [(row, 0) for row in range(0, rows, 512)], each=False)

    def hash_plainly() -> None:
        buffer, crc = bytearray(MiB), 0
        with open(place.path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                crc = crc_function()(memoryview(buffer)[:count], crc)

    contenders = {"finalize": partial(ptfmt.finalize, path), "one thread's CRC": hash_plainly}
    print("Sealing it, from the page cache:\n")
    print_table(["", "time"], interleave(contenders, rounds, prepare).items())


def memory(path: Path, rows: int) -> None:
    table = []
    for height, shape in (rows * 4, (32, WIDTH)), (rows, (1, WIDTH // 8)):
        clear(path.parent)
        ptfmt.create({"w": ptfmt.empty((height, WIDTH), "float32")}, path)
        corners = [(r, c) for r in range(0, height, shape[0]) for c in range(0, WIDTH, shape[1])]
        random.Random(0).shuffle(corners)
        fill(path, np.ones(shape, np.float32), corners, each=False)
        size = f"{4 * height * WIDTH // MiB:,} MiB"
        table.append([size, f"{len(corners):,}", *usage_of(run_python(FINALIZE, path))])
    print("A process that only finalizes, after fills in random order:\n")
    print_table(["file", "fills", "time", "peak memory"], table)


def reopening(path: Path) -> None:
    table = []
    for count in 50, 500, 2000:
        ptfmt.create({"w": ptfmt.empty((count, 64), "float32")}, path)
        start = time.process_time()
        for row in random.Random(0).sample(range(count), count):
            fill(path, np.ones((1, 64), np.float32), [(row, 0)], each=False)
        table.append([f"{count:,}", f"{(time.process_time() - start) / count * 1000:.1f} ms"])
    print("Opening, filling one row and closing, in one process:\n")
    print_table(["rounds", "CPU time of each"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--count", type=int, default=20_000, help="of the skeleton's tensors")
    parser.add_argument("--mib", type=int, default=256, help="to fill: a multiple of 128")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("parts", nargs="*", help="such as sharding or filling; by default, all")
    options = parser.parse_args()
    count, rows, rounds = options.count, options.mib * MiB // (4 * WIDTH), options.rounds
    print(describe_machine("torch"), end="\n\n")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "model.pt")
        parts = {
            "making": partial(making, path, count, rounds),
            "sharding": partial(sharding, path, count, rounds),
            "filling": partial(filling, path, rows, rounds),
            "sealing": partial(sealing, path, rows, rounds),
            "memory": partial(memory, path, rows),
            "reopening": partial(reopening, path),
        }
        for name in options.parts or parts:
            parts[name]()
            clear(path.parent)


if __name__ == "__main__":
    main()
