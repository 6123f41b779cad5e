"""A small reader of dense tensors, with faults to order: `toy_reader.py FILE [FAULT]`.

It follows spec/ and shares no code with ptfmt. A fault names the one thing that it overlooks.
"""

import collections
import io
import itertools
import json
import pickle
import sys
import zipfile

# Storage class: the dtype and its width.
DTYPES = {
    "FloatStorage": ("float32", 4),
    "DoubleStorage": ("float64", 8),
    "LongStorage": ("int64", 8),
    "ShortStorage": ("int16", 2),
}


class Tensor:
    def __init__(self, **node):
        self.node = {"type": "tensor", **node}


class Reader(pickle.Unpickler):
    def __init__(self, path, fault):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            self.records = {name.partition("/")[2]: archive.read(name) for name in names}
        self.fault = fault
        super().__init__(io.BytesIO(self.records["data.pkl"]))

    def find_class(self, module, name):
        known = {"_rebuild_tensor_v2": self.tensor, "OrderedDict": collections.OrderedDict}
        return (known | DTYPES)[name]

    def persistent_load(self, identifier):
        _, (dtype, width), key, _, _ = identifier
        data = self.records[f"data/{key}"]
        elements = [data[start : start + width] for start in range(0, len(data), width)]
        if self.records["byteorder"] == b"big" and self.fault != "byte_order":
            elements = [element[::-1] for element in elements]
        return dtype, elements

    def tensor(self, storage, offset, size, stride, requires_grad, hooks, flags=()):
        dtype, elements = storage
        values = []
        for count, index in enumerate(itertools.product(*map(range, size))):
            step = count if self.fault == "strides" else sum(map(int.__mul__, index, stride))
            values.append(elements[step + (0 if self.fault == "offset" else offset)])
        if "neg" in flags and self.fault != "neg":
            if not dtype.startswith("float"):
                raise NotImplementedError("negated integers")
            values = [value[:-1] + bytes([value[-1] ^ 0x80]) for value in values]
        return Tensor(dtype=dtype, shape=list(size), data=b"".join(values).hex())


def describe(value):
    if isinstance(value, str):
        return {"type": "str", "value": value}
    if isinstance(value, dict):
        return {"type": "dict", "items": [list(map(describe, item)) for item in value.items()]}
    return value.node


def read(path, fault=None):
    return describe(Reader(path, fault).load())


if __name__ == "__main__":
    print(json.dumps({"version": 1, "value": read(*sys.argv[1:])}))  # An exception exits with 1.
