"""The names that ptfmt gives to shards and to temporary files, and the patterns that know them."""

from __future__ import annotations

import re

from .forks import new_token

INDEX = ".index.json"  # ends the name of the file that lists a set of shards

STAGING = r"[0-9a-f]{16}\.tmp"
"""A folder that is still being written. Temporary files have this in their names too."""

SHARD_NUMBERS = r"-[0-9]+-of-[0-9]+"

_TEMPORARY = rf"(^|/)\.([^/]*\.)?{STAGING}(\.[^/]*)?$"
_LONGEST_STEM = 40  # so that a long name's temporary one still fits


def staging_name() -> str:
    return f"{new_token()}.tmp"


def is_staging(name: str) -> bool:
    return re.fullmatch(STAGING, name) is not None


def temporary_name(stem: str = "", extension: str = "") -> str:
    """A hidden name that no one else makes. Some programs choose a reader by the extension."""
    words = filter(None, (stem[:_LONGEST_STEM], staging_name()))
    return f".{'.'.join(words)}{extension}"


def is_temporary(name: str) -> bool:
    """Whether the last part of a name, whose folders end in "/", is a `temporary_name`."""
    return re.search(_TEMPORARY, name) is not None


def shard_name(stem: str, number: int, count: int, extension: str) -> str:
    """As Hugging Face names them."""
    return f"{stem}-{number:05d}-of-{count:05d}{extension}"
