"""The file of one rank, opened by itself.

Every `ls` asks whether its file is one, so what only such files need is imported late.
"""

from __future__ import annotations

import re
from typing import Any

from ..._errors import CorruptError, UnsupportedError
from ..._io.opening import split_name
from ..._limits import Budget
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._text import quote_path
from ..._tree.rebuild import substitute
from ..._tree.survey import Survey
from ..reading import Contents

_BY_RANK = "a checkpoint that was saved by rank"
_RANK_FOLDER = re.compile(r"rank[_-]?[\d_]+$")


def with_whole_shards(survey: Survey, budget: Budget) -> Any:
    """The structure, or a copy in which each ShardedTensor of one shard has become that tensor."""
    from .pieces import is_sharded, pieces_of

    replacements = {}
    for tensor in filter(is_sharded, survey.tensor_likes):
        try:
            pieces = pieces_of(tensor, 0, budget)
        except (CorruptError, UnsupportedError):
            continue  # It can still be looked at as it was saved.
        if len(pieces) == 1 and not any(pieces[0].offsets):
            shard = pieces[0].open()
            if (shard.shape, shard._dtype) == (tensor.shape, tensor._dtype):
                replacements[id(tensor)] = shard
    return substitute(survey, replacements) if replacements else survey.root


def remarks_on_part(name: str, contents: Contents, survey: Survey) -> list[str]:
    """Say so if a file is only a part of a checkpoint."""
    if contents.format in ("ranks", "deepspeed", "distributed"):
        return []
    if _is_zero_part(contents.tree):
        what = "a DeepSpeed ZeRO checkpoint"
    elif _is_safetensors_part(name, contents) or _has_fragments(survey):
        what = _BY_RANK
    else:
        return []
    return [part_advice(name, what)]


def part_advice(name: str, what: str = _BY_RANK) -> str:
    from .names import TRAINING_STATE, pattern_of

    base = split_name(name)[1]
    whole = f"the folder {_folder(name)}"
    if TRAINING_STATE.fullmatch(base) and pattern_of(base) != base:  # The folder is the model.
        whole = quote_path(name.removesuffix(base) + pattern_of(base))
    return f"this file is one part of {what}; for the whole, open {whole}"


def _folder(name: str) -> str:
    """The folder of all the ranks, in quotes."""
    folder = split_name(name)[0]
    if _RANK_FOLDER.search(folder.rstrip("/")):
        folder = split_name(folder.rstrip("/"))[0]
    return quote_path(folder)


def is_placeholder(tensor: BaseTensor) -> bool:
    """Under ZeRO 3 a model has one of these for each parameter, since the ranks hold the values."""
    return tensor.shape == (0,) and tensor._dtype.kind == "float"


def _is_zero_part(tree: Any) -> bool:
    if type(tree) is not dict:
        return False
    optimizer = tree.get("optimizer_state_dict")
    if isinstance(optimizer, dict) and "zero_stage" in optimizer:
        return True
    return "buffer_names" in tree and tree.get("param_shapes") is not None


def _is_safetensors_part(name: str, contents: Contents) -> bool:
    if contents.format != "safetensors":
        return False
    from .names import SAFETENSORS_RANK

    return SAFETENSORS_RANK.fullmatch(split_name(name)[1]) is not None


def _has_fragments(survey: Survey) -> bool:
    if all(type(value) is Tensor and not value._attrs for value in survey.tensor_likes):
        return False
    from .pieces import is_distributed

    return any(map(is_distributed, survey.tensor_likes))
