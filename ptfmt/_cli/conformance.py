"""Run the conformance cases on ptfmt, on any other reader or writer, or on torch.

A reader prints the file's JSON, which spec/cases.md defines. A writer saves the case's structure at
{out}; it may take it from the file at {in} or the JSON at {json}. Either refuses a case by printing
{"refused": "why"} or, except under --claim, by exiting with 1.
Commands are split as a shell would split them, and run without one.
The exit status is 0 only if every selected case passes.

examples:
  ptfmt conformance --reader 'python my_reader.py {}' --claim dense --claim views
  ptfmt conformance --export cases
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from .._conformance import report, runner
from .._conformance.cases import TIERS, Case, export, find_cases
from .._conformance.expectations import parse_expected, under_claim, with_expected
from .._conformance.programs import Program
from .._conformance.torch_process import NoTorchError, Torch
from .._conformance.verdicts import Result, Suite
from .._text import quote
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS, UsageError

_MAX_LISTED = 20
_WORST_FIRST = ("wrong", "crashed", "refused", "right")
_MAX_TIMEOUT = 86_400


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reader", metavar="'CMD {}'", help="test this reader, not ptfmt")
    add("--writer", metavar="'CMD {in} {out}'", help="test this writer, not ptfmt")
    add(
        "--torch",
        nargs="?",
        const=sys.executable,
        metavar="PYTHON",
        help="test the torch of this interpreter or another, as a reader and as a writer",
    )
    add(
        "--tier",
        action="append",
        default=[],
        choices=TIERS,
        metavar="TIER",
        help=f"only this tier, and any others given: {', '.join(TIERS)}",
    )
    add(
        "--case",
        action="append",
        default=[],
        metavar="GLOB",
        help="only the cases whose names match, as in 'valid/views/*' or 'transposed'",
    )
    add(
        "--claim",
        action="append",
        default=[],
        choices=TIERS,
        metavar="TIER",
        help="this tier must pass; in the others a case may be refused, but never got wrong",
    )
    add("--expect", metavar="FILE", help="known misses: fail on any other, or on one that passes")
    add("--exact", action="store_true", help="require torch's own bytes of the writer")
    add("--strict", action="store_true", help="require every detail, as ptfmt does of itself")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for one case (default: 60)")
    add("--jobs", type=int, default=os.cpu_count() or 1, metavar="N", help="programs run at once")
    add("--verbose", action="store_true", help="list every miss, those that are allowed too")
    options.add_json(parser)
    add("--junit", action="store_true", help="print JUnit XML instead of text")
    add("--list", action="store_true", help="print the cases' paths, and run nothing")
    add("--export", metavar="DIR", help="copy the cases there with a manifest, and run nothing")


def run(args: argparse.Namespace) -> int:
    if args.json + args.junit + args.list + (args.export is not None) > 1:
        raise UsageError("give only one of --json, --junit, --list and --export")
    if args.exact and args.writer is None:
        raise UsageError("--exact judges a writer, so it needs --writer")
    if None not in (args.expect, args.reader, args.writer):
        raise UsageError(
            "--expect lists one program's misses; test the reader and the writer apart"
        )
    if args.tier and not set(args.claim) <= set(args.tier):
        raise UsageError("--tier leaves out a tier that is claimed; --claim runs them all")
    if args.jobs < 1 or not 0 < args.timeout <= _MAX_TIMEOUT:
        raise UsageError("--jobs and --timeout must be above 0, and --timeout at most a day")
    cases = _select(args.tier, args.case)
    if args.list:
        for case in cases:
            output.line(str(case.path))
        return SUCCESS
    if args.export is not None:
        return _export(cases, args.export)
    expected = {} if args.expect is None else _read_expected(args.expect)
    suites = [suite for suite in _suites(args, cases) if suite.results]
    if not suites:
        raise UsageError("a writer is given only valid cases, and none is selected")
    claims = [tier for tier in TIERS if tier in args.claim]
    if claims:
        suites = [under_claim(suite, claims) for suite in suites]
    suites = with_expected(suites, expected)
    if args.json:
        output.print_json(report.to_json(suites, claims))
    elif args.junit:
        sys.stdout.write(report.to_junit(suites) + "\n")
    else:
        for suite in suites:
            _print(suite, args.verbose)
    return SUCCESS if all(suite.passed for suite in suites) else PROBLEM_FOUND


def _export(cases: list[Case], folder: str) -> int:
    try:
        manifest = export(cases, Path(folder).expanduser())
    except ValueError as error:
        raise UsageError(f"--export: {error}") from None
    output.line(f"wrote {output.counted(len(cases), 'case')}, listed in {manifest}")
    return SUCCESS


def _read_expected(path: str) -> dict[str, str | None]:
    try:
        return parse_expected(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"--expect: {path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise UsageError(f"--expect: {path}: {error}") from None


def _select(tiers: list[str], patterns: list[str]) -> list[Case]:
    cases = find_cases(tiers, patterns)
    for pattern in patterns:
        if not any(case.matches(pattern) for case in cases):
            raise UsageError(f"no selected case matches {quote(pattern)}; --list shows them")
    return cases


def _suites(args: argparse.Namespace, cases: list[Case]) -> list[Suite]:
    if args.reader is None and args.writer is None and args.torch is None:
        return runner.run_ptfmt(cases)
    reader = _program("--reader", args.reader, "{}", args)
    writer = _program("--writer", args.writer, "{out}", args)
    suites = []
    if args.torch is not None:
        try:
            with Torch(args.torch, args.timeout) as torch:
                suites += runner.run_torch(torch, cases)
        except NoTorchError as error:
            raise UsageError(f"--torch: {error}") from None
    if reader:
        suites.append(runner.run_reader(reader, cases, args.strict, args.jobs))
    if writer:
        suites.append(runner.run_writer(writer, cases, args.strict, args.jobs, exact=args.exact))
    return suites


def _program(
    flag: str, command: str | None, placeholder: str, args: argparse.Namespace
) -> Program | None:
    if command is None:
        return None
    try:
        return Program(command, placeholder, args.timeout, status_refuses=not args.claim)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _print(suite: Suite, verbose: bool) -> None:
    output.line(suite.title, "bold")
    for line in report.table(suite):
        output.line(line)
    if verbose:
        misses = [result for result in suite.results if result.is_stale or not result.correct]
    else:
        misses = [result for result in suite.results if not result.passed]
    misses.sort(key=lambda result: (result.passed, _WORST_FIRST.index(result.verdict)))
    listed = misses if verbose else misses[:_MAX_LISTED]
    for result in listed:
        output.line(_miss(result), "red" if result.verdict == "wrong" else None)
    if len(listed) < len(misses):
        output.line(f"and {len(misses) - len(listed)} more, which --verbose lists")
    output.line(report.summary(suite), "bold green" if suite.passed else "bold red")
    output.line()


def _miss(result: Result) -> str:
    why = f"known departure: {result.departure}" if result.departure else result.note
    return f"{result.verdict:<8} {result.case.name}: {why}"
