"""The stages at which 0.2.0 could leave a journal of version 1. It wrote 0.2.0/journals/ with:

PYTHONPATH=path/to/release python -P tests/released/journals.py
"""

import contextlib
import os
from pathlib import Path
from unittest import mock

import numpy as np

import ptfmt

FOLDER = Path(__file__).parent / "0.2.0" / "journals"
W = np.arange(1, 49, dtype=np.float32).reshape(6, 8)
B = np.arange(7, 12)


def model(matrix=W, bias=B):
    storage = ptfmt.Storage.from_array(matrix)
    left, right = (
        ptfmt.Tensor.from_storage(storage, "float32", (6, 4), (8, 1), start) for start in (0, 4)
    )
    return {"left": left, "right": right, "bias": bias, "kept": B + 1}


def stopped(action, *arguments, writes):
    """Run `action` until it has written to the checkpoint so many times."""
    real, done = os.pwrite, []

    def write(descriptor, data, offset):
        if os.path.samestat(os.fstat(descriptor), arguments[0].stat()):
            done.append(offset)
        if len(done) > writes:
            raise KeyboardInterrupt
        return real(descriptor, data, offset)

    with mock.patch("os.pwrite", write), contextlib.suppress(KeyboardInterrupt):
        action(*arguments)


def main():
    FOLDER.mkdir()
    for stage in "unsealing", "patching", "sealing":
        ptfmt.save(model(), path := FOLDER / f"{stage}.pt", name="model")
        stopped(ptfmt.unseal, path, ["left", "bias"], writes=1 if stage == "unsealing" else 9)
        if stage == "unsealing":
            continue
        with ptfmt.open(path, "r+") as ck:
            ck["left"][:4] = 9
            ck.flush()
            ck["left"][2:4], ck["left"][:2] = -W[2:4, :4], -W[:2, :4]
            ck["bias"][:2] = 0
            if stage == "sealing":
                ck["left"][4:], ck["bias"][2:] = -W[4:, :4], 0
        if stage == "sealing":
            stopped(ptfmt.finalize, path, writes=5)


if __name__ == "__main__":
    main()
