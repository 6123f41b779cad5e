"""`==` and `!=` compare values, and a tensor is hashed by its identity, as in torch."""

import numpy as np
import pytest

import ptfmt
from tests.support.saving import saved, torch_saved

VALUES = np.array([[0, 1, np.nan], [1, 1, 2]], np.float32)


@pytest.fixture
def checkpoint():
    return ptfmt.open(saved({"x": VALUES, "y": VALUES[::-1].copy(), "step": np.array(7)}))


@pytest.mark.parametrize("other", [1, 2.0, True, np.float64(1), [0, 1, 2], VALUES[0], VALUES])
def test_values_are_compared_from_either_side(checkpoint, other):
    tensor = checkpoint["x"]
    for found in tensor == other, other == tensor:
        assert found.tolist() == np.equal(VALUES, other).tolist()
    for found in tensor != other, other != tensor:
        assert found.tolist() == np.not_equal(VALUES, other).tolist()


def test_tensors_are_compared_with_tensors(checkpoint):
    x, y = checkpoint["x"], checkpoint["y"]
    assert (x != x).tolist() == [[False, False, True], [False, False, False]]
    assert (x == y).tolist() == [[False, True, False], [False, True, False]]
    assert checkpoint["step"] == 7 and not checkpoint["step"] != 7  # noqa: SIM202


def test_what_is_no_array_is_unequal_and_keys_go_by_identity():
    blank, twin = ptfmt.empty(3, "float32"), ptfmt.empty(3, "float32")
    assert blank not in (None, "x", {}, object())
    assert len({blank, twin, blank}) == 2 and {blank: 1, twin: 2}[twin] == 2
    with pytest.raises(ptfmt.NoDataError):
        _ = blank == 0


def test_comparing_checkpoints_reads_no_tensor(checkpoint):
    other = ptfmt.open(saved(checkpoint.tree))
    assert checkpoint != other and [other, checkpoint].index(checkpoint) == 1
    assert checkpoint == dict(checkpoint)


def test_a_kind_that_is_no_array_says_what_to_compare():
    nested = ptfmt.NestedTensor.from_arrays([np.ones(2), np.ones(3)])
    with pytest.raises(ptfmt.UnsupportedError, match="unbind"):
        _ = nested == 1
    with pytest.raises(ptfmt.UnsupportedError, match="attrs"):
        _ = ptfmt.WrapperTensor("a.B", (2,), "float32") != 1


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_with_values_agrees_with_torch():
    import torch

    dense = torch.tensor([[0.0, 1.0], [1.5, 0.0]])
    kinds = {
        "bfloat16": dense.bfloat16(),
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
    }
    with ptfmt.open(torch_saved(torch, kinds)) as checkpoint:
        for tensor in checkpoint.values():
            assert (tensor == 1.5).tolist() == (dense == 1.5).tolist()
            assert (tensor != dense.T).tolist() == (dense != dense.T).tolist()
            assert (tensor == checkpoint["coo"]).all()
