"""`lazy.astype` against torch, for every pair of dtypes."""

import numpy as np
import pytest

from ptfmt import lazy
from tests.support.arrays import ML_NAMES, NUMPY_NAMES, numpy_dtype, random_array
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
