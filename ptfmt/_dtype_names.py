"""Moved to `_dtypes`."""

from ._dtypes import DTYPE_CODES, DType

dtype_named = DType
__all__ = ["DTYPE_CODES", "dtype_named"]
