"""Check a filled skeleton, seal it, and give it its name as an ordinary checkpoint.

While anything is unfilled, or has changed since it was filled, the exit status is 1.

example:
  ptfmt finalize model.pt
"""

from __future__ import annotations

import argparse

from .._errors import NoDataError
from .._io.in_place import local_path
from .._skeleton.finalizing import finalize, opened_to_change
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS, explain


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a skeleton")
    parser.add_argument(
        "--assume-filled",
        action="store_true",
        help="take the bytes as they are, for a file that was filled through its offsets",
    )
    options.add_json(parser)
    options.add_limit(parser)


def run(args: argparse.Namespace) -> int:
    limits = options.limits(args)
    try:
        with output.progress("sealing") as progress:
            did_seal = finalize(
                args.file, assume_filled=args.assume_filled, progress=progress, limits=limits
            )
    except NoDataError as error:
        output.note(explain(error))
        if args.json:
            with opened_to_change(local_path(args.file), limits) as opened:
                missing = opened.fills.missing(opened.tensors())
            output.print_json({"file": args.file, "ok": False, "missing": missing})
        return PROBLEM_FOUND
    if args.json:
        output.print_json(
            {"file": args.file, "ok": True, "missing": [], "already_sealed": not did_seal}
        )
    elif did_seal:
        output.line(f"sealed {args.file}")
    else:
        output.line(f"{args.file} was already sealed, and is left as it is")
    return SUCCESS
