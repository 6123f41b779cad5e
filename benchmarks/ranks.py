"""Converting a ZeRO-3 checkpoint to safetensors, beside DeepSpeed's own zero_to_fp32.py.

    python benchmarks/ranks.py [--mib 1024] [--ranks 8] [--folder DIR]

It needs torch, safetensors and deepspeed. The checkpoint is written here in DeepSpeed's layout,
with Adam's two moments beside the weights, and the two results are checked against each other.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import MiB, Usage, describe_machine, print_table, run_child

import ptfmt

WIDTH = 2048


def write_run(folder: Path, mib: int, ranks: int) -> None:
    shapes = {}
    for layer in range(max(1, mib * MiB // (4 * WIDTH * WIDTH))):
        shapes[f"layers.{layer}.weight"] = torch.Size([WIDTH, WIDTH])
        shapes[f"layers.{layer}.bias"] = torch.Size([WIDTH])
    share = sum(-(-shape.numel() // ranks) for shape in shapes.values())
    model = {
        "module": {name: torch.empty(0) for name in shapes},
        "buffer_names": [],
        "param_shapes": [shapes],
        "shared_params": {},
    }
    step = folder / "global_step1"
    step.mkdir(parents=True)
    (folder / "latest").write_text(step.name)
    for rank in range(ranks):
        moments = {"exp_avg": torch.zeros(share), "exp_avg_sq": torch.zeros(share)}
        optimizer = {
            "zero_stage": 3,
            "partition_count": ranks,
            "optimizer_state_dict": {"state": {0: moments}},
            "fp32_flat_groups": [torch.rand(share)],
        }
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, step / f"{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, step / f"{stem}_optim_states.pt")


def check_same(ours: Path, theirs: Path) -> None:
    with ptfmt.open(ours) as a, ptfmt.open(theirs) as b:
        if set(a) != set(b) or not all(np.array_equal(a[name], b[name]) for name in a):
            raise RuntimeError("the two conversions differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of the float32 weights")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; it takes five times the size")
    options = parser.parse_args()
    deepspeed = importlib.util.find_spec("deepspeed")
    if deepspeed is None or deepspeed.origin is None:
        parser.error("deepspeed is not installed")
    original = Path(deepspeed.origin).parent / "utils" / "zero_to_fp32.py"
    os.environ["DS_ACCELERATOR"] = "cpu"

    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        run, ours, theirs = (Path(scratch, name) for name in ("run", "ours.safetensors", "theirs"))
        write_run(run, options.mib, options.ranks)
        script = shutil.copy(original, run)  # DeepSpeed puts it there as it saves.
        commands: dict[str, list[str | Path]] = {
            "ptfmt convert": ["-m", "ptfmt", "convert", run, ours],
            "zero_to_fp32.py": [script, run, theirs, "--safe_serialization"],
        }
        usages: dict[str, list[Usage]] = {name: [] for name in commands}
        for _ in range(options.repeats):
            ours.unlink(missing_ok=True)
            for name, command in commands.items():
                usages[name].append(run_child([sys.executable, *command]))
        check_same(ours, theirs)

    print(describe_machine("torch", "deepspeed"), end="\n\n")
    rows = []
    for name, runs in usages.items():
        seconds = statistics.median(usage.seconds for usage in runs)
        rows.append([name, f"{seconds:.2f} s", f"{max(usage.peak_mib for usage in runs):.0f} MiB"])
    print_table([f"ZeRO-3, {options.mib} MiB, {options.ranks} ranks", "Time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
