"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _load
from .._checkpoint import Checkpoint
from .._errors import Error
from .._formats.reading import Reading
from .._limits import Limits
from .._tensors.devices import storage_tag
from .._text import parse_bytes, quote

_T = TypeVar("_T")


def size(text: str) -> int:
    found = parse_bytes(text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a size such as 500MB or 2GiB")
    return found


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a whole number of 1 or more")
    return int(text)


def parsed_by(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """One of the library's parsers as the type of an argument."""

    def convert(text: str) -> _T:
        try:
            return parse(text)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


device = parsed_by(storage_tag)


def add_file(parser: argparse.ArgumentParser, name: str = "file", shown: str = "FILE") -> None:
    parser.add_argument(name, metavar=shown, help="a checkpoint in any format: a path or a URL")


def add_glob(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("glob", metavar="GLOB", nargs="?", help="only names that fit this pattern")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        type=_limit,
        metavar="NAME=N",
        help="change a bound on what a file may demand, as in expansion_bytes=64GiB",
    )


def add_reading(parser: argparse.ArgumentParser) -> None:
    """The flags that `open_checkpoint` needs."""
    add_limit(parser)
    parser.add_argument(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="take the bytes as they are, even if their checksums are wrong",
    )
    add_assume_complete(parser)


def add_assume_complete(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume-complete",
        action="store_true",
        help="read an input that may be incomplete, where nothing in it can tell",
    )


def add_naming(parser: argparse.ArgumentParser) -> None:
    """The flags that pick a part of a checkpoint, and change its names."""
    add = parser.add_argument
    add("--key", metavar="NAME", help="take only this part of the structure, such as state_dict")
    add(
        "--strip-prefix",
        action="append",
        default=[],
        metavar="TEXT",
        help="remove this from the start of names; it can be repeated",
    )
    add(
        "--rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("REGEX", "REPLACEMENT"),
        help="replace every match in the names; it can be repeated",
    )


def add_patterns(parser: argparse.ArgumentParser, flag: str, action: str) -> None:
    text = f"{action} the names that fit, and all under them; it can be repeated"
    parser.add_argument(flag, action="append", default=[], metavar="GLOB", help=text)


def add_force_dtype(parser: argparse.ArgumentParser) -> None:
    text = "cast as torch's .to() does, even where that does more than round"
    parser.add_argument("--force-dtype", action="store_true", help=text)


def add_whole_storages(parser: argparse.ArgumentParser) -> None:
    text = "keep the bytes of a storage that no tensor shows, as torch.save does"
    parser.add_argument("--whole-storages", action="store_true", help=text)


def add_device(parser: argparse.ArgumentParser) -> None:
    text = "tag every tensor so; with cpu, a GPU's checkpoint loads anywhere"
    parser.add_argument("--device", type=device, help=text)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an output that exists")


def add_saving(parser: argparse.ArgumentParser) -> None:
    """The flags of the commands that save a .pt file from the structure of another."""
    parser.add_argument(
        "--drop-foreign",
        action="store_true",
        help="reduce objects of foreign classes to plain data, so that weights_only=True loads it",
    )
    parser.add_argument(
        "--allow-global",
        action="append",
        default=[],
        metavar="GLOB",
        help="keep the objects of a foreign class that you trust, such as argparse.Namespace",
    )
    parser.add_argument(
        "--alignment",
        type=count,
        default=64,
        metavar="N",
        help="begin each tensor's data at a multiple of N bytes (default: %(default)s)",
    )


def limits(args: argparse.Namespace) -> Limits:
    return Limits(**dict(args.limit))


def naming(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_naming`, as the keywords of `convert` and `diff`."""
    return {"key": args.key, "strip_prefix": args.strip_prefix, "rename": args.rename}


def open_checkpoint(path: str, args: argparse.Namespace) -> Checkpoint:
    reading = Reading(verify=args.verify, assume_complete=args.assume_complete, limits=limits(args))
    return _load.open_checkpoint(path, reading)


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    names = [field.name for field in dataclasses.fields(Limits)]
    if name not in names:
        raise argparse.ArgumentTypeError(f"{quote(name)} is not one of {', '.join(names)}")
    return name, size(value)
