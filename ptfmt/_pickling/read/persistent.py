"""Turning the persistent ids of a pickle into storages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..._dtypes import UINT8, DType
from ..._errors import CorruptError, UnsupportedError
from ..._opaque import Global, Opaque
from ..._storage.storage import TAG, Storage
from ..._text import quote
from ..globals.known import STORAGE_CLASSES, named_by

# Protocol 0 writes str(id). torch cannot read that back, but nothing is lost in it.
_AS_TEXT = (
    r"\('storage', <class '([\w.]{1,99})\.(\w+)'>, '(\d+)', '([\w:]+)', (\d{1,19})(, None)?\)"
)


class StorageTable:
    """One `Storage` for each key. A format says, through `locate`, where a key's bytes are."""

    def __init__(self) -> None:
        self.by_key: dict[str, Storage] = {}
        self.tag = TAG

    def locate(self, key: str, nbytes: int, dtype: DType | None, device: str) -> Storage:
        """The storage for a new key, which must hold exactly `nbytes`."""
        raise NotImplementedError

    def locate_many(
        self,
        keys: list[str],
        sizes: Sequence[int],
        dtypes: Sequence[DType | None],
        devices: Sequence[str],
    ) -> list[Storage] | None:
        """`locate` for many keys at once, with `tag`. None hands them to `locate` one by one.

        The keys are only a guess at what the pickle will ask for, so nothing is noted of them.
        """
        return None

    def load(self, identity: Any) -> Any:
        """What a persistent id stands for."""
        if type(identity) is str:
            identity = as_tuple(identity)
        if type(identity) is not tuple or len(identity) != 5 or not _is_tag(identity[0]):
            raise CorruptError(f"{quote(identity)} is not the persistent id of a storage")
        if not self.by_key:
            self.tag = identity[0]
        return self.storage(*identity[1:])

    def storage(self, kind: Any, key: Any, device: Any, count: Any) -> Storage:
        dtype = element_type(kind)
        if type(key) is not str or type(device) is not str:
            raise CorruptError("a storage's key and device must be strings")
        itemsize = dtype.itemsize if dtype else 1
        if type(count) is not int or not 0 <= count * itemsize < 1 << 63:
            raise CorruptError(f"the storage {quote(key)} has {quote(count)} elements")
        nbytes, earlier = count * itemsize, self.by_key.get(key)
        if earlier is None:
            if device == "meta":
                storage = Storage._without_data(nbytes, dtype, device)
            else:
                storage = self.locate(key, nbytes, dtype, device)
                storage._tag = self.tag
            self.by_key[key] = storage
            return storage
        if nbytes == earlier.nbytes == 0 and dtype is not earlier.dtype:  # torch allows this
            return earlier._retyped(dtype, device)
        first, second = earlier.dtype or UINT8, dtype or UINT8
        if first is not second or nbytes != earlier.nbytes:
            raise CorruptError(
                f"the storage {quote(key)} is given both as {earlier.nbytes:,} bytes of "
                f"{first.name} and as {nbytes:,} bytes of {second.name}"
            )
        return earlier


def as_tuple(identity: Any) -> Any:
    """A storage's persistent id as a tuple, if it was written as text. Others are given back."""
    if type(identity) is str and (match := re.fullmatch(_AS_TEXT, identity[:1000], re.ASCII)):
        kind, view = Opaque(Global(match[1], match[2])), (None,) if match[6] else ()
        return ("storage", kind, match[3], match[4], int(match[5]), *view)
    return identity


def _is_tag(value: Any) -> bool:
    return type(value) is str and value == "storage"


def element_type(kind: Any) -> DType | None:
    """The dtype of a storage class, or None for the untyped one."""
    name = named_by(kind)
    if name is None:
        raise CorruptError(f"a persistent id has {quote(kind)} in place of a storage class")
    if name not in STORAGE_CLASSES:
        raise UnsupportedError(f"{quote(str(name))} is not a storage class that ptfmt knows")
    return STORAGE_CLASSES[name]


def key_text(key: Any) -> str:
    """Older formats spell one key as an integer in their tables, and as digits in the pickle."""
    if type(key) is not str and (type(key) is not int or key.bit_length() > 64):
        raise CorruptError(f"{quote(key)} is not the key of a storage or an object")
    return str(key)
