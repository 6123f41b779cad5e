"""Measures of work that do not depend on the machine."""

import cProfile


def calls_in(work):
    """Python's function calls count work exactly, where a clock would not."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())
