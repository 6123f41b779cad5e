"""What every kind of tensor has, dense or not."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from .._dtypes import Array, DType
from .._errors import CorruptError, Error, UnsupportedError
from .._limits import Budget
from .._opaque import Opaque
from .._storage.arrays import array_of
from .._storage.memory import out_of_memory
from .._storage.view import Shape
from .._text import escape, quote_all
from .marks import Mark, read_marks

_T = TypeVar("_T", bound="BaseTensor")


class BaseTensor:
    """The base of every kind of tensor.

    A subclass supplies `shape`, `_dtype`, `device` and `nbytes`. One that is made of dense parts
    supplies `_parts`, `_with_parts` and `_validate` too, and then loading, planning and verifying
    need to know nothing more about it.
    """

    _ADVICE = "use its parts"  # for one who asks a tensor that is not dense for an array

    # Defaults live on the class so that an ordinary tensor costs almost nothing to make.
    requires_grad = False
    is_parameter = False
    _attrs: dict[str, Any] | None = None
    _slots: tuple[str, ...] | None = None  # which attrs were saved as __slots__
    _custom_state: Any = None  # a subclass's state that is not a table of attributes
    _empty_state = False  # for no attributes, Python 3.10 saves {} where later ones save None
    _class: Opaque | None = None  # a subclass, by name
    _name: str | None = None  # for messages
    _file: str | None = None

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def _dtype(self) -> DType:
        raise NotImplementedError

    @property
    def device(self) -> str:
        """The device tag, such as "cpu" or "cuda:0". It is only a label."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The size of the elements; for a tensor made of parts, of the parts together."""
        return sum(part.nbytes for part in self._parts().values())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def torch_dtype(self) -> str:
        """torch's name for the dtype, such as "bfloat16"."""
        return self._dtype.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy dtype. It raises for a packed dtype, which numpy lacks."""
        with self._named_in_errors():
            return self._dtype.numpy

    @property
    def attrs(self) -> dict[str, Any]:
        """The Python attributes that were set on the tensor. Changes to this dict are saved."""
        if self._attrs is None:
            self._attrs = {}
        return self._attrs

    @property
    def subclass(self) -> str | None:
        """The name of the tensor's class, if that is a subclass of `torch.Tensor`.

        Set it to a name such as "package.module.Class", or to None for a plain tensor.
        """
        return None if self._class is None else self._class.name

    @subclass.setter
    def subclass(self, name: str | None) -> None:
        if name is None:
            self._class, self._custom_state, self._empty_state = None, None, False
        else:
            self._class = Opaque(name)

    @property
    def state(self) -> Any:
        """What a subclass's own `__getstate__` saved, if that is not a table of attributes."""
        return self._custom_state

    @property
    def marks(self) -> dict[int, Mark]:
        """The dimensions that `torch._dynamo` marked, each as (kind, min, max)."""
        return read_marks(self._attrs or {}, self.ndim)

    def is_filled(self, index: Any = ...) -> bool:
        """Whether every part has all its data. Only a dense tensor takes an `index`."""
        if index is not ...:
            raise UnsupportedError(f"a {type(self).__name__} cannot be indexed; ask its parts")
        return all(
            part.is_filled() for part in self._data_members() if isinstance(part, BaseTensor)
        )

    def _data_members(self) -> Iterable[Any]:
        """The values among which the data is."""
        return self._parts().values()

    def numpy(self) -> Array:
        """Only a dense tensor is an array. The other kinds raise, and say what to call."""
        with self._named_in_errors():
            raise UnsupportedError(f"a {type(self).__name__} is not an array; {self._ADVICE}")

    def __setitem__(self, index: Any, value: Any) -> None:
        with self._named_in_errors():
            parts = quote_all(self._parts())
            raise UnsupportedError(f"a {type(self).__name__} is filled part by part: {parts}")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy()

    def __eq__(self, other: object) -> Any:
        """Read the values and compare them one by one, as numpy does."""
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    __hash__ = object.__hash__  # As in torch, a tensor is a key by its identity.

    def _compare(self, compare: Callable[[Any, Any], Any], other: object) -> Any:
        if isinstance(other, BaseTensor):
            values = self._dense_values()
            return compare(values, values if other is self else other._dense_values())
        if isinstance(other, Number):
            return compare(self._dense_values(), other)
        if isinstance(other, (list, tuple, range)) or hasattr(type(other), "__array__"):
            return compare(self._dense_values(), array_of(other))
        return NotImplemented

    def _dense_values(self) -> Array:
        """The array that the tensor stands for. A kind that stands for none raises."""
        return self.numpy()

    def _parts(self) -> dict[str, Any]:
        """The dense tensors or arrays that hold the data, by name."""
        return {}

    def _with_parts(self: _T, convert: Callable[[Any], Any]) -> _T:
        """A copy in which each part is replaced by an equal one that is held differently."""
        return self._copy()

    def _validate(self, budget: Budget) -> None:
        """Read whatever parts it takes to check that they make sense together."""

    def _copy(self: _T) -> _T:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if self._attrs is not None:
            twin._attrs = dict(self._attrs)
        return twin

    def _describe(
        self: _T, requires_grad: bool, parameter: bool, attrs: Mapping[str, Any] | None
    ) -> _T:
        """Check and set the keywords that every public constructor takes."""
        if requires_grad:
            check_differentiable(self._dtype)
            self.requires_grad = True
        if parameter:
            self.is_parameter = True
        if attrs is not None:
            if not isinstance(attrs, Mapping) or not all(type(key) is str for key in attrs):
                raise UnsupportedError("attrs must be a mapping whose keys are strings")
            self._attrs = dict(attrs)
        return self

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.at(file=self._file, tensor=self._name)
            raise
        except MemoryError:
            raise out_of_memory().at(file=self._file, tensor=self._name) from None

    def _details(self) -> list[str]:
        """What the repr shows after the dtype and shape."""
        return []

    def __repr__(self) -> str:
        words = [f"{self.torch_dtype} {tuple(self.shape)}", *self._details()]
        words += [f"dim {dim} {mark.kind}" for dim, mark in self.marks.items()]
        if self.device != "cpu":
            words.append(escape(self.device))
        if self._class is not None:
            words.append(escape(self._class.name))
        if self.is_parameter or self.requires_grad:
            words.append("parameter" if self.is_parameter else "requires_grad")
        return f"<{type(self).__name__} {', '.join(words)}>"


def check_differentiable(dtype: DType) -> None:
    if not dtype._is_differentiable:
        raise CorruptError(f"torch allows requires_grad on floats only, not on {dtype.name}")


def kind_of(tensor: BaseTensor) -> str:
    """One of dense, sparse, quantized, nested, jagged, wrapper and dtensor."""
    word = type(tensor).__name__.removesuffix("Tensor").lower()
    return {"": "dense", "d": "dtensor"}.get(word, word)
