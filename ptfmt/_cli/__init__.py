"""The `ptfmt` command.

Each command is a module here, imported only when it is chosen. Its docstring is its `--help`, and
ends in an example. It supplies `configure(parser)` and `run(args)`, which gives the exit status.
It raises `ptfmt.Error`, `OSError` or `UsageError` and leaves the wording and the status to `main`.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._errors import Error
from .._io.opening import display_name, is_url
from . import output
from .failures import CLOSED_PIPE, INTERRUPTED, USAGE, UsageError, explain, status_for

COMMANDS = {
    "ls": "list the tensors",
    "info": "sum up a checkpoint, with charts of where its bytes go",
    "show": "print the structure, or one tensor's values and statistics",
    "stats": "print each tensor's statistics, or find the NaNs and infinities",
    "verify": "check the checksums and the structure",
    "diff": "compare the tensors of two checkpoints",
    "convert": "convert to .pt, .safetensors or .npz, whole or in shards",
    "repack": "write a clean, compact .pt, or salvage a damaged one",
    "skeleton": "reserve a checkpoint's space, to be filled later",
    "fill": "write an array into a skeleton",
    "finalize": "seal a skeleton that is filled",
    "unseal": "make some tensors unfilled again, to replace them in place",
    "check": "say whether torch.load(weights_only=True) would take a file",
    "dump": "print a file as the JSON of the conformance cases",
    "conformance": "run the conformance cases on a reader or a writer",
}

_OVERVIEW = """Look inside, compare, convert, repair and build PyTorch checkpoints, without torch.

example:
  ptfmt info model.pt
"""
_STATUSES = """exit status: 0 fine; 1 a difference, a NaN, damage or an unfinished skeleton was
found; 2 wrong usage; 3 the input is unreadable or the output unwritable"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line, and give its exit status."""
    if argv is None:  # The process is the command's, so what was imported lasts as long as it.
        gc.freeze()
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0] if words and words[0] in COMMANDS else None
    output.prepare_streams()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_: output.warn([explain(message)])
            status = _run(command, words)
        sys.stdout.flush()
    except UsageError as error:
        program = f"ptfmt {command}" if command else "ptfmt"
        output.note(f"{explain(_without_secrets(str(error), words))}; see '{program} --help'")
        return USAGE
    except BrokenPipeError:
        _abandon_output()
        return CLOSED_PIPE
    except (Error, OSError, MemoryError) as error:
        output.note(explain(error))
        _abandon_output()
        return status_for(error)
    except KeyboardInterrupt:
        output.note("interrupted")
        return INTERRUPTED
    return status


def _without_secrets(message: str, words: list[str]) -> str:
    """argparse repeats the words that it does not understand, and any of them may be a URL."""
    for word in words:
        url = word.partition("=")[2] if word.startswith("-") else word
        if is_url(url):
            message = message.replace(url, display_name(url))
    return message


def _run(command: str | None, words: list[str]) -> int:
    try:
        if command is None:
            _overview().parse_args(words)
            raise UsageError("give the command first")
        module = importlib.import_module(f"{__name__}.{command}")
        parser = _parser(f"ptfmt {command}", module.__doc__)
        module.configure(parser)
        args = parser.parse_intermixed_args(words[1:])
    except SystemExit:  # --help or --version, which have printed
        return 0
    status: int = module.run(args)
    return status


def _parser(name: str, description: str | None, epilog: str | None = None) -> _Parser:
    return _Parser(
        prog=name,
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or every new flag could break a script
    )


def _overview() -> _Parser:
    listing = "".join(f"  {name:<13}{summary}\n" for name, summary in COMMANDS.items())
    parser = _parser("ptfmt", _OVERVIEW, f"commands:\n{listing}\n{_STATUSES}")
    parser.add_argument("--version", action="version", version=f"ptfmt {__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help="each has a --help")
    rest = parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    rest.required = False  # or argparse names it when the command is missing
    return parser


def _abandon_output() -> None:
    """Leave nothing for Python to fail on when it flushes standard output at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
