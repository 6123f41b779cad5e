"""The tensors to write for those that were chosen: dequantized, and then rounded.

All are lazy, so nothing is read or computed until it is written.
"""

from __future__ import annotations

from .._dtypes import DType
from .._errors import Advice, UnsupportedError, option
from .._limits import Limits
from .._tensors.base import BaseTensor, kind_of
from .._tensors.quantized import QuantizedTensor
from .._tensors.rounding import Rounder
from .._tensors.wrapper import WrapperTensor
from .._tree.children import is_container
from .._tree.rebuild import substitute
from .._tree.survey import Survey
from .selection import Chosen, Selection


def map_tensors(
    chosen: Chosen, limits: Limits, *, dequantize: bool, rounder: Rounder | None, keeps_ties: bool
) -> Chosen:
    """Unless the target `keeps_ties`, a tensor is written, and so counted, under each name."""
    if rounder is None and not dequantize:
        return chosen
    tensors: dict[str, BaseTensor] = {}
    replacements: dict[int, BaseTensor] = {}
    for name, old in chosen.tensors.items():
        if keeps_ties and id(old) in replacements:
            tensors[name] = replacements[id(old)]
            continue
        new = old
        if dequantize and isinstance(old, QuantizedTensor):
            from .dequantizing import as_floats  # An ordinary conversion needs no lazy tensors.

            new = as_floats(old)
        if rounder is not None:
            _check_roundable(new)
            new = rounder.cast(new, name)
        tensors[name] = new
        if new is not old:
            replacements[id(old)] = new
    if not replacements:
        return chosen
    if chosen.structure is not None:
        return Chosen(tensors, Survey(substitute(chosen.structure, replacements), limits))
    if keeps_ties and any(map(is_container, tensors.values())):  # Attributes may hold tensors too.
        tensors = substitute(Survey(tensors, limits), replacements)
    return Chosen(tensors, None)


def _check_roundable(tensor: BaseTensor) -> None:
    if isinstance(tensor, WrapperTensor):
        raise UnsupportedError(
            f"a {kind_of(tensor)} cannot be rounded",
            advice=Advice.naming(
                "leave it out with {}, which keeps the tensors inside it", option("exclude")
            ),
            tensor=tensor._name,
        )


def unscaled(selection: Selection, dtype: DType) -> list[str]:
    """The float8 tensors that `dtype` widens, though their module has a scale for them.

    Each library has its own names, such as weight_scale_inv, scale_weight and weight.scale.
    """
    if dtype.itemsize == 1:
        return []
    scaled = {_parent(name) for name in selection.found if _is_scale(name)}
    return [
        new
        for new, old in selection.names.items()
        if selection.found[old].torch_dtype.startswith("float8") and not _is_scale(old)
        if old in scaled or _parent(old) in scaled
    ]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _is_scale(name: str) -> bool:
    return "scale" in name.rpartition(".")[2].lower()
