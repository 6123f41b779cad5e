"""Choosing rows by their names, and renaming them. An option that fits nothing is an error."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._errors import Advice, RequestError, option
from .._tensors.tensor_like import is_tensor_like
from .._text import matches, quote, quote_all, suggestion
from .._tree.children import ATTRIBUTE, is_container
from .._tree.rebuild import DROP
from .._tree.walk import Path, name_of
from .rows import Row, Table
from .sources import METADATA_PREFIX

Strings = str | Iterable[str] | None
Rules = Iterable[tuple[str | re.Pattern[str], str]]

_WILDCARD = re.compile(r"[*?[]")
# Only a pattern that ends like this can fit some indices of a list and not others.
_ENDS_AS_INDEX = re.compile(r"([.*]\d+|[?\]]\d*)\**$")


def _as_strings(value: Strings, argument: str) -> list[str]:
    """An argument that is one string or several."""
    if value is None:
        return []
    is_single = isinstance(value, str) or not isinstance(value, Iterable)
    strings: list[Any] = [value] if is_single else list(value)
    if not all(isinstance(string, str) for string in strings):
        raise RequestError(f"{argument} takes a string, or a list of strings")
    return strings


class Patterns:
    """The shell patterns of one argument. A name stands for all that lies under it.

    A caller may list every name of a model, so those without a wildcard are looked up.
    """

    def __init__(self, value: Strings, argument: str) -> None:
        self._all = _as_strings(value, argument)
        self._wild = list(filter(_WILDCARD.search, self._all))
        self._plain = set(self._all).difference(self._wild)
        self._lengths = set(map(len, self._plain))
        self._owners = {text[:at] for text in self._plain for at, c in enumerate(text) if c == "."}
        self._is_flat: dict[int, bool] = {}  # by the id of a list, which may have many names

    def __bool__(self) -> bool:
        return bool(self._all)

    def fit(self, name: str) -> bool:
        return any(True for _ in self._fitting(name))

    def check_fit(self, names: list[str], what: str) -> None:
        """Raise unless each pattern fits one of the names."""
        fitting = {pattern for name in names for pattern in self._fitting(name)}
        for pattern in self._all:
            if pattern not in fitting:
                raise RequestError(f"no {what} fits {quote(pattern)}; {suggestion(pattern, names)}")

    def may_part(self, path: Path) -> bool:
        """Whether one may fit some of what a container holds, and not all."""
        if name_of(path) in self._owners:
            return True
        return any(self._reaches_into(pattern, path) for pattern in self._wild)

    def _reaches_into(self, pattern: str, path: Path) -> bool:
        name = name_of(path)
        if matches(name, [pattern]):
            return False
        if pattern.startswith(name + "."):
            return True
        if not (name + ".").startswith(_WILDCARD.split(pattern)[0]):
            return False
        # A list of losses can be long, so its items get rows only if one of them may fit.
        items = path.value
        if type(items) not in (list, tuple) or _ENDS_AS_INDEX.search(pattern):
            return True
        if id(items) not in self._is_flat:
            self._is_flat[id(items)] = not any(map(is_container, items))
        return not self._is_flat[id(items)] or matches(f"{name}.0", [pattern])

    def _fitting(self, name: str) -> Iterator[str]:
        for length in self._lengths:
            if name[length : length + 1] in ("", ".") and name[:length] in self._plain:
                yield name[:length]
        yield from (pattern for pattern in self._wild if matches(name, [pattern]))


class Selector:
    """The patterns to include and to exclude."""

    def __init__(self, include: Strings, exclude: Strings) -> None:
        self._include = Patterns(include, "include")
        self._exclude = Patterns(exclude, "exclude")

    def looks_inside(self, path: Path) -> bool:
        """Whether a pattern may fit some of what a container holds, and not all."""
        if not (self._include or self._exclude) or is_module_versions(path):
            return False
        return self._include.may_part(path) or self._exclude.may_part(path)

    def apply(self, table: Table) -> list[str]:
        """Leave out the rows that are not chosen. Gives the plain values that were excluded."""
        if not (self._include or self._exclude):
            return []
        names = [row.name for row in table]
        for patterns in self._include, self._exclude:
            patterns.check_fit(names, "tensor's name, or other value's,")
        had_tensors = any(is_tensor_like(row.value) for row in table.rows)
        excluded = []
        for row in table:
            if self._exclude.fit(row.name):
                if not is_tensor_like(row.value):
                    excluded.append(row.name)
                row.leave_out()
            elif self._include and not (self._include.fit(row.name) or _goes_along(row)):
                row.leave_out()
        if had_tensors and not any(is_tensor_like(row.value) for row in table.rows):
            raise RequestError("the patterns leave no tensor to write")
        table.rows += self._emptied_objects(table)
        return list(dict.fromkeys(excluded))

    def _emptied_objects(self, table: Table) -> list[Row]:
        """An object stays when all its fields are left out, so one that is excluded needs a row."""
        owners: dict[Path, None] = {}
        for row in table.rows:
            owner = row.path.parent if row.value is DROP else None
            while owner and owner not in owners and self._exclude.fit(name_of(owner)):
                owners[owner] = None
                owner = owner.parent
        return [Row(path, name_of(path), DROP) for path in owners if path.parent is not None]


def is_metadata(row: Row) -> bool:
    """Whether this is one of the file's own values, which are in no structure."""
    return row.path.parent is None and row.name.startswith(METADATA_PREFIX)


def is_module_versions(path: Path) -> bool:
    """Whether this is a state_dict's `_metadata`."""
    if path.kind is not ATTRIBUTE or path.parent is None:
        return False
    return type(path.parent.value) is OrderedDict and path.label == "_metadata"


def _goes_along(row: Row) -> bool:
    """Whether it belongs with whatever is included: metadata, or another way to a container."""
    return is_metadata(row) or is_module_versions(row.path) or row.path.is_link


class Renamer:
    """Each prefix and each rule is applied in turn, to the names that the one before it left."""

    def __init__(self, prefixes: Strings, rules: Rules | None) -> None:
        self._prefixes = list(filter(None, _as_strings(prefixes, "strip_prefix")))
        self._rules = [_compiled(pair) for pair in rules or ()]

    def fits_prefix(self, names: Iterable[str]) -> bool:
        return any(name.startswith(tuple(self._prefixes)) for name in names)

    def apply(self, names: Sequence[str], others: Sequence[str] = ()) -> list[str]:
        """The new `names` of tensors, and then those of `others`, which have no say in them."""
        new = [*names, *others]
        if not (self._prefixes or self._rules):
            return new
        count = len(names) or len(new)
        for prefix in self._prefixes:
            fitting = [name for name in new[:count] if name.startswith(prefix)]
            if not fitting:
                first = quote_all(new[:count], 3)
                raise RequestError(f"no name begins with {quote(prefix)}; the first are {first}")
            # "module" is taken to mean "module.": nobody wants names that begin with a dot.
            if any(name.startswith(prefix + ".") for name in fitting):
                prefix += "."
            new = [name.removeprefix(prefix) for name in new]
        for pattern, replacement in self._rules:
            if not any(map(pattern.search, new[:count])):
                first = quote_all(new[:count], 3)
                raise RequestError(f"no name fits {quote(pattern.pattern)}; the first are {first}")
            new = [pattern.sub(replacement, name) for name in new]
        _check_distinct(names, new)
        return new

    def rename(self, rows: list[Row], aside: Iterable[Row] = ()) -> dict[str, str]:
        """Give the rows their new names. Gives the new name for each old one that changed.

        Metadata that records another name of a tied weight follows them.
        """
        old = [row.name for row in rows]
        known = set(old)
        texts = (row for row in aside if is_metadata(row) and type(row.value) is str)
        aliases = [row for row in texts if row.value in known]
        new = self.apply(old, [row.name.removeprefix(METADATA_PREFIX) for row in aliases])
        changed = {}
        for row, name in zip(rows, new, strict=False):
            if name != row.name:
                changed[row.name] = name
                row.name = name
        for row, name in zip(aliases, new[len(rows) :], strict=True):
            row.name, row.value = METADATA_PREFIX + name, changed.get(row.value, row.value)
        return changed


def _check_distinct(names: Sequence[str], renamed: list[str]) -> None:
    """Raise if a name has become empty, or two have become the same."""
    found: dict[str, str] = {}
    for old, new in zip(names, renamed, strict=False):
        if old and not new:
            raise RequestError(f"nothing would be left of the name {quote(old)}")
        earlier = found.setdefault(new, old)
        if earlier != old:
            raise RequestError(
                f"{quote(earlier)} and {quote(old)} would have one name, {quote(new)}",
                advice=Advice.naming("leave one out with {}", option("exclude")),
            )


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
