"""Skeletons that are made from torch's tensors and filled with them, in one process."""

import numpy as np
import pytest

import ptfmt
from ptfmt._filling import assignment
from tests.support.saving import torch_saved

from .tensors import dense_dtypes, quantized_tensors, random_tensor, sparse_tensors, tied_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "archive.pt"


def fill_and_seal(path, state):
    with ptfmt.open(path, "r+") as ck:
        for name, value in state.items():
            ck[name] = value
    ptfmt.finalize(path)
    return path.read_bytes()


@pytest.mark.torch
@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_meta_and_fake_tensors_are_reserved(torch, path, kind, keep_vars):
    with torch.device("meta") if kind == "meta" else torch._subclasses.FakeTensorMode():
        blank = tied_model(torch).state_dict(keep_vars=keep_vars)
        ptfmt.create(blank, path)
    with ptfmt.open(path) as ck:
        assert ck.missing() == list(blank)
    state = tied_model(torch).state_dict(keep_vars=keep_vars)
    assert fill_and_seal(path, state) == torch_saved(torch, state)


@pytest.mark.torch
def test_every_dtype(torch, path):
    state = {str(dtype): random_tensor(torch, (3, 2), dtype) for dtype in dense_dtypes(torch)}
    ptfmt.create({name: ptfmt.empty(t.shape, t.dtype) for name, t in state.items()}, path)
    assert fill_and_seal(path, state) == torch_saved(torch, state)


@pytest.mark.torch
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("limit", [64, 2**20])
def test_views_signs_and_single_numbers(torch, path, monkeypatch, device, limit):
    class Tagged(torch.Tensor):
        pass

    grid = torch.complex(torch.randn(6, 8), torch.randn(6, 8))
    values = [grid.t()[1:7, :4], grid.conj()[:, ::2], grid._neg_view()[:, 4:], grid[2, 3]]
    values += [grid[0, :4].expand(6, 4), grid[:, :4].clone().requires_grad_() * 2]
    values += [grid[:, 1:5].as_subclass(Tagged)]
    ptfmt.create(torch.empty(len(values), 6, 4, dtype=grid.dtype, device="meta"), path)
    with monkeypatch.context() as patch, ptfmt.open(path, "r+") as ck:
        patch.setattr(torch.serialization, "location_tag", lambda storage: device)
        patch.setattr(torch.Tensor, "is_cpu", device == "cpu")
        patch.setattr(assignment, "_MAX_READ", limit)
        for number, value in enumerate(values):
            ck[""][number] = value
    ptfmt.finalize(path)
    assert torch.equal(torch.load(path), torch.stack([value.expand(6, 4) for value in values]))


@pytest.mark.torch
def test_sparse_and_quantized(torch, path):
    sparse, quantized = sparse_tensors(torch), quantized_tensors(torch)
    state = sparse | quantized
    ptfmt.save(state, path, skip_data=True)
    with ptfmt.open(path, "r+") as ck:
        rescaled = torch.quantize_per_tensor(torch.ones(4, 6), 0.5, 1, torch.qint8)
        for name, wrong in [("torch.qint8", rescaled), ("csr", sparse["csc"])]:
            with pytest.raises(ptfmt.UnsupportedError, match=f"'{name}'.*fixed when"):
                ck[name] = wrong
    fill_and_seal(path, state)
    loaded = torch.load(path, weights_only=True)
    for name, tensor in sparse.items():
        assert torch.equal(loaded[name].to_dense(), tensor.to_dense())
    for name, tensor in quantized.items():
        assert torch.equal(loaded[name].dequantize(), tensor.dequantize())


@pytest.mark.torch
def test_a_sparse_tensor_must_have_the_indices_that_the_skeleton_was_given(torch, path):
    blank = ptfmt.SparseTensor(np.array([[0, 2]]), ptfmt.empty(2, "int64"), (3,), is_coalesced=True)
    ptfmt.create({"s": blank}, path)
    with ptfmt.open(path, "r+") as ck:
        with pytest.raises(ptfmt.UnsupportedError, match=r"'s'.*already has its data"):
            ck["s"] = torch.tensor([4, 5, 0]).to_sparse()
        assert ck.missing() == ["s"]
    fill_and_seal(path, {"s": torch.tensor([4, 0, 5]).to_sparse()})
    assert torch.load(path)["s"].to_dense().tolist() == [4, 0, 5]


@pytest.mark.torch
def test_refusals_name_the_tensor_and_write_nothing(torch, path):
    ptfmt.create({"w": ptfmt.empty(4, "bfloat16")}, path)
    ones = torch.ones(4, dtype=torch.bfloat16)
    refusals = [
        (ones.float(), r"not 'float32'.*\.to\(\)"),
        (ones.view(torch.int16), r"\.view\(\) as bfloat16"),
        (ones[:3], "shape"),
        (ones.to("meta"), "no data"),
        (ones.to_sparse(), "to_dense"),
        (torch.nested.nested_tensor([ones], layout=torch.jagged), "subclass"),
        (torch._C._functorch._add_batch_dim(ones.expand(2, 4), 0, 1), "torch raised"),
    ]
    with ptfmt.open(path, "r+") as ck:
        for value, words in refusals:
            with pytest.raises(ptfmt.Error, match=f"'w'.*{words}"):
                ck["w"] = value
        assert not any(ck["w"].is_filled(index) for index in range(4))


@pytest.mark.parametrize(
    ("dtype", "given", "are_bits"),
    [
        ("bfloat16", "int16", True),
        ("bfloat16", "uint16", True),
        ("float8_e5m2", "uint8", True),
        (np.float32, "int32", True),
        (np.float32, "int64", False),
        (np.int16, "uint16", False),
        ("bfloat16", "float16", False),
    ],
)
def test_integers_of_the_right_width_get_the_advice_to_view(path, dtype, given, are_bits):
    ptfmt.create({"w": ptfmt.empty(2, dtype)}, path)
    with ptfmt.open(path, "r+") as ck, pytest.raises(ptfmt.UnsupportedError) as caught:
        ck["w"] = np.ones(2, given)
    assert (".view()" in str(caught.value)) == are_bits


@pytest.mark.torch
def test_a_fake_tensor_of_the_plain_type_is_reserved(torch, path, monkeypatch):
    """torch 2.16's C++ fakes are told only by a function that the reference release lacks."""
    fake = torch.ones(2, 3)
    monkeypatch.setattr(torch._C, "_is_fake_tensor", lambda t: t is fake, raising=False)
    with pytest.raises(ptfmt.NoDataError, match="fake"):
        ptfmt.save({"w": fake}, path)
    ptfmt.create({"w": fake}, path)
    with ptfmt.open(path, "r+") as ck:
        with pytest.raises(ptfmt.NoDataError, match="fake"):
            ck["w"] = fake
        assert ck.missing() == ["w"]
