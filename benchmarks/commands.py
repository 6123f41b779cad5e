"""The ptfmt command: how fast `ls` starts, and the time and memory of the streaming commands.

    python benchmarks/commands.py [--mib 1024] [--folder DIR]

Each figure is of a whole process. The file is one float32 tensor, so nothing can be saved by
going tensor by tensor; it is measured as it lies, and transposed. The peer loads it with torch
and saves it with the safetensors library. About three times the size is needed on disk.
"""

import argparse
import compileall
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import MiB, describe_machine, interleave, print_table, run_child, run_python

import ptfmt

PTFMT = [sys.executable, "-m", "ptfmt"]
COLUMNS = 8192
PEER = """
import sys, torch, safetensors.torch
state = torch.load(sys.argv[1], weights_only=True)
dtype = getattr(torch, sys.argv[3])
safetensors.torch.save_file({k: v.to(dtype).contiguous() for k, v in state.items()}, sys.argv[2])
"""


def start_up(folder, rounds):
    compileall.compile_dir(Path(ptfmt.__file__).parent, quiet=1)  # as an install does
    path = folder / "ordinary.pt"
    state = {f"layers.{n // 10}.part{n % 10}.weight": np.zeros((64, 64), "f4") for n in range(300)}
    ptfmt.save(state, path)
    commands = {
        'python -c "import numpy"': [sys.executable, "-c", "import numpy"],
        "ptfmt ls, 300 tensors": [*PTFMT, "ls", path],
        "ptfmt ls --json": [*PTFMT, "ls", path, "--json"],
        "ptfmt info": [*PTFMT, "info", path],
    }
    timings = interleave({name: runner(command) for name, command in commands.items()}, rounds)
    floor = next(iter(timings.values())).median
    rows = [(name, timing, f"{timing.median / floor:.2f}") for name, timing in timings.items()]
    print_table(["command", "time", "ratio to importing numpy"], rows)


def runner(command):
    return lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def write_tensor(path, rows, transposed):
    """Filled block by block, so that this process stays small too."""
    storage = ptfmt.Storage.empty(4 * rows * COLUMNS, "float32")
    geometry = ((COLUMNS, rows), (1, COLUMNS)) if transposed else ((rows, COLUMNS), (COLUMNS, 1))
    ptfmt.create({"w": ptfmt.Tensor.from_storage(storage, "float32", *geometry)}, path)
    block = np.random.default_rng(0).standard_normal((512, COLUMNS), np.float32)
    with ptfmt.open(path, "r+") as skeleton:
        for start in range(0, rows, len(block)):
            part = block[: rows - start]
            index = slice(start, start + len(part))
            skeleton["w"][(..., index) if transposed else index] = part.T if transposed else part
    ptfmt.finalize(path)


def streaming(folder, mib, transposed):
    source, flat, other = folder / "big.pt", folder / "out.safetensors", folder / "out.pt"
    write_tensor(source, mib * MiB // (4 * COLUMNS), transposed)
    has_peer = all(map(importlib.util.find_spec, ("torch", "safetensors")))
    rows = []

    def measure(label, *words, peer_dtype=None):
        beside = ["", "", ""]
        if peer_dtype and has_peer:
            peer = run_python(PEER, source, flat, peer_dtype)
            flat.unlink()
        ours = run_child([*PTFMT, *words])
        if peer_dtype and has_peer:
            ratio = f"{peer.seconds / ours.seconds:.1f}"
            beside = [f"{peer.seconds:.2f}", f"{peer.peak_mib:.0f}", ratio]
        rows.append([label, f"{ours.seconds:.2f}", f"{ours.peak_mib:.0f}", *beside])

    measure("convert to safetensors", "convert", source, flat, peer_dtype="float32")
    measure("diff, equal", "diff", source, flat)
    flat.unlink()
    rounded = ("convert", source, flat, "--dtype", "bfloat16")
    measure("convert --dtype bfloat16", *rounded, peer_dtype="bfloat16")
    measure("diff --rtol, all values differ", "diff", source, flat, "--rtol", "0.01")
    flat.unlink()
    measure("repack", "repack", source, other)
    other.unlink()
    measure("verify", "verify", source)
    measure("show NAME", "show", source, "w")
    title = f"one {'transposed ' * transposed}tensor of {mib:,} MiB"
    print_table([title, "s", "peak MiB", "torch: s", "torch: peak MiB", "times faster"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of the tensor")
    parser.add_argument("--rounds", type=int, default=15, help="of the start-up timings")
    parser.add_argument("--folder", help="where to put the files")
    args = parser.parse_args()
    print(describe_machine("ml_dtypes"), end="\n\n")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        start_up(Path(folder), args.rounds)
        for transposed in (False, True):
            streaming(Path(folder), args.mib, transposed)


if __name__ == "__main__":
    main()
