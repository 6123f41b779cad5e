"""Ways to have torch write a file, and to derive another from it."""

import copyreg
import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from dataclasses import dataclass

import torch

from ptfmt._conformance.torch_describer import TorchDescriber


@dataclass
class Case:
    name: str
    about: str
    origin: str
    data: bytes
    value: dict | None


def saved(name, about, tree):
    """A valid case that is torch.save's default output."""
    return Case(name, about, "default", save(tree), TorchDescriber().describe(tree))


def with_options(name, about, data, tree):
    """A valid case that torch.save wrote, with other than its default settings."""
    return Case(name, about, "options", data, TorchDescriber().describe(tree))


def derived(name, about, data, tree):
    """A valid case whose bytes were altered, or spelled out call by call. It means `tree`."""
    return Case(name, about, "derived", data, TorchDescriber().describe(tree))


def spelled(name, about, spelling, meaning):
    """A valid case of one item, saved as the given call and not as torch would save it today."""
    return derived(name, about, save({"x": spelling}), {"x": meaning})


def broken(name, about, content):
    """An invalid case, from a file's bytes or from one item to save."""
    data = content if isinstance(content, bytes) else save({"x": content})
    return Case(name, about, "derived", data, None)


def save(tree, **options):
    file = io.BytesIO()
    torch.save(tree, file, **options)
    return file.getvalue()


def ramp(*shape, dtype=torch.float32, start=1):
    """Distinct values, none of them zero, so that any misplaced element shows."""
    return torch.arange(start, start + math.prod(shape)).to(dtype).reshape(shape).clone()


def from_bytes(data, dtype):
    return torch.tensor(list(data), dtype=torch.uint8).view(dtype)


def filled(module):
    """The module with weights that do not depend on a random generator."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(ramp(*parameter.shape, start=1 + 10 * index) / 8)
    return module


class Call:
    """Pickles as `function(*args)`, then BUILD if there is a state."""

    def __init__(self, function, *args, state=None):
        self.reduced = function, args, state

    def __reduce_ex__(self, protocol):
        return self.reduced


class New(Call):
    """Pickles as an instance of `cls` with any state."""

    def __init__(self, cls, state):
        super().__init__(copyreg.__newobj__, cls, state=state)

    @property
    def __class__(self):
        return self.reduced[1][0]


class Items(Call):
    """Pickles as `cls()`, then SETITEMS of any pairs."""

    def __init__(self, cls, pairs):
        self.reduced = cls, (), None, None, iter(pairs)


def built_twice(made, first, second):
    """A file of one object, which is given two states in turn."""
    states = (pickletools.optimize(pickle.dumps(state, 2))[2:-1] for state in (first, second))
    return with_pickle(b"\x80\x02" + made + b"".join(state + b"b" for state in states) + b".")


def storage_of(tensor):
    return tensor._typed_storage()


def view(base, offset, size, stride, *extra, requires_grad=False):
    """The call that rebuilds a view of `base`, with no check on its arguments."""
    storage = storage_of(base) if isinstance(base, torch.Tensor) else base
    arguments = storage, offset, size, stride, requires_grad, OrderedDict(), *extra
    return Call(torch._utils._rebuild_tensor_v2, *arguments)


_device_tags = {}


def on_device(tensor, device):
    """Have torch tag the tensor's storage as it would on a machine with that device."""
    _device_tags[tensor.untyped_storage()._cdata] = device, tensor
    return tensor


def _tag(storage):
    device, _ = _device_tags.get(storage._cdata, ("", None))
    # The pickle's memo goes by identity, and torch makes a tag with an index anew each time.
    return "".join(list(device)) if ":" in device else device or None


torch.serialization.register_package(1, _tag, lambda storage, location: None)


def records_of(data):
    """An archive's records, by their names below the top folder."""
    reader = torch._C.PyTorchFileReader(io.BytesIO(data))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name.split("/", 1)[1] for name in archive.namelist()]
    return {name: reader.get_record(name) for name in names}


def rewritten(data, changes):
    """The archive written again by torch's zip writer. A change of None drops a record."""
    file = io.BytesIO()
    writer = torch._C.PyTorchFileWriter(file)
    for name, payload in (records_of(data) | changes).items():
        if payload is not None and name not in ("version", ".data/serialization_id"):
            writer.write_record(name, payload, len(payload))
    writer.write_end_of_file()
    return file.getvalue()


def respelled(data, old, new):
    """The archive with some bytes of its pickle replaced."""
    return rewritten(data, {"data.pkl": replaced(records_of(data)["data.pkl"], old, new)})


def replaced(data, old, new):
    if old not in data:
        raise ValueError(f"{old!r} is not in the file")
    return data.replace(old, new)


def with_pickle(pickled):
    return rewritten(save(None), {"data.pkl": pickled})


def text(string):
    """A string as protocol 2 writes it."""
    return b"X" + len(string).to_bytes(4, "little") + string.encode()


def zipped(records, *, prefix="archive/", method=zipfile.ZIP_STORED, comment=b"", extra=b""):
    """Records, as a dict or as pairs, zipped by a general-purpose tool."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, payload in records.items() if isinstance(records, dict) else records:
            entry = zipfile.ZipInfo(prefix + name)
            entry.create_system, entry.extra = 3, extra
            archive.writestr(entry, payload, method)
    return file.getvalue()


def without(records, *names):
    return {name: payload for name, payload in records.items() if name not in names}


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def local_header(data, name):
    return data.index(f"archive/{name}".encode()) - 30


def central_entry(data, name):
    return data.rindex(f"archive/{name}".encode()) - 46


def payload_offset(data, name):
    return torch._C.PyTorchFileReader(io.BytesIO(data)).get_record_offset(name)
