"""Moved to `rows`."""

from .rows import part_at

__all__ = ["part_at"]
