"""Check every checksum and the structure of a checkpoint, and name each tensor that is damaged.

The exit status is 0 if nothing is wrong, and 1 for damage or an unfinished skeleton.

example:
  ptfmt verify model.pt
"""

from __future__ import annotations

import argparse
from typing import Any

from .._errors import FETCH_AGAIN, CorruptError, Error
from .._storage.check import FETCH_OR_TRUST
from .._verify import Report, verify
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS, explain

_SALVAGE = "fetch the file again, or keep the rest with 'ptfmt repack --salvage'"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    options.add_json(parser)
    options.add_assume_complete(parser)
    options.add_limit(parser)


def run(args: argparse.Namespace) -> int:
    with output.progress("verifying") as progress:
        report = verify(
            args.file,
            assume_complete=args.assume_complete,
            limits=options.limits(args),
            progress=progress,
        )
    if args.json:
        problems = list(map(problem_json, report.problems))
        output.print_json({**vars(report), "ok": report.ok, "problems": problems})
    else:
        _print(report)
    return SUCCESS if report.ok else PROBLEM_FOUND


def problem_json(problem: Error) -> dict[str, Any]:
    return {"tensor": problem.tensor, "place": problem.place, "cause": _cause(problem)}


def problem_line(problem: Error) -> str:
    return ": ".join(filter(None, [problem.tensor, problem.place, _cause(problem)]))


def _cause(problem: Error) -> str:
    """Advice on damage is left out, since it would be the same on every line."""
    return explain(
        problem._problem if isinstance(problem, CorruptError) else problem._command_cause
    )


def _print(report: Report) -> None:
    for problem in report.problems:
        output.line(problem_line(problem))
    found = [f"{output.counted(len(report.verified), 'tensor')} verified"]
    if report.unverified:
        found.append(f"{len(report.unverified):,} with no checksum, so damage would not show")
    if report.ok:
        output.line(f"ok: {', '.join(found)}", "bold green")
    else:
        problems = output.counted(len(report.problems), "problem")
        output.line(f"failed: {', '.join([problems, *found])}", "bold red")
        for advice in _ways_on(report):
            output.line(advice)


def _ways_on(report: Report) -> list[str]:
    """The advice on damage, which `_cause` has left out."""
    damage = [problem for problem in report.problems if isinstance(problem, CorruptError)]
    if (report.verified or report.unverified) and any(problem.tensor for problem in damage):
        return [_SALVAGE]
    offered = dict.fromkeys(problem._advice for problem in damage)
    return [FETCH_AGAIN if way is FETCH_OR_TRUST else way.command for way in offered if way]
