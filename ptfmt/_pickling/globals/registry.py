"""The one registry of globals, for reading and for writing.

A name in a file is only ever looked up here and in the constants of `known`. It is never imported.
"""

from __future__ import annotations

import functools
from importlib import import_module

from ..._opaque import Global
from . import plain_values, tensors
from .family import Builder, Family, Reducer, StatefulBuilder, TensorReducer

COMMON = Family(plain_values.FAMILY, tensors.FAMILY)
"""All that an ordinary checkpoint needs."""

RARE_MODULES = (
    ".composites",
    ".jagged",
    ".numpy_values",
    ".old_tensors",
    ".other_libraries",
    ".tensordict",
)
"""These are imported at the first miss in `COMMON`, so that most processes never pay for them."""


@functools.cache
def all_families() -> Family:
    rare = [import_module(name, __package__).FAMILY for name in RARE_MODULES]
    return Family(COMMON, *rare)


def builder_for(name: Global) -> Builder | None:
    return COMMON.builders.get(name) or all_families().builders.get(name)


def stateful_builder_for(name: Global) -> StatefulBuilder | None:
    return all_families().stateful_builders.get(name)


def reducer_for(kind: type) -> Reducer | None:
    return COMMON.reducers.get(kind) or all_families().reducers.get(kind)


def tensor_reducer_for(kind: type) -> TensorReducer | None:
    return COMMON.tensor_reducers.get(kind) or all_families().tensor_reducers.get(kind)
