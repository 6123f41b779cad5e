"""A skeleton's life: `create`, `finalize` and `unseal`, and the inputs of their commands.

Filling one is part of opening it, and so is in `_filling/`.
"""
