"""Print a file as the typed JSON of the conformance cases, with every value read and checked.

Data longer than 1 KiB is given by its SHA-256. spec/cases.md defines the JSON.

example:
  ptfmt dump model.pt > model.json
"""

from __future__ import annotations

import argparse
import sys

from ..conformance.description import document, to_text
from ..conformance.dumping import describe_checkpoint
from . import options
from .failures import FINE


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a checkpoint in any format that ptfmt reads")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with options.open_checkpoint(args.file, args) as checkpoint:
        value = describe_checkpoint(checkpoint, options.limits(args))
    sys.stdout.write(to_text(document(value)) + "\n")
    return FINE
