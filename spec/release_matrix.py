"""Run the kit on the torch of each interpreter: `python spec/release_matrix.py PYTHON...`.

It prints the matrix of docs/conformance.md, and exits with 1 if a release misses a case that
departures.json does not list, or if `ptfmt.check` says otherwise than that release does. Each
interpreter needs torch and numpy, but not ptfmt.
"""

import sys
from collections import Counter
from typing import NamedTuple

import ptfmt
from ptfmt._conformance.cases import find_cases
from ptfmt._conformance.report import by_tier, tally
from ptfmt._conformance.runner import run_torch
from ptfmt._conformance.torch_process import NoTorchError, Torch
from ptfmt._conformance.verdicts import Suite
from ptfmt._torch_check.release_rules import release_number

OLDEST_FOR_THE_KIT = 2, 6  # Older releases are only compared with `ptfmt.check`.


class Column(NamedTuple):
    release: str
    reads: Suite
    writes: Suite
    reads_ours: Suite


def disagreements(torch, cases):
    for case in cases:
        loaded = torch.load(case.path, weights_only=True, describe=False)["loaded"]
        if ptfmt.check(case.path, torch_version=torch.release).ok != loaded:
            yield f"torch {torch.release} {'loads' if loaded else 'refuses'} {case.name}"


def unlisted_misses(column):
    for suite in column.reads, column.writes, column.reads_ours:
        for result in suite.results:
            if not result.passed:
                yield f"{suite.title}: {result.verdict} {result.case.name}: {result.note}"


def table(columns, cases):
    def row(label, total, count):
        return [label, total, *map(count, columns)]

    def right(results):
        return tally(results)["valid"]["right"]

    def reads(validity, verdict):
        return lambda column: tally(column.reads.results)[validity][verdict]

    valid = [case for case in cases if case.valid]
    invalid = len(cases) - len(valid)
    yield row("", "Cases", lambda column: column.release)
    yield row("---", "--:", lambda column: "--:")
    for tier, total in Counter(case.tier for case in valid).items():
        yield row(f"`{tier}` right", total, lambda c, tier=tier: right(by_tier(c.reads)[tier]))
    for verdict in "right", "refused", "wrong", "crashed":
        yield row(f"**Valid: {verdict}**", len(valid), reads("valid", verdict))
    for verdict, word in ("refused", "refused"), ("wrong", "accepted"), ("crashed", "crashed"):
        yield row(f"**Invalid: {word}**", invalid, reads("invalid", verdict))
    yield row("ptfmt reads torch's copy right", len(valid), lambda c: right(c.writes.results))
    yield row("torch reads ptfmt's copy right", len(valid), lambda c: right(c.reads_ours.results))


def main(interpreters):
    cases = find_cases()
    columns, agreement, surprises = [], [], []
    for python in interpreters:
        with Torch(python) as torch:
            found = list(disagreements(torch, cases))
            agreement.append(f"{len(cases) - len(found)} with {torch.release}")
            surprises += [f"against ptfmt check, {text}" for text in found]
            if release_number(torch.release) >= OLDEST_FOR_THE_KIT:
                columns.append(Column(torch.release, *run_torch(torch, cases)))
                surprises += unlisted_misses(columns[-1])
    for cells in table(columns, cases) if columns else ():
        print("| " + " | ".join(map(str, cells)) + " |")
    print(f"\nOf {len(cases)} cases, `ptfmt check` agrees on {', '.join(agreement)}.")
    return "\n".join(surprises) or 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]) if sys.argv[1:] and sys.argv[1][:1] != "-" else __doc__)
    except NoTorchError as error:
        sys.exit(str(error))
