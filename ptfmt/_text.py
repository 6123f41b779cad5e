"""Making text from a file safe and short enough to show, and sizes as people write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from functools import lru_cache

MAX_NAMES = 8  # of tensors, in one message

# In a URL. People type a password as it is, with any slashes, spaces and @s in it.
USER_AND_PASSWORD = r"(?<=://)[^/:?\[]*:(?!:|[0-9]+[/?])(?:(?!://)[^@])*@(?:[^/]*@)?"

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_SIZE = r"(\d{1,30})(?:\.(\d{1,9}))? ?(?:([KMGTP])(I?))?B?"

# The most of a value that a message shows.
_MAX_CHARACTERS = 200
_MAX_BYTES = 40
_MAX_BITS = 128
_MAX_ITEMS = 16


def escape(text: str, limit: int | None = _MAX_CHARACTERS) -> str:
    """Spell out control, bidi and surrogate characters, and shorten to about `limit`."""
    if limit is not None and len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(value: object) -> str:
    """Show a value in a message. Containers are only named: printing one has no bound."""
    if isinstance(value, str):
        return f"'{escape(value)}'"
    if isinstance(value, bytes):
        return repr(value[:_MAX_BYTES]) + ("..." if len(value) > _MAX_BYTES else "")
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        return f"an integer of {value.bit_length()} bits"
    if value is None or isinstance(value, (int, float, complex)):
        return repr(value)
    if isinstance(value, tuple) and _is_like_a_shape(value):
        return f"({', '.join(map(quote, value))}{',' if len(value) == 1 else ''})"
    return f"a value of type {escape(type(value).__name__)}"


def _is_like_a_shape(items: tuple[object, ...]) -> bool:
    return len(items) <= _MAX_ITEMS and all(type(item) is int for item in items)


def is_quoted_whole(value: object) -> bool:
    """Whether `quote` leaves nothing of a value out."""
    if isinstance(value, (str, bytes)):
        return len(value) <= (_MAX_CHARACTERS if isinstance(value, str) else _MAX_BYTES)
    if isinstance(value, int):
        return value.bit_length() <= _MAX_BITS
    if isinstance(value, tuple):
        return _is_like_a_shape(value) and all(map(is_quoted_whole, value))
    return value is None or isinstance(value, (float, complex))


def quote_all(values: Iterable[object], limit: int = 10) -> str:
    """Quote the first few values and count the rest."""
    values = list(values)
    shown = ", ".join(map(quote, values[:limit]))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def format_bytes(count: int) -> str:
    """Give a size in binary units: 1536 is '1.5 KiB'."""
    if count < 1024:
        return f"{count} B"
    power = (count.bit_length() - 1) // 10
    if power > len(_UNITS):
        return f"about 2^{count.bit_length()} B"
    return f"{count / 1024**power:.1f} {_UNITS[power - 1]}"


def parse_bytes(text: str) -> int | None:
    """A count of bytes, or None. 5GB is decimal, as Hugging Face has it, and 5GiB binary."""
    match = re.fullmatch(_SIZE, text.strip().upper().replace("_", ""), re.ASCII)
    if match is None:
        return None
    whole, fraction, prefix, binary = match.groups("")
    unit: int = (1024 if binary else 1000) ** ("KMGTP".index(prefix) + 1 if prefix else 0)
    scale: int = 10 ** len(fraction)
    return int(whole + fraction) * unit // scale


_MAX_CANDIDATES = 20_000  # for a suggestion: comparing names is slow


def suggestion(word: str, known: Iterable[str]) -> str:
    """What to try in place of a word that is not among `known`."""
    from difflib import get_close_matches

    choices = list(dict.fromkeys(known))
    short = [choice for choice in choices[:_MAX_CANDIDATES] if len(choice) <= 200]
    close = get_close_matches(word[:200], short, n=1)
    if close:
        return f"did you mean {quote(close[0])}?"
    return f"the choices are {quote_all(choices, 6)}" if choices else "there are no names at all"


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a dotted name fits one of the shell patterns, or lies under a name that does.

    A pattern is also taken as plain text, since names may hold brackets.
    """
    return any(_matcher(pattern)(name) for pattern in patterns)


@lru_cache(maxsize=1 << 15)  # as fnmatch has it: each name meets all the patterns in turn
def _matcher(pattern: str) -> Callable[[str], object]:
    as_text = re.escape(pattern) + r"(?:\.|\Z)"
    return re.compile("|".join([as_text, translate(pattern), translate(pattern + ".*")])).match


def quote_path(path: str) -> str:
    """A path to try next, in quotes. It is never cut short, and is safe to paste into a shell."""
    return "'" + escape(path, None).replace("'", "'\"'\"'") + "'"


def shell_word(text: str) -> str:
    """A name or a path as one word of a suggested command, which is safe to paste into a shell."""
    import shlex

    return shlex.quote(escape(text, None))


def shell_option(flag: str, value: str) -> str:
    """A flag and its value, to paste. A value that begins as a flag does must be joined to it."""
    return flag + ("=" if value.startswith("-") else " ") + shell_word(value)
