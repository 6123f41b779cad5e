"""Deciding, while a pickle is written, which storages there are and which key each gets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ..._dtypes import UINT8, Array, DType
from ..._errors import CREATE, Advice, NoDataError, UnsupportedError
from ..._storage.arrays import address_of, is_flat, lay_out, plain_array
from ..._storage.storage import ArrayStore, Storage
from ..._storage.view import View
from ..._tensors.dense import Tensor

ArrayForm = tuple[Any, ...]
"""An array's dtype, shape and strides. Arrays of one form at one address are tied."""


class StorageKeys:
    """The storages of one file. A key is an index into the lists, in order of first use."""

    def __init__(self, *, allow_reserved: bool) -> None:
        self.payloads: list[Array | Storage] = []
        self.sizes: list[int] = []
        self.any_without_data = False
        # These two go by the id of a tensor or array. Pairs would keep the garbage collector busy.
        self.key_of: dict[int, int] = {}
        self.view_of: dict[int, View] = {}
        self._allow_reserved = allow_reserved
        self._by_identity: dict[Hashable, int] = {}
        self._by_address: defaultdict[ArrayForm, dict[int, int]] = defaultdict(dict)
        self._classes: dict[int, DType] = {}
        self._owners: list[tuple[Array, int]] | None = []  # whose addresses were not looked up

    def key_for(self, owner: Tensor | Array | Storage, dtype: DType | None) -> int:
        if isinstance(owner, Tensor):
            return self.key_for_view(owner, owner.storage, owner._view, dtype)
        if isinstance(owner, Storage):
            return self._key_for_storage(owner, dtype)
        view, in_order = lay_out(plain_array(owner))
        if dtype is not None and dtype.kind == "quantized":
            storage = Storage(ArrayStore(in_order, owner), 0, owner.nbytes)
            return self.key_for_view(owner, storage, view, dtype)
        payload = in_order if is_flat(in_order) else Storage(ArrayStore(in_order), 0, owner.nbytes)
        return self.key_for_array(owner, _form(owner), view, payload)

    def key_for_view(
        self, owner: Tensor | Array, storage: Storage, view: View, dtype: DType | None
    ) -> int:
        identity = id(owner)
        self.key_of[identity] = key = self._key_for_storage(storage, dtype)
        self.view_of[identity] = view
        return key

    def key_for_array(
        self, array: Array, form: ArrayForm, view: View, payload: Array | Storage
    ) -> int:
        key = unused = len(self.sizes)
        nbytes = array.nbytes
        if self._owners is not None and array.base is None:
            # Arrays that own their memory cannot be tied to each other, and addresses are slow.
            self._owners.append((array, key))
        else:
            if self._owners is not None:
                self._look_up_owners()
            if nbytes:
                key = self._by_address[form].setdefault(address_of(array), key)
        if key == unused:
            self.payloads.append(payload)
            self.sizes.append(nbytes)
        identity = id(array)
        self.key_of[identity] = key
        self.view_of[identity] = view
        return key

    def _tie(self, array: Array, label: str, unused_key: int) -> int:
        """The key of an earlier array that is this one in all but identity, if there is one."""
        if self._owners is not None:
            self._look_up_owners()
        if not array.size:
            return unused_key
        form = _form(array) if label == "cpu" else (*_form(array), label)
        return self._by_address[form].setdefault(address_of(array), unused_key)

    def _look_up_owners(self) -> None:
        owners, self._owners = self._owners or (), None
        for array, key in owners:
            self._tie(array, "cpu", key)

    def _key_for_storage(self, storage: Storage, dtype: DType | None) -> int:
        wrapped, nbytes = storage._wrapped_array, storage.nbytes
        key = unused = len(self.sizes)
        element = dtype if dtype is not None and dtype._storage_class else UINT8
        if wrapped is not None and nbytes:
            # A storage's class is its tensors' dtype, so quantized ones cannot share with others.
            quantized = element.name if element.kind == "quantized" else ""
            key = self._tie(wrapped, storage.device + quantized, key)
            if key < unused and key not in self._classes:
                own = DType(wrapped.dtype)
                self._classes[key] = own if own._storage_class else UINT8
        else:
            key = self._by_identity.setdefault(storage._identity, key)
        if key == unused:
            if not storage.has_data:
                self.any_without_data = True
                if not self._allow_reserved:
                    _check_is_empty(storage)
            self.payloads.append(storage)
            self.sizes.append(nbytes)
        if nbytes and self._classes.setdefault(key, element) is not element:
            raise UnsupportedError(
                f"one storage is viewed both as {self._classes[key].name} and as "
                f"{dtype.name if dtype else 'bytes'}, which torch would load wrongly; "
                "copy one of the two"
            )
        if nbytes % element.itemsize:
            raise UnsupportedError(f"{nbytes:,} bytes are not whole {element.name} values")
        return key


def _check_is_empty(storage: Storage) -> None:
    """A storage that has no data can be saved only if it needs none."""
    if storage.device == "meta":
        raise NoDataError("a bare meta storage has no data, so it needs skip_data=True")
    if storage.nbytes:
        raise NoDataError(
            "this tensor is reserved space with no data",
            advice=Advice.naming(
                "fill it first, or write a skeleton with {}",
                ("skip_data=True or ptfmt.create", CREATE[1]),
            ),
        )


def _form(array: Array) -> ArrayForm:
    return array.dtype, array.shape, array.strides
