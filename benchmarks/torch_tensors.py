"""`ptfmt.save` against `torch.save`, on the same state_dicts of torch's tensors.

    python benchmarks/torch_tensors.py [--mib 1024] [--count 20000] [--folder DIR]

Each save makes a new file, and neither syncs it. The aim is a ratio of at least 1.5 in every row.
"""

from __future__ import annotations

import argparse
import filecmp
import tempfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import torch
from harness import MiB, describe_machine, interleave, print_table

import ptfmt

SAVERS = {"torch.save": torch.save, "ptfmt.save": ptfmt.save}


def state_dict(count: int, nbytes: int) -> OrderedDict[str, torch.Tensor]:
    """That of a real module, so that it has `_metadata`. Each layer has two tensors."""
    layers = (torch.nn.LayerNorm(nbytes // 2, dtype=torch.bfloat16) for _ in range(count // 2))
    state = torch.nn.Sequential(*layers).state_dict()
    for tensor in state.values():
        tensor.view(torch.int16).random_()
    return state


def measure(state: OrderedDict[str, torch.Tensor], folder: Path, rounds: int) -> list[object]:
    path, theirs = folder / "model.pt", folder / "theirs.pt"
    torch.save(state, path)
    path.rename(theirs)
    ptfmt.save(state, path)
    if not filecmp.cmp(path, theirs, shallow=False):
        raise AssertionError("the two files differ")
    theirs.unlink()
    contenders = {name: partial(save, state, path) for name, save in SAVERS.items()}
    timings = interleave(contenders, rounds, before=path.unlink)
    path.unlink()
    ratio = timings["torch.save"].median / timings["ptfmt.save"].median
    return [*timings.values(), f"{ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large checkpoints")
    parser.add_argument("--count", type=int, default=20_000, help="how many small tensors")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to write")
    options = parser.parse_args()
    total = options.mib * MiB
    shapes = [(options.count, 256), (total // 4 // 65536, 65536), (16, total // 16)]

    print(describe_machine("torch"), end="\n\n")
    rows = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for count, nbytes in shapes:
            cells = measure(state_dict(count, nbytes), Path(folder), options.rounds)
            rows.append([f"{count:,} tensors of {nbytes:,} bytes", *cells])
    print_table(["state_dict", *SAVERS, "Ratio"], rows)


if __name__ == "__main__":
    main()
