"""The checks that torch's rebuild functions and plain constructors make on their arguments.

ptfmt's own checks are stricter. The aim here is to fail exactly when torch does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from encodings import aliases, normalize_encoding
from functools import partial
from typing import Any

import numpy as np

from .._dtypes import DTYPES, Array, DType
from .._errors import LimitError
from .._pickling.globals import known
from .._tensors.quantized import PACKED_BITS
from .._tensors.sparse import are_ascending
from .._text import quote
from .._values import Device, QScheme, TensorLayout
from . import release_rules
from .findings import Fault, Findings
from .standins import (
    BadArguments,
    DictLike,
    Global,
    Instance,
    Storage,
    Tensor,
    is_hashable,
    require,
)

_NOT_CALLABLE = {f"torch.{name}" for name in (*DTYPES, *QScheme.NAMES)}.union(
    release_rules.STORAGE_CLASSES
)
_LAYOUTS = {f"torch.{layout}" for layout in TensorLayout.NAMES}
_TENSOR_TYPES = {
    str(name) for name in (known.TENSOR, known.PARAMETER, known.JAGGED_CLASS, known.DTENSOR_CLASS)
}
_WRONG_ARGUMENTS = "its arguments are wrong"
_COLLECTIONS = ("builtins.set", "builtins.bytearray", "_codecs.encode")
_ENCODINGS = {*aliases.aliases, *aliases.aliases.values()}
_DEVICE_TYPES = """
    cpu cuda ipu xpu mkldnn opengl opencl ideep hip ve fpga maia ort xla lazy vulkan mps meta hpu
    mtia privateuseone
"""


class Calls:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        utils = "torch._utils._rebuild_"
        self._functions: dict[str, Callable[..., object]] = {
            f"{utils}tensor": self._view,
            f"{utils}tensor_v2": self._tensor_v2,
            f"{utils}tensor_v3": self._tensor_v3,
            f"{utils}parameter": self._parameter,
            f"{utils}parameter_with_state": self._parameter_with_state,
            f"{utils}meta_tensor_no_storage": self._meta,
            f"{utils}sparse_tensor": self._sparse,
            f"{utils}sparse_csr_tensor": lambda layout, parts: Tensor(),
            f"{utils}qtensor": self._quantized,
            f"{utils}nested_tensor": self._nested,
            f"{utils}device_tensor_from_cpu_tensor": self._on_device,
            f"{utils}device_tensor_from_numpy": _from_foreign,
            f"{utils}wrapper_subclass": _from_foreign,
            "torch._tensor._rebuild_from_type_v2": self._from_type,
            "torch.nn.parameter.Parameter": self._new_parameter,
            release_rules.JAGGED_FUNCTION: self._jagged,
            release_rules.JAGGED_CLASS: lambda values, offsets: Tensor(values.dtype, offsets.shape),
            "torch.serialization._get_layout": self._layout,
            **_PLAIN_FUNCTIONS,
        }
        for name in (*release_rules.TENSOR_CLASSES, "torch.Tensor"):
            self._functions[name] = _construct

    def call(self, callee: Global, args: Sequence[Any]) -> object:
        name = callee.name
        if name in _NOT_CALLABLE:
            raise Fault("value", name, "it is called, but it is not a function")
        self._charge(args)
        if name not in self._functions:
            return Instance(name, args)
        if name in _PLAIN_FUNCTIONS and name != "_codecs.encode" and args:
            self._charge(members(args[0]) or ())
        try:
            return self._functions[name](*args)
        except LimitError:
            raise
        except (BadArguments, TypeError, ValueError, AttributeError) as error:
            if any(_is_foreign(argument) for argument in args):
                return Instance(name, args)  # Only its class knows whether that would work.
            cause = str(error) if isinstance(error, BadArguments) else _WRONG_ARGUMENTS
            raise Fault("value", name, cause) from None

    def _charge(self, items: Any) -> None:
        """The memo can hand one long sequence to any number of calls."""
        if len(items) > 64:
            self._findings.budget.repeat(8 * len(items), "the arguments of calls")

    def _integers(self, values: Any) -> tuple[int, ...]:
        require(isinstance(values, tuple | list), "its sizes are not a list of integers")
        self._findings.budget.limits.check("dimensions", len(values), "a tensor's rank")
        # torch looks for a boolean only in the first place.
        require(not values or type(values[0]) is int, "a size is no integer")
        return _size(values)

    def _geometry(self, dtype: DType, offset: Any, size: Any, stride: Any) -> Tensor:
        shape = self._integers(size)
        steps = self._integers(stride)
        (start,) = self._integers([offset])
        require(len(shape) == len(steps), "its sizes and strides differ in number")
        require(
            all(n >= 0 for n in (start, *shape, *steps)), "a size, stride or offset is negative"
        )
        require(math.prod(shape) < 1 << 63, "it has too many elements")
        return Tensor(dtype, shape, steps, start)

    def _view(self, storage: Any, offset: Any, size: Any, stride: Any) -> Tensor:
        return self._typed_view(storage.dtype, storage, offset, size, stride)

    def _typed_view(self, dtype: DType, storage: Any, *geometry: Any) -> Tensor:
        tensor = self._geometry(dtype, *geometry)
        tensor.storage = storage
        require(_fits(tensor, storage.nbytes), "the tensor passes the end of its storage")
        return tensor

    def _tensor_v2(
        self,
        storage: Any,
        offset: Any,
        size: Any,
        stride: Any,
        grad: Any,
        _: Any,
        flags: Any = None,
    ) -> Tensor:
        return self._flagged(self._view(storage, offset, size, stride), grad, flags)

    def _tensor_v3(self, storage: Any, *arguments: Any) -> Tensor:
        offset, size, stride, grad, _, dtype, *flags = arguments
        tensor = self._typed_view(_dtype(dtype), storage, offset, size, stride)
        # torch sets this flag before the storage, which autograd forbids.
        require(grad is not True, f"torch cannot rebuild {_dtype(dtype).name} that requires grad")
        return self._flagged(tensor, grad, *flags)

    def _flagged(self, tensor: Tensor, grad: Any, flags: Any = None) -> Tensor:
        require(isinstance(tensor, Tensor), "it is not given a tensor")
        require(type(grad) is bool, "requires_grad is not a boolean")
        kind = tensor.dtype and tensor.dtype.kind
        if grad and tensor.dtype is not None:
            require(tensor.dtype._is_differentiable, "integers require grad")
        if flags:
            self._findings.need("value", release_rules.FLAGS)
            require(_has_only_string_keys(flags), "its flags are not a dict of names")
            require("conj" not in flags.fields or kind == "complex", "a real tensor is conjugated")
        return tensor if grad == tensor.requires_grad else replace(tensor, requires_grad=grad)

    def _parameter(self, data: Any, grad: Any, hooks: Any) -> Tensor:
        return self._flagged(data, grad)

    def _new_parameter(self, data: Any = None, grad: Any = True) -> Tensor:
        return self._flagged(Tensor() if data is None else data, grad)

    def _on_device(self, data: Any, dtype: Any, device: Any, grad: Any) -> Tensor:
        return self._flagged(replace(data, dtype=_dtype(dtype)), grad)

    def _parameter_with_state(self, data: Any, grad: Any, hooks: Any, state: Any) -> Tensor:
        return _with_state(self._flagged(data, grad), state)

    def _from_type(self, function: Any, cls: Any, args: Any, state: Any) -> object:
        require(isinstance(function, Global) and isinstance(args, tuple), "it is given no call")
        if function.name.endswith("_rebuild_from_type_v2"):
            return Tensor()  # torch never writes this, and following it would have no bound.
        tensor = self.call(function, args)
        if _is_foreign(tensor) or _is_foreign(cls):
            return tensor  # A subclass may take any state.
        if not isinstance(tensor, Tensor):
            raise BadArguments("its function makes no tensor")
        require(cls.name in _TENSOR_TYPES, "its class is not a tensor's")
        return _with_state(tensor, state)

    def _meta(self, dtype: Any, size: Any, stride: Any, grad: Any) -> Tensor:
        require(_dtype(dtype).kind != "quantized", "a meta tensor is quantized")
        return self._flagged(self._geometry(_dtype(dtype), 0, size, stride), grad)

    def _layout(self, name: Any) -> Instance:
        require(isinstance(name, str) and name in _LAYOUTS, f"there is no layout {quote(name)}")
        return Instance(name)

    def _quantized(
        self, storage: Any, offset: Any, size: Any, stride: Any, parameters: Any, *rest: Any
    ) -> Tensor:
        require(len(rest) == 2, "it is not given the seven arguments that it takes")
        require(storage.dtype.kind == "quantized", "it is not quantized")
        tensor = self._geometry(storage.dtype, offset, size, stride)
        fits = _fits(tensor, storage.nbytes * 8 // PACKED_BITS.get(storage.dtype.name, 8))
        scheme, *numbers = parameters[:5]
        if scheme.name == "torch.per_tensor_affine":
            scale, zero_point = numbers
            numeric = isinstance(scale, int | float) and type(zero_point) is int
            require(numeric, "it lacks a scale or a zero point")
        else:
            require(scheme.name.startswith("torch.per_channel_affine"), "its scheme is unknown")
            *vectors, axis = numbers
            lengths = [len(v) if isinstance(v, list) else math.prod(v.shape) for v in vectors]
            fits &= 0 <= axis < len(tensor.shape) and lengths == [tensor.shape[axis]] * 2
        if not fits:
            self._findings.need("value", release_rules.BAD_QUANTIZED)
        return self._flagged(tensor, rest[0])

    def _sparse(self, layout: Any, parts: Any) -> Tensor:
        require(layout.name.startswith("torch.sparse_"), "its layout is not a sparse one")
        if layout.name != "torch.sparse_coo" or len(parts) == 4:
            self._findings.need("value", release_rules.SPARSE)
        if layout.name == "torch.sparse_coo":
            indices, values, size, *flag = parts[:5]
            kinds = [type(coalesced) for coalesced in flag]
            require(kinds in ([], [bool], [type(None)]), "is_coalesced is not a boolean")
            shape = self._integers(size)
            rank, count = indices.shape
            require(values.shape[:1] == (count,), "its indices and values differ in number")
            require(shape[rank:] == values.shape[1:], "its indices and values misfit its size")
            require(rank <= len(shape), "it has more indices than dimensions")
            valid = partial(self._coo_is_valid, indices, shape[:rank], flag == [True])
        else:
            compressed, plain, values, size = parts
            _require_no_complex_grad(values)
            shape, batch = self._integers(size), len(compressed.shape) - 1
            block = values.shape[batch + 1 : batch + 3] if "_bs" in layout.name else (1, 1)
            grid = [n // max(b, 1) for n, b in zip(shape[batch : batch + 2], block, strict=True)]
            lines, width = grid if layout.name.endswith("r") else grid[::-1]
            valid = partial(self._compressed_is_valid, compressed, plain, lines, width)

        def validate() -> None:
            if not valid():
                self._findings.need("value", release_rules.BAD_SPARSE)

        self._findings.value_checks.append(validate)
        return Tensor(values.dtype, shape)

    def _coo_is_valid(self, indices: Tensor, shape: tuple[int, ...], coalesced: bool) -> bool:
        found = self._read(indices)
        if coalesced and found.shape[1] > 1 and not (shape and are_ascending(found)):
            return False
        return bool(((found >= 0) & (found < np.array(shape, np.int64)[:, None])).all())

    def _compressed_is_valid(
        self, compressed: Tensor, plain: Tensor, lines: int, width: int
    ) -> bool:
        starts, places = self._read(compressed), self._read(plain)
        if not places.ndim or starts.shape != (*places.shape[:-1], lines + 1) or lines < 0:
            return False
        counts = np.diff(starts)
        if (starts[..., 0] != 0).any() or (starts[..., -1] != places.shape[-1]).any():
            return False
        if (starts < 0).any() or (counts < 0).any() or ((places < 0) | (places >= width)).any():
            return False
        line = np.repeat(np.arange(counts.size), counts.ravel().astype(np.intp))
        return bool(((np.diff(places.ravel()) > 0) | (np.diff(line) > 0)).all())

    def _nested(self, buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Tensor:
        require(len(buffer.shape) == 1, "its buffer is not a vector")
        _require_no_complex_grad(buffer)
        require(sizes.shape == strides.shape, "its sizes and strides differ in shape")
        require(not sizes.shape or sizes.shape[:1] == offsets.shape, "it lacks offsets")
        room = buffer.storage.nbytes // buffer.dtype.itemsize

        def validate() -> None:
            # As floats, which cannot wrap around.
            size, stride, start = (self._read(t).astype(float) for t in (sizes, strides, offsets))
            if size.ndim == 2:
                ends = start + ((size - 1) * stride).sum(axis=1)
                if ((ends >= room) & size.all(axis=1)).any():
                    raise Fault("value", "a nested tensor", "an item passes the end of its buffer")

        self._findings.value_checks.append(validate)
        return Tensor(buffer.dtype)

    def _jagged(self, table: Any) -> Tensor:
        fields = table.fields
        require(_has_only_string_keys(table), "its fields are not a dict of names")
        require({"values", "offsets"} <= fields.keys(), "it lacks values or offsets")
        (count,), lengths = fields["offsets"].shape, fields.get("lengths")
        require(lengths is None or lengths.shape[:1] == (count - 1,), "it lacks some lengths")
        rank = len(fields["values"].shape)
        require(-rank < fields.get("_ragged_idx", 1) <= rank, "its ragged index is out of range")
        cache = fields.get("_metadata_cache") or DictLike()
        for name in ("min_seqlen", "max_seqlen"):
            marks = getattr(cache.fields.get(name), "attrs", {})
            if "_dynamo_dynamic_indices" in marks and "_dynamo_dynamic_range" not in marks:
                self._findings.need("value", release_rules.NO_RANGE)
        return self._flagged(Tensor(fields["values"].dtype), fields.get("requires_grad", False))

    def _read(self, tensor: Any) -> Array:
        """An index tensor's values."""
        storage: Storage | None = getattr(tensor, "storage", None)
        if storage is None or tensor.dtype.kind != "integer":
            raise Fault("value", "an index tensor", "it holds no integers")
        cost = storage.nbytes + 8 * math.prod(size or 1 for size in tensor.shape)
        self._findings.budget.repeat(cost, "reading indices")
        dtype = tensor.dtype.numpy.newbyteorder(storage.byteorder)
        if 0 in tensor.shape:
            return np.zeros(tensor.shape, np.int64)
        # The stride of an axis of length 1 is never used, and may be too large for numpy.
        axes = zip(tensor.shape, tensor.stride, strict=True)
        steps = [stride * dtype.itemsize if size > 1 else 0 for size, stride in axes]
        data = storage.read().ljust(storage.nbytes, b"\0")
        view = np.ndarray(tensor.shape, dtype, data, tensor.offset * dtype.itemsize, steps)
        return view.astype(np.int64)


def _is_foreign(value: object) -> bool:
    if not isinstance(value, Global | Instance):
        return False
    return value.name not in release_rules.RULE_FOR and value.name not in _LAYOUTS


def _from_foreign(first: Any, *rest: Any) -> Tensor:
    """For functions whose first argument, a subclass or an ndarray, torch does not have."""
    require(_is_foreign(first) or first.name in _TENSOR_TYPES, _WRONG_ARGUMENTS)
    return Tensor()


def _construct(*arguments: Any) -> Tensor:
    """The old tensor constructors, which take sizes, or one list, storage or tensor."""
    sizes = all(type(argument) is int and argument >= 0 for argument in arguments)
    data = len(arguments) == 1 and isinstance(arguments[0], list | tuple | Storage | Tensor)
    require(sizes or data, _WRONG_ARGUMENTS)
    return Tensor()


def _require_no_complex_grad(values: Any) -> None:
    is_complex = values.dtype is not None and values.dtype.kind == "complex"
    require(not (is_complex and values.requires_grad), "its complex values require grad")


def _dtype(value: Any) -> DType:
    name = value.name.removeprefix("torch.") if isinstance(value, Global) else None
    require(name in DTYPES, "its dtype is not a dtype")
    return DTYPES[str(name)]


def _fits(tensor: Tensor, nbytes: int) -> bool:
    assert tensor.dtype is not None
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride, strict=True))
    return 0 in tensor.shape or (tensor.offset + last + 1) * tensor.dtype.itemsize <= nbytes


def _has_only_string_keys(value: object) -> bool:
    return isinstance(value, DictLike) and not value.has_other_keys


def _with_state(tensor: Tensor, state: Any) -> Tensor:
    require(not isinstance(state, tuple) or len(state) == 2, "its state is not a pair")
    parts = state if isinstance(state, tuple) else [state]
    for part in parts:
        if part:
            require(_has_only_string_keys(part), "its attributes are not a dict of names")
            tensor.attrs = part.fields
        read_only = [name for name in known.READ_ONLY_PROPERTIES if name in tensor.attrs]
        if read_only:
            raise BadArguments(f"the attribute {quote(min(read_only))} is a read-only property")
    return tensor


def members(value: object) -> Sequence[Any] | None:
    """What iterating `value` gives, as far as that is known. None if it cannot be iterated."""
    if isinstance(value, DictLike):
        keys: list[str | None] = list(value.fields)
        if value.has_other_keys:
            keys.append(None)  # one placeholder for all the keys that are not strings
        return keys
    if isinstance(value, Instance) and value.name in _COLLECTIONS:
        return ()
    return value if isinstance(value, list | tuple | str) else None


def _iterated(value: object) -> Sequence[Any]:
    found = members(value)
    require(found is not None, _WRONG_ARGUMENTS)
    return found or ()


def _size(sizes: object = ()) -> tuple[int, ...]:
    numbers = _iterated(sizes)
    require(all(isinstance(n, int) and abs(n) < 1 << 63 for n in numbers), "a size is no integer")
    return tuple(map(int, numbers))


def _ordered_dict(items: object = ()) -> DictLike:
    made = DictLike("collections.OrderedDict")
    if isinstance(items, DictLike):
        made.fields, made.has_other_keys = dict(items.fields), items.has_other_keys
    else:
        for pair in _iterated(items):
            require(isinstance(pair, list | tuple | str) and len(pair) == 2, _WRONG_ARGUMENTS)
            require(is_hashable(pair[0]), "a key cannot be hashed")
            made.set(*pair)
    return made


def _counter(items: object = None) -> DictLike:
    _set(() if items is None else items)
    return DictLike("collections.Counter")


def _set(items: object = ()) -> Instance:
    require(all(map(is_hashable, _iterated(items))), "an item cannot be hashed")
    return Instance("builtins.set")


def _encode(text: object, encoding: str = "utf-8", errors: object = "strict") -> Instance:
    require(type(text) is str and type(errors) is str and len(encoding) < 64, _WRONG_ARGUMENTS)
    # Asking `codecs` would import a module that the file names.
    require(normalize_encoding(encoding.lower()) in _ENCODINGS, "its encoding is unknown")
    return Instance("_codecs.encode")


def _bytearray(source: Any = (), *encoding: Any) -> Instance:
    if isinstance(source, str) or encoding:
        _encode(source, encoding[0] if encoding else "", *encoding[1:])
    elif not (isinstance(source, int) and source >= 0):
        require(
            all(isinstance(n, int) and 0 <= n < 256 for n in _iterated(source)), _WRONG_ARGUMENTS
        )
    return Instance("builtins.bytearray")


def _complex(*parts: Any) -> Instance:
    require(
        len(parts) < 3 and all(isinstance(part, int | float) for part in parts), _WRONG_ARGUMENTS
    )
    return Instance("builtins.complex")


def _device(kind: Any, index: Any = None) -> Instance:
    require(type(kind) is str and (index is None or type(index) is int), _WRONG_ARGUMENTS)
    require(Device(kind, index).type in _DEVICE_TYPES.split(), "torch has no such device")
    return Instance("torch.device")


_PLAIN_FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch.Size": _size,
    "torch.device": _device,
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": _counter,
    "_codecs.encode": _encode,
    "builtins.set": _set,
    "builtins.bytearray": _bytearray,
    "builtins.complex": _complex,
}
