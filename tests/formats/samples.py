"""The small files in reported/, which are like those that people have trouble with.

The model in most of them is `fc = Linear(3, 2)` and `bn = BatchNorm1d(2)`.
"""

from pathlib import Path

import ptfmt
from tests.support.archives import untarred, unzip, zipped
from tests.support.pickles import dumps

FILES = Path(__file__).parent / "reported"
NORM = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
MODEL = ["fc.weight", "fc.bias", *(f"bn.{name}" for name in NORM)]


def unpack_folders(folder):
    """The samples that are folders, and the whole files to compare them with."""
    return unzip(untarred((FILES / "folders.tar.xz").read_bytes()), folder)


def names(f):
    with ptfmt.open(f) as checkpoint:
        return list(checkpoint)


def archive(value, data):
    return zipped({"m/data.pkl": dumps(value), "m/version": b"3\n", "m/data/0": data})
