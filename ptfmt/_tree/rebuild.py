"""Making a changed version of a structure. Sharing and cycles are kept, and depth costs no stack.

- `rebuild` takes a table of changes by path, so a shared value can change under one name alone.
- `transform` asks a rule about every value, and goes on into what the rule gives.
- `substitute` swaps values wherever they are. It is several times faster, and can work in place.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from .._errors import UnsupportedError
from .._limits import Budget
from .._opaque import Opaque
from .._tensors.base import BaseTensor
from .._trampoline import Recursion, run_recursion
from .._values import DICTS, SETS, OrderedSet
from .children import (
    ATTRIBUTE,
    INDEX,
    INTERNAL,
    KEY,
    SCALARS,
    compartments,
    in_order,
    is_container,
)
from .survey import Survey
from .walk import SKIP_COST, Names, Path, edges_of, place_text, root_path

_FEW = 32

DROP = object()
"""Stands for a value to leave out.

A container that loses all that it had goes too. In a list None takes the value's place, so that
no index moves, and inside an object too, since its class expects every field. A dropped key
becomes its text.
"""


class Whole(NamedTuple):
    """A rule's answer for a value to keep as it is, without looking inside."""

    value: Any


Decider = Callable[[Path, Any], Any]
"""Takes a path and its value. Gives `DROP`, a `Whole`, or a value to go on into."""


def rebuild(
    survey: Survey, changes: Mapping[Path, Any], budget: Budget, top: Path | None = None
) -> Any:
    """A copy of the structure with a new value, or `DROP`, at each of the paths of one walk.

    Changes below a new value are made in a copy of it. With `top`, only that part is given.
    """
    root = survey.root if top is None else top.value
    if not changes:
        return root
    editor = _Editor(survey, changes, budget, top)
    result = editor.copy(root)
    editor.check_all_made()
    return result


def transform(root: Any, rule: Decider, budget: Budget, *, enter_objects: bool = False) -> Any:
    """A copy of `root` with what `rule` decides. A shared container is gone into once.

    Opaques and the state of tensor subclasses are kept as they are, unless `enter_objects`.
    """
    return _Copier(lambda path, _: (rule(path, path.value), None), budget, enter_objects).copy(root)


class _Copier:
    """Copies a structure as `decide` says.

    A *variant* is the set of edits that apply inside a container. `decide` is given a path and the
    variant of its owner, and gives a rule's answer and the variant for that. A shared container is
    copied once for each of its variants.
    """

    def __init__(
        self, decide: Callable[[Path, Any], tuple[Any, Any]], budget: Budget, enter_objects: bool
    ) -> None:
        self._decide = decide
        self._budget = budget
        self._enter_objects = enter_objects
        self._copies: dict[Hashable, Any] = {}  # by id, variant, and whether inside an object
        self._originals: list[Any] = []  # kept alive, so that their ids are not used again

    def copy(self, root: Any) -> Any:
        result = run_recursion(self._visit(root_path(root), None, False))
        return {} if result is DROP else result

    def _visit(self, path: Path, variant: Any, in_object: bool) -> Recursion:
        self._budget.repeat(SKIP_COST + path.name_length // 4, "copying the structure")
        value, variant = self._decide(path, variant)
        if type(value) is Whole:
            return value.value
        if value is DROP:
            return None if in_object and path.kind is not KEY else DROP
        if not is_container(value):
            return value
        if type(value) is Opaque:
            if not self._enter_objects:
                return value
            in_object = True
        identity = id(value), id(variant), in_object
        if identity not in self._copies:
            self._originals.append(value)
            path.value = value
            is_sequence = isinstance(value, (list, tuple, set, frozenset))
            copy = self._copy_items if is_sequence else self._copy_tables
            self._copies[identity] = yield copy(path, identity, variant, in_object)
        return self._copies[identity]

    def _copy_tables(
        self, path: Path, identity: Hashable, variant: Any, in_object: bool
    ) -> Recursion:
        node = path.value
        twin = self._copies[identity] = shallow_copy(node)  # for a cycle to find
        is_tensor = isinstance(node, BaseTensor)
        for (kind, table), (_, copy) in zip(compartments(node), compartments(twin), strict=True):
            if kind is ATTRIBUTE or not is_tensor:
                copy.clear()
                members = [Path(path, kind, key, value) for key, value in table.items()]
                yield self._fill(copy, members, variant, in_object)
        if is_tensor and self._enter_objects:
            state = Path(path, INTERNAL, "state", node._custom_state)
            twin._custom_state = yield self._visit(state, variant, True)
        if type(node) in DICTS and node and not twin:
            return DROP
        return twin

    def _copy_items(
        self, path: Path, identity: Hashable, variant: Any, in_object: bool
    ) -> Recursion:
        node = path.value
        items: list[Any] = []
        if type(node) is list:
            self._copies[identity] = items  # for a cycle to find
        for index, item in enumerate(in_order(node)):
            items.append((yield self._visit(Path(path, INDEX, index, item), variant, in_object)))
        if items and all(item is DROP for item in items):
            return DROP
        if type(node) in SETS:
            kept = [item for item in items if item is not DROP and _is_hashable(item)]
            return frozenset(kept) if type(node) is frozenset else OrderedSet.of(kept)
        items[:] = [None if item is DROP else item for item in items]
        return items if type(node) is list else tuple(items)

    def _fill(
        self, copy: dict[Any, Any], members: list[Path], variant: Any, in_object: bool
    ) -> Recursion:
        names = Names(copy)
        for path in members:
            value = yield self._visit(path, variant, in_object)
            if value is DROP:
                continue
            key = path.key
            if type(key) not in SCALARS or (type(key) is int and key.bit_length() > 64):
                key = yield self._visit(Path(path.parent, KEY, key, key), variant, in_object)
                if key is DROP or not _is_hashable(key):
                    key = path.label
            if key in copy:  # two foreign keys can read alike
                names.unique(path.label, value)
            else:
                copy[key] = value


def _step_of(kind: Any, key: Any, value: Any) -> Hashable:
    """Tells one edge of a container from the others."""
    return kind is KEY, key if type(key) in (str, int) else id(key), id(value)


class _Variant:
    """The changes to one container under one path, or under several that change it alike."""

    def __init__(self, node: Any, edits: dict[Hashable, _Edit], survey: Survey) -> None:
        self.edits = edits
        self.unmade = set(edits)
        self.is_used = False
        # An object keeps its members in tables of its own, and some in two: an RNN lists its
        # weights again. So whatever is no edge of it is searched, with the same variant.
        self.own_steps: set[Hashable] | None = None
        self.step_by_id: dict[int, Hashable] = {}
        if type(node) is Opaque:
            self.own_steps = {_step_of(*edge) for edge in edges_of(node, survey)}
            for step, edit in edits.items():
                if type(edit.path.held) not in SCALARS:
                    self.step_by_id.setdefault(id(edit.path.held), step)


class _Edit(NamedTuple):
    """What is to stand at a path: `DROP`, a new value or the old one, and the changes inside it."""

    path: Path
    value: Any
    variant: _Variant | None

    def answer(self) -> tuple[Any, _Variant | None]:
        if self.value is DROP:
            return DROP, None
        if self.variant is None:
            return Whole(self.value), None
        self.variant.is_used = True
        return self.value, self.variant


class _Editor(_Copier):
    """Makes the changes of a table."""

    def __init__(
        self, survey: Survey, changes: Mapping[Path, Any], budget: Budget, top: Path | None
    ) -> None:
        super().__init__(self._decide_by_table, budget, enter_objects=True)
        self._survey = survey
        self._variants: dict[Hashable, _Variant] = {}
        # A link gets the first changed copy, since the original may hold what was dropped.
        self._for_links: dict[int, _Edit] = {}
        self._top_edit: _Edit | None = None

        inside: dict[Path, dict[Hashable, _Edit]] = {path: {} for path in _owners(changes)}
        for path in sorted({**inside, **changes}, key=lambda path: -path.depth):
            variant = self._variant(path.value, inside[path]) if path in inside else None
            edit = _Edit(path, changes.get(path, path.held), variant)
            if path is top or (top is None and path.parent is None):
                self._top_edit = edit
            if path.parent is not None:
                inside[path.parent][_step_of(path.kind, path.key, path.held)] = edit
            if edit.value is not DROP and inside.get(path):
                self._for_links.setdefault(id(path.held), edit)
            elif path in changes and path.is_entered and len(path.entries or ()) == 1:
                self._for_links[id(path.held)] = edit

    def _variant(self, node: Any, edits: dict[Hashable, _Edit]) -> _Variant:
        made = frozenset((step, id(edit.value), id(edit.variant)) for step, edit in edits.items())
        if (id(node), made) not in self._variants:
            self._variants[id(node), made] = _Variant(node, edits, self._survey)
        return self._variants[id(node), made]

    def _decide_by_table(self, path: Path, owner: _Variant | None) -> tuple[Any, _Variant | None]:
        value, survey = path.value, self._survey
        if path.parent is None and self._top_edit is not None:
            return self._top_edit.answer()
        if owner is not None:
            step = _step_of(path.kind, path.key, value)
            is_inner = owner.own_steps is not None and step not in owner.own_steps
            if is_inner:
                step = owner.step_by_id.get(id(value), step)
            if step in owner.edits:
                owner.unmade.discard(step)
                return owner.edits[step].answer()
            if is_inner and id(value) not in self._for_links:
                return value, owner
        if id(value) in self._for_links:
            return self._for_links[id(value)].answer()
        if id(value) in survey.with_tensors or survey.has_cycles or survey.is_much_shared:
            return value, None  # There may be a link below.
        return Whole(value), None

    def check_all_made(self) -> None:
        for variant in self._variants.values():
            for step in variant.unmade if variant.is_used else ():
                if variant.own_steps is not None:
                    raise UnsupportedError(
                        "this value cannot be changed inside the object that holds it",
                        place=place_text(variant.edits[step].path),
                    )


def _owners(changes: Mapping[Path, Any]) -> dict[Path, None]:
    """The paths above the changes, and every other path that enters the same containers.

    So a reference to a changed container that is not among these must be a link.
    """
    found: dict[Path, None] = {}
    waiting = [path.parent for path in changes]
    while waiting:
        path = waiting.pop()
        if path is not None and path not in found:
            for entry in path.entries or [path]:
                found[entry] = None
                waiting.append(entry.parent)
    return found


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def shallow_copy(node: Any) -> Any:
    if isinstance(node, BaseTensor):
        return node._copy()
    twin = Opaque(node._global) if type(node) is Opaque else node.copy()
    if type(node) in (Opaque, OrderedDict):
        vars(twin).update(vars(node))
    return twin


def substitute(
    survey: Survey,
    replacements: dict[int, Any],
    *,
    in_place: bool = False,
    only_tensors: bool = False,
) -> Any:
    """The surveyed structure, with `replacements[id(x)]` wherever a tensor or Opaque `x` stood.

    Dict keys and set items are left alone, since a replacement may not be hashable. Unless
    `in_place`, the containers are copies. `only_tensors` promises that no Opaque is replaced.
    """
    new = dict(replacements)
    to_refill = []
    nodes = survey.holders if in_place and only_tensors else survey.containers
    for node in nodes:
        if id(node) in replacements:
            if isinstance(node, BaseTensor) and isinstance(new[id(node)], BaseTensor):
                to_refill.append(new[id(node)])
        elif in_place and id(node) in survey.flat:
            new[id(node)] = node
        elif type(node) is not tuple and type(node) not in SETS:
            new[id(node)] = node if in_place else shallow_copy(node)
            to_refill.append(new[id(node)])
    for node in nodes:
        if type(node) is tuple:
            _remake_tuple(node, new)
    for node in to_refill:
        _refill(node, new)
    return new.get(id(survey.root), survey.root)


def _remake_tuple(outer: tuple[Any, ...], new: dict[int, Any]) -> None:
    """Inner tuples come first. The survey's order does not ensure that where there are cycles."""
    stack = [outer]
    while stack:
        node = stack.pop()
        if id(node) in new:
            continue
        waiting = [item for item in node if type(item) is tuple and id(item) not in new]
        if waiting:
            stack += (node, *waiting)
        else:
            new[id(node)] = tuple(_swapped(node, new))


def _refill(node: Any, new: dict[int, Any]) -> None:
    if type(node) is dict and len(node) < _FEW:  # a dataset has many of these
        for key, value in node.items():
            if id(value) in new:
                node[key] = new[id(value)]
        return
    for kind, table in compartments(node):
        if kind is INDEX:
            table[:] = _swapped(table, new)
        elif table:
            values = _swapped(list(table.values()), new)
            # This is dict's own method because Counter.update would add.
            dict.update(table, zip(list(table), values, strict=True))
    if isinstance(node, BaseTensor):
        node._custom_state = new.get(id(node._custom_state), node._custom_state)


def _swapped(values: Any, new: dict[int, Any]) -> list[Any]:
    return list(map(new.get, map(id, values), values))
