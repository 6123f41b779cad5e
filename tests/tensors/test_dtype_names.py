"""A dtype goes by its usual names wherever one is taken, but in a pickle only by torch's."""

import json

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy

NAMES = {
    "bfloat16": ["bf16", "BF16", "torch.bfloat16", "ml_dtypes.bfloat16", "jnp.bfloat16"],
    "float16": ["fp16", "F16", "half", "torch.half", "np.float16", " Float16 "],
    "float32": ["fp32", "f32", "torch.float"],
    "float8_e4m3fn": ["fp8_e4m3", "F8_E4M3"],
    "int8": ["I8", "numpy.int8"],
    "uint8": ["U8"],
    "int64": ["long", "i64"],
    "complex64": ["torch.cfloat", "C64"],
}


@pytest.mark.parametrize("dtype, name", [(d, name) for d in NAMES for name in NAMES[d]])
def test_every_function_takes_a_usual_name(dtype, name):
    storage = ptfmt.Storage.empty(16, name)
    made = [
        ptfmt.empty((2,), name),
        ptfmt.Tensor.from_storage(storage, name, (2,)),
        ptfmt.WrapperTensor("mylib.Scaled", (2,), name),
        lazy.astype(np.ones(2), name),
        lazy.elementwise(np.abs, np.ones(2), dtype=name),
        lazy.from_function(np.ones, (2,), name),
    ]
    assert {tensor.torch_dtype for tensor in made} == {dtype}
    assert ptfmt.DType(name).name == storage.dtype.name == dtype


def test_the_commands_take_a_usual_name(cli, tmp_path):
    spec = {"tensors": {"w": {"shape": [2], "dtype": "bf16"}}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    cli("skeleton", "spec.json", "blank.pt")
    ptfmt.save({"w": np.ones(2)}, "wide.pt")
    cli("convert", "wide.pt", "narrow.pt", "--dtype", "bf16")
    for name in ["blank.pt", "narrow.pt"]:
        assert cli("ls", name, "--json").json[0]["dtype"] == "bfloat16"


@pytest.mark.parametrize("name", ["float", "np.int", "complex", "cfloat", "i8", "u8", float])
def test_a_name_that_libraries_read_differently_is_refused(name):
    with pytest.raises(ptfmt.UnsupportedError, match="give its width"):
        ptfmt.empty((2,), name)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(ptfmt.UnsupportedError, match="did you mean 'bfloat16'"):
        ptfmt.DType("bflaot16")


@pytest.mark.torch
def test_every_name_in_torch_means_what_torch_says(torch):
    for name, value in vars(torch).items():
        if isinstance(value, torch.dtype):
            assert repr(ptfmt.DType(f"torch.{name}")) == repr(value)


@pytest.mark.parametrize("name", ["bf16", "BF16", "Float16"])
def test_a_pickle_needs_torchs_own_name(name):
    pickled = b"\x80\x02ctorch\n%s\n." % name.encode()
    assert ptfmt.load(pickled.replace(name.encode(), b"float16")) is ptfmt.DType("float16")
    with pytest.raises(ptfmt.Error, match=name):
        ptfmt.load(pickled, weights_only=True)
