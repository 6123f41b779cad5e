"""What the names of files suggest about ranks."""

from __future__ import annotations

import re

TORCH_FILE = re.compile(r"\.(pth?|bin|ckpt)(\.tar)?$", re.IGNORECASE)
SAFETENSORS_RANK = re.compile(r"shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors")
OF_TOTAL = re.compile(r"(?<!\d)(\d{1,9})-of-(\d{1,9})(?!.*\d-of-\d)")
SHARD_NUMBER = re.compile(r"-(\d{1,9})-of-(\d{1,9})(?=\.)")

# Megatron and Llama number the first slice 0, which may be the only one. Megatron adds a second
# number only if the pipeline has several stages. After other words, as in "lora_rank8", "rank" may
# be that of a matrix.
LATER_SLICE = re.compile(
    r"((mp_rank_|consolidated\.|(^|/)((model|checkpoint|ckpt)[_.-])?rank[_-]?)0*[1-9]"
    r"|mp_rank_\d+_\d+(?=/))[^/]*(/[^/]+)?$"
)

# What verl, Accelerate and Hugging Face's Trainer save beside a model's ranks, by its whole name.
TRAINING_STATE = re.compile(
    r"(optim|optimizer|extra_state|rng_state|random_states|(lr_)?scheduler|scaler|data"
    r"|training_args)(_world_size_\d+)?([_-](rank[_-]?)?\d+)?\.(pth?|bin|pkl)"
)

_RANK = re.compile(r"(rank[_-]?|consolidated\.)(\d{1,9}(?:_\d{1,9}(?=/))*)", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,9})")
_LAST_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?=\D*$)")


def folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def base_of(name: str) -> str:
    return name[name.rfind("/") + 1 :]


def names_a_rank(name: str) -> bool:
    return _RANK.search(name) is not None


def pattern_of(name: str) -> str:
    """The name with `*` for the numbers that would tell the files of its set apart."""
    if OF_TOTAL.search(base_of(name)):
        name = folder_of(name) + OF_TOTAL.sub(r"*-of-\2", base_of(name))
    elif not names_a_rank(name):
        return _LAST_NUMBER.sub("*", name)
    return _RANK.sub(r"\1*", name)


def numbers_in(name: str) -> list[int]:
    """The numbers that `pattern_of` replaces."""
    if names_a_rank(name):
        return [int(number) for _, text in _RANK.findall(name) for number in text.split("_")]
    if match := OF_TOTAL.search(base_of(name)):
        return [int(match[1])]
    return [int(number) for number in _LAST_NUMBER.findall(name)]


def stated_count(name: str) -> int:
    """How many files the name says that its set has, or 0."""
    if match := OF_TOTAL.search(base_of(name)):
        return int(match[2])
    match = _WORLD_SIZE.search(base_of(name))
    return int(match[1]) if match and _RANK.search(base_of(name)) else 0
