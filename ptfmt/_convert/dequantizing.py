"""Moved to `cast`."""

from .cast import as_floats

__all__ = ["as_floats"]
