"""Choosing and renaming the tensors that go into a new file."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from ..checkpoint import Checkpoint, fresh_budget, limits_of
from ..errors import Advice, RequestError, option
from ..lookup import bulk_data_in, find
from ..tensors.base import BaseTensor
from ..tensors.tensor_like import as_tensor, is_tensor_like
from ..text import matches, quote, quote_all, suggestion
from ..tree.children import KEY, is_container, is_empty, members
from ..tree.rebuild import DROP, Whole, rebuild
from ..tree.survey import Survey
from ..values import DICTS


class Selection:
    """`key` is applied first, then the patterns, and last the prefix is stripped.

    `survey` is of the part that `key` names, `found` has all its tensors by name, and `tensors`
    has the chosen ones by their new names.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        key: str | None,
        include: str | Iterable[str],
        exclude: str | Iterable[str],
        strip_prefix: str,
    ) -> None:
        self._checkpoint = checkpoint
        self._include = [include] if isinstance(include, str) else list(include)
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self.root = checkpoint.tree if key is None else find(checkpoint, key)
        if key is not None and is_tensor_like(self.root):
            self.root = {key.rpartition(".")[2]: self.root}
        self.survey = Survey(self.root, limits_of(checkpoint))
        self.found = bulk_data_in(self.survey, checkpoint)
        for pattern in self._include:
            if not any(matches(name, [pattern]) for name in self.found):
                raise self._no_match(f"no tensor's name fits {quote(pattern)}", pattern)
        chosen = {name: tensor for name, tensor in self.found.items() if self.passes(name)}
        if self.found and not chosen:
            raise RequestError("the patterns leave no tensor to write", file=checkpoint._name)
        self.tensors = self._stripped(chosen, strip_prefix) if strip_prefix else chosen

    def passes(self, name: str) -> bool:
        included = not self._include or matches(name, self._include)
        return included and not matches(name, self._exclude)

    def idle_patterns(self) -> list[str]:
        """The patterns to exclude that fit no tensor."""
        return [p for p in self._exclude if not any(matches(name, [p]) for name in self.found)]

    def _no_match(self, cause: str, word: str) -> RequestError:
        return RequestError(f"{cause}; {suggestion(word, self.found)}", file=self._checkpoint._name)

    def _stripped(self, chosen: dict[str, BaseTensor], prefix: str) -> dict[str, BaseTensor]:
        if not any(name.startswith(prefix) for name in chosen):
            raise RequestError(
                f"no name begins with {quote(prefix)}; the first are {quote_all(chosen, 3)}",
                file=self._checkpoint._name,
            )
        # "module" is taken to mean "module.": nobody wants names that begin with a dot.
        if all(name.startswith(prefix + ".") for name in chosen if name.startswith(prefix)):
            prefix += "."
        old_names: dict[str, str] = {}
        for name in chosen:
            earlier = old_names.setdefault(name.removeprefix(prefix), name)
            if earlier != name:
                raise RequestError(
                    f"without the prefix, {quote(earlier)} and {quote(name)} would have one name",
                    advice=Advice.naming("leave one out with {}", option("exclude")),
                    file=self._checkpoint._name,
                )
        return {new: chosen[old] for new, old in old_names.items()}

    def pruned(self) -> Survey:
        """The structure without what the patterns leave out. With no patterns, it is `survey`."""
        if not (self._include or self._exclude):
            return self.survey
        budget = fresh_budget(self._checkpoint)
        return Survey(rebuild(self.root, self._decide, budget), budget.limits)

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
