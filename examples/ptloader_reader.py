"""ptloader as a reader for the conformance kit, and a pattern for any reader that returns a tree.

    ptfmt conformance --reader 'python examples/ptloader_reader.py {}'

spec/cases.md defines the JSON. This needs only ptloader, not ptfmt.
"""

import json
import sys

import numpy as np
import ptloader


def describe(value):
    if value is None:
        return {"type": "none"}
    if isinstance(value, np.ndarray):
        data = value.astype(value.dtype.newbyteorder("<")).tobytes().hex()
        return {"type": "tensor", "dtype": value.dtype.name, "shape": value.shape, "data": data}
    if isinstance(value, dict):
        pairs = [[describe(key), describe(item)] for key, item in value.items()]
        return {"type": "dict", "items": pairs}
    kind = type(value).__name__
    if isinstance(value, list | tuple | set | frozenset):
        return {"type": kind, "items": [describe(item) for item in value]}
    if isinstance(value, bytes | bytearray):
        return {"type": kind, "data": value.hex()}
    if isinstance(value, str) and any("\ud800" <= letter <= "\udfff" for letter in value):
        return {"type": kind, "data": value.encode(errors="surrogatepass").hex()}
    return {"type": kind, "value": value if isinstance(value, bool | str) else repr(value)}


if __name__ == "__main__":
    try:
        tree = ptloader.load(sys.argv[1])
    except Exception as error:
        print(json.dumps({"refused": f"{type(error).__name__}: {error}"}))
        sys.exit(1)
    print(json.dumps({"version": 1, "value": describe(tree)}))
