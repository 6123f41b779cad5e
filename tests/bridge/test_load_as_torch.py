"""`load(framework="torch")`, against `torch.load` of the same file."""

import argparse
import io
import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt._tensors.dense import dense_parts
from ptfmt._tree.survey import Survey
from tests.support.saving import saved, torch_saved

from .tensors import families, quantized_tensors, sparse_tensors, tied_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ptfmt.UnsupportedError, match="pip install torch"):
        ptfmt.load(saved([1]), framework="torch")
    with pytest.raises(ptfmt.UnsupportedError, match="'numpy' or 'torch', not 'pt'"):
        ptfmt.load(saved([1]), framework="pt")


@pytest.mark.torch
@given(st.data())
def test_views_ties_parameters_and_attributes(torch, data):
    groups = data.draw(st.lists(families(torch), min_size=1, max_size=3))
    file = torch_saved(torch, [group for group in groups if group[0].untyped_storage().nbytes()])
    assert torch_saved(torch, ptfmt.load(file, framework="torch")) == file


@pytest.mark.torch
@pytest.mark.parametrize("mmap", [False, True])
def test_a_training_checkpoint(torch, tmp_path, mmap):
    state, generator = tied_model(torch).state_dict(), np.random.RandomState(7)
    run = {"model": state, "numpy": generator.get_state(), "seen": {3, 1}, "best": np.float32(2)}
    torch.save(run, tmp_path / "run.pt")
    calls = []
    loaded = ptfmt.load(
        tmp_path / "run.pt", framework="torch", mmap=mmap, progress=lambda *call: calls.append(call)
    )
    assert torch_saved(torch, loaded["model"]) == torch_saved(torch, state)
    assert (type(loaded["seen"]), type(loaded["best"])) == (set, np.float32)
    assert calls[-1][0] == calls[-1][1] > 0
    restored = np.random.RandomState()
    restored.set_state(loaded["numpy"])
    assert type(loaded["numpy"][1]) is np.ndarray
    assert restored.rand() == generator.rand()
    loaded["model"]["0.weight"].zero_()
    assert ptfmt.verify(tmp_path / "run.pt").ok


@pytest.mark.torch
def test_every_kind_of_tensor(torch):
    items = [torch.rand(2, 3), torch.rand(4, 3)]
    base = torch.arange(4.0)
    obj = {
        **sparse_tensors(torch),
        **quantized_tensors(torch),
        "strided": torch.nested.nested_tensor(items, requires_grad=True),
        "jagged": torch.nested.nested_tensor(items, layout=torch.jagged),
        "columns": torch.nested.nested_tensor(items, layout=torch.jagged).transpose(1, 2),
        "meta": torch.empty(2, 3, device="meta"),
    }
    file = torch_saved(torch, [obj, base, base.storage(), torch.ones(2).untyped_storage()])
    ours, tensor, *storages = ptfmt.load(file, framework="torch")
    theirs, _, *their_storages = torch.load(io.BytesIO(file), weights_only=True)

    def described(t):
        if t.is_nested:
            values = [item.tolist() for item in t.unbind()]
        else:
            dense = t.dequantize() if t.is_quantized else t.to_dense()
            values = t.shape if t.is_meta else dense.tolist()
        return type(t), t.layout, t.dtype, t.device, t.requires_grad, values

    assert {n: described(t) for n, t in ours.items()} == {
        n: described(t) for n, t in theirs.items()
    }
    for storage, expected in zip(storages, their_storages, strict=True):
        assert (type(storage), storage.dtype) == (type(expected), expected.dtype)
        assert storage.tolist() == expected.tolist()
    assert storages[0].data_ptr() == tensor.data_ptr()


@pytest.mark.torch
def test_foreign_objects_hold_torchs_tensors(torch):
    model = tied_model(torch)
    file = torch_saved(torch, {"model": model, "args": argparse.Namespace(mean=torch.ones(2))})
    loaded = ptfmt.load(file, framework="torch")
    assert loaded["args"].mean.tolist() == [1, 1]
    assert loaded["model"]["0"].weight is loaded["model"]["2"].weight
    assert type(loaded["model"]["0"].weight) is torch.nn.Parameter
    assert torch.equal(loaded["model"]["0"].weight, model[0].weight)
    with pytest.raises(ptfmt.UnsupportedError, match="Sequential"):
        ptfmt.load(file, framework="torch", weights_only=True)

    wrapper = ptfmt.WrapperTensor("ao.Scaled", (2,), "float32", attrs={"data": np.arange(2)})
    loaded = ptfmt.load(saved(wrapper, allow_globals=["ao.Scaled"]), framework="torch")
    assert torch.equal(loaded.attrs["data"], torch.arange(2))


@pytest.mark.torch
def test_other_formats_and_damage(torch, tmp_path):
    state = {"a": torch.arange(6.0).bfloat16(), "b": torch.tensor(list(b"precious")).byte()}
    index = ptfmt.convert(state, tmp_path / "m.safetensors", max_shard_size=12).files[-1]
    assert torch_saved(torch, ptfmt.load(index, framework="torch")) == torch_saved(torch, state)
    with pytest.raises(ptfmt.CorruptError, match=r"'b'.*CRC"):
        ptfmt.load(saved(state).replace(b"precious", b"Precious"), framework="torch")


@pytest.mark.torch
@pytest.mark.corpus
def test_public_checkpoints_have_no_lazy_tensor_left(torch, corpus):
    expected = json.loads((corpus / "public" / "expected.json").read_text(encoding="utf-8"))
    names = [name for name, entry in expected.items() if entry["tensors"]]
    assert len(names) > 50
    for name in names:
        survey = Survey(ptfmt.load(corpus / "public" / name, framework="torch"))
        assert torch.Tensor in survey.other_types or torch.nn.Parameter in survey.other_types, name
        assert not any(map(dense_parts, survey.tensor_likes)), name
