"""Reading safetensors."""

import json

import numpy as np
import pytest

import ptfmt
from tests.support.archives import put
from tests.support.arrays import random_array
from tests.support.model import ARRAYS, check
from tests.support.safetensors_files import as_safetensors, safetensors_from, safetensors_parts
from tests.support.streams import CountingFile


def test_values_and_metadata(tmp_path):
    header, data = safetensors_parts(ARRAYS)
    whole = safetensors_from({"__metadata__": {"format": "pt"}, **header}, data)
    check(put(tmp_path, whole))
    with ptfmt.open(file := CountingFile(whole)) as ck:
        assert (ck.format, ck.details) == ("safetensors", {"metadata": {"format": "pt"}})
        assert file.bytes_read < 2048
        assert ck["codes"].file_offset == whole.index(ARRAYS["codes"].tobytes())


@pytest.mark.parametrize("start", [b"\x80\2", b"\x1f\x8b\x08", b"{\2", b"\x08\3\x12"])
def test_a_length_that_looks_like_another_signature(start):
    header, data = safetensors_parts(ARRAYS)
    length = int.from_bytes(start, "little")
    whole = length.to_bytes(8, "little") + json.dumps(header).encode().ljust(length) + data
    assert list(ptfmt.load(whole)) == list(ARRAYS)


def test_no_tensors():
    assert ptfmt.load(safetensors_from({}, b"")) == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [48020, 48080]}, "overlaps"),
        ({"data_offsets": [48024, 48084]}, "gap of 2 bytes"),
        ({"data_offsets": [48022, 48081]}, "take 60 bytes"),
        ({"data_offsets": [-60, 0]}, "not an integer of 0 or more"),
        ({"data_offsets": [0]}, "offsets are"),
        ({"shape": [5, 6.0]}, "not an integer"),
        ({"shape": [True, 30]}, "not an integer"),
        ({"shape": [2**62, 2**62, 0]}, "too large"),
        ({"shape": None}, "not a sequence"),
        ({"dtype": ["U16"]}, "no dtype"),
        ({"dtype": "F6_E2M3"}, "torch has no dtype"),
        ({"dtype": "F4", "shape": [40, 3]}, "pairs"),
    ],
)
def test_a_bad_entry(change, message):
    header, data = safetensors_parts(ARRAYS)
    header["codes"].update(change)
    with pytest.raises(ptfmt.Error, match=f"tensor 'codes'.*{message}"):
        ptfmt.open(safetensors_from(header, data))


def test_a_bad_file():
    whole, (header, data) = as_safetensors(ARRAYS), safetensors_parts(ARRAYS)
    faults = {
        rf"has 24,000 bytes .* of {len(whole):,} bytes .*\(49%\)": whole[:24000],
        "has 100 bytes of at least": whole[:100],
        "3 stray bytes": whole + b"abc",
        "gives 'codes' twice": whole.replace(b'"nothing"', b'"codes"  '),
        "not UTF-8": whole.replace(b"nothing", b"nothin\xff"),
        "table of strings": safetensors_from({"__metadata__": {"a": 1}, **header}, data),
    }
    for message, bad in faults.items():
        with pytest.raises(ptfmt.CorruptError, match=message):
            ptfmt.open(bad)


@pytest.mark.torch
@pytest.mark.needs("safetensors")
def test_every_dtype_that_the_library_writes(torch):
    from safetensors.torch import save

    names = """float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8
    bool complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""
    octets = random_array((3, 16), "bool").view(np.uint8)
    state = {n: torch.from_numpy(octets.copy()).view(getattr(torch, n)) for n in names.split()}
    with ptfmt.open(save(state)) as ck:
        for name, tensor in state.items():
            assert (ck[name].torch_dtype, ck[name].shape) == (name, tuple(tensor.shape))
            assert ck[name].raw().tobytes() == octets.tobytes()
