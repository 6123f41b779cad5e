"""An open checkpoint, and the file or files behind it."""

from __future__ import annotations

import functools
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, NoReturn, Protocol

from ._errors import UnsupportedError
from ._formats.reading import Contents, Reading
from ._limits import Budget
from ._pickling.globals.known import named_by
from ._tensors.base import BaseTensor
from ._tensors.dense import Tensor, make_read_only
from ._tensors.devices import retag
from ._text import escape, format_bytes, quote, suggestion
from ._tree.names import name_tensors
from ._tree.snapshot import Snapshot
from ._tree.survey import Survey
from ._zip.reader import Archive

_ROWS_IN_NOTEBOOK = 200


class Fills:
    """Which parts of a file are filled. These are the answers for one that is no skeleton."""

    journalled = False

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        return []

    def assign(self, tensor: BaseTensor, value: Any) -> None:
        tensor[...] = value

    def filled_bytes(self) -> tuple[int, int]:
        """How many of the reserved bytes are known to be filled, and how many there are."""
        return 0, 0

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class OpenFile:
    """One file whose structure has been read: a whole checkpoint, or a shard.

    The survey and the names are each made once, on first use, so `load` pays for no names.
    """

    def __init__(self, name: str, contents: Contents, reading: Reading) -> None:
        self.name = name
        self.contents = contents
        self.reading = reading
        self.fills = Fills()  # a skeleton's are attached before any tensor is used
        self._survey: Survey | None = None
        self._tensors: dict[str, BaseTensor] | None = None
        self._snapshot: Snapshot | None = None

    def read_as(self, tree: Any) -> None:
        """Name and load the tensors of `tree`. `contents.tree` stays, to be saved as it was."""
        self._survey = Survey(tree, self.reading.limits, budget=self.reading.budget)

    def survey(self) -> Survey:
        if self._survey is None:
            reading = self.reading
            survey = Survey(self.contents.tree, reading.limits, budget=reading.budget)
            for node in survey.containers:
                name = named_by(node)
                if name is not None:  # a class that ptfmt can build is still foreign as a value
                    reading.note_foreign(name)
            if reading.device is not None:
                retag(survey.tensor_likes, reading.device)
            self._survey = survey
        return self._survey

    def tensors(self) -> dict[str, BaseTensor]:
        """The tensors by name. Each learns its first name and its file, for messages."""
        if self._tensors is None:
            tensors = name_tensors(self.survey(), self.reading.budget)
            file = self.name
            for name, tensor in reversed(tensors.items()):
                tensor._name, tensor._file = name, file
            # An edit of a map would show in later reads, and one in "r+" would seem to be written.
            if self.reading.mmap or self.reading.mode != "r":
                make_read_only(self.survey().tensor_likes)
            self.watch()
            self._tensors = tensors
        return self._tensors

    def watch(self) -> None:
        """Call this before the caller gets any of the structure, which "r+" would never write."""
        if self._snapshot is None and self.reading.mode == "r+":
            self._snapshot = Snapshot(self.survey())

    def is_edited(self) -> bool:
        return self._snapshot is not None and self._snapshot.is_stale()

    def whole(self) -> OpenFile:
        return self

    def every_file(self) -> list[OpenFile]:
        return [self]

    def files_so_far(self) -> list[OpenFile]:
        return [self]

    @property
    def archive(self) -> Archive | None:
        """Its archive if it is a .pt in torch's zip format, as every skeleton is."""
        return self.contents.archive if self.contents.format == "zip" else None


class Opened(Protocol):
    """What opening an input gives: one `OpenFile`, or the shards of a model."""

    name: str
    contents: Contents
    reading: Reading

    @property
    def fills(self) -> Fills: ...

    def tensors(self) -> Mapping[str, BaseTensor]: ...

    def whole(self) -> OpenFile:
        """All of the input as if it were one file. This opens every shard."""

    def every_file(self) -> list[OpenFile]: ...

    def files_so_far(self) -> list[OpenFile]:
        """Those that have been opened, and the `whole` if that has been made."""


class _UnknownName(KeyError):
    """The nearest name is looked for only if the error is shown, since `get` raises one too."""

    def __init__(self, name: object, known: Iterable[str]) -> None:
        super().__init__(name)
        self._known = known

    def __str__(self) -> str:
        name = self.args[0]
        advice = suggestion(str(name), self._known)
        return f"no tensor is named {quote(name)} (other values are in .tree); {advice}"

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyError, self.args


# To a type checker, `Tensor | Any` has a dense tensor's members, yet narrows to the other kinds.
class Checkpoint(Mapping[str, "Tensor | Any"]):
    """A mapping from dotted names to lazy tensors, in file order. `ptfmt.open` makes one.

    `tree` is the saved structure with the same tensors in place, `format` names the format, and
    `details` has what only that format records. Tensors can be read from several threads until
    the checkpoint is closed.
    """

    def __init__(self, opened: Opened, superseded: Callable[[], bool] = lambda: False) -> None:
        self.format = opened.contents.format
        self.details = opened.contents.details
        self._name = opened.name
        self._opened = opened
        self._tensors = opened.tensors()
        self._is_superseded = superseded  # by an unfinished skeleton of the same name
        self._is_edited = False

    @functools.cached_property
    def tree(self) -> Any:
        """The saved structure. For a sharded model, this opens every shard."""
        whole = self._opened.whole()
        whole.watch()
        return whole.contents.tree

    @property
    def foreign_globals(self) -> list[str]:
        """The names that `save` needs in `allow_globals` to write `tree` again."""
        _ = self.tree  # any shard may add some
        return sorted(self._opened.reading.foreign)

    def missing(self) -> list[str]:
        """The names of a skeleton's tensors that are not yet wholly filled."""
        if self._is_superseded():
            raise UnsupportedError(
                "this is the sealed checkpoint, and a skeleton is being filled to replace it",
                advice="to ask what that is missing, open it with mode 'r+'",
                file=self._name,
            )
        return missing_in(self)

    def flush(self) -> None:
        """Make what was assigned so far durable, and then record it as filled."""
        self._opened.fills.flush()
        if "tree" in vars(self):  # To look at every tensor at every flush would be quadratic.
            self._refuse_edit()

    def close(self) -> None:
        """Flush, and release the file. Arrays that were already read stay valid."""
        self._release()
        self._refuse_edit()

    def _release(self) -> None:
        try:
            self._opened.fills.close()
        finally:
            self._opened.reading.close()

    def _refuse_edit(self) -> None:
        """It raises only once, so that the handle can still be closed."""
        if self._opened.reading.mode != "r+" or self._is_edited:
            return
        files = self._opened.files_so_far()
        is_replaced = "tree" in vars(self) and all(self.tree is not f.contents.tree for f in files)
        if is_replaced or any(file.is_edited() for file in files):
            self._is_edited = True
            raise UnsupportedError(
                "the change to .tree or to a tensor's properties is not written, as mode 'r+' "
                "only fills tensors",
                advice="assign values with checkpoint[name] = array; to change anything else, "
                "save the edited tree to a new file",
                file=self._name,
            )

    def __eq__(self, other: object) -> bool:
        """Whether both have the very same tensors. `Mapping` would read all their values."""
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.keys() == other.keys() and all(self[name] is other[name] for name in self)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._release()
        if kind is None:
            self._refuse_edit()

    def __getitem__(self, name: str) -> Tensor | Any:
        try:
            return self._tensors[name]
        except KeyError:
            raise _UnknownName(name, self._tensors) from None

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._tensors)

    def __setitem__(self, name: str, value: Any) -> None:
        """Fill the whole of a skeleton's tensor."""
        self._opened.fills.assign(self[name], value)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def values(self) -> ValuesView[Tensor | Any]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, Tensor | Any]:
        return self._tensors.items()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "an open checkpoint cannot be copied or pickled, but its tensors can: send one of "
            "them, or dict(checkpoint), or open the path in each process",
            file=self._name,
        )

    def __repr__(self) -> str:
        return f"<Checkpoint {quote(self._name)}: {self.format}, {len(self):,} tensors>"

    def _repr_html_(self) -> str:
        import html
        from itertools import islice

        def row(tag: str, *cells: str) -> str:
            texts = (html.escape(escape(cell)) for cell in cells)
            inside = "".join(f"<{tag}><code>{text}</code></{tag}>" for text in texts)
            return f"<tr>{inside}</tr>"

        rows = [row("th", "name", "dtype", "shape", "size")]
        for name, t in islice(self.items(), _ROWS_IN_NOTEBOOK):
            rows.append(row("td", name, t.torch_dtype, str(t.shape), format_bytes(t.nbytes)))
        if len(self) > _ROWS_IN_NOTEBOOK:
            rows.append(row("td", f"and {len(self) - _ROWS_IN_NOTEBOOK:,} more", "", "", ""))
        caption = html.escape(repr(self)[1:-1])
        return f"<table><caption>{caption}</caption>{''.join(rows)}</table>"


# What the rest of the package asks of a checkpoint. As methods, these would be public.


def opened_of(checkpoint: Checkpoint) -> Opened:
    return checkpoint._opened


def missing_in(checkpoint: Checkpoint) -> list[str]:
    """`missing()` of what was opened, whatever else is being filled under its name."""
    return checkpoint._opened.fills.missing(checkpoint._tensors)


def survey_of(checkpoint: Checkpoint) -> Survey:
    """The survey of `tree` as it was read, for a caller who knows that nobody has changed it."""
    return checkpoint._opened.whole().survey()


def budget_of(checkpoint: Checkpoint, *, is_callers: bool = False) -> Budget:
    """That of the call which opened it, or a new one if the caller had it open already."""
    budget = checkpoint._opened.reading.budget
    return budget.renewed() if is_callers else budget
