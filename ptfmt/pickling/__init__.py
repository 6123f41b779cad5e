"""Pickles of checkpoints, read and written without importing or calling anything they name."""

# Importing these fills the tables of builders and reducers in `known`.
from . import plain_values, tensors

__all__ = ["plain_values", "tensors"]
