"""Convert a checkpoint to .pt, .safetensors or .npz, as DST's extension says.

A tensor that the target cannot hold is an error, and so is an option that fits nothing. Plain
values that it cannot hold are reported.

examples:
  ptfmt convert model.pt model.safetensors
  ptfmt convert last.ckpt out/model.safetensors --key state_dict --strip-prefix model. \\
      --dtype bfloat16 --max-shard-size 5GB
  ptfmt convert compiled.ckpt model.safetensors --key state_dict --rename '_orig_mod[.]' ''
"""

from __future__ import annotations

import argparse
import dataclasses

from .._convert.conversion import convert
from .._dtypes import DType
from .._tensors.rounding import Rounder
from .._text import format_bytes, quote
from . import options, output
from .failures import SUCCESS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_file(parser, "source", "SRC")
    add("target", metavar="DST", help="a name that ends in .pt, .safetensors or .npz")
    options.add_naming(parser)
    add("--state-dict", action="store_true", help="take each pickled module as its state_dict")
    options.add_patterns(parser, "--include", "take only")
    options.add_patterns(parser, "--exclude", "leave out")
    add("--dequantize", action="store_true", help="turn torch's quantized tensors into float32")
    add("--dtype", type=_float_dtype, help="round the floats to this")
    options.add_patterns(parser, "--keep", "do not round")
    options.add_force_dtype(parser)
    options.add_device(parser)
    add(
        "--metadata",
        action="append",
        default=[],
        type=_entry,
        metavar="KEY=VALUE",
        help="set this in the metadata of safetensors; it can be repeated",
    )
    add("--max-shard-size", type=options.size, metavar="SIZE", help="write shards and an index")
    add("--drop-tied", action="store_true", help="write tied weights to safetensors only once")
    options.add_whole_storages(parser)
    options.add_force(parser)
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    with output.progress("converting") as progress:
        result = convert(
            args.source,
            args.target,
            **options.naming(args),
            state_dict=args.state_dict,
            include=args.include,
            exclude=args.exclude,
            dequantize=args.dequantize,
            dtype=args.dtype,
            keep=args.keep,
            force_dtype=args.force_dtype,
            device=args.device,
            metadata=dict(args.metadata),
            max_shard_size=args.max_shard_size,
            drop_tied=args.drop_tied,
            whole_storages=args.whole_storages,
            overwrite=args.force,
            verify=args.verify,
            assume_complete=args.assume_complete,
            limits=options.limits(args),
            progress=progress,
        )
    if args.json:
        output.print_json(dataclasses.asdict(result))
    else:
        amount = f"{output.counted(result.tensors, 'tensor')}, {format_bytes(result.nbytes)}"
        if len(result.files) > 1:  # the last file is the index
            amount += f" in {output.counted(len(result.files) - 1, 'shard')}"
        output.line(f"wrote {result.files[-1]}: {amount}")
    return SUCCESS


def _entry(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{quote(text)} is not of the form KEY=VALUE")
    return key, value


@options.parsed_by
def _float_dtype(text: str) -> DType:
    return Rounder(DType(text)).dtype
