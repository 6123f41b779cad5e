"""What ptfmt raises for bad input. Failures of the system stay `OSError`."""

from __future__ import annotations

from typing import TypeVar

from .text import escape, quote

_E = TypeVar("_E", bound="Error")


class Error(ValueError):
    """The base of ptfmt's errors.

    `cause` says what is wrong. `file`, `tensor` and `place` (a record, a byte offset or a path
    into a structure) say where, and are None when they do not apply.
    """

    _storage: object = None  # the identity of the storage at fault

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        tensor: str | None = None,
        place: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.tensor = tensor
        self.place = place

    def at(
        self: _E, *, file: str | None = None, tensor: str | None = None, place: str | None = None
    ) -> _E:
        """Add what an outer layer knows about the place. The innermost word stands."""
        self.file = file if self.file is None else self.file
        self.tensor = tensor if self.tensor is None else self.tensor
        self.place = place if self.place is None else self.place
        return self

    def inside(self: _E, part: str) -> _E:
        """Say which part of the file holds the place."""
        self.place = f"{part}, {self.place}" if self.place else part
        return self

    def __str__(self) -> str:
        tensor = self.tensor and f"tensor {quote(self.tensor)}"
        where = (escape(part, 400) for part in (self.file, tensor, self.place) if part)
        return ": ".join([*where, escape(self.cause, None)])


class NotACheckpointError(Error):
    """The input is some other kind of thing."""


class CorruptError(Error):
    """The input breaks the rules of its format, or fails a checksum."""


class UnsupportedError(Error):
    """The input or request is well formed, but ptfmt cannot or will not handle it."""


class LimitError(Error):
    """The input passes one of the `Limits`. The message names the field to raise."""


class NoDataError(Error):
    """Bytes were needed from a tensor that has none: meta, reserved or not yet filled."""


class UnsealedWarning(UserWarning):
    """The file is a skeleton that was never finalized, so parts of it may be unfilled zeros."""


class RequestError(UnsupportedError):
    """The file is fine, but what was asked does not fit it."""
