"""Sum up a checkpoint, and chart its bytes by dtype and by module. No tensor's data is read.

example:
  ptfmt info model.pt
"""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator

from .._checkpoint import budget_of
from .._inspect.outline import lines, plain
from .._inspect.summary import Filling, Summary, summarize
from .._notes import remarks
from .._text import format_bytes, quote_all
from . import options, output
from .failures import SUCCESS

_MAX_BARS = 12
_MAX_RECORDS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with options.open_checkpoint(args.file, args) as checkpoint:
        summary = summarize(checkpoint)
        output.warn(remarks(checkpoint))
    details = summary.details
    summary.details = {}  # they come from the file, so only a walk with a budget may copy them
    budget = budget_of(checkpoint)
    if args.json:
        fields = dataclasses.asdict(summary) | {"details": plain(details, budget)}
        output.print_json({"file": checkpoint._name, **fields})
        return SUCCESS
    output.facts([("file", checkpoint._name), *_facts(summary)])
    for title, sizes in (("dtype", summary.bytes_by_dtype), ("module", summary.bytes_by_module)):
        if sizes:
            _chart(f"size by {title}", sizes)
    if details:
        output.heading("details")
        for line in list(lines(details, budget))[1:]:
            output.line(line)
    return SUCCESS


def _facts(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "format", summary.format
    special = {kind: count for kind, count in summary.kinds.items() if kind != "dense"}
    if summary.tied:
        special["tied"] = summary.tied
    count = f"{summary.tensors:,}"
    yield "tensors", f"{count} ({_tally(special)})" if special else count
    yield "parameters", f"{summary.parameters:,}"
    yield "tensor data", format_bytes(summary.nbytes)
    waste = f"{format_bytes(summary.wasted_bytes)}; 'ptfmt repack' frees it"
    yield "wasted by views", waste if summary.wasted_bytes else "nothing"
    if set(summary.devices) - {"cpu"}:
        yield "devices", _tally(summary.devices)
    if summary.numpy_arrays:
        yield "numpy arrays", f"{summary.numpy_arrays:,}"
    marked = [f"{name}  (can run any code)" for name in summary.runs_code]
    first, *others = marked + summary.foreign_globals[len(marked) :] or ["none"]
    yield "foreign globals", first
    for name in others:
        yield "", name
    if summary.unknown_records:
        yield "other records", quote_all(summary.unknown_records, _MAX_RECORDS)
    if summary.skeleton is not None:
        yield "skeleton", _filling_text(summary.skeleton)


def _filling_text(state: Filling) -> str:
    reserved = format_bytes(state.reserved_bytes)
    if not state.journal:
        return f"not finalized; {reserved} reserved, with no journal to say what is filled"
    if not state.missing:
        return "100% filled; 'ptfmt finalize' seals it"
    share = 100 * state.filled_bytes // max(state.reserved_bytes, 1)
    missing = output.counted(state.missing, "tensor")
    return f"{share}% filled: {format_bytes(state.filled_bytes)} of {reserved}, {missing} missing"


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items())


def _chart(title: str, sizes: dict[str, int]) -> None:
    bars = list(sizes.items())
    total = max(sum(sizes.values()), 1)
    if len(bars) > _MAX_BARS:
        rest = bars[_MAX_BARS - 1 :]
        bars[_MAX_BARS - 1 :] = [(f"({len(rest):,} more)", sum(size for _, size in rest))]
    output.heading(title)
    output.chart([(name, n, f"{format_bytes(n):>10} {n / total:4.0%}") for name, n in bars])
