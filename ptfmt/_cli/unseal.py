"""Make some tensors of a checkpoint unfilled again, to replace them without moving the others.

Their old values are given up. Write the new ones with 'ptfmt fill', and then run 'ptfmt finalize'.

example:
  ptfmt unseal model.pt norm.weight norm.bias
"""

from __future__ import annotations

import argparse

from .._load import open as open_file
from .._skeleton.unsealing import unseal
from . import options, output
from .failures import SUCCESS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .pt file, which moves into FILE.partial/")
    parser.add_argument("names", metavar="NAME", nargs="+", help="a tensor to give up")
    options.add_json(parser)
    options.add_limit(parser)


def run(args: argparse.Namespace) -> int:
    limits = options.limits(args)
    unseal(args.file, args.names, limits=limits)
    with open_file(args.file, "r+", limits=limits) as skeleton:
        missing = skeleton.missing()
    if args.json:
        output.print_json({"file": args.file, "missing": missing})
    else:
        output.line(f"unsealed {args.file}: {output.counted(len(missing), 'tensor')} to fill")
    return SUCCESS
