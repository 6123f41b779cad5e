"""`lazy.astype` against torch, for every pair of dtypes."""

import platform

import numpy as np
import pytest

from ptfmt import UnsupportedError, lazy
from tests.support.arrays import ML_NAMES, NUMPY_NAMES, numpy_dtype, random_array, same_bits
from tests.support.saving import to_torch

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),
]
NAMES = NUMPY_NAMES + ML_NAMES


def samples(name):
    """Arbitrary bits, and the numbers around each power of two."""
    powers = 2.0 ** np.arange(-2, 66)
    edges = np.concatenate([powers, powers * 1.5, powers - 1, powers + 0.5, [0, np.inf, np.nan]])
    noise = random_array((1024,), name)
    if name == "complex32":
        return noise
    with np.errstate(all="ignore"):
        return np.concatenate([noise, np.concatenate([edges, -edges]).astype(numpy_dtype(name))])


def is_defined(values, target):
    """For other floats, torch's integer depends on the processor. It wraps those for uint8."""
    bounds = np.iinfo("int64" if target == "uint8" else target)
    return (np.trunc(values) >= bounds.min) & (values < float(bounds.max + 1))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the results are x86's")
@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float16", "complex64"])
def test_floats_that_do_not_fit_uint32(torch, source):
    edges = [np.nan, np.inf, 0.5, 7, 2.0**31, 3e9, 2.0**32, 5e9, 1e18, 1e19, 1e30, 2.0**31 + 256]
    with np.errstate(all="ignore"):
        values = np.resize([*edges, *np.negative(edges)], 192).astype(numpy_dtype(source))
    expected = to_torch(torch, values).to(torch.uint32)
    found = lazy.astype(values, "uint32").numpy()
    assert found[:96].tolist() == expected[:96].tolist()  # torch's last few differ from its first.


@pytest.mark.parametrize("name", NAMES)
def test_from_a_torch_tensor(torch, name):
    values = random_array((4, 6), name)
    found = lazy.from_array(to_torch(torch, values).T[::2])
    assert same_bits(found.numpy(), values.T[::2])
    assert same_bits(found[1:, ::3], values.T[::2][1:, ::3])


def test_from_a_torch_parameter_scalar_or_conjugate(torch):
    parameter = torch.nn.Parameter(torch.tensor([1.5, -2], dtype=torch.bfloat16))
    for t in parameter, parameter[0], torch.tensor([1 + 2j]).conj(), torch.empty(0, 3):
        assert lazy.from_array(t).numpy().tolist() == t.tolist()


def test_a_torch_tensor_without_dense_values_is_refused_when_made(torch):
    sparse, meta = torch.eye(3).to_sparse(), torch.empty(3, device="meta")
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    quantized = torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8)
    for t in sparse, meta, nested, quantized:
        with pytest.raises(UnsupportedError):
            lazy.from_array(t)


@pytest.mark.parametrize("source", NAMES)
def test_every_cast_is_torchs(torch, source):
    values = samples(source)
    for target in NAMES:
        expected = to_torch(torch, values).to(getattr(torch, target))
        found = to_torch(torch, lazy.astype(values, target).numpy())
        if expected.is_complex():
            expected, found = (torch.view_as_real(t).reshape(-1) for t in (expected, found))
        bits = [t.view(torch.uint8).reshape(len(t), -1).numpy() for t in (expected, found)]
        differ = (bits[0] != bits[1]).any(axis=1)
        if expected.is_floating_point():  # A NaN's payload differs between torch's own kernels.
            differ &= ~(expected.double().isnan() & found.double().isnan()).numpy()
        elif "int" in target and "int" not in source:
            differ &= is_defined(to_torch(torch, values).to(torch.float64).numpy(), target)
        at = np.flatnonzero(differ)[:4]
        assert not differ.any(), (
            target,
            values[at * len(values) // len(differ)],
            expected[at],
            found[at],
        )
