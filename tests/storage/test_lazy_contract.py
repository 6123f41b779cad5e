"""The contract of `test_contract.py`, for the stores of lazy tensors."""

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.support.arrays import same

from .test_contract import (
    CHECKED,
    ROW,
    SIZES,
    TENSOR_WAYS,
    UNCHECKED,
    KiB,
    MiB,
    damaged,
    save_a_pickled_copy,
    stored,
    values_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Each is (lazily, with numpy). The first leaves out the last row, where the damage is.
CALLS = {
    "index": (lambda t: lazy.index(t, np.s_[-2::-1, 1:]), lambda v: v[-2::-1, 1:]),
    "transpose": (lazy.transpose, np.transpose),
    "astype": (lambda t: lazy.astype(t, "float64"), lambda v: v.astype(np.float64)),
    "concatenate": (lambda t: lazy.concatenate([t, t], 1), lambda v: np.concatenate([v, v], 1)),
    "chain": (
        lambda t: lazy.reshape(lazy.elementwise(np.negative, lazy.transpose(t)), -1),
        lambda v: -v.T.reshape(-1),
    ),
}
WAYS = [*TENSOR_WAYS, save_a_pickled_copy]


def assert_contract(store, call, nbytes, ways, folder):
    values, (make, expected) = values_of(nbytes), CALLS[call]
    contents = (CHECKED | UNCHECKED)[store](values)
    with ptfmt.open(stored(contents, folder), shared=True) as checkpoint:
        for way in ways:
            assert same(way(make(checkpoint["w"]), folder), expected(values)), way.__name__
    if store in CHECKED:
        folder = folder / "damaged"
        with ptfmt.open(stored(damaged(contents, values), folder), shared=True) as checkpoint:
            for way in ways:
                with pytest.raises(ptfmt.CorruptError, match="CRC"):
                    way(make(checkpoint["w"]), folder)
                assert not list(folder.glob("out.*")), way.__name__


@pytest.mark.parametrize("nbytes", [128 * KiB, 1 * MiB + ROW])
@pytest.mark.parametrize("call", CALLS)
def test_every_way_out(call, nbytes, tmp_path):
    assert_contract("pt", call, nbytes, WAYS, tmp_path)


@pytest.mark.parametrize("nbytes", SIZES)
def test_every_size(nbytes, tmp_path):
    assert_contract("pt", "chain", nbytes, WAYS[:1], tmp_path)


@pytest.mark.parametrize("store", CHECKED | UNCHECKED)
def test_every_store_as_an_operand(store, tmp_path, monkeypatch):
    monkeypatch.setattr("ptfmt._lazy.store.CHUNK", 1 << 14)  # The operand is then read as tiles.
    assert_contract(store, "chain", 1 * MiB + ROW, WAYS[:1], tmp_path)


@pytest.mark.parametrize("call", CALLS)
def test_any_range_of_bytes(call, tmp_path):
    values, (make, expected) = values_of(128 * KiB), CALLS[call]
    wanted, generator = expected(values).tobytes(), np.random.default_rng(0)
    with ptfmt.open(stored(CHECKED["pt"](values), tmp_path)) as checkpoint:
        octets = ptfmt.Tensor.from_storage(make(checkpoint["w"]).storage, "uint8", len(wanted))
        for _ in range(10):
            start, stop = sorted(generator.integers(0, len(wanted), 2))
            assert octets[start:stop].tobytes() == wanted[start:stop]
