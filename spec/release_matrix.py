"""Run the kit on the torch of each interpreter: `python spec/release_matrix.py PYTHON...`.

It prints the tables of docs/conformance.md, and exits with 1 if a release misses a case that
departures.json does not list, or if `ptfmt.check` says otherwise than that release does. Each
interpreter needs torch and numpy, but not ptfmt.
"""

import sys
from typing import NamedTuple

import ptfmt
from ptfmt.conformance.cases import TIERS, find_cases
from ptfmt.conformance.report import by_tier, tally
from ptfmt.conformance.runner import run_torch
from ptfmt.conformance.torch_process import NoTorchError, Torch
from ptfmt.conformance.verdicts import Suite


class Column(NamedTuple):
    release: str
    reads: Suite
    writes: Suite
    reads_ours: Suite
    disagreements: list[str]


def measure(python, cases):
    with Torch(python) as torch:
        disagreements = []
        for case in cases:
            loaded = torch.load(case.path, weights_only=True, describe=False)["loaded"]
            if ptfmt.check(case.path, torch_version=torch.release).ok != loaded:
                disagreements.append(f"{case.name}: torch {'loads' if loaded else 'refuses'} it")
        return Column(torch.release, *run_torch(torch, cases), disagreements)


def surprises(column):
    for suite in column.reads, column.writes, column.reads_ours:
        for result in suite.results:
            if not result.passed:
                yield f"{suite.title}: {result.verdict} {result.case.name}: {result.note}"
    for text in column.disagreements:
        yield f"check disagrees with torch {column.release}: {text}"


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
    for tier in TIERS:
        total = sum(case.tier == tier for case in valid)
        yield row(f"`{tier}` right", total, lambda c, tier=tier: right(by_tier(c.reads)[tier]))
    for verdict in "right", "refused", "wrong", "crashed":
        yield row(f"**Valid: {verdict}**", len(valid), reads("valid", verdict))
    for verdict, word in ("refused", "refused"), ("wrong", "accepted"), ("crashed", "crashed"):
        yield row(f"**Invalid: {word}**", invalid, reads("invalid", verdict))
    yield row("ptfmt reads torch's copy right", len(valid), lambda c: right(c.writes.results))
    yield row("torch reads ptfmt's copy right", len(valid), lambda c: right(c.reads_ours.results))
    yield row("`ptfmt check` agrees", len(cases), lambda c: len(cases) - len(c.disagreements))


def main(interpreters):
    cases = find_cases()
    try:
        columns = [measure(python, cases) for python in interpreters]
    except NoTorchError as error:
        return str(error)
    for cells in table(columns, cases):
        print("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(line for column in columns for line in surprises(column)) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] and sys.argv[1][:1] != "-" else __doc__)
