"""Writing and reading safetensors as the format's README describes. Nothing here uses ptfmt."""

import json
from pathlib import Path

_CODES = {
    "uint8": "U8",
    "float32": "F32",
    "bfloat16": "BF16",
    "int64": "I64",
    "float16": "F16",
    "uint16": "U16",
}


def safetensors_parts(arrays):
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


def as_safetensors(arrays):
    return safetensors_from(*safetensors_parts(arrays))


def read_safetensors(path):
    """The metadata, and (dtype, shape, bytes) by name, read as the format's README describes."""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), data[start:]
    metadata = header.pop("__metadata__")
    found = {
        name: (entry["dtype"], entry["shape"], body[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }
    assert start % 8 == 0 and sum(len(entry[2]) for entry in found.values()) == len(body)
    return metadata, found
