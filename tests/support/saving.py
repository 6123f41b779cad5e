"""Saving to memory or to a path, with ptfmt and with torch."""

import io
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np

import ptfmt

from .arrays import ML_NAMES


def saved(obj, **options):
    file = io.BytesIO()
    ptfmt.save(obj, file, **options)
    return file.getvalue()


def saved_at(path, obj, **options):
    ptfmt.save(obj, path, **options)
    return Path(path)


def saved_again(f, **options):
    """As torch would save what it loads from `f`."""
    with zipfile.ZipFile(io.BytesIO(f) if isinstance(f, bytes) else f) as archive:
        name = archive.namelist()[0].partition("/")[0]
    options.setdefault("whole_storages", True)
    with ptfmt.open(f) as ck:
        return saved(ck.tree, name=name, allow_globals=ck.foreign_globals, **options)


def torch_saved(torch, value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def torch_loaded(torch, obj, **options):
    return torch.load(io.BytesIO(saved(obj, **options)), weights_only=True)


def to_torch(torch, value, seen=None):
    """The same structure, with the same sharing, with `torch.from_numpy` of each array."""
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = _convert(torch, value, lambda member: to_torch(torch, member, seen))
    return seen[id(value)]


def _convert(torch, value, again):
    if isinstance(value, np.ndarray):
        if value.dtype.name not in ML_NAMES:
            return torch.from_numpy(value)
        as_integers = torch.from_numpy(value.view(f"i{value.itemsize}"))
        storage = as_integers.untyped_storage()
        tensor = torch.empty(0, dtype=getattr(torch, value.dtype.name))
        return tensor.set_(storage, 0, as_integers.shape, as_integers.stride())
    if type(value) in (list, tuple):
        return type(value)(map(again, value))
    if type(value) in (dict, OrderedDict):
        table = type(value)((key, again(member)) for key, member in value.items())
        if type(value) is OrderedDict:
            vars(table).update({name: again(member) for name, member in vars(value).items()})
        return table
    if isinstance(value, ptfmt.Size):
        return torch.Size(value)
    if isinstance(value, ptfmt.Device):
        return torch.device(str(value))
    if isinstance(value, (ptfmt.DType, ptfmt.TensorLayout, ptfmt.QScheme)):
        return getattr(torch, value.name)
    return value
