"""Reads that are made together give the values and the errors of reads that are made alone."""

import io
import os

import numpy as np
import pytest

import ptfmt
from ptfmt._io.source import FileSource
from ptfmt._io.threads import PIECE, SPAN
from ptfmt._storage.store import SMALL
from tests.support.archives import put, unzipped, zipped
from tests.support.arrays import same_bits
from tests.support.damage import flip, flipped
from tests.support.saving import saved, saved_at

SIZES = [*range(0, 48, 4), *[SMALL] * 9, SMALL + 4, 4, PIECE, PIECE + 4, 8, SPAN + 4, 12]


def floats(sizes):
    random = np.random.default_rng(0)
    return {f"t{n}": random.random(size // 4, np.float32) for n, size in enumerate(sizes)}


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_safetensors_of_every_size_and_order(tmp_path, dtype):
    arrays = floats(SIZES)
    arrays["turned"] = arrays["t21"][:600].reshape(20, 30).copy().T
    arrays["last"] = arrays["t3"] + 1
    source = saved_at(tmp_path / "in.pt", arrays)
    ptfmt.convert(source, tmp_path / "out.safetensors", dtype=dtype)
    data = (tmp_path / "out.safetensors").read_bytes()
    expected = b"".join(array.astype(dtype or "float32").tobytes() for array in arrays.values())
    assert data[8 + int.from_bytes(data[:8], "little") :] == expected


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("name", ["t9", "t12"])
@pytest.mark.parametrize("target", ["out.safetensors", "out.pt"])
def test_damage_in_a_conversion_names_its_tensor(tmp_path, target, name, dtype):
    arrays = floats([*[40] * 12, 3 * PIECE])
    source = saved_at(tmp_path / "in.pt", arrays)
    flip(source, arrays[name])
    with pytest.raises(ptfmt.CorruptError, match=f"tensor '{name}'.*CRC-32"):
        ptfmt.convert(source, tmp_path / target, dtype=dtype)
    assert os.listdir(tmp_path) == ["in.pt"]


@pytest.mark.parametrize("count", [3, 100])
def test_many_big_endian_tensors(count):
    arrays = floats([*[40] * count, SMALL + 4])
    records = unzipped(saved({name: array.byteswap() for name, array in arrays.items()}))
    data = zipped({n: b"big" if n.endswith("byteorder") else d for n, d in records.items()})
    found = ptfmt.load(data)
    assert all(same_bits(found[name], array) for name, array in arrays.items())
    with pytest.raises(ptfmt.CorruptError, match=r"tensor 't2'.*CRC-32"):
        ptfmt.load(flipped(data, arrays["t2"].byteswap().tobytes()))


@pytest.mark.parametrize("width", [3, 2048])
@pytest.mark.parametrize("kind", ["path", "member", "object"])
def test_columns(tmp_path, monkeypatch, kind, width):
    monkeypatch.setattr("ptfmt._storage.gather._MAX_ROWS", 16)
    matrix = np.arange(50 * 4000, dtype=np.float32).reshape(50, 4000)
    data = saved({"w": matrix})
    inputs = {
        "path": put(tmp_path, data),
        "member": put(tmp_path, zipped({"m.pt": data}), "runs.zip") / "m.pt",
        "object": io.BytesIO(data),
    }
    with ptfmt.open(inputs[kind]) as ck:
        for index in np.s_[:, 5 : 5 + width], np.s_[1::3, -width:]:
            assert same_bits(ck["w"][index], matrix[index])


@pytest.mark.parametrize("size", [2 * PIECE, 4 * PIECE, 4 * PIECE + 4])
def test_a_large_array_is_writable_and_outlasts_its_file(tmp_path, size):
    (array,) = floats([size]).values()
    path = saved_at(tmp_path / "in.pt", array)
    found = ptfmt.load(path)
    path.write_bytes(b"")
    found += 1
    assert same_bits(found, array + 1)


@pytest.mark.parametrize("size", [40, 15_000, 17_000])
def test_a_file_that_is_rewritten_during_a_load(tmp_path, size):
    arrays = floats([size, SMALL + 4])
    path = saved_at(tmp_path / "in.pt", arrays)
    other = saved({name: -array for name, array in arrays.items()}) + bytes(1)
    with pytest.raises(ptfmt.CorruptError):
        ptfmt.load(path, progress=lambda *_: path.write_bytes(other))


def test_rows_of_a_file_that_was_cut_short(tmp_path):
    path = put(tmp_path, bytes(1000))
    source = FileSource(os.open(path, os.O_RDONLY), "rows")
    os.truncate(path, 905)
    with pytest.raises(ptfmt.CorruptError, match="ends at byte 905"):
        source.read_rows(0, 100, np.empty((10, 10), np.uint8))
    source.close()


@pytest.mark.parametrize("size", [2**21, 2**22 - 1, 2**22, 2**22 + 1, 3 * 2**21])
def test_arrays_in_and_out_of_huge_pages_are_the_callers_own(tmp_path, size):
    values = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    ptfmt.save({"a": values, "b": values[::-1]}, tmp_path / "m.pt")
    loaded = ptfmt.load(tmp_path / "m.pt")
    loaded["a"] += 1
    assert np.array_equal(loaded["a"], values + 1) and np.array_equal(loaded["b"], values[::-1])
