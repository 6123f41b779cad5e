"""Pickles of checkpoints, read and written without importing or calling anything they name."""

# Importing a module of builders and reducers fills the tables in `known`, which imports the rarer
# ones itself.
from .globals import known, plain_values, tensors  # noqa: F401

known.COMMON.update(known.BUILDERS, known.REDUCERS, known.TENSOR_REDUCERS)
