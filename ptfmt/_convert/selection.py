"""Choosing and renaming the tensors that go into a new file."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from .._checkpoint import Checkpoint, fresh_budget, limits_of, opened_of
from .._errors import Advice, RequestError, UnsupportedError, option
from .._limits import Budget, Limits
from .._lookup import as_named, bulk_data_in, find
from .._pickling.write.keys import _identity
from .._tensors.base import BaseTensor, kind_of
from .._tensors.dense import Tensor, tensor
from .._tensors.tensor_like import as_tensor, is_numeric_array, is_tensor_like
from .._tensors.wrapper import WrapperTensor
from .._text import matches, quote, quote_all, suggestion
from .._tree.children import KEY, is_container, is_empty, members
from .._tree.paths import VAGUE, leaves, unsaid
from .._tree.rebuild import DROP, Whole, rebuild, substitute
from .._tree.state_dicts import with_state_dicts
from .._tree.survey import Survey
from .._values import DICTS
from .foreign import is_foreign
from .losses import Losses
from .renaming import Renamer, as_strings


class Chosen(NamedTuple):
    """What goes into the new file."""

    tensors: dict[str, BaseTensor]  # by their new names
    structure: Survey | None  # the same tensors among their plain values, if those are kept


def part_at(checkpoint: Checkpoint, key: str | None) -> Any:
    """The part of the structure that `key` names. A lone tensor keeps the last part of its name."""
    root = checkpoint.tree if key is None else find(checkpoint, key)
    root = as_named(root, checkpoint)
    if key is not None and is_tensor_like(root):
        return {key.rpartition(".")[2]: root}
    return root


class Selection:
    """`key` is applied first, then the patterns, and last the names are changed.

    `survey` is of the part that `key` names, in which arrays have become tensors, and wrapper
    subclasses the dicts of what they hold. `found` has all its tensors by name, `names` gives the
    old name for each new one, and `tensors` has the chosen ones by their new names.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        losses: Losses,
        *,
        key: str | None,
        state_dict: bool,
        include: str | Iterable[str] | None,
        exclude: str | Iterable[str] | None,
        renamer: Renamer,
    ) -> None:
        self._checkpoint = checkpoint
        self._include = as_strings(include, "include")
        self._exclude = as_strings(exclude, "exclude")
        self._losses = losses
        root = part_at(checkpoint, key)
        if state_dict:
            root = opened_of(checkpoint).contents.modules.get(id(root), root)
            root = with_state_dicts(root, fresh_budget(checkpoint))
        survey = Survey(root, limits_of(checkpoint))
        survey, wrappers = _unwrap(survey, fresh_budget(checkpoint))
        self.survey, self._arrays = _wrap_arrays(survey, limits_of(checkpoint))
        self.root = self.survey.root
        self.found = bulk_data_in(self.survey, checkpoint)

        self.names = renamer.apply(self._choose(), losses)
        self.tensors = {new: self.found[old] for new, old in self.names.items()}
        _check_wrappers(self.tensors, self.names)
        losses.unwrapped += self._with_chosen_tensors(wrappers)

        self.excluded: list[str] = []  # the plain values that the patterns to exclude leave out
        self._pruned: Survey | None = None
        if self._exclude:
            self._prune()
            losses.other += self._patterns_without_tensors()

    def _choose(self) -> list[str]:
        for pattern in self._include:
            if not any(matches(name, [pattern]) for name in self.found):
                hint = suggestion(pattern, self.found)
                raise RequestError(f"no tensor's name fits {quote(pattern)}; {hint}")
        chosen = list(filter(self.passes, self.found))
        if self.found and not chosen:
            raise RequestError("the patterns leave no tensor to write")
        return chosen

    def passes(self, name: str) -> bool:
        included = not self._include or matches(name, self._include)
        return included and not matches(name, self._exclude)

    def _with_chosen_tensors(self, containers: list[str]) -> list[str]:
        """Those among the names that have a chosen tensor somewhere below them."""
        if not containers:
            return []
        chosen = sorted(self.names.values())
        kept = []
        for name in containers:
            prefix = name + "." if name else ""
            at = bisect_left(chosen, prefix)
            if at < len(chosen) and chosen[at].startswith(prefix):
                kept.append(name)
        return kept

    def _patterns_without_tensors(self) -> Iterator[str]:
        """A sentence on what each pattern to exclude did, if it fits no tensor."""
        for pattern in self._exclude:
            if any(matches(name, [pattern]) for name in self.found):
                continue
            values = [name for name in self.excluded if matches(name, [pattern])]
            if values:
                yield f"plain values left out by {quote(pattern)}: {quote_all(values, 8)}"
            else:
                yield f"no tensor's name fits {quote(pattern)}, so it left nothing out"

    def arrays(self) -> list[str]:
        """The chosen tensors that were numpy arrays."""
        return [name for name, value in self.tensors.items() if id(value) in self._arrays]

    def chosen(self, *, in_structure: bool) -> Chosen:
        """The structure is kept only if it gives its tensors the names that were asked for."""
        if not in_structure or any(new != old for new, old in self.names.items()):
            return self._by_name()
        survey = self._prune()
        found = self.found if survey is self.survey else bulk_data_in(survey, self._checkpoint)
        if found.keys() != self.tensors.keys():
            return self._by_name()
        return Chosen(found, survey)

    def _by_name(self) -> Chosen:
        """The tensors alone. Where a name is all that is left of a key, that is a loss."""
        if any("#" in name or VAGUE.search(name) for name in self.found):
            budget = fresh_budget(self._checkpoint)
            places = unsaid(leaves(self.survey, budget), self.survey, budget)
            paths = {new: places[old].path for new, old in self.names.items() if old in places}
            self._losses.unsaid |= paths
        return Chosen(self.tensors, None)

    def _prune(self) -> Survey:
        """The structure without what the patterns leave out. With no patterns, it is `survey`."""
        if not (self._include or self._exclude):
            return self.survey
        if self._pruned is None:
            budget = fresh_budget(self._checkpoint)
            self._pruned = Survey(rebuild(self.root, self._decide, budget), budget.limits)
        return self._pruned

    def _decide(self, name: str, value: Any, owner: Any) -> Any:
        if is_tensor_like(value):
            return value if self.passes(name) else DROP
        if owner is None or id(value) in self.survey.with_tensors:
            return value
        is_metadata = type(owner) is OrderedDict and value is vars(owner).get("_metadata")
        if is_metadata or owner is KEY or isinstance(owner, BaseTensor):
            return Whole(value)
        if type(value) in DICTS and value and not matches(name, self._exclude):
            return Whole(value) if matches(name, self._include) else value
        if matches(name, self._exclude):
            self.excluded.append(name)
        return Whole(value) if self.passes(name) else DROP

    def plain_values(self, *, in_tensors: bool) -> Iterator[str]:
        """The names of the largest parts that hold no tensor, of those that the patterns pass."""
        budget = fresh_budget(self._checkpoint)
        seen: set[int] = set()
        waiting = [("", self.root)]
        while waiting:
            name, value = waiting.pop()
            budget.repeat(len(name), "naming the values")
            is_tensor = as_tensor(value) is not None
            if not (is_tensor or id(value) in self.survey.with_tensors or value is self.root):
                is_unwanted = is_empty(value) or matches(name + ".", self._exclude)
                if not is_unwanted and self.passes(name):
                    yield name
            elif not is_container(value):
                if not is_tensor:
                    yield "the whole value"
            elif id(value) not in seen and (in_tensors or not is_tensor):
                seen.add(id(value))
                prefix = "" if value is self.root else name + "."
                inside = [(prefix + label, member) for label, member in members(value)]
                waiting += reversed(inside)


def _unwrap(survey: Survey, budget: Budget) -> tuple[Survey, list[str]]:
    """The structure with a dict in the place of each wrapper subclass, and the names of those."""
    tables = {
        id(node): node._contents()
        for node in survey.containers
        if isinstance(node, WrapperTensor)
        if kind_of(node) == "wrapper" and id(node) in survey.with_tensors
    }
    if not tables:
        return survey, []
    names = []

    def unwrap(name: str, value: Any, owner: Any) -> Any:
        if id(value) not in tables:
            return value
        names.append(name)
        return tables[id(value)]

    return Survey(rebuild(survey.root, unwrap, budget, enter_objects=True), budget.limits), names


def _check_wrappers(tensors: dict[str, BaseTensor], old_names: dict[str, str]) -> None:
    """The wrappers that are left have no tensors inside, so only their classes know the values."""
    for name, value in tensors.items():
        if isinstance(value, WrapperTensor) and is_foreign(value):
            raise UnsupportedError(
                f"a wrapper of the class {quote(value.subclass)} cannot be made a plain tensor, "
                "and holds none",
                advice=Advice.naming("leave it out with {}", option("exclude")),
                tensor=old_names[name],
            )


def _wrap_arrays(survey: Survey, limits: Limits) -> tuple[Survey, set[int]]:
    """The structure with a tensor in the place of each array, and the ids of those tensors."""
    tensors: dict[int, Tensor] = {}
    first: dict[Hashable, Tensor] = {}  # Arrays on the same memory are tied, as in `save`.
    for array in filter(is_numeric_array, survey.tensor_likes):
        if id(array) not in tensors:
            made = tensors[id(array)] = tensor(array)
            if array.size:
                made.storage = first.setdefault(_identity(array), made).storage
    if not tensors:
        return survey, set()
    return Survey(substitute(survey, tensors), limits), set(map(id, tensors.values()))
