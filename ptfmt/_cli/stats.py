"""Print each tensor's minimum, maximum, mean, standard deviation, zeros, NaNs and infinities.

The first four are of the finite values. With --nonfinite, the exit status is 1 if any tensor has
a NaN or an infinity, or if some values could not be measured.

examples:
  ptfmt stats model.pt '*.weight'
  ptfmt stats last.ckpt --nonfinite
"""

from __future__ import annotations

import argparse
from typing import Any

from .._inspect.listing import shape_text
from .._inspect.tabulating import UNFILLED, WRAPPER, Measurement, choose, tabulate
from .._notes import file_remarks
from .._tensors.base import kind_of
from .._text import quote_all
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS

_FIGURES = ("min", "max", "mean", "std", "zeros", "nan", "inf")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    options.add_glob(parser)
    parser.add_argument(
        "--nonfinite", action="store_true", help="print only the tensors with a NaN or an infinity"
    )
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with options.open_checkpoint(args.file, args) as checkpoint:
        tensors, others = choose(checkpoint, args.glob)
        output.warn(file_remarks(checkpoint))
        with output.progress("measuring") as progress:
            rows = tabulate(checkpoint, tensors, progress)
    is_unfinished = any(row.note == UNFILLED for row in rows)
    measured = sum(row.found is not None for row in rows)
    if args.nonfinite:
        others += [row.name for row in rows if row.found is None and row.note != WRAPPER]
        rows = [row for row in rows if row.found and (row.found.nan or row.found.inf)]
    if others:
        output.warn([f"not measured: {quote_all(others)}"])
    if args.json:
        output.print_json(list(map(_entry, rows)))
    elif rows:
        _print(rows)
    elif args.nonfinite and not others:
        output.note(f"no NaN or infinity in {output.counted(measured, 'tensor')}")
    elif not others:
        output.note("no tensors in it")
    fails_check = args.nonfinite and (rows or others)
    return PROBLEM_FOUND if is_unfinished or fails_check else SUCCESS


def _figures(row: Measurement, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: None if row.found is None else getattr(row.found, key) for key in keys}


def _entry(row: Measurement) -> dict[str, Any]:
    tensor = row.tensor
    return {
        "name": row.name,
        "kind": kind_of(tensor),
        "dtype": tensor.torch_dtype,
        "shape": tensor.shape,
        **_figures(row, ("count", *_FIGURES)),
        "note": row.note,
    }


def _print(rows: list[Measurement]) -> None:
    has_notes = any(row.note for row in rows)
    lines = []
    for row in rows:
        figures = _figures(row, _FIGURES).values()
        cells = [row.name, row.tensor.torch_dtype, shape_text(row.tensor)]
        cells += ["-" if figure is None else output.number(figure) for figure in figures]
        lines.append([*cells, row.note or ""] if has_notes else cells)
    headers = ["name", "dtype", "shape", *_FIGURES]
    output.table([*headers, "note"] if has_notes else headers, lines, right=_FIGURES)
