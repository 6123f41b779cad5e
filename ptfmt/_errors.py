"""What ptfmt raises for bad input. Failures of the system stay `OSError`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from ._text import escape, quote

_E = TypeVar("_E", bound="Error")


class Advice(NamedTuple):
    """What to do about an error, for a caller in Python and for a user of the command."""

    python: str
    command: str

    @staticmethod
    def naming(template: str, *terms: tuple[str, str]) -> Advice:
        """Advice whose two forms differ only in `terms`, each given as (Python, command)."""
        python, command = zip(*terms, strict=True)
        return Advice(template.format(*python), template.format(*command))


def option(name: str) -> tuple[str, str]:
    """A keyword argument and the flag of the same name, as a term for `Advice.naming`."""
    return f"{name}=...", "--" + name.replace("_", "-")


FETCH_AGAIN = "fetch or copy it again"

CREATE = "ptfmt.create", "'ptfmt skeleton'"
FINALIZE = "ptfmt.finalize", "'ptfmt finalize'"
ASSUME_FILLED = "assume_filled=True", "--assume-filled"
ASSUME_COMPLETE = "assume_complete=True", "--assume-complete"
FILL_MODE = "mode 'r+'", "'ptfmt fill'"


class Error(ValueError):
    """The base of ptfmt's errors.

    `cause` says what is wrong, and often what to do about it. `file`, `tensor` and `place` (a
    record, a byte offset or a path into a structure) say where, and are None when they do not
    apply.
    """

    _storages: tuple[object, ...] = ()  # the identities of the storages at fault

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        tensor: str | None = None,
        place: str | None = None,
        advice: Advice | str | None = None,
    ) -> None:
        self._problem = cause
        self._advice = Advice(advice, advice) if isinstance(advice, str) else advice
        self.cause = cause if self._advice is None else f"{cause}; {self._advice.python}"
        self.file = file
        self.tensor = tensor
        self.place = place
        super().__init__(self.cause)

    def at(
        self: _E, *, file: str | None = None, tensor: str | None = None, place: str | None = None
    ) -> _E:
        """Add what an outer layer knows about the place. What was already set is kept."""
        self.file = file if self.file is None else self.file
        self.tensor = tensor if self.tensor is None else self.tensor
        self.place = place if self.place is None else self.place
        return self

    def inside(self: _E, part: str) -> _E:
        """Say which part of the file holds the place."""
        self.place = f"{part}, {self.place}" if self.place else part
        return self

    def _advising(self: _E, advice: Advice | str) -> _E:
        """The same error with other advice, from a layer that knows better what can be done."""
        where = {"file": self.file, "tensor": self.tensor, "place": self.place}
        return type(self)(self._problem, advice=advice, **where)

    @property
    def _command_cause(self) -> str:
        """`cause`, with advice that names flags and commands."""
        return self.cause if self._advice is None else f"{self._problem}; {self._advice.command}"

    def _message(self, cause: str) -> str:
        tensor = self.tensor and f"tensor {quote(self.tensor)}"
        where = (escape(part, 400) for part in (self.file, tensor, self.place) if part)
        return ": ".join([*where, escape(cause, None)])

    def __str__(self) -> str:
        return self._message(self.cause)


@contextmanager
def located(
    *, file: str | None = None, tensor: str | None = None, place: str | None = None
) -> Iterator[None]:
    """Add a place to any `Error` that the block raises. Hot loops call `Error.at` themselves."""
    try:
        yield
    except Error as error:
        raise error.at(file=file, tensor=tensor, place=place) from None


class NotACheckpointError(Error):
    """The input is some other kind of thing."""


class ChoiceError(NotACheckpointError):
    """A folder or an archive holds checkpoints, and the caller must say which is meant."""


class CorruptError(Error):
    """The input breaks the rules of its format, or fails a checksum."""


class UnsupportedError(Error):
    """The input or request is well formed, but ptfmt cannot or will not handle it."""


class LimitError(Error):
    """The input passes one of the `Limits`. The message names the field to raise."""


class TooLargeError(LimitError, MemoryError):
    """What was asked for is more than this process can hold at once."""


class NoDataError(Error):
    """Bytes were needed from a tensor that has none: meta, reserved or not yet filled."""


class MissingPackageError(UnsupportedError):
    """The file is fine, but what was asked needs a package that is not installed."""


class RequestError(UnsupportedError):
    """The file is fine, but what was asked does not fit it."""
