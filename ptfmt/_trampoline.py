"""Recursion that costs no stack, for structures whose depth a file or a caller decides."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

Recursion = Generator[Any, Any, Any]
"""A generator that yields the calls whose results it needs, and is sent those results."""


def run_recursion(call: Recursion) -> Any:
    """Run a call, and all that it yields, to the end. Give what it returns."""
    stack = [call]
    result = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result
