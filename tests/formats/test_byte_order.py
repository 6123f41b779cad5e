"""Big-endian files, made here by swapping the storages of files that torch wrote."""

import pickle
import zipfile

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put, unzip, unzipped, zipped
from tests.support.arrays import same_bits
from tests.support.cases import VALID_CASES
from tests.support.damage import flipped
from tests.support.model import check
from tests.support.saving import saved

WIDTHS = {
    8: "float64 int64 uint64 complex128",
    4: "float32 int32 uint32 complex64",
    2: "float16 bfloat16 int16 uint16 complex32 bcomplex32 bits16",
    1: "int8 uint8 bool float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2 bits8",
}


def big_endian(data, width):
    members = unzipped(data)
    for name, payload in members.items():
        if "/data/" in name:
            members[name] = np.frombuffer(payload, f"u{width}").byteswap().tobytes()
        elif name.endswith("/byteorder"):
            members[name] = b"big"
    return members


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("name", "width"), [(n, w) for w in WIDTHS for n in WIDTHS[w].split()])
def test_every_dtype(name, width, mmap, tmp_path):
    little = (VALID_CASES / "dtypes" / f"{name}.pt").read_bytes()
    (top,) = {record.partition("/")[0] for record in unzipped(little)}
    with ptfmt.open(put(tmp_path, zipped(big_endian(little, width))), mmap=mmap) as ck:
        (tensor,) = ck.values()
        assert tensor.raw().tobytes() == unzipped(little)[f"{top}/data/0"]
        assert tensor.file_offset is None
        assert saved(ck.tree, name=top) == little


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "uint32", "complex64"])
@pytest.mark.parametrize("form", ["stored", "deflated", "unzipped"])
def test_slices_and_storages_larger_than_a_piece(dtype, form, tmp_path):
    arrays = {"w": np.arange(300_000).astype(dtype).reshape(600, 500)}
    members = big_endian(saved(arrays), 8 if dtype == "float64" else 4)
    method = zipfile.ZIP_DEFLATED if form == "deflated" else zipfile.ZIP_STORED
    path = (
        unzip(members, tmp_path) if form == "unzipped" else put(tmp_path, zipped(members, method))
    )
    check(path, arrays)
    with ptfmt.open(path, shared=True) as ck:
        assert same_bits(pickle.loads(pickle.dumps(ck["w"])).numpy(), arrays["w"])


def test_two_widths_on_one_untyped_storage():
    storage = ptfmt.Storage.from_array(np.arange(8, dtype=np.uint8), typed=False)
    shapes = {"uint16": 4, "uint32": 2}
    members = unzipped(
        saved({k: ptfmt.Tensor.from_storage(storage, k, n) for k, n in shapes.items()})
    )
    loaded = ptfmt.load(zipped({**members, "archive/byteorder": b"big"}))
    assert loaded["uint16"].tolist() == [0x0001, 0x0203, 0x0405, 0x0607]
    assert loaded["uint32"].tolist() == [0x00010203, 0x04050607]


def test_crcs_are_checked():
    array = np.arange(100, dtype=np.float32)
    data = flipped(zipped(big_endian(saved({"w": array}), 4)), array.byteswap().tobytes())
    with pytest.raises(ptfmt.CorruptError, match=r"tensor 'w'.*CRC"):
        ptfmt.load(data)
    with ptfmt.open(data) as ck, pytest.raises(ptfmt.CorruptError, match=r"tensor 'w'.*CRC"):
        saved(ck.tree)
    assert [problem.tensor for problem in ptfmt.verify(data).problems] == ["w"]
