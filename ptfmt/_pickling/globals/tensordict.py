"""The builder for a consolidated TensorDict, whose tensors are saved as one run of bytes."""

from __future__ import annotations

from typing import Any

from ..._dtypes import DTYPES, UINT8
from ..._limits import Steps
from ..._opaque import TENSORDICT, Global, Opaque
from ..._storage.file_stores import part_of
from ..._storage.view import checked_counts, contiguous_view
from ..._tensors.dense import Tensor
from ..._text import quote
from . import known
from .family import Args, BadArguments, BuildContext, Declined, Family, expect
from .tensors import build_dense

FAMILY = Family()

_REBUILD = Global("tensordict._reductions", "_rebuild_tensordict_files_consolidated")
_OWN_KEYS = ("cls", "cls_metadata", "leaves", "non_tensors")  # Any other names a nested one.
_JAGGED_PARTS = {"<NJT_VALUES>": "values", "<NJT_LENGTHS>": "lengths", "<NJT_OFFSETS>": "offsets"}


@FAMILY.builds(_REBUILD)
def _build_consolidated(context: BuildContext, args: Args) -> Any:
    """It gives the call that makes the same TensorDict of separate tensors."""
    record, blob = expect(args, dict, object)
    if type(blob) is not Tensor or blob._dtype is not UINT8 or blob.stride != (1,):
        raise Declined
    root: dict[Any, Any] = {}
    waiting: list[Args] = [(root, None, record)]
    while waiting:
        owner, key, record = waiting.pop()
        own = tuple(map(record.get, _OWN_KEYS))
        kind, layout, leaves, others = expect(own, (str, Opaque), dict, dict, dict)
        # A record may lie within itself, and then these end it.
        context.charge_copy([*record, *leaves, *others])
        context.budget.work(Steps.BUILDER * (2 + 2 * len(leaves)), "rebuilding a TensorDict")
        entries = _tensors(context, blob, leaves)
        for name, other in others.items():
            entries[name] = _items(other, object, object, object)[0]
        for name in record:
            if name not in _OWN_KEYS:
                entries[name] = None  # It keeps its place.
                waiting.append((entries, name, *expect((record[name],), dict)))
        owner[key] = _holder(context, kind, layout, entries)
    return root[None]


def _holder(context: BuildContext, kind: Any, layout: dict[Any, Any], entries: Any) -> Any:
    if type(kind) is str and kind == TENSORDICT.qualname:
        size, device, names, lock = map(layout.get, ("batch_size", "device", "names", "is_locked"))
        return context.call(Opaque(TENSORDICT), (entries, size, device, names, None, lock is True))
    # A lazy stack or a tensorclass is made with keywords, for which `save` refuses it.
    name = Global("tensordict", kind) if type(kind) is str else kind._global
    context.note_foreign(name)
    made = Opaque(name)._called("new", ())
    Opaque.kwargs.set(made, {"cls_metadata": layout})
    Opaque.state.set(made, entries)
    return made


def _items(value: Any, *kinds: Any, optional: int = 0) -> Args:
    """A TensorDict that has been through JSON has lists for tuples."""
    (items,) = expect((value,), (tuple, list))
    return expect(tuple(items[: len(kinds) + 1]), *kinds, optional=optional)


def _tensors(context: BuildContext, blob: Tensor, leaves: dict[Any, Any]) -> dict[Any, Any]:
    tensors = {}
    jagged: dict[str, Any] = {}
    for name, leaf in leaves.items():
        dtype, shape, start, _, _, ragged = _items(leaf, str, list, int, int, int, int, optional=1)
        tensor = _tensor_at(context, blob, start, dtype, shape)
        tag = name[: name.find(">") + 1] if type(name) is str else ""
        if tag not in _JAGGED_PARTS:
            tensors[name] = tensor
            continue
        jagged[_JAGGED_PARTS[tag]] = tensor
        if "offsets" in jagged:  # These come last.
            jagged["_ragged_idx"] = 1 if ragged is None else ragged
            tensors[name.removeprefix(tag)] = context.call(Opaque(known.JAGGED_TENSOR), (jagged,))
            jagged = {}
    if jagged:
        raise BadArguments("is given a jagged tensor with no offsets")
    return tensors


def _tensor_at(context: BuildContext, blob: Tensor, start: int, name: str, shape: Any) -> Tensor:
    """Each has a storage of its own, since torch saves no storage under two dtypes."""
    dtype = DTYPES.get(name.removeprefix("torch."))
    if dtype is None:
        raise Declined
    view = contiguous_view(dtype, checked_counts(shape, "shape", context.limits), context.limits)
    if not 0 <= start <= blob.size - view.nbytes:
        raise BadArguments(f"is given a tensor at {quote(start)}, which its bytes do not hold")
    storage = part_of(blob.storage, blob.storage_offset + start, view.nbytes)
    storage.dtype = dtype if dtype._storage_class else None
    return build_dense(context, storage, dtype, (0, view.shape, view.stride))
