"""Known arrays, and the things that people do to the files that hold them."""

import io
import json
import tarfile
import zipfile
import zlib

import numpy as np

import ptfmt
from tests.support.arrays import CASES, random_array, same_bits, saved

ARRAYS = {
    "embed.weight": random_array((300, 40), "float32", 1),
    "layer.0.bias": random_array((7,), "bfloat16", 2),
    "Layer.steps": random_array((), "int64", 3),
    "nothing": random_array((0, 3), "float16", 4),
    "codes": random_array((5, 6), "uint16", 5),
}
CLEAN = saved(ARRAYS, name="model")
LEGACY = CASES / "containers" / "legacy_state_dict.pt"


def check(f, expected=ARRAYS, **options):
    """Every way of reading `f` gives the arrays that are expected."""
    for mmap in (False, True):
        loaded = ptfmt.load(f, mmap=mmap, **options)
        assert list(loaded) == list(expected)
        for name, array in expected.items():
            assert same_bits(loaded[name], array), name
            assert loaded[name].flags.writeable and loaded[name].flags.aligned
        with ptfmt.open(f, mmap=mmap, **options) as ck:
            assert list(ck) == list(expected)
            for name, array in expected.items():
                assert same_bits(ck[name].numpy(), array), name
                for index in SLICES if array.ndim == 2 and array.size else ():
                    assert same_bits(ck[name][index], array[index]), (name, index)
            again = ptfmt.load(saved(ck.tree))
            assert all(same_bits(again[name], array) for name, array in expected.items())


SLICES = [np.s_[-1], np.s_[1:3], np.s_[:, 1], np.s_[::-2, 1::2], np.s_[0]]


class Counting(io.BytesIO):
    """Adds up the bytes that are read from it."""

    taken = 0

    def readinto(self, buffer):
        self.taken += len(buffer)
        return super().readinto(buffer)


def records(data=CLEAN):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(members, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def renamed(change, data=CLEAN):
    return {change(name): payload for name, payload in records(data).items()}


def unzip(members, folder):
    for name, data in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def put(folder, data, name="model.pt"):
    return unzip({name: data}, folder) / name


def zipped_by_hand(entries):
    """A zip from (name, method, payload, claimed size, CRC), which need not agree."""
    body = directory = b""
    for name, method, payload, size, crc in entries:
        numbers = ((20, 2), (0, 2), (method, 2), (0, 4), (crc, 4), (len(payload), 4), (size, 4))
        shared = _packed(*numbers, (len(name), 2), (0, 2))
        directory += b"PK\1\2\0\0" + shared + bytes(10) + _packed((len(body), 4)) + name.encode()
        body += b"PK\3\4" + shared + name.encode() + payload
    counts = _packed((len(entries), 2), (len(entries), 2), (len(directory), 4), (len(body), 4))
    return body + directory + b"PK\5\6" + bytes(4) + counts + bytes(2)


def _packed(*numbers):
    return b"".join(value.to_bytes(width, "little") for value, width in numbers)


def stored_entries(data=CLEAN):
    return [(name, 0, body, len(body), zlib.crc32(body)) for name, body in records(data).items()]


_CODES = {"float32": "F32", "bfloat16": "BF16", "int64": "I64", "float16": "F16", "uint16": "U16"}


def safetensors_parts(arrays=ARRAYS):
    header, data = {}, bytearray()
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape}
        header[name]["data_offsets"] = offsets
        data += array.tobytes()
    return header, bytes(data)


def safetensors_from(header, data):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def as_safetensors(arrays=ARRAYS):
    return safetensors_from(*safetensors_parts(arrays))


def sharded(suffix=".safetensors", arrays=ARRAYS, count=3):
    """The files of a model whose tensors are dealt out in turn among its shards."""
    shards = [f"model-{n + 1:05}-of-{count:05}{suffix}" for n in range(count)]
    places = {name: shards[n % count] for n, name in enumerate(arrays)}
    write = as_safetensors if suffix == ".safetensors" else saved
    files = {s: write({k: a for k, a in arrays.items() if places[k] == s}) for s in shards}
    index = {"metadata": {"total_size": 1}, "weight_map": places}
    return {**files, f"model{suffix}.index.json": json.dumps(index, indent=2).encode()}


def flipped(data, inside):
    """`data` with one bit changed in the middle of where `inside` lies in it."""
    at = data.index(inside) + len(inside) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def many_tensors(count):
    values = np.arange(count * 256, dtype=np.float32).reshape(count, 256)
    return {f"model.layers.{n}.weight": values[n] for n in range(count)}
