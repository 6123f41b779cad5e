"""Finding and choosing the cases."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from .description import Node

TIERS = (
    *("dense", "views", "dtypes", "values", "sparse", "quantized", "nested", "meta", "marks"),
    *("objects", "skeleton", "containers"),
)


@dataclass(frozen=True)
class Case:
    """A checkpoint and its JSON, whose fields spec/cases.md defines."""

    path: Path

    @cached_property
    def name(self) -> str:
        return "/".join(self.path.with_suffix("").parts[-3:])

    @property
    def tier(self) -> str:
        return self.path.parent.name

    @property
    def valid(self) -> bool:
        return self.name.startswith("valid/")

    @property
    def about(self) -> str:
        return str(self._fields["about"])

    @property
    def origin(self) -> str:
        return str(self._fields["origin"])

    @property
    def torch(self) -> Node:
        return dict(self._fields["torch"])

    @property
    def value(self) -> Node | None:
        return self._fields.get("value")

    @cached_property
    def _fields(self) -> Node:
        return dict(json.loads(self.path.with_suffix(".json").read_bytes()))

    def matches(self, pattern: str) -> bool:
        """Whether a glob matches the whole name, or its last one or two parts."""
        return fnmatchcase(self.name, pattern) or fnmatchcase(self.name, f"*/{pattern}")


def cases_folder() -> Path:
    """The copy in the wheel, or spec/cases in a checkout."""
    here = Path(__file__).resolve().parent
    packaged = here / "case_files"
    return packaged if packaged.is_dir() else here.parents[1] / "spec" / "cases"


def find_cases(tiers: Collection[str] = (), patterns: Collection[str] = ()) -> list[Case]:
    """The cases in any of `tiers` that match any of `patterns`. Either, if empty, allows all."""
    root = cases_folder()
    cases = []
    for tier in TIERS:
        if tiers and tier not in tiers:
            continue
        for validity in ("valid", "invalid"):
            cases += [Case(path) for path in sorted((root / validity / tier).glob("*.pt"))]
    if patterns:
        cases = [case for case in cases if any(map(case.matches, patterns))]
    return cases
