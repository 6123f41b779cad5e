"""Reducing foreign objects to plain data, whether they are from a file or are the caller's own."""
