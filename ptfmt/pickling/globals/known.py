"""The one table of globals that ptfmt knows, for reading and for writing.

A name in a file is only ever looked up here. A *builder* is ptfmt's own function that stands in
for calling a global; a *reducer* is its inverse, and says which call would make a value. They
are written in pairs, in one module for each family of values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ...dtypes import DTYPES, DType
from ...opaque import Global, Opaque
from ...values import QScheme

if TYPE_CHECKING:
    from ..read.context import Context

SAFE: set[Global] = set()
"""What `torch.load(weights_only=True)` accepts, some of it only after an import."""


def _safe(module: str, qualname: str) -> Global:
    SAFE.add(Global(module, qualname))
    return Global(module, qualname)


ORDERED_DICT = _safe("collections", "OrderedDict")
COUNTER = _safe("collections", "Counter")
ENCODE = _safe("_codecs", "encode")
BYTEARRAY = _safe("builtins", "bytearray")
COMPLEX = _safe("builtins", "complex")
SET = _safe("builtins", "set")
BYTES = Global("builtins", "bytes")
FROZENSET = Global("builtins", "frozenset")
RANGE = Global("builtins", "range")
SLICE = Global("builtins", "slice")
ELLIPSIS = Global("builtins", "Ellipsis")
HARMLESS = frozenset([FROZENSET, RANGE, SLICE, ELLIPSIS])
"""ptfmt rebuilds these even under `weights_only`. torch does not, so `save` must be allowed to."""

SIZE = _safe("torch", "Size")
DEVICE = _safe("torch", "device")
GET_LAYOUT = _safe("torch.serialization", "_get_layout")
TENSOR = _safe("torch", "Tensor")
PARAMETER = _safe("torch.nn.parameter", "Parameter")
UNTYPED_STORAGE = _safe("torch.storage", "UntypedStorage")
TYPED_STORAGE = _safe("torch.storage", "TypedStorage")

TENSOR_V1 = _safe("torch._utils", "_rebuild_tensor")
TENSOR_V2 = _safe("torch._utils", "_rebuild_tensor_v2")
TENSOR_V3 = _safe("torch._utils", "_rebuild_tensor_v3")
META_TENSOR = _safe("torch._utils", "_rebuild_meta_tensor_no_storage")
PLAIN_PARAMETER = _safe("torch._utils", "_rebuild_parameter")
PARAMETER_WITH_STATE = _safe("torch._utils", "_rebuild_parameter_with_state")
FROM_TYPE_V1 = Global("torch._tensor", "_rebuild_from_type")
FROM_TYPE_V2 = _safe("torch._tensor", "_rebuild_from_type_v2")
DEVICE_TENSOR = _safe("torch._utils", "_rebuild_device_tensor_from_cpu_tensor")
DEVICE_TENSOR_FROM_NUMPY = _safe("torch._utils", "_rebuild_device_tensor_from_numpy")
XLA_TENSOR = Global("torch._utils", "_rebuild_xla_tensor")
SPARSE_TENSOR = _safe("torch._utils", "_rebuild_sparse_tensor")
SPARSE_CSR_TENSOR = Global("torch._utils", "_rebuild_sparse_csr_tensor")
QUANTIZED_TENSOR = _safe("torch._utils", "_rebuild_qtensor")
NESTED_TENSOR = _safe("torch._utils", "_rebuild_nested_tensor")
WRAPPER_SUBCLASS = _safe("torch._utils", "_rebuild_wrapper_subclass")
JAGGED_TENSOR = _safe("torch.nested._internal.nested_tensor", "_rebuild_njt")
JAGGED_CLASS = _safe("torch.nested._internal.nested_tensor", "NestedTensor")
DTENSOR_CLASS = _safe("torch.distributed.tensor", "DTensor")
DIM_RANGE = _safe("torch._dynamo.decorators", "_DimRange")

INERT = frozenset(
    [
        DIM_RANGE,
        _safe("torch.distributed.device_mesh", "DeviceMesh"),
        *(_safe("torch.distributed._mesh_layout", name) for name in ("_MeshLayout", "_FlatLayout")),
        *(
            _safe("torch.distributed.tensor._dtensor_spec", name)
            for name in ("DTensorSpec", "ShardOrderEntry", "TensorMeta")
        ),
        *(
            _safe("torch.distributed.tensor.placement_types", name)
            for name in ("Partial", "Replicate", "Shard", "_StridedShard")
        ),
    ]
)
"""torch's own classes whose objects stay Opaque. They are safe, so they are not foreign."""

CONSTANTS: dict[Global, Any] = {
    **{_safe("torch", name): dtype for name, dtype in DTYPES.items()},
    **{_safe("torch", name): QScheme(name) for name in QScheme.NAMES},
    ELLIPSIS: ...,
}
"""Globals that are values in themselves."""

STORAGE_CLASSES: dict[Global, DType | None] = {
    UNTYPED_STORAGE: None,
    Global("torch", "UntypedStorage"): None,
    **{
        _safe(module, dtype._storage_class): dtype
        for dtype in DTYPES.values()
        for module in ("torch", "torch.cuda")[: 1 if dtype.kind == "quantized" else 2]
        if dtype._storage_class
    },
}
"""The classes that a persistent id can name, with their element types."""

TENSOR_CLASSES: dict[Global, DType] = {
    _safe(module, dtype._storage_class.replace("Storage", "Tensor")): dtype
    for dtype in DTYPES.values()
    for module in ("torch", "torch.cuda", "torch.sparse", "torch.cuda.sparse")
    if dtype._storage_class and dtype.kind not in ("quantized", "complex")
    if not (dtype.kind == "bool" and module.endswith("sparse"))
}
"""The classes, one for each dtype, that tensors had before torch 0.4."""

READ_ONLY_PROPERTIES = frozenset(
    """
    H T mH mT device dtype layout name shape ndim nbytes itemsize grad_fn output_nr retains_grad
    is_cpu is_cuda is_ipu is_leaf is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized
    is_sparse is_sparse_csr is_vulkan is_xla is_xpu _base _cdata _has_symbolic_sizes_strides
    _python_dispatch _version __cuda_array_interface__ __weakref__
    """.split()  # noqa: SIM905
)
VALUE_PROPERTIES = frozenset(["data", "real", "imag"])
TENSOR_PROPERTIES = READ_ONLY_PROPERTIES.union(
    VALUE_PROPERTIES,
    ["requires_grad", "grad", "grad_dtype", "volatile", "__class__", "__dict__"],
    ["_grad", "_grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks"],
)
"""torch restores attributes with `setattr`, which for these names fails or changes the tensor."""


class Call(NamedTuple):
    """What a reducer returns. Strings and tuples in `args` must be fresh where torch's are."""

    function: Global | Opaque
    args: tuple[Any, ...]


Builder = Callable[["Context", tuple[Any, ...]], Any]
Reducer = Callable[[Any], Call | Global]
BUILDERS: dict[Global, Builder] = {}
REDUCERS: dict[type, Reducer] = {}

TensorReducer = Callable[[Any, bool], Call]
"""Takes a tensor and the `requires_grad` to write, and leaves out what wrappers will add."""
TENSOR_REDUCERS: dict[type, TensorReducer] = {}

COMMON: set[Global | type] = set()
"""The keys of those tables that ordinary checkpoints need."""

_V = TypeVar("_V")
_B = TypeVar("_B", bound=Builder)
_R = TypeVar("_R", bound=Reducer)


def look_up(table: Mapping[Any, _V], key: Global | type) -> _V | None:
    """The entry for a name or a type in one of the three tables, if there is one."""
    if key not in COMMON:
        import_rare_families()
    return table.get(key)


@functools.cache
def import_rare_families() -> None:
    """Late, so that a short process that reads plain tensors does not pay for them."""
    from . import composites, jagged, numpy_values, old_tensors  # noqa: F401


def builds(*names: Global) -> Callable[[_B], _B]:
    def register(builder: _B) -> _B:
        BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def reduces(*kinds: type) -> Callable[[_R], _R]:
    def register(reducer: _R) -> _R:
        REDUCERS.update(dict.fromkeys(kinds, reducer))
        return reducer

    return register


def reduces_tensor(*kinds: type) -> Callable[[TensorReducer], TensorReducer]:
    def register(reducer: TensorReducer) -> TensorReducer:
        TENSOR_REDUCERS.update(dict.fromkeys(kinds, reducer))
        return reducer

    return register


def storage_class(dtype: DType | None) -> Global:
    """The class under which a storage of `dtype` is saved."""
    if dtype is None or dtype._storage_class is None:
        return UNTYPED_STORAGE
    return Global("torch", dtype._storage_class)


def named_by(value: Any) -> Global | None:
    """The global that `value` is a bare reference to, if it is one."""
    return value._global if type(value) is Opaque and value._making == "reference" else None
