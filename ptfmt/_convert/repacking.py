"""Moved to `repack`."""

from __future__ import annotations

from .._checkpoint import Checkpoint
from .._tree.survey import Survey
from . import repack
from .losses import Losses


def savable(
    checkpoint: Checkpoint, survey: Survey, patterns: list[str], drop_foreign: bool, losses: Losses
) -> tuple[Survey, list[str]]:
    survey, allowed, losses.other = repack.savable(checkpoint, patterns, drop_foreign)
    return survey, allowed
