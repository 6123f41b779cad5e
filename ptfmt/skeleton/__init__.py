"""Skeletons: reserving a checkpoint's space, filling it in place, and sealing it."""
