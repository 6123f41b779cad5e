"""Tensors that are made from others, and computed only as they are read."""
