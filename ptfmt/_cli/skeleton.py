"""Write a checkpoint whose space is reserved but not filled, from a JSON spec or --like another.

It is built in OUT.partial/, and 'ptfmt finalize' gives it its name.

A spec: {"dims": {"vocab": 32000},
         "tensors": {"embed.weight": {"shape": ["vocab", 4096], "dtype": "bfloat16"}}}

examples:
  ptfmt skeleton spec.json model.pt --dim vocab=50000 --layout offsets.json
  ptfmt skeleton spec.json out/model.safetensors --max-shard-size 5GB --drop-tied
  ptfmt skeleton --like small.pt model.pt --skip-data
  ptfmt skeleton --like meta.pt model.pt --device cpu
"""

from __future__ import annotations

import argparse
import re
import sys
from contextlib import ExitStack, closing
from os.path import realpath
from typing import Any

from .._convert.repack import savable
from .._errors import located
from .._io.in_place import local_path
from .._io.opening import display_name, open_sink, open_source, path_of
from .._io.partial import file_named
from .._io.targets import refuse_existing
from .._layout import Layout
from .._save import save
from .._skeleton.creating import create, reserve
from .._skeleton.specs import read_spec
from .._text import format_bytes, quote, quote_all
from . import options, output
from .failures import SUCCESS, UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", metavar="SPEC", nargs="?", help="a JSON file of shapes and dtypes")
    add("target", metavar="OUT", help="a name that ends in .pt or .safetensors")
    add("--like", metavar="FILE", help="take the structure of this checkpoint instead of a spec")
    add(
        "--device", type=options.device, help="with --like, tag every tensor so, meta ones included"
    )
    add(
        "--dim",
        action="append",
        default=[],
        type=_binding,
        metavar="NAME=N",
        help="bind or override a named size",
    )
    add(
        "--layout",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the offsets as JSON, to standard output if no file is given",
    )
    add("--preallocate", action="store_true", help="claim the disk space now")
    add("--max-shard-size", type=options.size, metavar="SIZE", help="make shards and an index")
    add("--drop-tied", action="store_true", help="reserve tied weights in safetensors only once")
    add("--skip-data", action="store_true", help="write at OUT itself, for torch to load as zeros")
    options.add_saving(parser)
    options.add_force(parser)
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if bool(args.spec) == bool(args.like):
        raise UsageError("give either SPEC and OUT, or --like FILE and OUT")
    if args.like is not None and args.dim:
        raise UsageError("only a spec has named sizes, so --like takes no --dim")
    if args.like is None and args.device is not None:
        raise UsageError('--device goes with --like; in a spec, give each tensor a "device"')
    if args.like is None and (args.drop_foreign or args.allow_global):
        raise UsageError("a spec has no foreign objects, so only --like takes flags for them")
    to_file = args.layout not in (None, "-")
    over_target = to_file and _real(args.layout) == _real(args.target)
    if over_target or (args.layout == "-" and args.json):
        raise UsageError("give --layout a file of its own")
    if args.skip_data and (args.max_shard_size or args.drop_tied or args.preallocate):
        raise UsageError("--skip-data takes no --max-shard-size, --drop-tied or --preallocate")
    if not args.force:
        target = local_path(args.target)
        refuse_existing(target)
        refuse_existing(file_named(target, unfinished_first=True))
        if to_file:
            refuse_existing(args.layout)
    with ExitStack() as stack:
        allowed: list[str] = []
        if args.spec:
            tree = _from_spec(args)
        else:
            tree, allowed = _from_checkpoint(args, stack)
        # Opened first, so that a layout that cannot be written stops the skeleton too.
        sink = stack.enter_context(open_sink(args.layout)) if to_file else None
        saving: dict[str, Any] = {"alignment": args.alignment, "allow_globals": allowed}
        if args.skip_data:
            layout = save(tree, local_path(args.target), skip_data=True, **saving)
        else:
            layout = create(
                tree,
                args.target,
                max_shard_size=args.max_shard_size,
                drop_tied=args.drop_tied,
                preallocate=args.preallocate,
                **saving,
            )
        if sink is not None:
            sink.write_at(0, layout.to_json().encode() + b"\n")
    _report(layout, args)
    return SUCCESS


def _real(name: str) -> str:
    return realpath(str(path_of(name)))


def _from_spec(args: argparse.Namespace) -> Any:
    with located(file=display_name(args.spec)), closing(open_source(args.spec)) as source:
        options.limits(args).check("index_bytes", source.size, "the spec")
        return read_spec(source.read(0, source.size), dict(args.dim))


def _from_checkpoint(args: argparse.Namespace, stack: ExitStack) -> tuple[Any, list[str]]:
    checkpoint = stack.enter_context(options.open_checkpoint(args.like, args))
    survey, allowed, notes = savable(checkpoint, args.allow_global, args.drop_foreign)
    output.warn(notes)
    reserve(survey, args.device)
    meta = [name for name, tensor in checkpoint.items() if tensor.device == "meta"]
    if meta:
        output.warn([f"no space is reserved for meta tensors ({quote_all(meta)}); pass --device"])
    return survey.root, allowed


def _report(layout: Layout, args: argparse.Namespace) -> None:
    if args.layout == "-":
        sys.stdout.write(layout.to_json() + "\n")
    elif args.json:
        output.print_json(
            {"file": display_name(args.target), "tensors": len(layout.tensors), "size": layout.size}
        )
    else:
        count = output.counted(len(layout.tensors), "tensor")
        output.line(
            f"reserved {display_name(args.target)}: {count} to fill, {format_bytes(layout.size)}"
        )


def _binding(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)=\s*([0-9][0-9_]{0,20})\s*", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a binding such as vocab=50000")
    return match[1].strip(), int(match[2].replace("_", ""))
