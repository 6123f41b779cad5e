"""An open checkpoint."""

from __future__ import annotations

import functools
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, NoReturn

from .errors import UnsupportedError
from .filling import Fills
from .formats.reading import Contents, Reading
from .limits import Budget
from .tensors.base import BaseTensor
from .text import escape, format_bytes, quote

_ROWS_IN_NOTEBOOK = 200


class Checkpoint(Mapping[str, Any]):
    """A mapping from dotted names to lazy tensors, in file order. `ptfmt.open` makes one.

    `tree` is the saved structure with the same tensors in place, `format` names the format, and
    `details` has what only that format records. Tensors can be read from several threads until
    the checkpoint is closed.
    """

    def __init__(
        self,
        name: str,
        reading: Reading,
        contents: Contents,
        tensors: Mapping[str, BaseTensor],
        fills: Fills,
    ) -> None:
        self.format = contents.format
        self.details = contents.details
        self._name = name
        self._reading = reading
        self._contents = contents
        self._tensors = tensors
        self._fills = fills

    @functools.cached_property
    def tree(self) -> Any:
        """The saved structure. For a sharded model, this opens every shard."""
        return self._contents.tree if self._contents.shards is None else dict(self._tensors)

    @property
    def foreign_globals(self) -> list[str]:
        """The names that `save` needs in `allow_globals` to write `tree` again."""
        _ = self.tree  # any shard may add some
        return sorted(self._reading.foreign)

    def missing(self) -> list[str]:
        """The names of a skeleton's tensors that are not yet wholly filled."""
        return self._fills.missing(self._tensors)

    def flush(self) -> None:
        """Make what was assigned so far durable, and then record it as filled."""
        self._fills.flush()

    def close(self) -> None:
        """Flush, and release the file. Arrays that were already read stay valid."""
        try:
            self._fills.close()
        finally:
            self._reading.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Any:
        return self._tensors[name]

    def __setitem__(self, name: str, value: Any) -> None:
        """Fill the whole of a skeleton's tensor."""
        self[name][...] = value

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def values(self) -> ValuesView[Any]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, Any]:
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
            return f"<tr>{''.join(f'<{tag}><code>{text}</code></{tag}>' for text in texts)}</tr>"

        rows = [row("th", "name", "dtype", "shape", "size")]
        for name, t in islice(self.items(), _ROWS_IN_NOTEBOOK):
            rows.append(row("td", name, t.torch_dtype, str(t.shape), format_bytes(t.nbytes)))
        if len(self) > _ROWS_IN_NOTEBOOK:
            rows.append(row("td", f"and {len(self) - _ROWS_IN_NOTEBOOK:,} more", "", "", ""))
        return f"<table><caption>{html.escape(repr(self)[1:-1])}</caption>{''.join(rows)}</table>"


def fresh_budget(checkpoint: Checkpoint) -> Budget:
    """An account for one more pass over the structure, as large as opening had."""
    budget = checkpoint._reading.budget
    return Budget(budget.limits, budget.input_bytes)
