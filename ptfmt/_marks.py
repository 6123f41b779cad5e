"""`dynamic_shapes` and `strip_marks`."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from ._checkpoint import Checkpoint
from ._tensors.base import BaseTensor
from ._tensors.dense import dense_parts
from ._tensors.jagged import JaggedTensor
from ._tensors.marks import MARK_ATTRIBUTES
from ._tree.rebuild import substitute
from ._tree.survey import Survey

_T = TypeVar("_T")


def dynamic_shapes(tree: Any) -> Any:
    """A copy of `tree` with `{dim: "auto" or "static"}` in the place of each tensor.

    A dimension is "auto" if it is ragged, or was marked dynamic, maybe-dynamic or unbacked. Pass
    `ptfmt.open(f).tree`: the arrays that `load` returns have no marks, so are wholly static.
    """
    survey = Survey(dict(tree) if isinstance(tree, Checkpoint) else tree, unfold=False)
    tensors = [
        value for value in survey.tensor_likes if isinstance(value, (BaseTensor, np.ndarray))
    ]
    return substitute(survey, {id(tensor): _dimensions(tensor) for tensor in tensors})


def _dimensions(tensor: Any) -> dict[int, str]:
    marks = tensor.marks if isinstance(tensor, BaseTensor) else {}
    dynamic = {dim for dim, mark in marks.items() if mark.kind != "static"}
    return {
        dim: "auto" if dim in dynamic or size is None else "static"
        for dim, size in enumerate(tensor.shape)
    }


def strip_marks(tree: _T) -> _T:
    """Remove the dynamic-shape marks from every tensor in `tree`, in place, and return `tree`.

    Saved afterwards, it loads without `import torch._dynamo`, and in other torch releases.
    """
    survey = Survey(tree.tree if isinstance(tree, Checkpoint) else tree, unfold=False)
    for value in survey.tensor_likes:
        if isinstance(value, JaggedTensor):
            value._spelling = None  # torch's own spelling marks the cached lengths
        if isinstance(value, BaseTensor):
            for tensor in (value, *dense_parts(value)):
                for name in MARK_ATTRIBUTES.intersection(tensor._attrs or ()):
                    del tensor.attrs[name]
    return tree
