import io
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt import QuantizedTensor
from tests.support.arrays import ramp, repeated, same_bits
from tests.support.cases import case, case_id, cases
from tests.support.marks import wide_addresses
from tests.support.saving import saved, torch_loaded, torch_saved
from tests.support.tensors import array_of, both_ways, described_x

INT8, UINT8 = ramp(2, 3, dtype="int8"), ramp(2, 3, dtype="uint8")


@pytest.mark.parametrize(
    "path", [path for path in cases("quantized") if path.stem != "state_dict"], ids=case_id
)
def test_integers_and_values_are_torchs(path):
    node = described_x(path)
    for quantized in chain(both_ways(path), both_ways(saved(ptfmt.load(path)))):
        assert (quantized.torch_dtype, list(quantized.shape)) == (node["dtype"], node["shape"])
        assert same_bits(quantized.int_repr(), array_of(node["integers"]))
        assert same_bits(quantized.dequantize(), array_of(node["details"]["dequantized"]))


def test_attributes():
    whole = ptfmt.load(case("quantized/quint8"))["x"]
    assert (whole.qscheme, whole.axis) == ("per_tensor_affine", None)
    assert repr(whole) == "<QuantizedTensor quint8 (2, 3), scale 0.25, zero point 13>"
    with pytest.raises(ptfmt.UnsupportedError, match="dequantize"):
        whole.dtype  # noqa: B018
    channels = ptfmt.load(case("quantized/qint8_per_channel"))["x"]
    assert (channels.qscheme, channels.axis) == ("per_channel_affine", 1)
    assert channels.scale.tolist() == [0.5, 0.25, 0.125]
    assert channels.zero_point.tolist() == [1, 20, 3]
    floats = ptfmt.load(case("quantized/per_channel_float"))["x"]
    assert floats.qscheme == "per_channel_affine_float_qparams"


def test_packing_is_low_bits_first_and_runs_across_rows():
    packed = QuantizedTensor(UINT8, 1.0, 0, dtype="quint4x2")
    assert packed.stored.tolist() == [0x21, 0x43, 0x65, 0]
    assert same_bits(packed.int_repr(), UINT8)


def test_float4_pairs_unpack_low_half_first():
    storage = ptfmt.Storage.from_array(np.array([0x21, 0xF7], np.uint8), typed=False)
    pairs = ptfmt.Tensor.from_storage(storage, "float4_e2m1fn_x2", (2, 1))
    assert ptfmt.load(saved(pairs)).unpack().astype(float).tolist() == [[0.5, 1], [6, -6]]


@pytest.mark.parametrize(
    ("arguments", "dtype", "cause"),
    [
        ((ramp(2), 1.0, 0), None, "must be int8, uint8 or int32"),
        ((INT8, 1.0, 0), "quint8", "can make 'qint8'"),
        ((INT8, 1.0, 0.5), None, "zero_point an integer"),
        ((INT8, [1.0, 1.0], [0, 0]), None, "without an axis"),
        ((INT8, 1.0, 128), None, "zero point 128"),
        ((INT8, 1.0, 2**70), None, "64-bit"),
        ((UINT8, 1.0, 16), "quint4x2", "zero point 16"),
        ((UINT8, 1.0, 0), "quint2x4", "integer 6"),
        ((UINT8, [1, 1], [0, -1], 0), None, "zero point -1"),
        ((INT8, [1, 1], [0, 0], 2), None, "the axis is 2"),
        ((INT8, [1, 1], [0, 0], 1), None, "scale has the shape"),
        ((INT8, [1, 1], [0], 0), None, "zero_point has the shape"),
        ((INT8, [1j, 1], [0, 0], 0), None, "real numbers"),
        ((INT8, ptfmt.tensor(ramp(2)), [0, 0], 0), None, "float32 and int64"),
        ((UINT8, [1, 1], [0, 0], 0), "quint4x2", "float zero points"),
        ((ramp(1, dtype="int32"), [1], [0.5], 0), None, "integer zero points"),
    ],
)
def test_constructor_refuses(arguments, dtype, cause):
    with pytest.raises(ptfmt.Error, match=cause):
        QuantizedTensor(*arguments, dtype=dtype)


@wide_addresses
def test_dequantizing_is_bounded():
    endless = ptfmt.load(saved(QuantizedTensor(repeated(1, 2**40, dtype="int8"), 1.0, 0)))
    with pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
        endless.dequantize()


@pytest.mark.parametrize("wrap", [np.asarray, ptfmt.tensor])
@pytest.mark.parametrize("step", [1, -1])
def test_one_array_saved_both_plain_and_quantized(wrap, step):
    """Under one key, torch would give both the dtype of the first."""
    integers = ramp(2, 3, dtype="int8")
    both = [integers, QuantizedTensor(wrap(integers), 0.5, 0)][::step]
    plain, quantized = ptfmt.load(saved(both))[::step]
    assert same_bits(plain, INT8)
    assert same_bits(quantized.dequantize(), ramp(2, 3) / 2)


def test_tied_weights_stay_tied():
    first, second = ptfmt.load(saved([QuantizedTensor(INT8, 0.5, 0) for _ in range(2)]))
    assert np.shares_memory(first.stored, second.stored)


@pytest.mark.torch
@given(
    name=st.sampled_from(["int8", "uint8", "int32"]),
    shape=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    scheme=st.sampled_from(["tensor", "channel", "floats"]),
    seed=st.integers(0, 99),
)
def test_against_torch_bit_for_bit(torch, name, shape, scheme, seed):
    rng = np.random.default_rng(seed)
    integers = rng.integers(np.iinfo(name).min, np.iinfo(name).max, shape, name, endpoint=True)
    if scheme == "tensor":
        parameters = rng.random(), int(rng.integers(100))
        theirs = torch._make_per_tensor_quantized_tensor(torch.from_numpy(integers), *parameters)
    else:
        axis = seed % len(shape)
        vectors = rng.random(shape[axis]), rng.integers(0, 100, shape[axis])
        if scheme == "floats" and name != "int32":  # that pair crashes torch
            vectors = vectors[0].astype("f4"), vectors[1].astype("f4") / 3
        parameters = *vectors, axis
        tensors = map(torch.from_numpy, (integers, *vectors))
        theirs = torch._make_per_channel_quantized_tensor(*tensors, axis)
    ours = QuantizedTensor(integers, *parameters)
    assert saved(ours) == torch_saved(torch, theirs)
    assert same_bits(ours.dequantize(), theirs.dequantize().numpy())


@pytest.mark.torch
@pytest.mark.parametrize(("dtype", "levels"), [("quint4x2", 16), ("quint2x4", 4)])
@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 8), (4, 1)])
@pytest.mark.parametrize("per_channel", [False, True])
def test_sub_byte_against_torch(torch, dtype, levels, shape, per_channel):
    rng = np.random.default_rng(0)
    integers = rng.integers(0, levels, shape, np.uint8)
    vectors = rng.random((2, shape[-1]), np.float32)
    parameters = (*vectors, -1) if per_channel else (0.3, 2)
    ours = QuantizedTensor(integers, *parameters, dtype=dtype)
    theirs = torch_loaded(torch, ours)
    assert same_bits(ours.dequantize(), theirs.dequantize().numpy())
    made = torch.quantize_per_tensor(torch.from_numpy(integers).float(), 1, 0, theirs.dtype)
    assert made.untyped_storage().nbytes() == ours.stored.nbytes
    assert same_bits(ptfmt.load(torch_saved(torch, made)).int_repr(), integers)


@pytest.mark.torch
def test_a_slice_of_packed_values_is_refused(torch):
    """torch takes its offset as bytes, and so reads other values than were sliced."""
    whole = torch.quantize_per_tensor(torch.from_numpy(ramp(3, 4)), 1, 0, torch.quint4x2)
    data = torch_saved(torch, {"x": whole[1:2]})
    assert torch.load(io.BytesIO(data))["x"].dequantize().tolist() != [[5, 6, 7, 8]]
    with pytest.raises(ptfmt.UnsupportedError, match=r"tensor 'x'.*slice"):
        ptfmt.load(data)


@pytest.mark.torch
def test_any_array_layout_reaches_torch(torch):
    for integers in (INT8.T, INT8[::-1, ::2], ramp(2, 3, dtype=">i4")):
        theirs = torch_loaded(torch, QuantizedTensor(integers, 0.5, 1, parameter=True))
        assert isinstance(theirs, torch.nn.Parameter)
        assert theirs.int_repr().tolist() == integers.tolist()
