"""Marks for parameters."""

import pytest


def slow_unless(quick, cases):
    """`cases` as parameters, of which only the `quick` ones run without --slow."""
    return [c if c in quick else pytest.param(c, marks=pytest.mark.slow) for c in cases]
