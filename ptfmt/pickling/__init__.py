"""Pickles of checkpoints, read and written without importing or calling anything they name."""

# Importing these fills the tables of builders and reducers in `known`.
from . import (
    composites,
    jagged,
    numpy_values,
    objects,
    old_tensors,
    plain_values,
    tensors,
    wrappers,
)

__all__ = [
    "composites",
    "jagged",
    "numpy_values",
    "objects",
    "old_tensors",
    "plain_values",
    "tensors",
    "wrappers",
]
