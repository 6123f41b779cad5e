"""Read and write PyTorch checkpoints with numpy and no torch.

The names in `__all__` are the public interface. Every module but `lazy` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# From deep in other imports, numpy's own would take a tenth longer: Python would keep mapping and
# freeing a block of its stack.
import numpy as _numpy  # noqa: F401

from ._checkpoint import Checkpoint
from ._dtypes import DType
from ._errors import (
    CorruptError,
    Error,
    LimitError,
    NoDataError,
    NotACheckpointError,
    UnsupportedError,
)
from ._limits import Limits
from ._load import load, open
from ._opaque import Opaque
from ._storage.storage import Storage
from ._tensors.base import BaseTensor
from ._tensors.dense import Tensor, empty, tensor
from ._values import Device, QScheme, Size, TensorLayout

if TYPE_CHECKING:
    from . import lazy
    from ._bridge.outgoing import to_torch
    from ._convert.conversion import Conversion, convert
    from ._inspect.difference import Difference, diff
    from ._layout import Layout
    from ._marks import dynamic_shapes, strip_marks
    from ._save import plan, save
    from ._skeleton.creating import create
    from ._skeleton.finalizing import finalize
    from ._skeleton.unsealing import unseal
    from ._tensors.dtensor import DTensor
    from ._tensors.jagged import JaggedTensor
    from ._tensors.nested import NestedTensor
    from ._tensors.quantized import QuantizedTensor
    from ._tensors.sparse import SparseTensor
    from ._tensors.wrapper import WrapperTensor
    from ._torch_check import Compatibility, check
    from ._training.load_into import load_into
    from ._training.save_async import save_async
    from ._verify import Report, verify
    from ._writer import Writer

__version__ = "0.3.0"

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
    "load_into",
    "open",
    "plan",
    "save",
    "save_async",
    "strip_marks",
    "tensor",
    "to_torch",
    "unseal",
    "verify",
]

# Imported on first use, so that `import ptfmt` stays light.
_LAZY = {
    "_bridge.outgoing": ["to_torch"],
    "_torch_check": ["Compatibility", "check"],
    "_inspect.difference": ["Difference", "diff"],
    "_skeleton.creating": ["create"],
    "_skeleton.finalizing": ["finalize"],
    "_skeleton.unsealing": ["unseal"],
    "_layout": ["Layout"],
    "_marks": ["dynamic_shapes", "strip_marks"],
    "_tensors.dtensor": ["DTensor"],
    "_tensors.jagged": ["JaggedTensor"],
    "_tensors.nested": ["NestedTensor"],
    "_tensors.quantized": ["QuantizedTensor"],
    "_tensors.sparse": ["SparseTensor"],
    "_tensors.wrapper": ["WrapperTensor"],
    "_convert.conversion": ["Conversion", "convert"],
    "_save": ["plan", "save"],
    "_training.load_into": ["load_into"],
    "_training.save_async": ["save_async"],
    "_verify": ["Report", "verify"],
    "_writer": ["Writer"],
}


def _import(name: str) -> object:
    if name == "lazy":
        return import_module(f"{__name__}.lazy")
    for module, names in _LAZY.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module 'ptfmt' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker that saw it would pass any misspelt name.
    __getattr__ = _import


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
