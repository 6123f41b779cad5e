"""`ptfmt stats --nonfinite` against `torch.load` and `isfinite`, on a file in the page cache.

    python benchmarks/stats.py [--mib 1024] [--dtype bfloat16] [--folder DIR]

Both run in this process, so neither pays for its imports. ptfmt also computes every statistic and
checks the CRCs. The aim is a ratio of at least 1 for bfloat16, in under 256 MiB.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import MiB, describe_machine, interleave, print_table, run_child

from ptfmt._cli import main as ptfmt_main


def write(path: Path, count: int, nbytes: int, dtype: torch.dtype) -> str:
    """Weights with one NaN among them. Gives the name of its tensor."""
    torch.manual_seed(0)
    size = nbytes // dtype.itemsize
    block = (torch.randn(min(size, 1 << 22)) * 0.02).to(dtype)
    state = {f"layer{n}.weight": block.repeat(size // len(block)) for n in range(count)}
    name = list(state)[-1]
    state[name][-1] = float("nan")
    torch.save(state, path)
    return name


def with_torch(path: Path) -> list[str]:
    state = torch.load(path, weights_only=True)
    return [name for name, tensor in state.items() if not torch.isfinite(tensor).all()]


def with_ptfmt(path: Path) -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        ptfmt_main(["stats", str(path), "--nonfinite", "--json"])
    return [row["name"] for row in json.loads(out.getvalue())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of each checkpoint")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write")
    options = parser.parse_args()
    total = options.mib * MiB

    print(describe_machine("torch"), end="\n\n")
    rows = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "model.pt")
        for count in (1, max(total // (32 * MiB), 1), total // (2 * MiB)):
            name = write(path, count, total // count, getattr(torch, options.dtype))
            if not with_torch(path) == with_ptfmt(path) == [name]:
                raise AssertionError("the NaN was not found")
            contenders = {"torch": partial(with_torch, path), "ptfmt": partial(with_ptfmt, path)}
            timings = interleave(contenders, options.rounds)
            ratio = timings["torch"].median / timings["ptfmt"].median
            usage = run_child([sys.executable, "-m", "ptfmt", "stats", path])
            label = f"{count:,} of {total // count // MiB:,} MiB"
            rows.append([label, *timings.values(), f"{ratio:.2f}", f"{usage.peak_mib:.0f} MiB"])
    header = [f"Tensors of {options.dtype}", "torch.load and isfinite", "ptfmt stats", "Ratio"]
    print_table([*header, "ptfmt's peak memory"], rows)


if __name__ == "__main__":
    main()
