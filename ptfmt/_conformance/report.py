"""Results as a table, as JSON and as JUnit XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from .._text import escape
from .cases import TIERS
from .description import Node
from .verdicts import Result, Suite

_VERSION = 1
_VERDICTS = {
    "valid": ("right", "refused", "wrong", "crashed"),
    "invalid": ("refused", "wrong", "crashed"),
}


def tally(results: Iterable[Result]) -> dict[str, dict[str, int]]:
    counts: Counter[tuple[str, str]] = Counter(
        ("valid" if r.case.valid else "invalid", r.verdict) for r in results
    )
    return {
        validity: {verdict: counts[validity, verdict] for verdict in verdicts}
        for validity, verdicts in _VERDICTS.items()
    }


def by_tier(suite: Suite) -> dict[str, list[Result]]:
    tiers = {tier: [r for r in suite.results if r.case.tier == tier] for tier in TIERS}
    return {tier: results for tier, results in tiers.items() if results}


def table(suite: Suite) -> list[str]:
    """Two lines of headings, a line for each tier, and one for them all."""
    shown = [kind for kind, counts in tally(suite.results).items() if any(counts.values())]

    def line(label: str, groups: Iterable[Iterable[object]]) -> str:
        return f"{label:<10}" + "  |".join("".join(f"{c:>9}" for c in group) for group in groups)

    spans = (f"{kind} cases".center(9 * len(_VERDICTS[kind]) + 3) for kind in shown)
    top_heading = " " * 11 + "".join(spans)
    lines = [top_heading.rstrip(), line("tier", (_VERDICTS[kind] for kind in shown))]
    for tier, results in (by_tier(suite) | {"all": suite.results}).items():
        lines.append(line(tier, (tally(results)[kind].values() for kind in shown)))
    return lines


def summary(suite: Suite) -> str:
    passed = sum(result.passed for result in suite.results)
    counts = {
        "as known departures": sum(bool(result.departure) for result in suite.results),
        "refused outside the claim": sum(r.excuse == "unclaimed" for r in suite.results),
        "as expected misses": sum(result.excuse == "expected" for result in suite.results),
    }
    asides = "".join(f", {count} of them {how}" for how, count in counts.items() if count)
    return f"{passed} of {len(suite.results)} cases pass{asides}"


def to_json(suites: Sequence[Suite], claims: Sequence[str] = ()) -> Node:
    def counts(results: list[Result]) -> Node:
        passed = all(result.passed for result in results)
        correct = all(result.correct for result in results)
        return {"passed": passed, "correct": correct, **tally(results)}

    def entry(result: Result) -> Node:
        fields = {"name": result.case.name, "verdict": result.verdict, "passed": result.passed}
        words = {"note": result.note, "departure": result.departure, "excuse": result.excuse}
        return fields | {key: text for key, text in words.items() if text}

    return {
        "version": _VERSION,
        "passed": all(suite.passed for suite in suites),
        "claims": list(claims),
        "suites": [
            {
                "title": suite.title,
                **counts(suite.results),
                "tiers": {tier: counts(results) for tier, results in by_tier(suite).items()},
                "cases": [entry(result) for result in suite.results],
            }
            for suite in suites
        ],
    }


def to_junit(suites: Sequence[Suite]) -> str:
    """A crash is an error, a miss that is allowed is skipped, and any other miss is a failure."""
    root = ElementTree.Element("testsuites")
    for suite in suites:
        for tier, results in by_tier(suite).items():
            name = escape(f"{suite.title}: {tier}")
            group = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(results)))
            for result in results:
                test = ElementTree.SubElement(
                    group, "testcase", classname=name, name=result.case.name
                )
                if result.is_stale or not result.correct:
                    message = escape(result.departure or result.note, None)
                    ElementTree.SubElement(test, _tag(result), type=result.verdict, message=message)
            for total, tag in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
                group.set(total, str(len(group.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root).decode()


def _tag(result: Result) -> str:
    if result.passed:
        return "skipped"
    return "error" if result.verdict == "crashed" else "failure"
