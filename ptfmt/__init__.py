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
from .layout import Layout
from .limits import Limits
from .loading import load, open
from .marking import dynamic_shapes, strip_marks
from .model.base import BaseTensor
from .model.distributed import DTensor
from .model.dtypes import DType
from .model.jagged import JaggedTensor
from .model.nested import NestedTensor
from .model.opaque import Opaque
from .model.quantized import QuantizedTensor
from .model.sparse import SparseTensor
from .model.storage import Storage
from .model.tensor import Tensor, empty, tensor
from .model.values import Device, QScheme, Size, TensorLayout
from .model.wrappers import WrapperTensor
from .saving import plan, save
from .verification import Report, verify

if TYPE_CHECKING:
    from .checking import Compatibility, check
    from .creating import create
    from .finalizing import finalize
    from .rewriting.conversion import Conversion, convert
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
    "Compatibility": "checking",
    "Conversion": "rewriting.conversion",
    "Writer": "writing",
    "check": "checking",
    "convert": "rewriting.conversion",
    "create": "creating",
    "finalize": "finalizing",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'ptfmt' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
