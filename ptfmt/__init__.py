"""Read and write PyTorch checkpoints with numpy and no torch.

The names in `__all__` are the public interface. Every module but `lazy` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .checkpoint import Checkpoint
from .dtypes import DType
from .errors import (
    CorruptError,
    Error,
    LimitError,
    NoDataError,
    NotACheckpointError,
    UnsealedWarning,
    UnsupportedError,
)
from .limits import Limits
from .loading import load, open
from .opaque import Opaque
from .storage.storage import Storage
from .tensors.base import BaseTensor
from .tensors.dense import Tensor, empty, tensor
from .values import Device, QScheme, Size, TensorLayout

if TYPE_CHECKING:
    from . import lazy
    from .bridge.outgoing import to_torch
    from .checking import Compatibility, check
    from .inspecting.difference import Difference, diff
    from .layout import Layout
    from .marking import dynamic_shapes, strip_marks
    from .rewrite.conversion import Conversion, convert
    from .saving import plan, save
    from .skeleton.creating import create
    from .skeleton.finalizing import finalize
    from .skeleton.unsealing import unseal
    from .tensors.dtensor import DTensor
    from .tensors.jagged import JaggedTensor
    from .tensors.nested import NestedTensor
    from .tensors.quantized import QuantizedTensor
    from .tensors.sparse import SparseTensor
    from .tensors.wrapper import WrapperTensor
    from .verification import Report, verify
    from .writing import Writer

__version__ = "0.2.0"

__all__ = [
    "BaseTensor",
    "Checkpoint",
    "Compatibility",
    "Conversion",
    "CorruptError",
    "DTensor",
    "DType",
    "Device",
    "Difference",
    "Error",
    "JaggedTensor",
    "Layout",
    "LimitError",
    "Limits",
    "NestedTensor",
    "NoDataError",
    "NotACheckpointError",
    "Opaque",
    "QScheme",
    "QuantizedTensor",
    "Report",
    "Size",
    "SparseTensor",
    "Storage",
    "Tensor",
    "TensorLayout",
    "UnsealedWarning",
    "UnsupportedError",
    "WrapperTensor",
    "Writer",
    "check",
    "convert",
    "create",
    "diff",
    "dynamic_shapes",
    "empty",
    "finalize",
    "lazy",
    "load",
    "open",
    "plan",
    "save",
    "strip_marks",
    "tensor",
    "to_torch",
    "unseal",
    "verify",
]

# Imported on first use, so that `import ptfmt` stays light.
_LAZY = {
    "bridge.outgoing": ["to_torch"],
    "checking": ["Compatibility", "check"],
    "inspecting.difference": ["Difference", "diff"],
    "skeleton.creating": ["create"],
    "skeleton.finalizing": ["finalize"],
    "skeleton.unsealing": ["unseal"],
    "layout": ["Layout"],
    "marking": ["dynamic_shapes", "strip_marks"],
    "tensors.dtensor": ["DTensor"],
    "tensors.jagged": ["JaggedTensor"],
    "tensors.nested": ["NestedTensor"],
    "tensors.quantized": ["QuantizedTensor"],
    "tensors.sparse": ["SparseTensor"],
    "tensors.wrapper": ["WrapperTensor"],
    "rewrite.conversion": ["Conversion", "convert"],
    "saving": ["plan", "save"],
    "verification": ["Report", "verify"],
    "writing": ["Writer"],
}


def __getattr__(name: str) -> object:
    if name == "lazy":
        return import_module(f"{__name__}.lazy")
    for module, names in _LAZY.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module 'ptfmt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
