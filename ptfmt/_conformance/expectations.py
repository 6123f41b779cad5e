"""Which misses a program is allowed: those outside the tiers that it claims, and those it lists."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from .._text import quote
from .cases import find_cases
from .verdicts import Result, Suite

# This is how the command prints a miss, so those lines can be pasted.
_LINE = re.compile(r"(?:(refused|wrong|crashed)\s+)?([^\s:#]+)\s*(?:[:#].*)?")


def under_claim(suite: Suite, tiers: Collection[str]) -> Suite:
    """Outside the claimed tiers, a program may refuse a valid case. It may never be wrong."""

    def judge(result: Result) -> Result:
        is_allowed = result.verdict == "refused" and result.case.tier not in tiers
        return replace(result, excuse="unclaimed") if is_allowed and not result.passed else result

    return Suite(suite.title, [judge(result) for result in suite.results])


def parse_expected(text: str) -> dict[str, str | None]:
    """The verdict expected of each listed case, or None where any miss will do."""
    names = {case.name for case in find_cases()}
    expected: dict[str, str | None] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        if match is None or match[2] not in names:
            raise ValueError(
                f"line {number} is {quote(line)}, not a case's whole name such as "
                "'valid/views/neg' with perhaps a verdict before it"
            )
        verdict, name = match.groups()
        if expected.setdefault(name, verdict) != verdict:
            expected[name] = None  # Two suites may miss one case in two ways.
    return expected


def with_expected(suites: Sequence[Suite], expected: Mapping[str, str | None]) -> list[Suite]:
    """Excuse the listed misses, and fail each listed case that no suite misses any more."""
    results = [result for suite in suites for result in suite.results]
    missed = {result.case.name for result in results if not result.passed}

    def judge(result: Result) -> Result:
        name = result.case.name
        if name not in expected:
            return result
        if name not in missed:
            return replace(result, is_stale=True, note="it passes now, so take it off the list")
        if not result.passed and expected[name] in (None, result.verdict):
            return replace(result, excuse="expected")
        return result

    return [Suite(suite.title, [judge(result) for result in suite.results]) for suite in suites]
