"""DeepSpeed's ZeRO checkpoints, with the names and values that its own consolidation gives.

The trained weights are the optimizer's float32 copies, of which each rank has a flat partition for
each group of parameters. The model's file has the names and shapes, the buffers and what is frozen.
In stages 1 and 2 a group is laid out whole and then cut. In stage 3 each parameter is padded and
cut by itself, and a rank's partitions hold its share of one parameter after another.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from ..._containers.bundle import Bundle
from ..._dtypes import DTYPES
from ..._errors import ASSUME_COMPLETE, Advice, CorruptError, UnsupportedError, located
from ..._lazy.derived import cast_of
from ..._limits import Budget, Steps
from ..._opaque import Opaque
from ..._pickling.globals.known import HARMLESS
from ..._storage.view import Shape, checked_counts, contiguous_view
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._tensors.ties import tie_of
from ..._text import quote, quote_all
from ..._tree.children import is_empty, label_text
from ..reading import Contents, Reading
from .agreement import name_at_rank, refuse_disagreement, versions_of
from .assembler import Piece, join
from .files import add_values, check_present, read_rank, unrecorded_cuts
from .names import base_of, folder_of
from .partial_file import is_placeholder

_T = TypeVar("_T")
_NAME = re.compile(
    r"(?:\w*zero_pp_rank_(?P<rank>\d{1,9})_?)?mp_rank_(?P<slice>\d{1,9})_"
    r"(?P<role>model|optim)_states\.pt"
)
# Any other key of the model's file is the trainer's, such as Lightning's epoch.
_OWN_KEYS = frozenset(
    """
    module optimizer lr_scheduler data_sampler random_ltd buffer_names param_shapes shared_params
    frozen_param_shapes frozen_param_fragments sparse_tensor_module_names csr_tensor_module_names
    skipped_steps global_steps global_samples dp_world_size mp_world_size num_experts ds_config
    ds_version checkpoint_parallel_dimensions universal_checkpoint_info autoep_layers
    ds_autoep_layers
    """.split()  # noqa: SIM905
)


class _File(NamedTuple):
    """What a name says. A slice is a share of the model, or of each sequence."""

    role: str
    rank: int
    slice: int
    name: str


def read_zero(bundle: Bundle, files: list[str], reading: Reading) -> Contents:
    parsed = sorted(_parse_name(bundle, name, files) for name in files)
    with _ignoring_foreign(reading):
        has_model = parsed[0][:2] == ("model", 0)
        model = _read_table(bundle, parsed[0].name, reading) if has_model else {}
        remarks = _check_slices(bundle, parsed, model)
        model_files, optimizer_files = _by_rank(parsed, "model"), _by_rank(parsed, "optim")
        optimizers = _read_optimizers(bundle, optimizer_files, model_files, reading)
        stage = _stage(optimizers[0])
        check_present(model_files, [0], " its *_model_states.pt")
        world = range(len(optimizers))
        has_frozen_shares = stage == 3 and not is_empty(model.get("frozen_param_shapes"))
        if has_frozen_shares:
            check_present(model_files, world, " a *_model_states.pt")
        models = {0: model}
        if has_frozen_shares or not _OWN_KEYS.issuperset(model):
            for rank in filter(model_files.__contains__, world[1:]):
                models[rank] = _read_table(bundle, model_files[rank], reading)
    if not is_empty(model.get("autoep_layers")) or not is_empty(model.get("ds_autoep_layers")):
        raise _experts()

    _check_steps(optimizers, reading)

    weights = _buffers(model) | _frozen(bundle, list(models.values()), stage)
    groups = _parameter_groups(model, optimizers[0], reading)
    if stage == 3:
        weights.update(_cut_by_parameter(bundle, groups, optimizers))
    else:
        weights.update(_cut_by_group(bundle, groups, optimizers))
    for name, original in _shared(model, weights):
        if original in weights:
            weights[name] = weights[original]
    weights.update(_unrecorded(model, weights, stage, reading))
    remarks += _add_client_state(weights, models, reading)

    details = {"zero_stage": stage, "world_size": len(optimizers), "files": files}
    return Contents(weights, "deepspeed", details=details, remarks=remarks)


def _parse_name(bundle: Bundle, name: str, files: list[str]) -> _File:
    base = base_of(name)
    if "expert" in base or base.startswith("expp_"):
        raise _experts()
    match = _NAME.fullmatch(base)
    if match is None:  # such as the layers of a pipeline
        raise unrecorded_cuts(bundle, files)
    return _File(match["role"], int(match["rank"] or 0), int(match["slice"]), name)


def _check_slices(bundle: Bundle, files: list[_File], model: dict[Any, Any]) -> list[str]:
    """Raise if the model's own code has cut it, unless the caller picked one slice of it.

    Ranks that share out sequences are named as slices too, but are all in one group of partitions.
    """
    slices = sorted({file.slice for file in files})
    count, config = model.get("mp_world_size"), model.get("ds_config")
    if type(count) is not int:
        count = slices[-1] + 1
    elif count == 1 or (type(config) is dict and _shares_sequences(config, count)):
        ranks = {(file.rank, file.slice) for file in files if file.role == "optim"}
        count = max(Counter(rank for rank, _ in ranks).values(), default=1)
    if count <= 1:
        return []
    if len(slices) > 1:
        folder = folder_of(files[0].name)
        raise unrecorded_cuts(bundle, [f"{folder}*mp_rank_{n:02}_*_states.pt" for n in slices])
    sibling = f"mp_rank_{0 if slices[0] else 1:02}_"
    name = files[0].name
    if folder_of(name) + re.sub(r"mp_rank_\d+_", sibling, base_of(name)) not in bundle:
        check_present(slices, range(max(count, slices[0] + 1)), noun="mp_rank")
    return [f"this is only slice {slices[0]:,} of a model that its own code has cut"]


def _shares_sequences(config: dict[Any, Any], count: int) -> bool:
    """Whether a count of slices is that of the ranks that share a sequence."""
    size = config.get("sequence_parallel_size")
    return type(size) is int and size == count


def _by_rank(files: list[_File], role: str) -> dict[int, str]:
    """Where ranks share a sequence, each has saved the same model, and the first is taken."""
    chosen: dict[int, _File] = {}
    for file in files:
        if file.role == role:
            other = chosen.setdefault(file.rank, file)
            if other is not file and other.slice == file.slice:
                names = f"{quote(other.name)} and {quote(file.name)}"
                raise CorruptError(f"{names} are from different saves")
    return {rank: file.name for rank, file in chosen.items()}


def _experts() -> UnsupportedError:
    return UnsupportedError(
        "this DeepSpeed checkpoint has experts that are spread over ranks",
        advice="open each file by adding its name to the path",
    )


@contextmanager
def _ignoring_foreign(reading: Reading) -> Iterator[None]:
    """DeepSpeed's classes belong to the format. Those that reach the result are noted there."""
    context = reading.context
    weights_only, foreign = context.weights_only, context.foreign
    context.weights_only, context.foreign = False, {}
    try:
        yield
    finally:
        met = context.foreign
        context.weights_only, context.foreign = weights_only, foreign
    for name in HARMLESS:  # These are read as themselves, so the result does not show their names.
        if str(name) in met:
            context.list_foreign(name)


def _read_table(bundle: Bundle, name: str, reading: Reading) -> dict[Any, Any]:
    tree = read_rank(bundle, name, reading).tree
    if not isinstance(tree, dict):
        raise CorruptError(f"{quote(name)} holds {quote(tree)}, and not DeepSpeed's state")
    return tree


def _entry(table: dict[Any, Any], key: str, kind: type[_T]) -> _T:
    value = table.get(key)
    if not isinstance(value, kind):
        raise CorruptError(f"DeepSpeed's {quote(key)} is {quote(value)}, not a {kind.__name__}")
    return value


def _read_optimizers(
    bundle: Bundle, files: dict[int, str], model_files: dict[int, str], reading: Reading
) -> list[dict[Any, Any]]:
    """The optimizer's state for each rank, in order."""
    what = " a *_optim_states.pt, which has the trained weights"
    if not files:
        check_present(files, range(max(model_files) + 1), what)
    states = {}
    for rank, name in sorted(files.items()):
        with located(file=bundle.source(name, pin=False).name):
            table = _read_table(bundle, name, reading)
            # Early versions kept the shapes here, and not in the model's file.
            shapes = {"param_shapes": table.get("param_shapes")}
            states[rank] = _entry(table, "optimizer_state_dict", dict) | shapes
    forms = {(_stage(state), _world_size(state)) for state in states.values()}
    world_size = max(size for _, size in forms)
    if len(forms) > 1 or max(states) >= world_size:
        raise CorruptError(
            "its ranks disagree about their number or the ZeRO stage, so they are from "
            "different saves"
        )
    check_present(states, range(world_size), what)
    return list(states.values())


def _stage(optimizer: dict[Any, Any]) -> int:
    stage = optimizer.get("zero_stage")
    if type(stage) is Opaque and len(Opaque.args(stage)) == 1:  # It is a member of an enum.
        stage = Opaque.args(stage)[0]
    if type(stage) is not int or stage not in (1, 2, 3):
        problem = f"the ZeRO stage is {quote(stage)}, and not 1, 2 or 3"
        if stage is None and "single_partition_of_fp32_groups" in optimizer:
            problem = (
                "its optimizer records no ZeRO stage, as with DeepSpeed's BF16 optimizer, so "
                "DeepSpeed does not consolidate it either"
            )
        advice = "for the weights as the model had them, open its *_model_states.pt"
        raise UnsupportedError(problem, advice=advice)
    return stage


def _world_size(optimizer: dict[Any, Any]) -> int:
    counts = optimizer.get("partition_count")
    if type(counts) is not list:
        counts = [counts]
    sizes = {checked_counts([count], "number of partitions")[0] for count in counts}
    if len(sizes) != 1:
        raise _experts()
    return sizes.pop()


def _check_steps(optimizers: list[dict[Any, Any]], reading: Reading) -> None:
    """A save that died while it overwrote another leaves ranks of two steps."""
    steps = {rank: _step(optimizer) for rank, optimizer in enumerate(optimizers)}
    known = {rank: step for rank, step in steps.items() if step is not None}
    if known and not reading.assume_complete and len(versions_of(known, reading.budget)) > 1:
        raise CorruptError(
            "its ranks' optimizers are at different steps, so they may be from different saves",
            advice=Advice.naming("if they are from one, pass {}", ASSUME_COMPLETE),
        )


def _step(optimizer: dict[Any, Any]) -> Any:
    """The count of the wrapped optimizer, which torch's keep in their state and Apex's by group."""
    match optimizer.get("base_optimizer_state", optimizer.get("optimizer_state_dict")):
        case {"state": {0: {"step": step}}} | {"param_groups": [{"step": step}, *_]}:
            return step
    return None


def _add_client_state(
    weights: dict[str, Any], models: dict[int, dict[Any, Any]], reading: Reading
) -> list[str]:
    """Add the trainer's own values. Gives a remark on those in which the ranks differ.

    In stage 3 each rank saves its own, such as a random generator's state. The count of steps
    beside them tells whether they are from one save.
    """
    by_key: dict[Any, dict[int, Any]] = {}
    for rank, model in models.items():
        for key in model:
            if key not in _OWN_KEYS:
                by_key.setdefault(key, {})[rank] = model[key]
    steps = {rank: model.get("global_steps") for rank, model in models.items()}
    is_one_step = len(versions_of(steps, reading.budget)) == 1
    if not is_one_step:
        by_key["global_steps"] = steps
    differing = {}
    for key, values in by_key.items():
        if len(values) < len(models) or len(versions_of(values, reading.budget)) > 1:
            differing[label_text(key)] = values
    if steps[0] is None or not is_one_step:
        refuse_disagreement(differing, reading)
    added = {key: next(iter(values.values())) for key, values in by_key.items()}
    for name, values in differing.items():
        added.update((name_at_rank(name, rank), value) for rank, value in values.items())
    add_values(weights, added)
    remark = (
        f"the ranks hold different values under {quote_all(differing)}: a plain name gives the "
        "first rank's, and NAME@rank0, NAME@rank1 and so on give each rank's own"
    )
    return [remark] if differing else []


def _module(model: dict[Any, Any]) -> dict[str, BaseTensor]:
    module = model.get("module")
    if not isinstance(module, dict):
        return {}
    return {k: v for k, v in module.items() if type(k) is str and isinstance(v, BaseTensor)}


def _buffers(model: dict[Any, Any]) -> dict[str, Any]:
    names = {name for name in _entry(model, "buffer_names", list) if type(name) is str}
    return {name: _as_float32(t) for name, t in _module(model).items() if name in names}


def _as_float32(tensor: BaseTensor) -> BaseTensor:
    """DeepSpeed gives buffers of floats in float32, like the trained weights."""
    source, target = tensor._dtype, DTYPES["float32"]
    if not isinstance(tensor, Tensor) or source.kind != "float" or source is target:
        return tensor
    storage = cast_of(tensor.storage, source, target, negate=tensor._neg, watch=None)
    return Tensor(storage, tensor._view._replace(dtype=target))


def _shapes(table: Any, budget: Budget) -> dict[str, Shape]:
    if not isinstance(table, dict) or not {str}.issuperset(map(type, table)):
        raise CorruptError(f"DeepSpeed's table of shapes is {quote(table)}")
    budget.work(Steps.RANK_PARAMETER * (1 + len(table)), "listing the parameters")
    return {name: checked_counts(shape, "shape", budget.limits) for name, shape in table.items()}


def _parameter_groups(
    model: dict[Any, Any], optimizer: dict[Any, Any], reading: Reading
) -> list[dict[str, Shape]]:
    groups = model.get("param_shapes", optimizer["param_shapes"])
    if type(groups) is not list:
        groups = [groups]
    return [_shapes(group, reading.budget) for group in groups]


def _frozen(bundle: Bundle, models: list[dict[Any, Any]], stage: int) -> dict[str, Tensor]:
    """These keep the dtype that they were trained in, since the optimizer has no copy of them."""
    if is_empty(models[0].get("frozen_param_shapes")):
        return {}
    tables = [_entry(model, "frozen_param_fragments", dict) for model in models]
    frozen = {}
    for name, shape in _shapes(models[0]["frozen_param_shapes"], bundle.inputs.budget).items():
        with located(tensor=name):
            fragments = [_entry(table, name, Tensor) for table in tables]
            if stage == 3:
                size = _share(shape, len(models))
                if any(fragment.shape != (size,) for fragment in fragments):
                    raise CorruptError(f"each rank should have {size:,} of its elements")
                frozen[name] = _joined(bundle, shape, fragments, fragments[0])
            elif fragments[0].shape == shape:
                frozen[name] = fragments[0]
            else:
                raise CorruptError(f"it should be {quote(shape)}, not {quote(fragments[0].shape)}")
    return frozen


def _unrecorded(
    model: dict[Any, Any], weights: dict[str, Any], stage: int, reading: Reading
) -> dict[str, BaseTensor]:
    """The model's tensors that DeepSpeed lists nowhere, such as the frozen ones of stage 1."""
    tensors = {name: tensor for name, tensor in _module(model).items() if name not in weights}
    lost = [name for name, tensor in tensors.items() if stage == 3 and _is_placeholder(tensor)]
    if lost and not reading.assume_complete:
        raise CorruptError(
            f"the model has the parameters {quote_all(lost)}, but DeepSpeed saved no values for "
            "them, as its early releases did for frozen ones",
            advice=Advice.naming("to read the rest without them, pass {}", ASSUME_COMPLETE),
        )
    for name in lost:
        del tensors[name]
    return tensors


def _is_placeholder(tensor: BaseTensor) -> bool:
    """Early releases gave it one element."""
    return is_placeholder(tensor) or (tensor._dtype.kind == "float" and tensor.shape == (1,))


def _shared(model: dict[Any, Any], weights: dict[str, Any]) -> list[tuple[str, str]]:
    """The names of tied parameters, each with the name under which its values are kept."""
    shared = model.get("shared_params")
    if shared is None:  # Early versions left it to be seen from the storages.
        module = _module(model)
        kept = {tie_of(t): name for name, t in module.items() if name in weights and t.size}
        others = {name: tie_of(t) for name, t in module.items() if name not in weights}
        return [(name, kept[tie]) for name, tie in others.items() if tie in kept]
    pairs = list(shared.items()) if isinstance(shared, dict) else shared
    if type(pairs) is not list or not all(map(_is_pair_of_names, pairs)):
        raise CorruptError(f"DeepSpeed's table of tied parameters is {quote(shared)}")
    return pairs


def _is_pair_of_names(pair: Any) -> bool:
    return type(pair) in (list, tuple) and len(pair) == 2 and set(map(type, pair)) == {str}


class _Flat:
    """Flat tensors, read as if they were laid end to end."""

    def __init__(self, parts: Sequence[Any]) -> None:
        if not parts or any(type(part) is not Tensor or part.ndim != 1 for part in parts):
            raise CorruptError(f"DeepSpeed's partitions are {quote(parts)}, not flat tensors")
        self.parts = parts
        self._starts = list(itertools.accumulate((part.size for part in parts), initial=0))
        self.size = self._starts.pop()

    def stretch(self, start: int, size: int) -> Iterator[Tensor]:
        stop = start + size
        first = bisect.bisect_right(self._starts, start) - 1
        for number in range(first, bisect.bisect_left(self._starts, stop)):
            base = self._starts[number]
            yield _sliced(self.parts[number], max(start - base, 0), stop - base)


def _sliced(flat: Tensor, start: int, stop: int) -> Tensor:
    return flat._with_view(flat._view.part(slice(start, stop)))


def _share(shape: Shape, world_size: int) -> int:
    return -(-math.prod(shape) // world_size)


def _joined(bundle: Bundle, shape: Shape, stretches: Sequence[Tensor], like: Tensor) -> Tensor:
    """A tensor of the first elements of the stretches. What is left of them is padding."""
    view = contiguous_view(like._dtype, shape, bundle.inputs.limits)
    pieces, offset = [], 0
    for number, stretch in enumerate(stretches):
        part = _sliced(stretch, 0, view.size - offset)
        pieces.append(Piece(number, (offset,), part.shape, part))
        offset += part.size
    return Tensor(join(bundle, contiguous_view(view.dtype, (view.size,)), pieces).storage, view)


def _mismatch(needed: int, held: int) -> CorruptError:
    return CorruptError(
        f"the parameters take {needed:,} elements, but the partitions have {held:,}",
        advice="check that all the files are from one save",
    )


def _cut_by_group(
    bundle: Bundle, groups: list[dict[str, Shape]], optimizers: list[dict[Any, Any]]
) -> Iterator[tuple[str, Tensor]]:
    partitions = [_entry(state, "single_partition_of_fp32_groups", list) for state in optimizers]
    if any(len(of_rank) != len(groups) for of_rank in partitions):
        raise CorruptError(f"not every rank has a partition for each of {len(groups):,} groups")
    alignment = 2 * len(optimizers)  # A group is padded to a multiple of this.
    for number, shapes in enumerate(groups):
        flat = _Flat([of_rank[number] for of_rank in partitions])
        paddings = _paddings(optimizers[0], number, len(shapes))
        needed = sum(map(math.prod, shapes.values())) + sum(paddings)
        is_short = flat.size < needed - sum(paddings[-1:])
        if is_short or -(-needed // alignment) != -(-flat.size // alignment):
            raise _mismatch(needed, flat.size)
        offset = 0
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            with located(tensor=name):
                stretches = list(flat.stretch(offset, math.prod(shape)))
                tensor = _joined(bundle, shape, stretches, flat.parts[0])
            yield name, tensor
            offset += tensor.size + padding


def _paddings(optimizer: dict[Any, Any], group: int, count: int) -> list[int]:
    """How many unused elements follow each parameter of a group."""
    table = optimizer.get("param_alignment_paddings")
    if table is None:
        return [0] * count
    paddings = table[group] if type(table) is list and group < len(table) else None
    if type(paddings) is not list or len(paddings) != count:
        raise CorruptError(f"a group of {count:,} parameters has the paddings {quote(paddings)}")
    return [checked_counts([padding], "padding")[0] for padding in paddings]


def _cut_by_parameter(
    bundle: Bundle, groups: list[dict[str, Shape]], optimizers: list[dict[Any, Any]]
) -> Iterator[tuple[str, Tensor]]:
    flats = [_Flat(_entry(state, "fp32_flat_groups", list)) for state in optimizers]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    needed = sum(_share(shape, len(flats)) for shape in shapes.values())
    for flat in flats:
        if flat.size != needed:
            raise _mismatch(needed, flat.size)
    offset = 0
    for name, shape in shapes.items():
        size = _share(shape, len(flats))
        stretches = [stretch for flat in flats for stretch in flat.stretch(offset, size)]
        with located(tensor=name):
            tensor = _joined(bundle, shape, stretches, flats[0].parts[0])
        yield name, tensor
        offset += size
