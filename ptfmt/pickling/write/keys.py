"""Deciding, while a pickle is written, which storages there are and which key each gets."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from ...dtypes import UINT8, Array, DType
from ...errors import (
    CREATE,
    Advice,
    NoDataError,
    UnsupportedError,
)
from ...storage.arrays import is_flat, lay_out, plain_array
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
        if isinstance(owner, (Tensor, Storage)):
            storage = owner.storage if isinstance(owner, Tensor) else owner
            key = self._key_for_storage(storage, dtype)
            if isinstance(owner, Tensor):
                self.placed[id(owner)] = key, owner._view
            return key
        view, in_order = lay_out(plain_array(owner))
        if dtype is not None and dtype.kind == "quantized":
            storage = Storage(ArrayStore(in_order, owner), 0, owner.nbytes)
            self.placed[id(owner)] = self._key_for_storage(storage, dtype), view
            return self.placed[id(owner)][0]
        if is_flat(in_order):
            return self.key_for_array(owner, view, in_order)
        return self.key_for_array(owner, view, Storage(ArrayStore(in_order), 0, owner.nbytes))

    def key_for_array(self, array: Array, view: View, payload: Array | Storage) -> int:
        key = len(self.sizes)
        if self._owners is not None and array.base is None:
            # Arrays that own their memory cannot be tied to each other, and addresses are slow.
            self._owners.append((array, key))
        else:
            key = self._tie(array, "cpu", key)
        if key == len(self.sizes):
            self.payloads.append(payload)
            self.sizes.append(array.nbytes)
        self.placed[id(array)] = key, view
        return key

    def add_arrays(self, arrays: Sequence[Array], views: Iterable[View]) -> range | None:
        """New keys for distinct flat arrays, or None, with no key given out, if any is tied."""
        keys = range(len(self.sizes), len(self.sizes) + len(arrays))
        if self._owners is not None and all(array.base is None for array in arrays):
            self._owners += zip(arrays, keys, strict=True)
        else:
            self._look_up_owners()
            found = dict(zip(map(_identity, arrays), keys, strict=True))
            if len(found) < len(keys) or not self._by_identity.keys().isdisjoint(found):
                return None
            self._by_identity.update(found)
        self.payloads += arrays
        self.sizes += [array.nbytes for array in arrays]
        self.placed.update(zip(map(id, arrays), zip(keys, views, strict=True), strict=True))
        return keys

    def add_tensors(self, tensors: Sequence[Tensor]) -> range | None:
        """`add_arrays` for tensors. It also gives None if `key_for` might refuse one of them."""
        keys = range(len(self.sizes), len(self.sizes) + len(tensors))
        storages = [tensor.storage for tensor in tensors]
        views = [tensor._view for tensor in tensors]
        classes = {}
        for key, storage, view in zip(keys, storages, views, strict=True):
            element = view.dtype if view.dtype._storage_class else UINT8
            if storage._wrapped_array is not None or storage.nbytes % element.itemsize:
                return None
            if not (self._allow_reserved or storage.has_data):
                return None
            if storage.nbytes:
                classes[key] = element
        found = dict(zip([storage._identity for storage in storages], keys, strict=True))
        if len(found) < len(keys) or not self._by_identity.keys().isdisjoint(found):
            return None
        self._by_identity.update(found)
        self._classes.update(classes)
        self.payloads += storages
        self.sizes += [storage.nbytes for storage in storages]
        self.placed.update(zip(map(id, tensors), zip(keys, views, strict=True), strict=True))
        return keys

    def _tie(self, array: Array, label: str, unused_key: int) -> int:
        """The key of an earlier array that is this one in all but identity, if there is one."""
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
    return array.__array_interface__["data"][0], array.dtype, array.shape, array.strides, label
