"""Write a checkpoint again as a current .pt file: aligned, checksummed, and with views compacted.

--salvage keeps the tensors that are whole in a truncated or damaged file, and names the rest.
The exit status is then 1 if any was lost.

examples:
  ptfmt repack old.ckpt clean.pt --drop-foreign --strip-marks
  ptfmt repack half-downloaded.pt rescued.pt --salvage
"""

from __future__ import annotations

import argparse

from .._convert.repack import repack
from .._io.targets import refuse_existing
from .._load import open_damaged
from .._save import check_pt_name
from .._text import format_bytes
from .._verify import examine
from . import options, output
from .failures import PROBLEM_FOUND, SUCCESS, UsageError
from .verify import problem_json, problem_line


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser, "source", "SRC")
    parser.add_argument("target", metavar="DST", help="the .pt file to write")
    parser.add_argument("--salvage", action="store_true", help="leave out what is damaged")
    parser.add_argument("--strip-marks", action="store_true", help="remove dynamic-shape marks")
    options.add_patterns(parser, "--exclude", "leave out")
    options.add_device(parser)
    options.add_saving(parser)
    options.add_whole_storages(parser)
    options.add_force(parser)
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if args.salvage and not args.verify:
        raise UsageError("--salvage goes by the checksums, so it cannot have --no-verify")
    check_pt_name(args.target)
    if not args.force:
        refuse_existing(args.target)
    if args.salvage:
        checkpoint = open_damaged(
            args.source, options.limits(args), assume_complete=args.assume_complete
        )
    else:
        checkpoint = options.open_checkpoint(args.source, args)
    with checkpoint:
        report = None
        if args.salvage:
            with output.progress("checking") as progress:
                report = examine(checkpoint, progress)
        with output.progress("writing") as progress:
            result = repack(
                checkpoint,
                args.target,
                salvage=report,
                exclude=args.exclude,
                strip_marks=args.strip_marks,
                device=args.device,
                drop_foreign=args.drop_foreign,
                allow_globals=args.allow_global,
                alignment=args.alignment,
                whole_storages=args.whole_storages,
                overwrite=args.force,
                progress=progress,
            )
    notes = result.notes
    if report is not None and report.unverified:
        unchecked = output.counted(len(report.unverified), "tensor")
        notes.append(f"{unchecked} had no checksum, so damage to them would not show")
    output.warn(notes)
    if args.json:
        lost = list(map(problem_json, result.lost))
        sizes = {"nbytes": result.nbytes, "freed_bytes": result.freed}
        output.print_json({"file": result.file, **sizes, "lost": lost, "notes": notes})
    else:
        for problem in result.lost:
            output.line(f"lost {problem_line(problem)}")
        facts = [f"{format_bytes(result.nbytes)} of data"]
        if result.freed:
            facts.append(f"{format_bytes(result.freed)} freed from views")
        if args.salvage:
            facts.append(f"{output.counted(len(result.lost), 'tensor')} lost")
        output.line(f"wrote {result.file}: {', '.join(facts)}")
    return PROBLEM_FOUND if result.lost else SUCCESS
