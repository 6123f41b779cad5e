"""Sharing tensors out among files, named and indexed as Hugging Face does it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from numbers import Integral

from .._errors import RequestError
from .._io.names import shard_name
from .._tensors.base import BaseTensor
from .._tensors.ties import sharing, ties
from .._text import parse_bytes, quote

_MODEL_NAMES = ("model", "pytorch_model", "diffusion_pytorch_model")
_Shard = dict[str, BaseTensor]


def checked_size(size: object) -> int:
    count = parse_bytes(str(size)) if isinstance(size, (str, Integral)) else None
    if not count:
        raise RequestError(f"a shard's size must be a count of bytes, not {quote(size)}")
    return count


def split(tensors: Mapping[str, BaseTensor], max_bytes: int, *, tie: bool) -> list[_Shard]:
    """Groups of at most `max_bytes` bytes of data, in order. A larger tensor is a group by itself.

    With `tie`, tied tensors go together and count once.
    """
    tied = ties(tensors) if tie else {}
    groups: list[_Shard] = [{}]
    homes: dict[str, _Shard] = {}
    size = 0
    for name, tensor in tensors.items():
        if name not in tied:
            nbytes = tensor.nbytes
            if groups[-1] and size + nbytes > max_bytes:
                groups.append({})
                size = 0
            size += nbytes
            homes[name] = groups[-1]
        homes[tied.get(name, name)][name] = tensor
    return groups


def parted(groups: list[_Shard]) -> list[str]:
    """The tensors that share a storage with one in an earlier group."""
    homes = {name: group for group in groups for name in group}
    shared = sharing({name: group[name] for name, group in homes.items()})
    return [name for name, first in shared.items() if homes[name] is not homes[first]]


def paths(path: str, extension: str, count: int) -> list[str]:
    stem = path.removesuffix(extension)
    return [shard_name(stem, number, count, extension) for number in range(1, count + 1)]


def variant_index(path: str, extension: str) -> str | None:
    """Where transformers looks for the index, if `path` names a variant, such as fp16."""
    model, _, variant = os.path.basename(path).removesuffix(extension).partition(".")
    if variant and model in _MODEL_NAMES:
        return f"{model}{extension}.index.{variant}.json"
    return None


def index(groups: list[_Shard], paths: list[str], nbytes: int) -> bytes:
    files = zip(groups, map(os.path.basename, paths), strict=True)
    weight_map = {name: file for group, file in files for name in group}
    document = {"metadata": {"total_size": nbytes}, "weight_map": weight_map}
    return json.dumps(document, indent=2).encode() + b"\n"
