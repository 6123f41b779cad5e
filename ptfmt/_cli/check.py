"""Say whether torch.load(weights_only=True) would take a file, and from which release.

Each global, opcode or record in the way is listed with its cure. No torch is needed.
The globals that are known to run code come first.
The exit status is 0 if the file would load as it is, and 1 if not.

example:
  ptfmt check model.pt --torch-version 2.6
"""

from __future__ import annotations

import argparse
import dataclasses
from itertools import groupby

from .._text import escape
from .._torch_check import Compatibility, check, release_rules
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS

_JSON_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a path or a URL")
    parser.add_argument(
        "--torch-version",
        default=release_rules.REFERENCE,
        type=_version,
        metavar="X.Y",
        help="the release to answer for (default: %(default)s)",
    )
    options.add_json(parser)
    options.add_limit(parser)


def run(args: argparse.Namespace) -> int:
    answer = check(args.file, torch_version=args.torch_version, limits=options.limits(args))
    if args.json:
        fields = {"ok": answer.ok, "since": answer.since, "cure": answer.cure}
        output.print_json({"version": _JSON_VERSION, **fields, **dataclasses.asdict(answer)})
    else:
        _print(answer)
    return SUCCESS if answer.ok else PROBLEM_FOUND


def _print(answer: Compatibility) -> None:
    output.line(str(answer).partition("\n")[0], "bold green" if answer.ok else "bold red")
    for cure, problems in groupby(answer.problems, lambda problem: problem.cure):
        for problem in problems:
            text = f"  {problem.kind} {escape(problem.name)}: {problem.cause}"
            output.line(text, "bold red" if problem.runs_code else None)
        output.line(f"      {cure}", "cyan")
    if any(problem.cured_by_code for problem in answer.problems):
        output.line("run such lines before torch.load, and only if you trust what they name")
    output.line(f"releases that load it as it is: {_spans(answer.releases)}")


def _spans(releases: tuple[str, ...]) -> str:
    """The releases as ranges, such as "1.13 to 2.4, 2.13"."""
    spans = []
    for loads, group in groupby(release_rules.RELEASES, lambda release: release in releases):
        if loads:
            first, *later = group
            spans.append(f"{first} to {later[-1]}" if later else first)
    return ", ".join(spans) or "none"


@options.parsed_by
def _version(text: str) -> str:
    release_rules.checked_release(text)
    return text
