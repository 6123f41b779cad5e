"""New names for tensors: prefixes stripped, and then patterns replaced."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

from .._errors import Advice, RequestError, option
from .._text import quote, quote_all
from .losses import Losses

Rules = Iterable[tuple[str | re.Pattern[str], str]]


def as_strings(value: str | Iterable[str] | None, argument: str) -> list[str]:
    """An argument that is one string or several."""
    if value is None or value == "":
        return []
    is_single = isinstance(value, str) or not isinstance(value, Iterable)
    strings: list[Any] = [value] if is_single else list(value)
    if not all(isinstance(string, str) for string in strings):
        raise RequestError(f"{argument} takes a string, or a list of strings")
    return strings


class Renamer:
    """Each prefix and each rule is applied in turn, to the names that the one before it left."""

    def __init__(self, prefixes: str | Iterable[str] | None, rules: Rules | None) -> None:
        self._prefixes = list(filter(None, as_strings(prefixes, "strip_prefix")))
        pairs = rules.items() if isinstance(rules, Mapping) else rules
        self._rules = [_compiled(pair) for pair in pairs or ()]

    def apply(self, names: list[str], losses: Losses) -> dict[str, str]:
        """The old name for each new one, in order. It raises if two would be the same."""
        renamed, used = self.rename(names)
        losses.other += self.check_used(used, names)
        return old_names(names, renamed, Advice.naming("leave one out with {}", option("exclude")))

    def rename(
        self, names: list[str], is_tensor: list[bool] | None = None
    ) -> tuple[list[str], set[int]]:
        """The new names, and the numbers of the prefixes and rules that fitted some name."""
        used = set()
        for number, prefix in enumerate(self._prefixes):
            fitting = [name for name in names if name.startswith(prefix)]
            if fitting:
                used.add(number)
                if is_tensor is not None:  # A plain value must not change the tensors' names.
                    fitting = [n for n in compress(names, is_tensor) if n.startswith(prefix)]
                # "module" is taken to mean "module.": nobody wants names that begin with a dot.
                if all(name.startswith(prefix + ".") for name in fitting):
                    prefix += "."
                names = [name.removeprefix(prefix) for name in names]
        for number, (pattern, replacement) in enumerate(self._rules, len(self._prefixes)):
            if any(map(pattern.search, names)):
                used.add(number)
                names = [pattern.sub(replacement, name) for name in names]
        return names, used

    def check_used(self, used: set[int], names: list[str]) -> list[str]:
        """Raise for a prefix that fitted no name, and give a sentence for each such rule."""
        for number, prefix in enumerate(self._prefixes):
            if number not in used:
                left, _ = Renamer(self._prefixes[:number], ()).rename(names)
                first = quote_all(left, 3)
                raise RequestError(f"no name begins with {quote(prefix)}; the first are {first}")
        return [
            f"no name fits {quote(pattern.pattern)}, so it renamed nothing"
            for number, (pattern, _) in enumerate(self._rules, len(self._prefixes))
            if number not in used
        ]


def old_names(names: list[str], renamed: list[str], advice: Advice | None = None) -> dict[str, str]:
    """The old name for each new one. It raises if one is empty, or two have become the same."""
    found: dict[str, str] = {}
    for old, new in zip(names, renamed, strict=True):
        if old and not new:
            raise RequestError(f"nothing would be left of the name {quote(old)}")
        earlier = found.setdefault(new, old)
        if earlier != old:
            cause = f"{quote(earlier)} and {quote(old)} would have one name, {quote(new)}"
            raise RequestError(cause, advice=advice)
    return found


def _compiled(rule: Any) -> tuple[re.Pattern[str], str]:
    is_pair = isinstance(rule, (tuple, list)) and len(rule) == 2
    if not (is_pair and isinstance(rule[0], (str, re.Pattern)) and isinstance(rule[1], str)):
        raise RequestError(f"rename takes a list of (regex, replacement) pairs, not {quote(rule)}")
    try:
        pattern = re.compile(rule[0])
    except re.error as error:
        raise RequestError(f"{quote(rule[0])} is not a regular expression: {error}") from None
    try:
        pattern.sub(rule[1], "")  # This parses the replacement, even where nothing fits.
    except (re.error, IndexError) as error:
        cause = f"{quote(rule[1])} cannot replace {quote(pattern.pattern)}: {error}"
        raise RequestError(cause) from None
    return pattern, rule[1]
