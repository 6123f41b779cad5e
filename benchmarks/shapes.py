"""ptfmt beside torch, on checkpoints of the shapes that people have.

    python benchmarks/shapes.py [WORD ...] [--rounds N] [--chart FILE.svg]

torch writes every file that is read here. Loads are from a path, with a warm page cache, and saves
go to memory. Before any timing, what ptfmt loads must save back to torch's bytes. With words, only
the rows that contain one are run.
"""

from __future__ import annotations

import argparse
import io
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import chart
import numpy as np
import torch
from harness import Timing, describe_machine, interleave, print_table

import ptfmt

Timings = dict[str, Timing]


def model() -> torch.nn.Module:
    blocks = (
        torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)) for _ in range(500)
    )
    return torch.nn.Sequential(*blocks)


def state_dict() -> Any:
    return model().state_dict()


def training_checkpoint() -> Any:
    trained = model()
    optimizer = torch.optim.AdamW(trained.parameters())
    trained(torch.randn(4, 16)).sum().backward()
    optimizer.step()
    return {"model": trained.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


def parameters() -> Any:
    return dict(model().named_parameters())


def samples() -> Any:
    return [
        {"tokens": torch.randint(50_000, (8 + n % 57,)), "label": torch.randn(4), "id": f"row-{n}"}
        for n in range(2000)
    ]


def plain_values() -> Any:
    vocabulary = {f"token{n}": n for n in range(50_000)}
    return {"losses": torch.rand(150_000, dtype=torch.float64).tolist(), "vocabulary": vocabulary}


def tiny() -> Any:
    return {"x": torch.randn(16, 8), "y": torch.tensor([3])}


@dataclass(frozen=True)
class Shape:
    make: Callable[[], Any]
    weights_only: bool = True
    calls: int = 1  # One call on a tiny file is too short to time.


SHAPES = {
    "state_dict of 500 Linear and BatchNorm blocks": Shape(state_dict),
    "The same with its AdamW state": Shape(training_checkpoint),
    "A dict of its Parameters": Shape(parameters),
    "2,000 samples of two tensors and a string": Shape(samples),
    "The whole pickled model": Shape(model, weights_only=False),
    "150,000 floats and a vocabulary of 50,000": Shape(plain_values),
    "A tiny file of two tensors, 500 times": Shape(tiny, calls=500),
}
# Each row, and whether ptfmt checks the storage before it gives the slice.
COLUMNS = {"An eighth of a 512 MiB matrix's columns": True, "The same with verify=False": False}


def repeated(work: Callable[[], Any], calls: int) -> Callable[[], Any]:
    return lambda: [work() for _ in range(calls)]


def to_memory(save: Callable[..., Any], obj: Any) -> io.BytesIO:
    file = io.BytesIO()
    save(obj, file)
    return file


def time_shape(shape: Shape, path: Path, rounds: int) -> tuple[Timings, Timings]:
    """The times to load and to save. A model is not saved: ptfmt takes no live module."""
    theirs = shape.make()
    expected = to_memory(torch.save, theirs).getvalue()
    path.write_bytes(expected)
    loaders = {
        "ptfmt": partial(ptfmt.load, path),
        "torch": partial(torch.load, path, weights_only=shape.weights_only),
    }
    loads = interleave({n: repeated(load, shape.calls) for n, load in loaders.items()}, rounds)
    if not shape.weights_only:
        return loads, {}

    # An array cannot be a Parameter, so those are checked and saved as torch's own.
    ours = theirs if shape.make is parameters else ptfmt.load(path)
    if to_memory(ptfmt.save, ours).getvalue() != expected:
        raise RuntimeError("ptfmt's bytes are not torch's")
    savers = {
        "ptfmt": partial(to_memory, ptfmt.save, ours),
        "torch": partial(to_memory, torch.save, theirs),
    }
    saves = interleave({n: repeated(save, shape.calls) for n, save in savers.items()}, rounds)
    return loads, saves


def time_columns(path: Path, verify: bool, rounds: int) -> Timings:
    matrix = torch.rand(8192, 16384)
    picked = np.s_[:, 4096:6144]
    torch.save({"w": matrix}, path)
    slicers = {
        "ptfmt": lambda: ptfmt.open(path, verify=verify)["w"][picked],
        "torch": lambda: torch.load(path, mmap=True)["w"][picked].contiguous(),
    }
    if not np.array_equal(slicers["ptfmt"](), matrix[picked]):
        raise RuntimeError("ptfmt sliced wrong values")
    return interleave(slicers, rounds)


def speedup(timings: Timings) -> float:
    return timings["torch"].median / timings["ptfmt"].median


def cells(timings: Timings) -> list[object]:
    if not timings:
        return ["", "", ""]
    return [f"**{speedup(timings):.1f}x**", timings["ptfmt"], timings["torch"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="write the speed-ups as an SVG")
    args = parser.parse_intermixed_args()
    chosen = [name for name in (*SHAPES, *COLUMNS) if any(word in name for word in args.words)]

    torch.manual_seed(0)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.pt")
        for name in chosen:
            print(name, file=sys.stderr)
            if name in COLUMNS:
                results[name] = time_columns(path, COLUMNS[name], args.rounds), {}
            else:
                results[name] = time_shape(SHAPES[name], path, args.rounds)

    print(describe_machine("zlib-ng", "torch"), end="\n\n")
    rows = [[name, *cells(loads), *cells(saves)] for name, (loads, saves) in results.items()]
    print_table(["Work", "Load", "ptfmt", "torch", "Save", "ptfmt", "torch"], rows)
    if args.chart:
        bars = {
            name: {verb: speedup(t) for verb, t in zip(("load", "save"), pair, strict=True) if t}
            for name, pair in results.items()
        }
        args.chart.write_text(chart.draw(bars, "Speed beside torch (log scale)"))


if __name__ == "__main__":
    main()
