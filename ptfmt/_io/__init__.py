"""Bytes in and out. This is the only package that touches the operating system."""
