"""ztensor as a reader for the conformance kit, and a pattern for any reader that lists tensors.

    ptfmt conformance --reader 'python examples/ztensor_reader.py {}'

spec/cases.md defines the JSON. This needs only ztensor, not ptfmt.
"""

import json
import sys

import ztensor

KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


def describe(tensor):
    kind = tensor.dtype.rstrip("0123456789")
    dtype = tensor.logical or KINDS[kind] + tensor.dtype.removeprefix(kind)
    return {"type": "tensor", "dtype": dtype, "shape": tensor.shape, "data": tensor.tobytes().hex()}


if __name__ == "__main__":
    try:
        with ztensor.open(sys.argv[1]) as source:
            items = [[name, describe(tensor)] for name, tensor in source.items()]
    except (ValueError, OSError) as error:
        print(json.dumps({"refused": f"{type(error).__name__}: {error}"}))
        sys.exit(1)
    print(json.dumps({"version": 1, "value": {"type": "tensors", "items": items}}))
