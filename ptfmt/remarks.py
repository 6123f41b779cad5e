"""What `ls`, `info` and `convert` tell the user of a file, beside what was asked."""

from __future__ import annotations

from .checkpoint import Checkpoint, opened_of
from .lookup import embedded_checkpoints
from .text import quote, quote_all


def remarks(checkpoint: Checkpoint, key: str | None = None) -> list[str]:
    """Sentences on what the file holds, or lacks, that its list of tensors does not show.

    With `key`, fields outside the part that it names are not spoken of.
    """
    sentences = list(opened_of(checkpoint).contents.remarks)
    fields = embedded_checkpoints(checkpoint)
    if key is not None:
        fields = [name for name in fields if name.startswith(key + ".")]
    if fields:
        sentences.append(_embedded_text(fields))
    return sentences


def _embedded_text(fields: list[str]) -> str:
    advice = f"'ptfmt convert' reads it with --key {quote(fields[0])}"
    if len(fields) == 1:
        field = quote(fields[0])
        return f"{field} holds a checkpoint as bytes, whose tensors are not listed; {advice}"
    return (
        f"{len(fields):,} fields each hold a checkpoint as bytes, whose tensors are not listed: "
        f"{quote_all(fields)}; for the first, {advice}"
    )
