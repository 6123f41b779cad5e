"""Pickled and scripted modules give what torch's `state_dict()` gives, and list that first."""

import io
from collections import OrderedDict

import pytest

import ptfmt
from ptfmt._limits import Budget
from ptfmt._tree.state_dicts import with_state_dicts
from tests.support.pickles import dumps, record

pytestmark = pytest.mark.filterwarnings("ignore")


def plain(torch):
    nn = torch.nn
    layers = [nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.InstanceNorm1d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.LayerNorm(2))


def pruned(torch):
    from torch.nn.utils import prune

    net = plain(torch)
    prune.l1_unstructured(net[0], "weight", 0.5)
    return net


def weight_normed(torch):
    net = plain(torch)
    torch.nn.utils.weight_norm(net[0])
    return net


def spectral_normed(torch):
    net = plain(torch)
    torch.nn.utils.spectral_norm(net[0])
    return net


def parametrized(torch):
    net = plain(torch)
    torch.nn.utils.parametrize.register_parametrization(net[0], "weight", torch.nn.PReLU())
    return net


def tied(torch):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    second.weight = first.weight
    return torch.nn.Sequential(first, second, first)


def with_extras(torch):
    net = plain(torch)
    net[0].register_buffer("cache", torch.ones(2), persistent=False)
    net[0].table = torch.ones(3)
    net[0].weight.main_grad = torch.ones(2, 2)
    return net


def checkpointed(torch):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper

    return torch.nn.Sequential(offload_wrapper(plain(torch)))


def statically_quantized(torch):
    quantization, nn = torch.ao.quantization, torch.nn
    layers = [nn.Conv2d(1, 2, 1), nn.ReLU(), nn.Conv2d(2, 2, 1, bias=False), nn.Linear(2, 2)]
    net = nn.Sequential(quantization.QuantStub(), *layers).eval()
    net.qconfig = quantization.get_default_qconfig()
    net = quantization.prepare(net)
    net(torch.rand(1, 1, 2, 2))
    return quantization.convert(net)


def observed(torch):
    quantization, nn = torch.ao.quantization, torch.nn
    config = quantization.get_default_qat_qconfig()
    fused = torch.ao.nn.intrinsic.qat.ConvBn2d(1, 2, 1, qconfig=config)
    del fused.qconfig  # It cannot be pickled.
    return nn.Sequential(fused, quantization.HistogramObserver(), quantization.FakeQuantize())


def dynamic(torch):
    return torch.ao.nn.quantized.dynamic


EVERYWHERE = {
    "plain": plain,
    "tied": tied,
    "with_extras": with_extras,
    "lstm": lambda torch: torch.nn.LSTM(2, 2, 2, bidirectional=True),
    "attention": lambda torch: torch.nn.MultiheadAttention(4, 2),
}
QUANTIZED = {
    "static": statically_quantized,
    "dynamic": lambda torch: dynamic(torch).Linear(2, 3),
    "half": lambda torch: dynamic(torch).Linear(2, 3, dtype=torch.float16),
    "quantized_lstm": lambda torch: dynamic(torch).LSTM(2, 2),
    "quantized_cell": lambda torch: dynamic(torch).GRUCell(2, 2),
    "embedding": lambda torch: torch.ao.nn.quantized.Embedding(3, 4),
    "functional": lambda torch: torch.ao.nn.quantized.QFunctional(),
}
ONLY_PICKLED = {
    "pruned": pruned,
    "weight_normed": weight_normed,
    "spectral_normed": spectral_normed,
    "checkpointed": checkpointed,
    "observed": observed,
    "reference": lambda torch: torch.ao.nn.quantized.reference.Linear(2, 2),
    "graph": lambda torch: torch.fx.symbolic_trace(tied(torch)),
    "parameter_list": lambda torch: torch.nn.ParameterList([torch.ones(2), torch.ones(3)]),
}
PICKLED = EVERYWHERE | QUANTIZED | ONLY_PICKLED
SCRIPTED = EVERYWHERE | {"parametrized": parametrized}


def saved(save, value):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


def state_dict_of(torch, data):
    """What ptfmt makes of the module, as torch loads it."""
    file = io.BytesIO()
    with ptfmt.open(data) as checkpoint:
        made = with_state_dicts(checkpoint.tree, Budget())
        ptfmt.save(made, file, allow_globals=["torch.ScriptObject"])
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_same(torch, found, expected):
    # A packed bias may have been a Parameter, which TorchScript does not record.
    assert type(found) is type(expected) or type(expected) is torch.nn.Parameter
    if isinstance(expected, OrderedDict):
        assert list(found) == list(expected)
        assert found._metadata == expected._metadata
        assert_same(torch, list(found.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(torch, *pair)
    elif isinstance(expected, torch.ScriptObject):
        assert_same(torch, found.__getstate__(), expected.__getstate__())
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad)
        assert torch.equal(found, expected)
        assert vars(found) == vars(expected)
    else:
        assert found == expected


def assert_listed_first(torch, data, state_dict):
    """A quantized layer's scale and zero point are numbers in its pickle, and so are not listed."""
    with ptfmt.open(saved(torch.save, state_dict)) as checkpoint:
        expected = list(checkpoint)
    with ptfmt.open(data) as checkpoint:
        names = list(checkpoint)
    numbers = {name for name in expected if name.endswith(("scale", "zero_point"))} - set(names)
    expected = [name for name in expected if name not in numbers]
    assert names[: len(expected)] == expected


@pytest.mark.torch
@pytest.mark.parametrize("kind", PICKLED)
def test_a_pickled_module(torch, kind):
    net = PICKLED[kind](torch)
    data = saved(torch.save, net)
    found = state_dict_of(torch, data)
    assert_same(torch, found, net.state_dict())
    PICKLED[kind](torch).load_state_dict(found, strict=True)
    if kind not in ("checkpointed", "reference"):
        assert_listed_first(torch, data, net.state_dict())


@pytest.mark.torch
@pytest.mark.parametrize("kind", SCRIPTED)
def test_a_scripted_module(torch, kind):
    net = torch.jit.script(SCRIPTED[kind](torch))
    data = saved(torch.jit.save, net)
    found = state_dict_of(torch, data)
    assert_same(torch, found, net.state_dict())
    net.load_state_dict(found, strict=True)
    assert_listed_first(torch, data, net.state_dict())


@pytest.mark.torch
@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_scripted_quantized_module_gives_the_state_dict_of_its_original(torch, kind):
    net = QUANTIZED[kind](torch)
    data = saved(torch.jit.save, torch.jit.script(net))
    found = state_dict_of(torch, data)
    assert_same(torch, found, net.state_dict())
    QUANTIZED[kind](torch).load_state_dict(found, strict=True)
    if not kind.startswith("quantized_"):  # Their entries are objects, which are pickled otherwise.
        assert_listed_first(torch, data, net.state_dict())


@pytest.mark.torch
def test_a_traced_module(torch):
    net = with_extras(torch).eval()
    net[1] = net[2] = torch.nn.Identity()
    traced = torch.jit.trace(net, torch.ones(3, 2))
    assert_same(torch, state_dict_of(torch, saved(torch.jit.save, traced)), traced.state_dict())


@pytest.mark.torch
def test_modules_among_other_things(torch):
    net = tied(torch)
    found = state_dict_of(torch, saved(torch.save, {"epoch": 3, "nets": [net, net[1]]}))
    assert found["epoch"] == 3
    assert_same(torch, found["nets"], [net.state_dict(), net[1].state_dict()])
    whole = found["nets"][0]
    assert whole["0.weight"].data_ptr() == whole["1.weight"].data_ptr()


def rename_all(module, state_dict, prefix, metadata):
    raise AssertionError("never called")


@pytest.mark.torch
def test_an_unknown_hook_is_refused(torch):
    net = plain(torch)
    net[1].register_state_dict_post_hook(rename_all)
    with pytest.raises(ptfmt.UnsupportedError, match=r"'1'.*hook 'rename_all'"):
        state_dict_of(torch, saved(torch.save, net))


@pytest.mark.torch
def test_a_frozen_module_is_refused(torch):
    frozen = torch.jit.freeze(torch.jit.trace(torch.nn.Linear(3, 2).eval(), torch.ones(3)))
    with pytest.raises(ptfmt.UnsupportedError, match="frozen"):
        state_dict_of(torch, saved(torch.jit.save, frozen))


def test_a_tree_without_modules_is_given_back():
    tree = {"a": [1]}
    assert with_state_dicts(tree, Budget()) is tree


def test_a_module_inside_itself_is_refused():
    net = ptfmt.load(dumps(record("m.Net", _parameters={}, _buffers={}, _modules={})))
    net.state["_modules"]["again"] = net
    with pytest.raises(ptfmt.LimitError, match="modules inside modules"):
        with_state_dicts(net, Budget())
