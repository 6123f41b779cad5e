"""The old home of `is_pickled_array`."""

from .._opaque import is_pickled_array

__all__ = ["is_pickled_array"]
