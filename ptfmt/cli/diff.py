"""Compare the tensors of two checkpoints, which may be in different formats.

Two values agree if they are equal, both NaN, or |a - b| <= atol + rtol * |b|. Without a
tolerance, a change of dtype is a difference too. The exit status is 1 if there is any, or if a
file is a skeleton that is not known to be filled.

example:
  ptfmt diff model.pt model.safetensors --atol 1e-6
"""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections import Counter

from ..inspecting.difference import Comparison, Difference
from ..text import quote
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser, "a", "A")
    options.add_file(parser, "b", "B")
    for flag, kind in (("--atol", "absolute"), ("--rtol", "relative")):
        parser.add_argument(flag, type=_tolerance, default=0, metavar="X", help=f"{kind} tolerance")
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with (
        options.open_checkpoint(args.a, args) as a,
        options.open_checkpoint(args.b, args) as b,
        output.progress("comparing") as progress,
    ):
        comparison = Comparison(a, b, args.atol, args.rtol)
        found = list(comparison.differences(progress))
        unfinished = bool(a.missing() or b.missing())  # opening has warned of it
    same = len(set(comparison.common) - {difference.name for difference in found})
    if args.json:
        differences = list(map(dataclasses.asdict, found))
        output.print_json({"equal": not found, "same": same, "differences": differences})
    else:
        output.table(("name", "change", "detail"), [(d.name, d.change, _detail(d)) for d in found])
        counts = [f"{n:,} {change}" for change, n in Counter(d.change for d in found).items()]
        alike = "within the tolerance" if args.atol or args.rtol else "the same"
        tally = ", ".join([*counts, f"{output.counted(same, 'tensor')} {alike}"])
        output.line(tally, "bold red" if found else "bold green")
    return PROBLEM_FOUND if found or unfinished else SUCCESS


def _detail(difference: Difference) -> str:
    words = [difference.detail] if difference.detail else []
    if difference.count:
        words.append(f"{difference.count:,} of {difference.size:,} values")
    if difference.largest:
        words.append(f"largest difference {output.number(difference.largest)}")
    return ", ".join(words)


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a number of 0 or more, as in 1e-6")
    return value
