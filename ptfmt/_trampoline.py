"""Recursion that costs no stack, for structures whose depth a file or a caller decides."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

Task = Generator[Any, Any, Any]
"""A generator that yields the tasks whose results it needs, and is sent those results."""


def run_task(task: Task) -> Any:
    """Run a task, and all that it yields, to the end. Give what it returns."""
    stack = [task]
    result = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result
