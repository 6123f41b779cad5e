"""What can come of giving a case to a reader or a writer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .cases import Case

Verdict = Literal["right", "refused", "wrong", "crashed"]


class Outcome(Exception):
    """Ends an attempt at a case. The message says what happened."""

    verdict: Verdict


class Refused(Outcome):
    verdict = "refused"


class Wrong(Outcome):
    verdict = "wrong"


class Crashed(Outcome):
    verdict = "crashed"


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: Verdict
    note: str = ""
    departure: str = ""  # the reason, if this is a known departure of torch's
    excuse: Literal["", "unclaimed", "expected"] = ""  # why a miss is allowed
    is_stale: bool = False  # whether it is listed as a miss, and is none

    @property
    def correct(self) -> bool:
        return self.verdict == ("right" if self.case.valid else "refused")

    @property
    def passed(self) -> bool:
        return not self.is_stale and (self.correct or bool(self.departure or self.excuse))


@dataclass(frozen=True)
class Suite:
    """One subject's results in one role, such as "ptfmt reads"."""

    title: str
    results: list[Result]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)
