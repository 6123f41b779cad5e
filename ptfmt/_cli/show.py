"""Print a checkpoint's structure with its plain values, or a tensor's values and statistics.

NAME is a tensor, or any other part of the structure, with dots between its keys.

examples:
  ptfmt show checkpoint.pt
  ptfmt show checkpoint.pt model.fc.weight
"""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

import numpy as np

from .._checkpoint import Checkpoint, budget_of
from .._inspect import outline
from .._inspect.statistics import EDGE, WHOLE, Statistics, corners, statistics
from .._lookup import find
from .._notes import remarks
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor
from .._tensors.dense import tensor as wrap
from .._tensors.streaming import check_expansion
from .._tensors.tensor_like import as_tensor
from . import options, output
from .failures import SUCCESS


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    parser.add_argument("name", metavar="NAME", nargs="?", help="what to show (default: all)")
    parser.add_argument("--all", action="store_true", help="cut no list or string short")
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with options.open_checkpoint(args.file, args) as checkpoint:
        budget = budget_of(checkpoint)
        value = checkpoint.tree if args.name is None else find(checkpoint, args.name, budget)
        output.warn(remarks(checkpoint, args.name))
        tensor = as_tensor(value)
        if tensor is not None:
            check_expansion([tensor], budget.limits, "the tensor")
            document = _examine(args.name or "", tensor, checkpoint, args.json)
            if args.json:
                output.print_json(document)
        elif args.json:
            output.print_json(outline.plain(value, budget))
        else:
            for line in outline.lines(value, budget, whole=args.all):
                output.line(line)
    return SUCCESS


def _examine(name: str, tensor: BaseTensor, file: Checkpoint, quiet: bool) -> dict[str, Any]:
    """Give a tensor's JSON, and unless `quiet` print its text."""
    document = {"name": name, "kind": kind_of(tensor), "dtype": tensor.torch_dtype}
    facts: dict[str, Any] = {**document, "shape": tensor.shape, "nbytes": tensor.nbytes}
    budget = budget_of(file)
    if not quiet:
        first, *attributes = outline.lines(tensor, budget)
        output.line(f"{name}: {first}" if name else first, "bold")
        for line in attributes:
            output.line(line)
    if not isinstance(tensor, Tensor):
        with tensor._named_in_errors():
            tensor._validate(budget)
        if not quiet:
            output.line(repr(tensor))
        facts["parts"] = {}
        for label, part in tensor._parts().items():
            if not quiet:
                output.line()
            held = part if isinstance(part, Tensor) else wrap(part)
            facts["parts"][label] = _examine(f"{name}.{label}".lstrip("."), held, file, quiet)
    elif not tensor.storage._is_empty:
        facts |= _examine_values(tensor, quiet)
    elif not quiet:
        output.line("it has no data")
    return facts


def _examine_values(tensor: Tensor, quiet: bool) -> dict[str, Any]:
    found = None
    if tensor._dtype._has_numpy:
        with output.progress("reading") as progress:
            found = statistics(tensor, progress)
    shown = corners(tensor)
    if not quiet:
        if shown is not None:
            _print_values(shown, tensor)
        if found is not None and found.count > 1:
            _print_statistics(found, tensor._dtype.kind == "complex")
    facts: dict[str, Any] = {"values": None}
    if shown is not None and tensor.size <= WHOLE:
        if shown.dtype.kind == "c":  # JSON has no complex numbers
            shown = np.stack([shown.real, shown.imag], -1)
        facts["values"] = shown.tolist()
    if found is not None:
        facts |= dataclasses.asdict(found)
    return facts


def _print_values(shown: Any, tensor: Tensor) -> None:
    threshold = WHOLE if tensor.size <= WHOLE else 0
    digits = 4 if tensor._dtype._swap_width < 4 else 8
    text = np.array2string(
        shown, max_line_width=100, precision=digits, threshold=threshold, edgeitems=EDGE
    )
    if not tensor._dtype._has_numpy:
        output.line("its stored bits:")
    for line in text.split("\n"):
        output.line(line)


def _print_statistics(found: Statistics, magnitudes: bool) -> None:
    output.heading("statistics of the magnitudes" if magnitudes else "statistics")
    figures = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std}
    figures |= {"zeros": found.zeros, "NaN": found.nan, "inf": found.inf}
    rows = [(key, output.number(value)) for key, value in figures.items() if value is not None]
    output.facts(rows, indent=2)
    if found.histogram:
        output.heading("histogram")
        width = max(len(_edge(bucket.low)) for bucket in found.histogram)
        bars = []
        for bucket in found.histogram:
            low, high = _edge(bucket.low), _edge(bucket.high)
            label = low.rjust(width)
            if high != low:
                label += f" to {high}"
            bars.append((label, bucket.count, f"{bucket.count:,}"))
        output.chart(bars)


def _edge(value: float) -> str:
    return output.number(value if abs(value) < 1e12 else float(value), 4)
