"""What a scan of a file finds, before any release is asked about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from .._limits import Budget
from .._opaque import Global

Kind = Literal["format", "record", "opcode", "global", "value"]

REWRITE = "try `ptfmt repack`, with --salvage if the file is damaged"


class Fault(Exception):
    """Something at which every release of torch raises."""

    def __init__(self, kind: Kind, name: str, cause: str, cure: str = REWRITE) -> None:
        super().__init__(cause)
        self.kind, self.name, self.cause, self.cure = kind, name, cause, cure


class Named(NamedTuple):
    """A global, whose name in a pickle of an early protocol may be that of Python 2."""

    today: Global
    in_file: Global


class Findings:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.needs: dict[tuple[Kind, str], None] = {}  # in the order met
        self.globals: dict[str, Named] = {}  # by their names in Python 3
        self.has_foreign = False  # in a file whose pickle torch does not reach
        self.integer_bytes = 0  # of the longest integer
        self.faults: list[Fault] = []
        self.value_checks: list[Callable[[], None]] = []  # to run once storages can be read

    def need(self, kind: Kind, name: str) -> None:
        self.needs[kind, name] = None

    def need_global(self, today: Global, in_file: Global | None = None) -> None:
        name = str(today)
        self.budget.limits.check("name_bytes", len(name) - 1, "the name of a global")
        self.need("global", name)
        self.globals[name] = Named(today, in_file or today)
