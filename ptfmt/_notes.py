"""What the commands tell the user of a file, beside what was asked."""

from __future__ import annotations

import re

from ._checkpoint import Checkpoint, OpenFile, budget_of, opened_of, survey_of
from ._formats.embedded import embedded_ids
from ._formats.ranks.partial_file import is_placeholder, remarks_on_part
from ._limits import Budget
from ._storage.storage import Storage
from ._text import quote, quote_all, shell_option
from ._tree.names import name_tensors
from ._tree.survey import Survey
from ._tree.walk import name_of, walk

_FLAT_PARAMETER = re.compile(r"(^|\.)_?flat_param(_\d+)?$")  # torch's name, and fairscale's


def file_remarks(checkpoint: Checkpoint) -> list[str]:
    """Sentences on the file as a whole."""
    opened = opened_of(checkpoint)
    sentences = list(opened.contents.remarks)
    if isinstance(opened, OpenFile):
        sentences += remarks_on_part(opened.name, opened.contents, opened.survey())
        if not sentences:
            sentences += _remarks_on_placeholders(checkpoint)
    flat = [name for name in checkpoint if "flat_param" in name and _FLAT_PARAMETER.search(name)]
    if flat:
        sentences.append(
            f"FSDP has flattened parameters into {quote_all(flat, 3)}, and the files lack their "
            "names and shapes; load it into the model with FSDP, and save a full or sharded "
            "state dict"
        )
    return sentences


def _remarks_on_placeholders(checkpoint: Checkpoint) -> list[str]:
    empty = [
        name for name, t in checkpoint.items() if name.endswith("weight") and is_placeholder(t)
    ]
    if not empty:
        return []
    return [
        f"there are no values in {quote_all(empty, 3)}, as when a model is saved under ZeRO 3 or "
        "FSDP without being gathered; the weights are in the files of the ranks"
    ]


def remarks(checkpoint: Checkpoint, key: str | None = None) -> list[str]:
    """Sentences on what the file holds, or lacks, that its list of tensors does not show.

    With `key`, fields outside the part that it names are not spoken of. No shard is opened.
    """
    sentences = file_remarks(checkpoint)
    if opened_of(checkpoint).contents.shards is not None:
        return sentences
    survey, budget = survey_of(checkpoint), budget_of(checkpoint)
    prefix = "" if key is None else key + "."
    fields = [name for name in _embedded_checkpoints(survey, budget) if name.startswith(prefix)]
    if fields:
        sentences.append(_embedded_text(fields))
    storages = [name for name in _bare_storages(survey, budget) if name.startswith(prefix)]
    if storages:
        sentences.append(
            "data that is in no tensor has no known shape, so it is not listed, and converts as "
            f"a vector: {quote_all(storages)}"
        )
    return sentences


def _embedded_checkpoints(survey: Survey, budget: Budget) -> list[str]:
    embedded = embedded_ids(survey)
    if not embedded:
        return []
    found = walk(survey, budget, lambda path: id(path.value) not in embedded)
    return [name_of(path) for path, value in found if id(value) in embedded]


def _bare_storages(survey: Survey, budget: Budget) -> list[str]:
    """A tensor that is made by a function that ptfmt does not know leaves one of these."""
    if Storage not in map(type, survey.tensor_likes):
        return []
    return list(name_tensors(survey, budget, Storage))


def _embedded_text(fields: list[str]) -> str:
    advice = f"'ptfmt convert' reads it with {shell_option('--key', fields[0])}"
    if len(fields) == 1:
        field = quote(fields[0])
        return f"{field} holds a checkpoint as bytes, whose tensors are not listed; {advice}"
    return (
        f"{len(fields):,} fields each hold a checkpoint as bytes, whose tensors are not listed: "
        f"{quote_all(fields)}; for the first, {advice}"
    )
