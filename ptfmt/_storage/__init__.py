"""Storages, and the stores that supply and check their bytes."""
