"""Filling a skeleton in place, and keeping account of what is filled."""
