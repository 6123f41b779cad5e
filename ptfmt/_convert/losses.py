"""The account of what a new file does not keep of the old one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .._checkpoint import Checkpoint
from .._notes import remarks
from .._tensors.base import BaseTensor
from .._text import escape, quote, quote_all

PROGRAM_FORMATS = ("torchscript", "pt2")
_BOOKKEEPING = ("format", "total_size", "total_parameters")  # these describe only the old file
_MAX_NAMES = 8  # in one sentence


@dataclass
class Losses:
    """Each list holds names, and each table counts by name. `sentences` words them."""

    dropped: list[str] = field(default_factory=list)
    simplified: list[str] = field(default_factory=list)
    unwrapped: list[str] = field(default_factory=list)
    unmarked: list[str] = field(default_factory=list)
    unscaled: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    separated: list[str] = field(default_factory=list)
    unsaid: dict[str, str] = field(default_factory=dict)  # the path that each name stands for
    flags: dict[str, list[str]] = field(default_factory=dict)
    overflows: dict[str, int] = field(default_factory=dict)
    flushed: dict[str, int] = field(default_factory=dict)
    other: list[str] = field(default_factory=list)

    def note_source(self, checkpoint: Checkpoint, key: str | None = None) -> None:
        """What should be known of the source, whatever the target's format."""
        self.other += remarks(checkpoint, key)
        format = checkpoint.format
        if format in PROGRAM_FORMATS:
            self.other.append(f"the program in this {format} file is not kept, only its data")

    def note_metadata(self, details: Mapping[str, Any]) -> None:
        """What a safetensors file or an index of shards keeps beside the tensors."""
        self.dropped += metadata_of(details)

    def note_flags(self, tensors: Mapping[str, BaseTensor]) -> None:
        """What only a .pt file can say of a tensor."""
        for name, tensor in tensors.items():
            traits = {
                "being a Parameter": tensor.is_parameter,
                "requires_grad": tensor.requires_grad and not tensor.is_parameter,
                "the device tag": tensor.device != "cpu",
                "the subclass": tensor.subclass is not None,
            }
            for trait, applies in traits.items():
                if applies:
                    self.flags.setdefault(trait, []).append(name)

    def sentences(self) -> Iterator[str]:
        yield from self.other
        lists = [
            (self.dropped, "left out, as the target cannot hold them"),
            (self.simplified, "foreign objects reduced to the data that they hold"),
            (self.unwrapped, "wrapper subclasses written as the tensors inside them"),
            (self.unmarked, "dynamic-shape marks removed, as they need torch._dynamo to load"),
            (self.unscaled, "float8 tensors widened, but the scales beside them were not applied"),
            (self.arrays, "numpy arrays written as tensors"),
            (self.copied, "tensors that shared memory with another, written as copies"),
            (self.aliases, "tied tensors left out, and named in the metadata"),
            (self.separated, "views that lay across another, given storages of their own"),
        ]
        lists += [(names, f"{trait} is not kept") for trait, names in self.flags.items()]
        for names, what in lists:
            if names:
                yield f"{what}: {quote_all(dict.fromkeys(names), _MAX_NAMES)}"
        if self.unsaid:
            places = (f"{quote(name)} was obj{escape(path)}" for name, path in self.unsaid.items())
            yield f"names that cannot say their keys: {_first_of(places, len(self.unsaid))}"
        if self.overflows:
            yield f"values beyond the range of the new dtype: {_counted(self.overflows)}"
        if self.flushed:
            yield f"values too small for the new dtype, flushed to zero: {_counted(self.flushed)}"


def metadata_of(details: Mapping[str, Any]) -> dict[str, Any]:
    """By name, the values that a safetensors file or an index of shards has beside its tensors."""
    table = details.get("metadata") or {}
    return {f"__metadata__.{name}": table[name] for name in table if name not in _BOOKKEEPING}


def _first_of(phrases: Iterator[str], count: int) -> str:
    shown = ", ".join(islice(phrases, _MAX_NAMES))
    return shown if count <= _MAX_NAMES else f"{shown} and {count - _MAX_NAMES:,} more"


def _counted(counts: dict[str, int]) -> str:
    first = islice(counts.items(), _MAX_NAMES)
    shown = ", ".join(f"{count:,} in {quote(name)}" for name, count in first)
    if len(counts) > _MAX_NAMES:
        shown += f" and more in {len(counts) - _MAX_NAMES:,} others"
    return shown
