"""Read and write PyTorch checkpoints with numpy and no torch.

The names in `__all__` are the public interface. The modules inside the package are private.
"""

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
from .model.base import BaseTensor
from .model.dtypes import DType
from .model.opaque import Opaque
from .model.storage import Storage
from .model.tensor import Tensor, empty, tensor
from .model.values import Device, QScheme, Size, TensorLayout
from .saving import plan, save
from .verification import Report, verify

__version__ = "0.1.0"

__all__ = [
    "BaseTensor",
    "Checkpoint",
    "CorruptError",
    "DType",
    "Device",
    "Error",
    "Layout",
    "LimitError",
    "Limits",
    "NoDataError",
    "NotACheckpointError",
    "Opaque",
    "QScheme",
    "Report",
    "Size",
    "Storage",
    "Tensor",
    "TensorLayout",
    "UnsealedWarning",
    "UnsupportedError",
    "empty",
    "load",
    "open",
    "plan",
    "save",
    "tensor",
    "verify",
]
