"""Run the conformance cases. The only miss allowed is a refusal for want of ml_dtypes."""

import importlib.util
import platform
import sys
from collections import Counter

import numpy as np

from ptfmt._conformance.cases import find_cases
from ptfmt._conformance.runner import run_ptfmt

has_ml_dtypes = importlib.util.find_spec("ml_dtypes") is not None
bits = sys.maxsize.bit_length() + 1
print(f"{sys.platform}, {bits} bits, Python {platform.python_version()}, numpy {np.__version__}")

failures = []
for suite in run_ptfmt(find_cases()):
    counts = Counter()
    for result in suite.results:
        if result.correct:
            counts["correct"] += 1
        elif result.verdict == "refused" and "needs ml_dtypes" in result.note and not has_ml_dtypes:
            counts["refused for want of ml_dtypes"] += 1
        else:
            failures.append(f"{result.verdict} {result.case.name}: {result.note}")
    print(f"{suite.title}:", ", ".join(f"{count} {what}" for what, count in counts.items()))
sys.exit("\n".join(failures) or None)
