"""Compare the tensors of two checkpoints, which may be in different formats.

Two values agree if they are equal, both NaN, or |a - b| <= atol + rtol * |b|. Without a
tolerance, a change of dtype is a difference too. The exit status is 1 if there is any, or if
something could not be compared, as in a skeleton that is not known to be filled.

--key, --strip-prefix and --rename apply to A, as convert would apply them. If the key or a prefix
fits B too, say which you mean with --both or --no-both.

examples:
  ptfmt diff model.pt model.safetensors --atol 1e-6
  ptfmt diff epoch3.ckpt epoch4.ckpt --values
  ptfmt diff last.ckpt export.safetensors --key state_dict --strip-prefix model.
  ptfmt diff epoch3.ckpt epoch4.ckpt --key state_dict --both
"""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections import Counter

from .._inspect.comparing import Change
from .._inspect.difference import Difference, diff
from .._text import quote
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser, "a", "A")
    options.add_file(parser, "b", "B")
    for flag, kind in (("--atol", "absolute"), ("--rtol", "relative")):
        parser.add_argument(flag, type=_tolerance, default=0, metavar="X", help=f"{kind} tolerance")
    parser.add_argument(
        "--values", action="store_true", help="compare plain values too, such as the epoch"
    )
    options.add_naming(parser)
    parser.add_argument(
        "--both",
        action=argparse.BooleanOptionalAction,
        help="apply --key, --strip-prefix and --rename to B too",
    )
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with output.progress("comparing") as progress:
        found = diff(
            args.a,
            args.b,
            atol=args.atol,
            rtol=args.rtol,
            values=args.values,
            **options.naming(args),
            both=args.both,
            verify=args.verify,
            assume_complete=args.assume_complete,
            limits=options.limits(args),
            progress=progress,
        )
    output.warn(found.notes)
    if args.json:
        output.print_json(
            {
                "equal": found.same,
                "same": len(found.unchanged),
                "differences": list(map(dataclasses.asdict, found.changes)),
                "skipped": found.skipped,
                "values_compared": args.values,
            }
        )
    else:
        _print(found, args)
    return SUCCESS if found.same else PROBLEM_FOUND


def _print(found: Difference, args: argparse.Namespace) -> None:
    rows = [(change.name, change.change, _detail(change)) for change in found.changes]
    rows += [(name, "skipped", reason) for name, reason in found.skipped.items()]
    output.table(("name", "change", "detail"), rows)
    counts = [f"{count:,} {word}" for word, count in Counter(row[1] for row in rows).items()]
    alike = "within the tolerance" if args.atol or args.rtol else "the same"
    tally = ", ".join([*counts, f"{output.counted(len(found.unchanged), 'tensor')} {alike}"])
    if not args.values:
        tally += "; plain values were not compared (see --values)"
    elif found.same:
        tally += "; plain values are the same"
    output.line(tally, "bold green" if found.same else "bold red")


def _detail(change: Change) -> str:
    words = [change.detail] if change.detail else []
    if change.count:
        words.append(f"{change.count:,} of {change.size:,} values")
    if change.largest:
        words.append(f"largest difference {output.number(change.largest)}")
    return ", ".join(words)


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a number of 0 or more, as in 1e-6")
    return value
