"""From the structure that a format's reader gives to the tensors in it."""

from __future__ import annotations

from typing import Any

from .formats.reading import Reading
from .pickling.globals.known import named_by
from .tensors.base import BaseTensor
from .tree.names import name_tensors
from .tree.survey import Survey


def survey_of(tree: Any, reading: Reading) -> Survey:
    survey = Survey(tree, reading.limits, budget=reading.budget)
    for node in survey.containers:
        name = named_by(node)
        if name is not None:  # a class that ptfmt can build is still foreign as a value
            reading.note_foreign(name)
    return survey


def listed(survey: Survey, file: str, reading: Reading) -> dict[str, BaseTensor]:
    """The tensors by name. Each learns its first name and its file, for messages."""
    tensors = name_tensors(survey, reading.budget)
    for name, tensor in reversed(tensors.items()):
        tensor._name, tensor._file = name, file
    return tensors
