"""Deciding, while a pickle is written, which storages there are and which key each gets."""

from __future__ import annotations

from collections.abc import Hashable

from ...dtypes import UINT8, Array, DType
from ...errors import (
    CREATE,
    Advice,
    NoDataError,
    UnsupportedError,
)
from ...storage.arrays import address_of, is_flat, lay_out, plain_array
from ...storage.storage import ArrayStore, Storage
from ...storage.view import View
from ...tensors.dense import Tensor


class StorageKeys:
    """The storages of one file. A key is an index into the lists, in order of first use."""

    def __init__(self, *, allow_reserved: bool) -> None:
        self.payloads: list[Array | Storage] = []
        self.sizes: list[int] = []
        self.placed: dict[int, tuple[int, View]] = {}  # id of a tensor or array -> key and view
        self._allow_reserved = allow_reserved
        self._by_identity: dict[Hashable, int] = {}
        self._classes: dict[int, DType] = {}
        self._owners: list[tuple[Array, int]] | None = []  # whose addresses were not looked up

    def key_for(self, owner: Tensor | Array | Storage, dtype: DType | None) -> int:
        if isinstance(owner, Tensor):
            key = self._key_for_storage(owner.storage, dtype)
            self.placed[id(owner)] = key, owner._view
            return key
        if isinstance(owner, Storage):
            return self._key_for_storage(owner, dtype)
        view, in_order = lay_out(plain_array(owner))
        if dtype is not None and dtype.kind == "quantized":
            storage = Storage(ArrayStore(in_order, owner), 0, owner.nbytes)
            self.placed[id(owner)] = self._key_for_storage(storage, dtype), view
            return self.placed[id(owner)][0]
        if is_flat(in_order):
            return self.key_for_array(owner, view, in_order)
        return self.key_for_array(owner, view, Storage(ArrayStore(in_order), 0, owner.nbytes))

    def key_for_array(self, array: Array, view: View, payload: Array | Storage) -> int:
        key = unused = len(self.sizes)
        if self._owners is not None and array.base is None:
            # Arrays that own their memory cannot be tied to each other, and addresses are slow.
            self._owners.append((array, key))
        else:
            key = self._tie(array, "cpu", key)
        if key == unused:
            self.payloads.append(payload)
            self.sizes.append(array.nbytes)
        self.placed[id(array)] = key, view
        return key

    def _tie(self, array: Array, label: str, unused_key: int) -> int:
        """The key of an earlier array that is this one in all but identity, if there is one."""
        if self._owners is not None:
            self._look_up_owners()
        if not array.size:
            return unused_key
        return self._by_identity.setdefault(_identity(array, label), unused_key)

    def _look_up_owners(self) -> None:
        owners, self._owners = self._owners or (), None
        for array, key in owners:
            self._tie(array, "cpu", key)

    def _key_for_storage(self, storage: Storage, dtype: DType | None) -> int:
        wrapped, key = storage._wrapped_array, len(self.sizes)
        element = dtype if dtype is not None and dtype._storage_class else UINT8
        if wrapped is not None and storage.nbytes:
            # A storage's class is its tensors' dtype, so quantized ones cannot share with others.
            quantized = element.name if element.kind == "quantized" else ""
            key = self._tie(wrapped, storage.device + quantized, key)
            if key < len(self.sizes) and key not in self._classes:
                own = DType(wrapped.dtype)
                self._classes[key] = own if own._storage_class else UINT8
        else:
            key = self._by_identity.setdefault(storage._identity, key)
        if key == len(self.sizes):
            self._check_has_data(storage)
            self.payloads.append(storage)
            self.sizes.append(storage.nbytes)
        if storage.nbytes and self._classes.setdefault(key, element) is not element:
            raise UnsupportedError(
                f"one storage is viewed both as {self._classes[key].name} and as "
                f"{dtype.name if dtype else 'bytes'}, which torch would load wrongly; "
                "copy one of the two"
            )
        if storage.nbytes % element.itemsize:
            raise UnsupportedError(f"{storage.nbytes:,} bytes are not whole {element.name} values")
        return key

    def _check_has_data(self, storage: Storage) -> None:
        if self._allow_reserved or storage.has_data:
            return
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


def _identity(array: Array, label: str = "cpu") -> Hashable:
    return address_of(array), array.dtype, array.shape, array.strides, label
