"""List the tensors of a checkpoint: name, dtype, shape and size. No tensor's data is read.

examples:
  ptfmt ls model.pt '*.weight' --offsets
  ptfmt ls model.pt --tree --depth 2
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from .._errors import CorruptError
from .._inspect.listing import Branch, Listing, listing_of, name_tree, shape_text
from .._io.opening import is_url
from .._lookup import unknown_name
from .._notes import remarks
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.ties import sharing, ties
from .._text import format_bytes, matches
from . import options, output
from .failures import SUCCESS, UsageError, explain


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    options.add_glob(parser)
    parser.add_argument("--offsets", action="store_true", help="show where each one's data begins")
    parser.add_argument("--devices", action="store_true", help="show the device tags")
    parser.add_argument("--ties", action="store_true", help="show which tensors share memory")
    parser.add_argument("--tree", action="store_true", help="group the names, and add up sizes")
    parser.add_argument("--depth", type=options.count, metavar="N", help="levels of --tree to show")
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if args.depth is not None and not args.tree:
        raise UsageError("--depth needs --tree")
    with options.open_checkpoint(args.file, args) as checkpoint:
        listing = listing_of(checkpoint)
        every = listing.tensors
        names = [name for name in every if args.glob is None or matches(name, [args.glob])]
        tensors = {name: every[name] for name in names}
        tied: dict[str, str] = {}
        shared: dict[str, str] = {}
        if args.ties or args.json:
            # A listed tensor may be tied to one that the pattern leaves out.
            tied, shared = ties(every), sharing(every)
        output.warn(remarks(checkpoint))
        if not tensors and args.glob is not None:
            raise unknown_name(args.glob, every, checkpoint)
        if not tensors:
            output.note("no tensors in it")
        if args.json and args.tree:
            output.print_json(_branches_json(name_tree(tensors), "", args.depth))
        elif args.json:
            locate = args.offsets or not is_url(args.file)  # each offset may take a request
            entries = [_entry(name, listing, tied, shared, locate) for name in names]
            output.print_json(entries)
        else:
            _print(tensors, listing, args, tied, shared)
    return SUCCESS


def _entry(
    name: str, listing: Listing, tied: dict[str, str], shared: dict[str, str], locate: bool
) -> dict[str, Any]:
    tensor = listing.tensors[name]
    return {
        "name": name,
        "dtype": tensor.torch_dtype,
        "shape": tensor.shape,
        "nbytes": tensor.nbytes,
        "offset": _offset(tensor) if locate else None,
        "stride": tensor.stride if isinstance(tensor, Tensor) else None,
        "kind": listing.kind(name),
        "device": tensor.device,
        "tied_to": tied.get(name),
        "shares_with": shared.get(name),
    }


def _offset(tensor: BaseTensor) -> int | None:
    try:
        return tensor.file_offset if isinstance(tensor, Tensor) else None
    except CorruptError as error:  # one damaged header should not hide the other tensors
        output.warn([explain(error)])
        return None


def _branches_json(parent: Branch, prefix: str, depth: int | None) -> list[dict[str, Any]]:
    if depth == 0:
        return []
    below = None if depth is None else depth - 1
    return [
        {
            "name": prefix + branch.name,
            "tensors": branch.count,
            "nbytes": branch.nbytes,
            "children": _branches_json(branch, f"{prefix}{branch.name}.", below),
        }
        for branch in parent.branches.values()
    ]


def _print(
    tensors: dict[str, BaseTensor],
    listing: Listing,
    args: argparse.Namespace,
    tied: dict[str, str],
    shared: dict[str, str],
) -> None:
    extras = {"offset": args.offsets, "device": args.devices, "memory": args.ties}
    headers = ["name", "dtype", "shape", "size", *(key for key, on in extras.items() if on)]

    def row(label: str, name: str) -> list[str]:
        tensor, kind = tensors[name], listing.kind(name)
        dtype = tensor.torch_dtype if kind == "dense" else f"{tensor.torch_dtype} ({kind})"
        cells = [label, dtype, shape_text(tensor), format_bytes(tensor.nbytes)]
        if args.offsets:
            offset = _offset(tensor)
            cells.append("-" if offset is None else str(offset))
        if args.devices:
            cells.append(tensor.device)
        if args.ties and name in tied:
            cells.append(f"tied to {tied[name]}")
        elif args.ties:
            cells.append(f"shared with {shared[name]}" if name in shared else "")
        return cells

    def tree_rows(parent: Branch, prefix: str, rails: str, level: int) -> Iterator[list[str]]:
        tee, last_tee, rail = output.glyphs(("├─ ", "└─ ", "│  "), ("|- ", "`- ", "|  "))
        for number, branch in enumerate(parent.branches.values(), 1):
            name = prefix + branch.name
            if level == 1:
                joint, indent = "", ""
            elif number == len(parent.branches):
                joint, indent = last_tee, "   "
            else:
                joint, indent = tee, rail
            label = rails + joint + branch.name
            if branch.branches:
                count = output.counted(branch.count, "tensor")
                cells = [label, "", count, format_bytes(branch.nbytes)]
                yield cells + [""] * (len(headers) - len(cells))
            if branch.tensor is not None:
                yield row(label, name)
            if level != args.depth:
                yield from tree_rows(branch, name + ".", rails + indent, level + 1)

    if args.tree:
        rows = list(tree_rows(name_tree(tensors), "", "", 1))
    else:
        rows = [row(name, name) for name in tensors]
    output.table(headers, rows, right=("size", "offset"))
