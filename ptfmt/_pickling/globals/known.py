"""The names of the globals that ptfmt knows, and which of them torch holds to be safe."""

from __future__ import annotations

import functools
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from typing import Any

from ..._dtypes import DTYPES, DType
from ..._opaque import Global, Opaque
from ..._values import QScheme

ORDERED_DICT = Global("collections", "OrderedDict")
COUNTER = Global("collections", "Counter")
ENCODE = Global("_codecs", "encode")
BYTEARRAY = Global("builtins", "bytearray")
COMPLEX = Global("builtins", "complex")
SET = Global("builtins", "set")
BYTES = Global("builtins", "bytes")
FROZENSET = Global("builtins", "frozenset")
RANGE = Global("builtins", "range")
SLICE = Global("builtins", "slice")
ELLIPSIS = Global("builtins", "Ellipsis")
HARMLESS = frozenset([FROZENSET, RANGE, SLICE, ELLIPSIS])
"""ptfmt rebuilds these even under `weights_only`. torch does not, so `save` must be allowed to."""

SIZE = Global("torch", "Size")
DEVICE = Global("torch", "device")
GET_LAYOUT = Global("torch.serialization", "_get_layout")
TENSOR = Global("torch", "Tensor")
PARAMETER = Global("torch.nn.parameter", "Parameter")
UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
TYPED_STORAGE = Global("torch.storage", "TypedStorage")

TENSOR_V1 = Global("torch._utils", "_rebuild_tensor")
TENSOR_V2 = Global("torch._utils", "_rebuild_tensor_v2")
TENSOR_V3 = Global("torch._utils", "_rebuild_tensor_v3")
META_TENSOR = Global("torch._utils", "_rebuild_meta_tensor_no_storage")
PLAIN_PARAMETER = Global("torch._utils", "_rebuild_parameter")
PARAMETER_WITH_STATE = Global("torch._utils", "_rebuild_parameter_with_state")
FROM_TYPE_V1 = Global("torch._tensor", "_rebuild_from_type")
FROM_TYPE_V2 = Global("torch._tensor", "_rebuild_from_type_v2")
DEVICE_TENSOR = Global("torch._utils", "_rebuild_device_tensor_from_cpu_tensor")
DEVICE_TENSOR_FROM_NUMPY = Global("torch._utils", "_rebuild_device_tensor_from_numpy")
XLA_TENSOR = Global("torch._utils", "_rebuild_xla_tensor")
SPARSE_TENSOR = Global("torch._utils", "_rebuild_sparse_tensor")
SPARSE_CSR_TENSOR = Global("torch._utils", "_rebuild_sparse_csr_tensor")
QUANTIZED_TENSOR = Global("torch._utils", "_rebuild_qtensor")
NESTED_TENSOR = Global("torch._utils", "_rebuild_nested_tensor")
WRAPPER_SUBCLASS = Global("torch._utils", "_rebuild_wrapper_subclass")
JAGGED_TENSOR = Global("torch.nested._internal.nested_tensor", "_rebuild_njt")
JAGGED_CLASS = Global("torch.nested._internal.nested_tensor", "NestedTensor")
DTENSOR_CLASS = Global("torch.distributed.tensor", "DTensor")
DIM_RANGE = Global("torch._dynamo.decorators", "_DimRange")

_DISTRIBUTED_CLASSES = {
    "torch.distributed.device_mesh": ["DeviceMesh"],
    "torch.distributed._mesh_layout": ["_MeshLayout", "_FlatLayout"],
    "torch.distributed.tensor._dtensor_spec": ["DTensorSpec", "ShardOrderEntry", "TensorMeta"],
    "torch.distributed.tensor.placement_types": ["Partial", "Replicate", "Shard", "_StridedShard"],
}
INERT = frozenset([DIM_RANGE]).union(
    Global(module, name) for module, names in _DISTRIBUTED_CLASSES.items() for name in names
)
"""torch's own classes whose objects stay Opaque. They are safe, so they are not foreign."""

_TORCH_CONSTANTS: dict[Global, DType | QScheme] = {
    **{Global("torch", name): dtype for name, dtype in DTYPES.items()},
    **{Global("torch", name): QScheme(name) for name in QScheme.NAMES},
}
CONSTANTS: dict[Global, Any] = {**_TORCH_CONSTANTS, ELLIPSIS: ...}
"""Globals that are values in themselves."""

_TYPED_STORAGE_CLASSES = {
    Global(module, dtype._storage_class): dtype
    for dtype in DTYPES.values()
    for module in ("torch", "torch.cuda")
    if dtype._storage_class
    if not (dtype.kind == "quantized" and module == "torch.cuda")
}
STORAGE_CLASSES: dict[Global, DType | None] = {
    UNTYPED_STORAGE: None,
    Global("torch", "UntypedStorage"): None,
    **_TYPED_STORAGE_CLASSES,
}
"""The classes that a persistent id can name, with their element types."""

TENSOR_CLASSES: dict[Global, DType] = {
    Global(module, dtype._storage_class.replace("Storage", "Tensor")): dtype
    for dtype in DTYPES.values()
    for module in ("torch", "torch.cuda", "torch.sparse", "torch.cuda.sparse")
    if dtype._storage_class and dtype.kind not in ("quantized", "complex")
    if not (dtype.kind == "bool" and module.endswith("sparse"))
}
"""The classes, one for each dtype, that tensors had before torch 0.4."""

SAFE = frozenset(
    [
        ORDERED_DICT,
        COUNTER,
        ENCODE,
        BYTEARRAY,
        COMPLEX,
        SET,
        SIZE,
        DEVICE,
        GET_LAYOUT,
        TENSOR,
        PARAMETER,
        UNTYPED_STORAGE,
        TYPED_STORAGE,
        TENSOR_V1,
        TENSOR_V2,
        TENSOR_V3,
        META_TENSOR,
        PLAIN_PARAMETER,
        PARAMETER_WITH_STATE,
        FROM_TYPE_V2,
        DEVICE_TENSOR,
        DEVICE_TENSOR_FROM_NUMPY,
        SPARSE_TENSOR,
        QUANTIZED_TENSOR,
        NESTED_TENSOR,
        WRAPPER_SUBCLASS,
        JAGGED_TENSOR,
        JAGGED_CLASS,
        DTENSOR_CLASS,
        *INERT,
        *_TORCH_CONSTANTS,
        *_TYPED_STORAGE_CLASSES,
        *TENSOR_CLASSES,
    ]
)
"""What `torch.load(weights_only=True)` accepts, some of it only after an import."""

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


def storage_class(dtype: DType | None) -> Global:
    """The class under which a storage of `dtype` is saved."""
    if dtype is None or dtype._storage_class is None:
        return UNTYPED_STORAGE
    return Global("torch", dtype._storage_class)


@functools.lru_cache(256)  # Every file names the same few.
def python_3_name(module: str, qualname: str) -> Global:
    """Protocols 0 to 2 use the names of Python 2, such as `exceptions.ValueError`."""
    renamed = IMPORT_MAPPING.get(module, module), qualname
    return Global(*NAME_MAPPING.get((module, qualname), renamed))


def named_by(value: Any) -> Global | None:
    """The global that `value` is a bare reference to, if it is one."""
    return value._global if type(value) is Opaque and value._making == "reference" else None
