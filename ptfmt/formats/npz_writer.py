"""Writing npz: a plain zip of .npy files, as `numpy.savez` makes it."""

from __future__ import annotations

import zipfile
from collections.abc import Container
from typing import Any

import numpy as np

from ..dtypes import DType
from ..files.sink import Sink
from ..storage.view import Shape
from .flat import Appender, Entry, Pieces, is_unicode

_LONGEST_NAME = 4000  # bytes: what ptfmt's own limits let it read back


def objection(name: str, dtype: DType, shape: Shape, names: Container[str]) -> str | None:
    """What about a tensor the format cannot hold, if anything."""
    if not dtype._has_numpy or dtype._ml_dtypes is not None:  # numpy would load it as void
        return dtype.name
    # A name is a path to whoever unzips the file, and numpy takes "a.npy" to mean "a".
    escapes = name.startswith("/") or name[1:2] == ":" or ".." in name.split("/")[:-1]
    shadowed = name.endswith(".npy") and name.removesuffix(".npy") in names
    spellable = is_unicode(name) and len(name.encode()) <= _LONGEST_NAME
    return "such names" if escapes or shadowed or not spellable or {"\0", "\\"} & {*name} else None


class Writer:
    def __init__(self, entries: list[Entry], metadata: dict[str, str]) -> None:
        self._entries = entries

    def write(self, sink: Sink, pieces: Pieces) -> None:
        file: Any = Appender(sink)
        with zipfile.ZipFile(file, "w") as archive:
            for name, dtype, shape in self._entries:
                # A bare ZipInfo has a fixed date, so that the same tensors give the same file.
                info = zipfile.ZipInfo(f"{name}.npy")
                with archive.open(info, "w", force_zip64=True) as member:
                    header = {"descr": dtype.numpy.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for piece in pieces(name):
                        member.write(piece)
        file.flush()
