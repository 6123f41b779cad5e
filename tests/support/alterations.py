"""Small changes to the pickles of valid cases. A live torch confirms which ones it takes."""

import zipfile

from .archives import with_pickle
from .conformance import BY_NAME

_V2 = b"torch._utils\n_rebuild_tensor_v2\n"

WRONG_ARGUMENTS = [
    ("marks/attribute", b"X\4\0\0\0note", b"K\7"),
    ("marks/attribute", b"torch\nTensor\n", b"torch\nSize\n"),
    ("views/conj", b"X\4\0\0\0conj", b"K\7"),
    ("values/bytes", b"X\6\0\0\0latin1", b"N"),
    ("values/bytes", b"latin1", b"latinx"),
    ("values/devices", b"X\3\0\0\0cpu", b"N"),
    ("values/devices", b"cpu", b"gpu"),
    ("values/set", b"__builtin__\nset\n", b"__builtin__\ncomplex\n"),
    ("quantized/quint8", b"K\r", b"N"),
    ("quantized/quint8", b"\x89", b"\x88"),
    ("dense/vector", b")R", b"K\1\x85R"),
    ("dense/vector", b"QK\0", b"Q\x89"),
    ("dense/vector", _V2, b"torch\nper_tensor_affine\n"),
    ("dense/vector", _V2, b"torch\nFloatTensor\n"),
    ("dense/vector", _V2, b"torch.nn.parameter\nParameter\n"),
    ("dense/vector", _V2, b"torch._utils\n_rebuild_wrapper_subclass\n"),
]
ODD_ARGUMENTS = [
    ("dense/vector", b")R", b"}R"),
    ("dense/vector", b")R", b"]R"),
    ("dense/vector", b")R", b"]\x85R"),
    ("values/bytes", b"X\6\0\0\0latin1", b"X\5\0\0\0UTF-8"),
]


def altered(name, old, new):
    path = BY_NAME[f"valid/{name}"].path
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read("archive/data.pkl")
    assert old in pickled
    return with_pickle(pickled.replace(old, new), path)
