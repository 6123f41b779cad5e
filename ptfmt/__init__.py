"""Read and write PyTorch checkpoints with numpy and no torch.

The names in `__all__` are the public interface. The modules inside the package are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .checkpoint import Checkpoint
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
from .model.base import BaseTensor
from .model.dtypes import DType
from .model.opaque import Opaque
from .model.storage import Storage
from .model.tensor import Tensor, empty, tensor
from .model.values import Device, QScheme, Size, TensorLayout

if TYPE_CHECKING:
    from .checking import Compatibility, check
    from .creating import create
    from .finalizing import finalize
    from .layout import Layout
    from .marking import dynamic_shapes, strip_marks
    from .model.distributed import DTensor
    from .model.jagged import JaggedTensor
    from .model.nested import NestedTensor
    from .model.quantized import QuantizedTensor
    from .model.sparse import SparseTensor
    from .model.wrappers import WrapperTensor
    from .rewriting.conversion import Conversion, convert
    from .saving import plan, save
    from .verification import Report, verify
    from .writing import Writer

__version__ = "0.1.0"

__all__ = [
    "BaseTensor",
    "Checkpoint",
    "Compatibility",
    "Conversion",
    "CorruptError",
    "DTensor",
    "DType",
    "Device",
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
    "dynamic_shapes",
    "empty",
    "finalize",
    "load",
    "open",
    "plan",
    "save",
    "strip_marks",
    "tensor",
    "verify",
]

# Imported on first use, so that `import ptfmt` stays light.
_LAZY = {
    "checking": ["Compatibility", "check"],
    "creating": ["create"],
    "finalizing": ["finalize"],
    "layout": ["Layout"],
    "marking": ["dynamic_shapes", "strip_marks"],
    "model.distributed": ["DTensor"],
    "model.jagged": ["JaggedTensor"],
    "model.nested": ["NestedTensor"],
    "model.quantized": ["QuantizedTensor"],
    "model.sparse": ["SparseTensor"],
    "model.wrappers": ["WrapperTensor"],
    "rewriting.conversion": ["Conversion", "convert"],
    "saving": ["plan", "save"],
    "verification": ["Report", "verify"],
    "writing": ["Writer"],
}


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module 'ptfmt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
