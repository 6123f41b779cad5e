"""What a scan of a file finds, before any release is asked about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from .._limits import Budget

Kind = Literal["format", "record", "opcode", "global", "value"]

REWRITE = "try `ptfmt repack`, with --salvage if the file is damaged"


class Fault(Exception):
    """Something at which every release of torch raises."""

    def __init__(self, kind: Kind, name: str, cause: str, cure: str = REWRITE) -> None:
        super().__init__(cause)
        self.kind, self.name, self.cause, self.cure = kind, name, cause, cure


class Findings:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.needs: dict[tuple[Kind, str], None] = {}  # in the order met
        self.modules: dict[str, str] = {}  # of each global
        self.has_foreign = False  # in a file whose pickle torch does not reach
        self.integer_bytes = 0  # of the longest integer
        self.faults: list[Fault] = []
        self.value_checks: list[Callable[[], None]] = []  # to run once storages can be read

    def need(self, kind: Kind, name: str) -> None:
        self.needs[kind, name] = None

    def need_global(self, module: str, name: str) -> str:
        self.budget.limits.check("name_bytes", len(module) + len(name), "the name of a global")
        full_name = f"{module}.{name}"
        self.need("global", full_name)
        self.modules[full_name] = module
        return full_name
