"""What an error says to do with one of torch's live tensors, done."""

import io

import pytest

import ptfmt

from .test_calls import refusal, reloaded

pytestmark = pytest.mark.torch


def test_a_subclass(torch):
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Tagged)
    assert "its .as_subclass(torch.Tensor)" in refusal(reloaded, x)
    assert reloaded(x.as_subclass(torch.Tensor)).tolist() == [1, 1]


def test_a_subclass_of_parameter(torch):
    class Frozen(torch.nn.Parameter):
        pass

    x = Frozen(torch.ones(2))
    assert "its .as_subclass(torch.Tensor)" in refusal(reloaded, x)
    assert reloaded(x.as_subclass(torch.Tensor)).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_jagged_tensor(torch):
    x = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    assert refusal(reloaded, x).endswith("pass the plain tensors that it wraps")
    assert reloaded([x.values(), x.offsets()])[1].tolist() == [0, 1, 3]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lazy_module(torch):
    module = torch.nn.LazyLinear(2)
    assert "run the module once" in refusal(reloaded, module.state_dict())
    module(torch.ones(3))
    assert reloaded(module.state_dict())["weight"].tolist() == module.weight.tolist()


def test_a_module(torch):
    module = torch.nn.Linear(1, 1)
    assert "its .state_dict()" in refusal(reloaded, module)
    assert reloaded(module.state_dict())["bias"].tolist() == module.bias.tolist()


def test_a_layout_that_torch_cannot_save(torch):
    x = torch.ones(2).to_mkldnn()
    assert "its .to_dense()" in refusal(reloaded, x)
    assert reloaded(x.to_dense()).tolist() == [1, 1]


def test_a_placeholder_dtype(torch):
    x = torch.ones(2, dtype=torch.uint8).view(torch.int4)
    assert "view it as uint8" in refusal(reloaded, x)
    assert reloaded(x.view(torch.uint8)).tolist() == [1, 1]


def test_one_storage_under_two_dtypes(torch):
    x = torch.ones(2)
    assert "copy one of the two" in refusal(reloaded, [x, x.view(torch.int32)])
    assert reloaded([x, x.view(torch.int32).clone()])[1].tolist() == [0x3F800000] * 2


def test_giving_torch_the_tensors_of_a_file(torch, tmp_path):
    ptfmt.save({"x": torch.ones(2)}, tmp_path / "a.pt")
    with ptfmt.open(tmp_path / "a.pt") as ck:
        assert "give torch ptfmt.to_torch of it" in refusal(torch.save, ck.tree, io.BytesIO())
        torch.save(ptfmt.to_torch(ck.tree), tmp_path / "b.pt")
    assert torch.load(tmp_path / "b.pt")["x"].tolist() == [1, 1]
