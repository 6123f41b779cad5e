"""The step of opening a checkpoint at which a skeleton is noticed."""

from __future__ import annotations

import warnings

from .errors import (
    ASSUME_FILLED,
    CREATE,
    FILL_MODE,
    FINALIZE,
    Advice,
    UnsealedWarning,
    UnsupportedError,
)
from .formats.reading import Contents
from .skeleton.fills import Fills, lacks_crcs
from .text import escape

__all__ = ["Fills", "attach_fills"]


def attach_fills(contents: Contents, name: str, *, writable: bool, warn: bool = True) -> Fills:
    """Look at whether `contents` is a skeleton, before any of its tensors is used."""
    archive = contents.archive if contents.format == "zip" else None
    if archive is None:
        if writable:
            raise UnsupportedError(
                "only a skeleton, in one local .pt file, can be filled",
                advice=Advice.naming("make one with {} and fill it with {}", CREATE, FILL_MODE),
            )
        return Fills()
    if not (writable or lacks_crcs(archive)):
        return Fills()
    from .skeleton.attaching import attach

    fills = attach(contents, archive, writable=writable)
    if warn and contents.unsealed and not fills.journalled:
        warnings.warn(_unsealed(name), stacklevel=3)
    return fills


def _unsealed(name: str) -> UnsealedWarning:
    problem = f"{escape(name)} is a skeleton that was never finalized: unfilled parts read as zeros"
    advice = Advice.naming("If it is wholly filled, run {} with {}", FINALIZE, ASSUME_FILLED)
    warning = UnsealedWarning(f"{problem}. {advice.python}")
    warning._command_text = f"{problem}. {advice.command}"
    return warning
