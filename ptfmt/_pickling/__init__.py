"""Pickles of checkpoints, read and written without importing or calling anything they name."""
