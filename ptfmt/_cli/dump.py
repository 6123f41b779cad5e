"""Print a file as the typed JSON of the conformance cases, with every value read and checked.

Data longer than 1 KiB is given by its SHA-256. spec/cases.md defines the JSON.
Like any reader that `ptfmt conformance` tests, it exits with 1 to refuse a file.

example:
  ptfmt dump model.pt > model.json
"""

from __future__ import annotations

import argparse
import sys

from .._conformance.description import document, to_text
from .._conformance.ptfmt_describer import describe_checkpoint
from .._errors import Error, UnsupportedError
from .._io.opening import display_name
from .._limits import DEFAULT_LIMITS
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS, explain

_FRAMES_PER_LEVEL = 8  # the most that describing one level of a structure takes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint in any format that ptfmt reads")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + _FRAMES_PER_LEVEL * DEFAULT_LIMITS.depth)
    try:
        sys.stdout.write(_dump(args) + "\n")
    except Error as error:
        output.note(explain(error.at(file=display_name(args.file))))
        return PROBLEM_FOUND
    finally:
        sys.setrecursionlimit(usual)
    return SUCCESS


def _dump(args: argparse.Namespace) -> str:
    with options.open_checkpoint(args.file, args) as checkpoint:
        try:
            return to_text(document(describe_checkpoint(checkpoint, options.limits(args))))
        except RecursionError:
            raise UnsupportedError("it nests too deeply for JSON; try `ptfmt ls`") from None
