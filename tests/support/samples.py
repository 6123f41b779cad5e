"""One small file of every format, and all the project's files by format."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np

from .archives import tarred, unzipped, zipped
from .cases import CASES

FIXTURES = Path(__file__).with_name("fixtures")

STATE = {
    "w": np.arange(1, 7, dtype=np.float32).reshape(2, 3),
    "b": np.array([7, 8, 9], np.int16),
}
"""What torch was given for each of the fixtures."""


def fixture(name):
    return (FIXTURES / name).read_bytes()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def index_of(**weight_map):
    return json.dumps({"metadata": {}, "weight_map": weight_map}).encode()


MODEL = fixture("model.pt")
TAR = (CASES / "valid" / "containers" / "tar.pt").read_bytes()
DISTRIBUTED = {name: fixture(f"distributed/{name}") for name in (".metadata", "__0_0.distcp")}
SHARDED = {
    "model.index.json": index_of(w="1.safetensors", b="1.safetensors"),
    "1.safetensors": fixture("model.safetensors"),
}

SAMPLES = {
    "zip": MODEL,
    "deflate": zipped(unzipped(MODEL), zipfile.ZIP_DEFLATED),
    "zip_bzip2": zipped(unzipped(MODEL), zipfile.ZIP_BZIP2),
    "zip_lzma": zipped(unzipped(MODEL), zipfile.ZIP_LZMA),
    "gzip": gzip.compress(fixture("legacy.pt"), mtime=0),
    "bzip2": bz2.compress(fixture("legacy.pt")),
    "xz": lzma.compress(fixture("legacy.pt")),
    "outer_zip": zipped({"release/model.pt": MODEL}),
    "outer_tar": tarred({"release/model.pt": MODEL})[:3584],  # without the padding to 10 KiB
    "legacy": fixture("legacy.pt"),
    "tar": TAR[: len(TAR.rstrip(b"\0")) // 512 * 512 + 1536],
    "pickle": fixture("plain.pkl"),
    "torchscript": fixture("script.pt"),
    "pt2": fixture("export.pt2"),
    "distributed": zipped(DISTRIBUTED),
    "safetensors": fixture("model.safetensors"),
    "npz": zipped({f"{name}.npy": npy(array) for name, array in STATE.items()}),
    "sharded": zipped(SHARDED),
}

_SIGNATURES = {"zip": b"PK", "legacy": b"\x80\x02\x8a"}


def files_of(*formats):
    """The samples of these names, and the small conformance cases in these formats."""
    yield from (SAMPLES[name] for name in formats)
    signatures = tuple(_SIGNATURES[name] for name in formats if name in _SIGNATURES)
    for path in sorted(CASES.rglob("*.pt")) if signatures else ():
        if path.stat().st_size < 6000 and path.read_bytes().startswith(signatures):
            yield path.read_bytes()
