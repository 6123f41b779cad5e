"""Folders with a file for each rank of a training run, read as the whole model."""
