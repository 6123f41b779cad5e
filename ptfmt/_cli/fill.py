"""Write an array from a .npy file into a tensor of a skeleton. Several fills can run at once.

examples:
  ptfmt fill model.pt norm.weight norm.npy
  ptfmt fill model.pt embed.weight rows.npy --at 0:1024 --round
"""

from __future__ import annotations

import argparse
import re
from typing import Any

from .._dtypes import DType
from .._load import open as open_file
from .._skeleton.from_npy import fill
from .._tensors.rounding import flushed_text
from .._text import quote
from . import options, output
from .failures import SUCCESS

_NUMBER = r"\s*(-?\d{1,19})?\s*"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a skeleton")
    add("name", metavar="NAME", help="the tensor to fill")
    add("array", metavar="ARRAY.npy", help="its values, as numpy.save writes them")
    add("--at", type=_index, default=..., metavar="INDEX", help="a part, as in :,0:512 or --at=-8:")
    add(
        "--npy-dtype",
        type=options.parsed_by(DType),
        metavar="DTYPE",
        help="which float8 type the array holds",
    )
    add("--round", action="store_true", help="round floats to the tensor's dtype")
    options.add_force_dtype(parser)
    options.add_json(parser)
    options.add_limit(parser)


def run(args: argparse.Namespace) -> int:
    with open_file(args.file, "r+", limits=options.limits(args)) as skeleton:
        flushed = fill(
            skeleton,
            args.name,
            args.array,
            args.at,
            args.npy_dtype,
            rounding=args.round,
            force=args.force_dtype,
        )
        skeleton.flush()
        missing = skeleton.missing()
    if flushed:
        output.warn([flushed_text({args.name: flushed})])
    if args.json:
        output.print_json({"file": args.file, "name": args.name, "missing": missing})
    elif missing:
        output.line(f"wrote to {args.name}; {output.counted(len(missing), 'tensor')} left to fill")
    else:
        output.line(f"wrote to {args.name}; all is filled, so 'ptfmt finalize' can seal it")
    return SUCCESS


def _index(text: str) -> tuple[Any, ...]:
    """What stands between the brackets in numpy: integers, slices and an ellipsis."""
    items: list[Any] = []
    for part in text.strip().removeprefix("[").removesuffix("]").split(","):
        match = re.fullmatch(f"{_NUMBER}(?::{_NUMBER})?(?::{_NUMBER})?", part, re.ASCII)
        if part.strip() == "...":
            items.append(...)
        elif match is None or not part.strip():
            raise argparse.ArgumentTypeError(f"{quote(text)} is not an index such as 0:8,3")
        elif ":" in part:
            bounds = [None if number is None else int(number) for number in match.groups()]
            items.append(slice(*bounds))
        else:
            items.append(int(part))
    return tuple(items)
