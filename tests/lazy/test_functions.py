"""Each lazy function by itself, against numpy."""

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
B = np.linspace(-1, 1, 4, dtype=np.float32)

CALLS = {
    "index": (lambda a, b: lazy.index(a, np.s_[1, ::-1, None, 1::2]), A[1, ::-1, None, 1::2]),
    "element": (lambda a, b: lazy.index(a, (1, 2, 3)), A[1, 2, 3]),
    "nothing": (lambda a, b: lazy.index(a, np.s_[:, 3:]), A[:, 3:]),
    "transpose": (lambda a, b: lazy.transpose(a), A.T),
    "axes": (lambda a, b: lazy.transpose(a, (1, -1, 0)), A.transpose(1, 2, 0)),
    "reshape": (lambda a, b: lazy.reshape(lazy.transpose(a), (-1, 8)), A.T.reshape(3, 8)),
    "astype": (lambda a, b: lazy.astype(a, "int16"), A.astype(np.int16)),
    "concatenate": (lambda a, b: lazy.concatenate([a, a], -1), np.concatenate([A, A], -1)),
    "elementwise": (lambda a, b: lazy.elementwise(np.add, a, b), A + B),
    "number": (lambda a, b: lazy.elementwise(np.greater, 3, a), A < 3),
    "function": (lambda a, b: lazy.from_function(A.__getitem__, A.shape, "float32"), A),
    "array": (lambda a, b: lazy.from_array(A.T), A.T),
}


@pytest.fixture
def ck(tmp_path):
    ptfmt.save({"a": A, "b": B}, tmp_path / "source.pt")
    with ptfmt.open(tmp_path / "source.pt") as checkpoint:
        yield checkpoint


@pytest.mark.parametrize("name", CALLS)
def test_the_values_are_numpys(ck, tmp_path, name):
    make, expected = CALLS[name]
    t = make(ck["a"], ck["b"])
    assert type(t) is ptfmt.Tensor
    np.testing.assert_array_equal(t.numpy(), expected, strict=True)
    ptfmt.save({"t": t}, tmp_path / "out.pt")
    np.testing.assert_array_equal(ptfmt.load(tmp_path / "out.pt")["t"], expected, strict=True)
